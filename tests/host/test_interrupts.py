"""Ctrl-C, as a real signal, while a call waits for a slot, a build, room in the queue or the end of `close`."""

import signal
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import pytest
from internals import pending_build
from support import ONE_ENGINE, PATIENCE, STATIC, Gate, assert_same, reference, rows
from systems import IS_WINDOWS

import trt_ep
from trt_ep.compiler.builder.worker import Worker
from trt_ep.gpu.tensors import DeviceResources
from trt_ep.runtime import dispatch
from trt_ep.runtime.context import Context

pytestmark = pytest.mark.timeout(PATIENCE)

RIGHT = reference(STATIC).run(None, rows(2))
BLOCKING_CALLS = ("acquire", "get")  # Every wait ends in one of these, on a lock or on a SimpleQueue.


@contextmanager
def signalled_while_waiting(inside, handler):
    """Sends SIGINT to this thread once it blocks within all the functions named in `inside`, and has it handled."""
    main = threading.get_ident()
    is_waiting = threading.Event()
    is_handled = threading.Event()

    def is_inside(frame):
        return set(inside) <= {each.f_code.co_qualname for each, _ in traceback.walk_stack(frame)}

    def watch(frame, event, function):
        if event == "c_call" and function.__name__ in BLOCKING_CALLS and is_inside(frame):
            sys.setprofile(None)
            is_waiting.set()

    def handle(number, frame):
        # A signal that comes inside `watch` is passed over, since the thread is not yet blocked.
        is_watching = any(each.f_code is watch.__code__ for each, _ in traceback.walk_stack(frame))
        if not is_watching and is_inside(frame) and not is_handled.is_set():
            is_handled.set()
            handler(number, frame)

    def send():
        is_waiting.wait()
        while not is_handled.wait(0.01):
            if IS_WINDOWS:  # A console's Ctrl-C also comes on another thread, and wakes no wait for a lock.
                signal.raise_signal(signal.SIGINT)
            else:
                signal.pthread_kill(main, signal.SIGINT)

    sender = threading.Thread(target=send)
    earlier_handler = signal.signal(signal.SIGINT, handle)
    sender.start()
    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)
        is_handled.set()
        is_waiting.set()
        sender.join()
        signal.signal(signal.SIGINT, earlier_handler)


@contextmanager
def ctrl_c_in(*inside):
    with pytest.raises(KeyboardInterrupt), signalled_while_waiting(inside, signal.default_int_handler):
        yield


def on_another_thread(call, *arguments):
    """The interrupted thread itself could pass a re-entrant lock that it has left held."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call, *arguments).result(PATIENCE)


def test_a_run_that_waits_for_a_slot_gives_up_its_place(open_emulated, monkeypatch):
    session = open_emulated(STATIC, verify=False)
    with Gate(monkeypatch, Context, "enqueue") as gate:
        first = session.submit(None, rows(2))
        gate.await_arrivals()
        with ctrl_c_in("ProfileManager.acquire"):
            session.run(None, rows(2))
    assert_same([first.result(PATIENCE), on_another_thread(session.run, None, rows(2))], [RIGHT] * 2)
    assert session.stats().engine_runs == 2


def test_the_build_that_a_run_waits_for_goes_on(open_emulated, monkeypatch):
    session = open_emulated(ONE_ENGINE)
    with Gate(monkeypatch, Worker, "build"):
        with ctrl_c_in("Build.wait", "Condition.wait"):
            session.run(None, rows(2))
        build = pending_build(session)
    assert build.done.wait(PATIENCE)
    assert session.stats().engine_builds == 1
    assert_same(on_another_thread(session.run, None, rows(2)), RIGHT)
    assert (session.stats().engine_builds, session.stats().engine_runs) == (1, 1)


def test_a_submit_that_waits_for_room_queues_nothing(open_emulated, monkeypatch):
    session = open_emulated(STATIC)
    with Gate(monkeypatch, Context, "enqueue"):
        futures = [session.submit(None, rows(2)) for _ in range(9)]
        with ctrl_c_in("Dispatcher.submit", "Condition.wait"):
            session.submit(None, rows(2))
    futures.append(on_another_thread(session.submit, None, rows(2)))
    assert_same([future.result(PATIENCE) for future in futures], [RIGHT] * 10)
    session.close()
    assert session.stats().engine_runs == 10


def test_an_interrupted_close_still_finishes(open_emulated, emulator, monkeypatch):
    session = open_emulated(STATIC)
    is_freed = threading.Event()
    free = DeviceResources.close
    monkeypatch.setattr(DeviceResources, "close", lambda gpu: (free(gpu), is_freed.set()))
    with Gate(monkeypatch, Context, "enqueue"):
        futures = [session.submit(None, rows(2)) for _ in range(3)]
        with ctrl_c_in("SessionState.close", "Thread.join"):
            session.close()
    assert is_freed.wait(PATIENCE)
    assert_same([future.result(PATIENCE) for future in futures], [RIGHT] * 3)
    assert emulator.allocated_bytes == 0


def test_leaving_a_with_block_cancels_queued_runs_even_if_their_callbacks_close(open_emulated, emulator, monkeypatch):
    session = open_emulated(STATIC)
    gate = Gate(monkeypatch, Context, "enqueue")
    running = session.submit(None, rows(2))
    gate.await_arrivals()
    queued = [session.submit(None, rows(2)) for _ in range(3)]
    queued[0].add_done_callback(lambda _: session.close())
    queued[-1].add_done_callback(lambda _: gate.opened.set())
    with ctrl_c_in("wait", "Condition.wait"), session:
        while not running.done():  # On Windows, Python handles Ctrl-C only between waits.
            wait([running], 0.01)
    assert [future.cancelled() for future in queued] == [True] * 3
    assert_same(running.result(0), RIGHT)
    assert emulator.allocated_bytes == 0


def test_a_handler_may_close_the_session_while_a_submit_waits_for_room(open_emulated, monkeypatch):
    session = open_emulated(STATIC)
    gate = Gate(monkeypatch, Context, "enqueue")
    futures = [session.submit(None, rows(2)) for _ in range(9)]

    def close(*_):
        gate.opened.set()
        session.close()

    waiting = signalled_while_waiting(("Dispatcher.submit", "Condition.wait"), close)
    with pytest.raises(trt_ep.TrtEpError, match="closed"), waiting:
        session.submit(None, rows(2))
    assert_same([future.result(0) for future in futures], [RIGHT] * 9)


def test_a_handler_may_close_the_session_while_a_submit_holds_the_queues_lock(open_emulated, monkeypatch):
    session = open_emulated(STATIC)
    start = dispatch.start_daemon
    monkeypatch.setattr(dispatch, "start_daemon", lambda *arguments: (session.close(), start(*arguments))[1])
    assert_same(session.submit(None, rows(2)).result(PATIENCE), RIGHT)
