"""Closing, exiting, interrupting and forking."""

import gc
import os
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest
from internals import cuda_objects_of, machine_of
from support import (
    ONE_ENGINE,
    PATIENCE,
    STATIC,
    TWO_ENGINES,
    Gate,
    assert_runs_right,
    assert_same,
    builder_processes,
    finish,
    in_threads,
    reference,
    rows,
    run_python,
    start_python,
)
from systems import CTRL_C_STATUS, freeze, kill, linux_only, press_ctrl_c

import trt_ep
from trt_ep.compiler.builder.worker import Worker
from trt_ep.runtime.context import Context

PRELUDE = """
import os, signal, sys, threading, pytest, trt_ep
from support import *
from trt_ep.compiler.builder.worker import Worker
from trt_ep.emulator import Emulator
from trt_ep.runtime.context import Context
device, patch = Emulator(), pytest.MonkeyPatch()
"""


def script(code):
    return PRELUDE + textwrap.dedent(code)


def test_importing_starts_nothing():
    # cuda-bindings 12 imports the empty package `cuda` as Python starts.
    code = "import sys, trt_ep; print([m for m in sys.modules if m.startswith(('cuda.', 'tensorrt', 'onnx', 'numpy'))])"
    assert run_python(code) == "[]"


@pytest.mark.small_engines
def test_close_waits_for_a_run_and_then_refuses_more(open_emulated, emulator, monkeypatch):
    session = open_emulated(TWO_ENGINES, profiles=[{"N": (1, 2, 4)}])
    with ThreadPoolExecutor(2) as pool, Gate(monkeypatch, Context, "enqueue") as gate:
        running = pool.submit(session.run, None, rows(2))
        gate.await_arrivals()
        closing = pool.submit(session.close)
        assert not wait([closing], 0.1).done
    assert_same(running.result(), reference(TWO_ENGINES).run(None, rows(2)))
    assert (emulator.allocated_bytes, builder_processes(), cuda_objects_of(emulator)) == (0, [], {})
    assert not [handle for handle in machine_of(emulator).streams if handle > 0]
    for call in (session.run, session.submit):
        with pytest.raises(trt_ep.TrtEpError, match="closed"):
            call(None, rows(2))


def test_close_stops_a_build_that_no_run_waits_for(open_session, monkeypatch):
    session = open_session(ONE_ENGINE, on_new_shape="background")
    freeze(*builder_processes())
    with Gate(monkeypatch, Worker, "_await_outcome") as gate:
        session.run(None, rows(2))
        gate.await_arrivals()
    session.close()
    assert (builder_processes(), session.stats().engine_builds) == ([], 0)


def test_close_lets_a_run_that_waits_for_a_build_finish(open_session, monkeypatch):
    session = open_session(ONE_ENGINE)
    with ThreadPoolExecutor(2) as pool, Gate(monkeypatch, Worker, "build") as gate:
        running = pool.submit(session.run, None, rows(2))
        gate.await_arrivals()
        assert not wait([pool.submit(session.close), running], 0.2, return_when="FIRST_COMPLETED").done
    assert_same(running.result(), reference(ONE_ENGINE).run(None, rows(2)))


def test_a_dropped_session_frees_everything_without_the_cycle_collector(emulator):
    gc.disable()
    try:
        trt_ep.InferenceSession(TWO_ENGINES, device=emulator, min_engine_nodes=1).run(None, rows(2))
        assert (emulator.allocated_bytes, builder_processes()) == (0, [])
    finally:
        gc.enable()


def test_sessions_opened_in_parallel_build_once(open_session):
    sessions = in_threads(4, lambda _: open_session(STATIC))
    assert sum(session.stats().engine_builds for session in sessions) == 1
    for session in sessions:
        assert_runs_right(session, STATIC, rows(2))


@pytest.mark.parametrize(("owner", "name"), [(Context, "enqueue"), (Context, "set_shapes"), (Worker, "_await_outcome")])
def test_ctrl_c_fails_only_that_call(open_emulated, monkeypatch, owner, name):
    def interrupt(*arguments, **keywords):
        raise KeyboardInterrupt

    session = open_emulated(STATIC) if owner is Context else None
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, interrupt)
        with pytest.raises(KeyboardInterrupt):
            session.run(None, rows(2)) if session else open_emulated(STATIC)
    assert session or builder_processes() == []
    assert_runs_right(session or open_emulated(STATIC), STATIC, rows(2))


@pytest.mark.parametrize("stop", ["ctrl-c", "kill"])
@pytest.mark.parametrize("call", ["session.run(None, rows(2))", "session.submit(None, rows(2))"])
def test_a_process_stopped_during_a_build_leaves_no_worker(stop, call):
    process = start_python(
        script(f"""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with trt_ep.InferenceSession(ONE_ENGINE, device=device) as session:
            gate = Gate(patch, Worker, "build")
            threading.Thread(target=lambda: (gate.await_arrivals(), print(os.getpid(), flush=True))).start()
            {call}
            while True:  # Python misses a signal that comes just as a wait with no time limit begins.
                gate.opened.wait(0.01)
        """)
    )
    pid = int(process.stdout.readline())
    assert builder_processes(pid)
    if stop == "kill":
        kill(pid)
        process.communicate(timeout=PATIENCE)
    else:
        press_ctrl_c(process)
        finish(process, CTRL_C_STATUS)
    deadline = time.monotonic() + PATIENCE
    while builder_processes(pid):
        assert time.monotonic() < deadline


@pytest.mark.parametrize(
    "ending",
    [
        "[session.submit(None, rows(2)) for _ in range(8)]",
        "Gate(patch, Worker, 'build'); session.submit(None, rows(900))",
        "[session.run_async(None, rows(2), lambda *_: session.close(), None) for _ in range(1)]",
    ],
    ids=["queued", "waiting for a build", "closing in a callback"],
)
def test_exit_with_work_pending_is_clean(ending):
    process = start_python(
        script(f"""
        session = trt_ep.InferenceSession(ONE_ENGINE, device=Emulator(0.02), profiles=[dict(N=(1, 2, 4))])
        print(os.getpid())
        {ending}
        """)
    )
    pid, errors = finish(process)
    assert (errors, builder_processes(int(pid))) == ("", [])


def test_submit_works_on_a_thread_that_outlives_the_main_one():
    code = """
    session = trt_ep.InferenceSession(STATIC, device=device)
    session.submit(None, rows(2)).result()
    def serve():
        threading.main_thread().join()
        print(session.submit(None, rows(2)).result()[0].shape)
    threading.Thread(target=serve).start()
    """
    assert run_python(script(code)) == "(2, 8)"


def test_a_signal_handler_may_close_sessions_in_the_middle_of_a_run():
    code = """
    first, second = (trt_ep.InferenceSession(STATIC, device=device) for _ in range(2))
    signal.signal(signal.SIGTERM, lambda *_: (first.close(), second.close()))
    enqueue = Context.enqueue
    Context.enqueue = lambda context: (signal.raise_signal(signal.SIGTERM), enqueue(context))
    result = first.run(None, rows(2))
    first.close()
    print(result[0].shape, device.allocated_bytes, device.violations)
    """
    assert run_python(script(code)) == "(2, 8) 0 []"


@linux_only("fork")
def test_use_after_fork_is_an_error_and_spares_the_parent():
    code = """
    session = trt_ep.InferenceSession(ONE_ENGINE, device=device)
    session.run(None, rows(2))
    if not (child := os.fork()):
        with pytest.raises(trt_ep.TrtEpError, match="forked"):
            session.run(None, rows(2))
        session.close()
        os._exit(7)  # As multiprocessing does. With onnxruntime merely imported, a forked child hangs at exit.
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), session.run(None, rows(50))[0].shape)
    """
    assert run_python(script(code)) == "7 (50, 8)"


def short_lived_thread(session, device):
    in_threads(1, lambda _: session.run(None, rows(2)))


def open_run_close(session, device):
    with trt_ep.InferenceSession(TWO_ENGINES, device=device, min_engine_nodes=1, contexts=2) as another:
        another.submit(None, rows(2)).result()


def one_run(session, device):
    session.run(None, rows(2 + device.calls["execute_async_v3"] // 50 % 2))


@pytest.mark.large
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("action", "times"), [(short_lived_thread, 1000), (open_run_close, 100), (one_run, 100_000)])
def test_memory_and_threads_stay_flat(open_emulated, emulator, action, times):
    def after(count):
        for _ in range(count):
            action(session, emulator)
        device_bytes = emulator.allocated_bytes
        gc.collect()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
        return (
            (device_bytes, threading.active_count(), len(os.listdir("/proc/self/fd"))),
            len(gc.get_objects()),
            resident,
        )

    session = open_emulated(ONE_ENGINE, contexts="per_thread", profiles=[{"N": (1, 2, 4)}])
    (counts, objects, resident), (later_counts, later_objects, later_resident) = after(times // 5), after(times)
    assert later_counts == counts
    assert later_objects - objects < 100
    assert later_resident - resident < 8 << 20
