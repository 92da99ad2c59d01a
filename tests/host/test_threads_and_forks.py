"""A process that is out of threads, and one that forks at a bad moment."""

import _thread
import threading
from concurrent.futures import wait
from contextlib import contextmanager

import pytest
from support import ONE_ENGINE, PATIENCE, STATIC, Gate, assert_runs_right, assert_same, reference, rows, run_python
from systems import linux_only

import trt_ep
from trt_ep.host import finalizers
from trt_ep.runtime.context import Context

RIGHT = reference(STATIC).run(None, rows(2))


@contextmanager
def no_threads():
    def refuse(*arguments):
        raise RuntimeError("can't start new thread")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        patch.setattr(_thread, "start_new_thread", refuse)
        yield


def test_submit_says_that_it_has_no_thread_and_works_later(open_session):
    session = open_session(STATIC)
    with no_threads(), pytest.raises(trt_ep.TrtEpError, match="can't start new thread"):
        session.submit(None, rows(2))
    assert_same(session.submit(None, rows(2)).result(PATIENCE), RIGHT)


def test_a_pool_makes_do_with_the_one_thread_that_it_has_and_closes_without_another(open_emulated, emulator):
    session = open_emulated(STATIC, contexts=4)
    session.submit(None, rows(2)).result(PATIENCE)
    with no_threads():
        futures = [session.submit(None, rows(2)) for _ in range(20)]
        session.close()
    assert_same([future.result(0) for future in futures], [RIGHT] * 20)
    assert (session.stats().engine_runs, emulator.allocated_bytes) == (21, 0)


def test_a_build_with_no_thread_leaves_the_run_to_the_fallback(open_session, caplog):
    session, strict = open_session(ONE_ENGINE), open_session(ONE_ENGINE, strict=True, cache=False)
    with no_threads():
        assert_runs_right(session, ONE_ENGINE, rows(2))
        with pytest.raises(trt_ep.TrtEpError, match="can't start new thread"):
            strict.run(None, rows(2))
        strict.close()
    assert "can't start new thread" in caplog.text
    assert_runs_right(session, ONE_ENGINE, rows(2))
    assert (session.stats().engine_runs, session.stats().fallback_runs) == (1, 1)


def test_queued_tasks_outlast_a_lack_of_threads(monkeypatch):
    monkeypatch.setattr(finalizers, "TICK_SECONDS", 0.005)
    own, deferred, postponed = finalizers._FinalizerQueue(), threading.Event(), threading.Event()
    with no_threads():
        own.postpone(postponed.set)
    own.defer(deferred.set)
    assert (deferred.wait(PATIENCE), postponed.wait(PATIENCE)) == (True, True)


def test_a_close_inside_a_run_needs_no_thread_at_once(open_emulated, emulator, monkeypatch):
    session, enqueue = open_emulated(STATIC), Context.enqueue
    monkeypatch.setattr(Context, "enqueue", lambda context: (session.close(), enqueue(context)))
    with no_threads():
        assert_same(session.run(None, rows(2)), RIGHT)
    with pytest.raises(trt_ep.TrtEpError, match="closed"):
        session.run(None, rows(2))


@pytest.mark.timeout(PATIENCE)
def test_cancelled_runs_give_up_their_places(open_session, monkeypatch):
    session = open_session(STATIC)
    with Gate(monkeypatch, Context, "enqueue") as gate:
        first = session.submit(None, rows(2))
        gate.await_arrivals()
        for _ in range(30):
            assert (future := session.submit(None, rows(2))).cancel()
            assert wait([future], 0).done
        last = session.submit(None, rows(2))
    assert_same([first.result(PATIENCE), last.result(PATIENCE)], [RIGHT] * 2)


FORKING = """
import os, signal, sys, threading, traceback
import trt_ep

def in_child(work):
    if not (child := os.fork()):
        signal.alarm(60)
        try:
            print(work(), flush=True)
        except BaseException as error:
            print(f"{type(error).__name__}: {error}", flush=True)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

def open_and_run(**keywords):
    with trt_ep.InferenceSession(sys.argv[1], device="emulator", **keywords) as session:
        session.run(None, {"x": __import__("numpy").ones((2, 8), "float32")})
        return session.stats().engine_runs

def hold_at(function, file, until):
    '''Starts to open a session on another thread, and returns when that has come to the function.'''
    arrived = threading.Event()
    def trace(frame, event, argument):
        if frame.f_code.co_name == function and frame.f_code.co_filename.endswith(file) and not arrived.is_set():
            arrived.set()
            until.wait()
    thread = threading.Thread(target=lambda: (sys.settrace(trace), open_and_run()))
    thread.start()
    arrived.wait()
    return thread
"""


@pytest.fixture
def model(tmp_path):
    (tmp_path / "model.onnx").write_bytes(STATIC.SerializeToString())
    return tmp_path / "model.onnx"


@pytest.mark.parametrize(
    "place",
    [
        ("<module>", "api/session_state.py"),
        ("<module>", "onnx_ir/__init__.py"),
        ("id", "store/cache/key.py"),
        ("_perform", "worker.py"),
    ],
    ids=["the first import", "a later import", "a cached property", "the builder and the cache's lock"],
)
@pytest.mark.large
@linux_only("fork")
def test_a_child_that_is_forked_while_a_session_opens_can_open_its_own(model, place):
    code = f"""
trt_ep.host.forks.PATIENCE_SECONDS = 100
os.register_at_fork(before=(forking := threading.Event()).set)
thread = hold_at(*{place}, until=forking)
in_child(open_and_run)
thread.join()
"""
    assert run_python(FORKING + code, model) == "1"


@linux_only("fork")
def test_a_fork_waits_only_so_long_and_its_child_then_says_why_it_cannot_open(model):
    code = """
trt_ep.host.forks.PATIENCE_SECONDS = 0.01
thread = hold_at("id", "store/cache/key.py", until=(forked := threading.Event()))
in_child(open_and_run)
in_child(lambda: trt_ep.TrtEpError.__name__)
forked.set()
thread.join()
"""
    refusal, name = run_python(FORKING + code, model).splitlines()
    assert (refusal.startswith("TrtEpError: This process was forked while"), name) == (True, "TrtEpError")


@linux_only("fork")
def test_shared_locks_and_hashing_work_in_a_child(model):
    code = """
from trt_ep.api import device_choice
from trt_ep.compat import gpu_providers
from trt_ep.compiler.builder import worker
from trt_ep.fallback import ort_model
from trt_ep.runtime import cuda_graph
from trt_ep.spec.digest import digest

locks = [gpu_providers._checking, worker._one_build_at_a_time, ort_model._borrowing_options, cuda_graph.capture_lock]
locks.append(device_choice._process_emulator()._machine.lock)
held, whole = threading.Event(), digest(bytes(1 << 23))
threading.Thread(target=lambda: ([lock.acquire() for lock in locks], held.set(), signal.pause()), daemon=True).start()
held.wait()
in_child(lambda: (open_and_run(), digest(bytes(1 << 23)) == whole, all(lock.acquire(False) for lock in locks)))
"""
    assert run_python(FORKING + code, model) == "(1, True, True)"


def test_closing_as_python_exits_does_not_wait_for_a_callback_that_python_has_stopped():
    code = """
    import functools, queue, trt_ep
    from support import STATIC, rows
    class Owner:
        def __del__(self, write=__import__("os").write):
            self.session.close()
            write(1, b"closed")
    owner, full = Owner(), queue.Queue(1)
    owner.session = trt_ep.InferenceSession(STATIC, device="emulator")
    full.put(0)
    owner.session._submit(None, rows(2), None, True, functools.partial(full.put)).result()
    """
    assert run_python(code) == "closed"
