"""The builder's process, when its host is a daemon, a server or an application with habits of its own."""

import os
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import (
    ONE_ENGINE,
    PATIENCE,
    ROOT,
    STATIC,
    Gate,
    assert_runs_right,
    builder_processes,
    floats,
    in_threads,
    lower,
    make_model,
    rows,
    run_python,
    save_with_external_data,
)
from systems import environment_of, freeze, kill, linux_only

import trt_ep
from trt_ep.compiler.builder import worker as worker_module
from trt_ep.compiler.builder.sharing import Launch
from trt_ep.compiler.builder.worker import Worker
from trt_ep.errors import BuildError, DeviceError, SessionClosed
from trt_ep.host import finalizers
from trt_ep.spec.options import Options, PlacementOptions
from trt_ep.spec.profiles import exactly
from trt_ep.verify.comparison import Comparison

# Each constant is too small to be a weight, so the job itself is larger than a socket's buffer.
BULKY = make_model(
    "(float[2,1000] x0) => (float[2,1000] y) {"
    + " ".join(f"x{n + 1} = Add(x{n}, c{n})" for n in range(80))
    + " y = MatMul(x80, w) }",
    w=floats(1000, 1000) / 300,
    **{f"c{n}": floats(1000, seed=n) for n in range(80)},
)
CRASHING = make_model("(float[1,4,8,16] x) => (float[1,4,8,16] y) { y = Attention(x, x, x) }", opset=23)


def new_worker(on_progress=lambda phase: None, cancelled=None):
    return Worker("tensorrt_rtx", Options(), None, on_progress, cancelled)


def build_static(worker):
    return worker.build(lower(STATIC).subgraph(), (exactly(((2, 8),)),), ("sm89",), b"")


def test_one_process_serves_all_sessions_and_ends_with_the_last(open_session):
    *others, last = in_threads(4, lambda _: open_session(ONE_ENGINE, cache=False))
    (builder,) = builder_processes()
    for session in others:
        assert_runs_right(session, ONE_ENGINE, rows(2))
        session.close()
    assert_runs_right(last, ONE_ENGINE, rows(2))
    assert (builder_processes(), last.stats().failed_builds) == ([builder], 0)
    last.close()
    assert builder_processes() == []


def test_closing_a_session_that_waits_for_the_builder_leaves_anothers_build_alone(open_session, monkeypatch):
    building, waiting = open_session(ONE_ENGINE), open_session(ONE_ENGINE, on_new_shape="background", cache=False)
    (builder,) = builder_processes()
    with ThreadPoolExecutor(1) as pool:
        with Gate(monkeypatch, Worker, "_await_outcome") as has_turn:
            run = pool.submit(assert_runs_right, building, ONE_ENGINE, rows(2))
            has_turn.await_arrivals()
            with Gate(monkeypatch, Worker, "_perform") as asks:
                waiting.run(None, rows(2))
                asks.await_arrivals()
            waiting.close()
        run.result(PATIENCE)
    stats = building.stats()
    assert (builder_processes(), stats.engine_builds, stats.failed_builds, stats.fallback_runs) == ([builder], 1, 0, 0)


def test_a_job_that_waits_behind_a_cancelled_one_gets_a_new_process():
    cancelled, has_turn = threading.Event(), threading.Event()
    first, second = new_worker(lambda phase: has_turn.set(), cancelled), new_worker()
    first.start()
    (frozen,) = builder_processes()
    freeze(frozen)
    with ThreadPoolExecutor(2) as pool:
        doomed = pool.submit(first.query, b"", {})
        assert has_turn.wait(PATIENCE)
        built = pool.submit(build_static, second)
        cancelled.set()
        first.interrupt()
        assert isinstance(doomed.exception(PATIENCE), SessionClosed)
        first.stop()
        assert built.result(PATIENCE).plan
    assert frozen not in builder_processes()
    second.stop()


def test_a_build_inside_another_jobs_wait_does_not_mix_with_it():
    """A signal handler that opens a session does this."""
    inner, plans = new_worker(), []
    outer = new_worker(lambda phase: plans or plans.append(build_static(inner).plan))
    assert (bool(build_static(outer).plan), len(plans), len(builder_processes())) == (True, 1, 1)
    inner.stop()
    outer.stop()


def test_another_environment_gets_a_process_of_its_own(open_session, monkeypatch):
    open_session(STATIC, cache=False)
    monkeypatch.setenv("TRT_EP_CACHE_SIZE", "1G")
    open_session(STATIC, cache=False)
    (first,) = builder_processes()
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    open_session(STATIC, cache=False)
    (second,) = set(builder_processes()) - {first}
    assert environment_of(second)["NVIDIA_TF32_OVERRIDE"] == "1"


def test_editions_gpus_and_plugins_set_builders_apart(tmp_path):
    def launches():
        kinds = [("tensorrt_rtx", None), ("tensorrt_rtx", 0), ("tensorrt_rtx", 1), ("tensorrt", 0)]
        return {Launch.of(*kind, plugins) for kind in kinds for plugins in ((), (str(tmp_path / "plugin.so"),))}

    (tmp_path / "plugin.so").write_bytes(b"old")
    before = launches()
    (tmp_path / "plugin.so").write_bytes(b"newer")
    assert (len(before), len(before & launches())) == (8, 4)


@linux_only("fork")
def test_a_forked_child_neither_uses_nor_ends_its_parents_builder():
    code = """
    import os, sys, trt_ep
    from support import STATIC, builder_processes
    session = trt_ep.InferenceSession(STATIC, device="emulator", cache=False)
    before = builder_processes()
    if os.fork() == 0:
        with trt_ep.InferenceSession(STATIC, device="emulator", cache=False) as own:
            print(own.stats().engine_builds, len(builder_processes()), flush=True)
        sys.exit()
    os.wait()
    other = trt_ep.InferenceSession(STATIC, device="emulator", cache=False)
    print(other.stats().engine_builds, builder_processes() == before)
    """
    assert run_python(code).split() == ["1", "1", "1", "True"]


@pytest.mark.parametrize("fate", ["kept", "deleted", "replaced"])
def test_the_builder_maps_weights_from_their_file_while_that_is_the_same(open_session, tmp_path, monkeypatch, fate):
    graph = "(float[N,64] x) => (float[N,64] y) { p = MatMul(x, w)  y = MatMul(p, v) }"
    model = make_model(graph, w=floats(64, 64), v=floats(64, 64, seed=1))
    path = save_with_external_data(model, tmp_path / "model")
    session = open_session(path)
    (data,) = set(path.parent.iterdir()) - {path}
    size = data.stat().st_size
    if fate != "kept":
        data.unlink()
    if fate == "replaced":
        data.write_bytes(bytes(size))
    sent, send = [], worker_module.send_block
    monkeypatch.setattr(worker_module, "send_block", lambda to, block: sent.append(len(block)) or send(to, block))
    assert_runs_right(session, model, {"x": floats(2, 64)})
    assert (sum(sent), session.stats().failed_builds) == (0 if fate == "kept" else 2 * 64 * 64 * 4, 0)


def test_a_large_models_reference_has_finished_when_its_build_begins(open_session, monkeypatch):
    monkeypatch.setattr("trt_ep.engines.manager._LARGEST_MODEL_CHECKED_BESIDE_BUILD", 0)
    session = open_session(ONE_ENGINE)
    with ThreadPoolExecutor(1) as pool:
        with Gate(monkeypatch, Worker, "build") as build, Gate(monkeypatch, Comparison, "wait_for_reference") as wait:
            run = pool.submit(assert_runs_right, session, ONE_ENGINE, rows(2))
            wait.await_arrivals()
            assert not build.arrivals.acquire(blocking=False)
        run.result(PATIENCE)
    assert session.explain().partitions[0].verification.startswith("verified")


def test_a_default_socket_timeout_is_ignored(open_session):
    socket.setdefaulttimeout(60)
    try:
        session = open_session(BULKY, strict=True)
    finally:
        socket.setdefaulttimeout(None)
    assert_runs_right(session, BULKY, {"x0": floats(2, 1000)}, tolerance=1e-3)


@linux_only("SIGPIPE, and deletes no current folder")
def test_a_daemon_can_build(tmp_path):
    code = """
    import os, shutil, signal, sys, trt_ep
    from support import STATIC, rows
    from trt_ep.compiler.builder import sharing
    from trt_ep.compiler.builder.worker import Worker
    from trt_ep.spec.options import Options
    report = os.fdopen(os.dup(1), "w")
    os.chdir(sys.argv[1]); os.rmdir(sys.argv[1]); os.closerange(0, 3)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    session = trt_ep.InferenceSession(STATIC, device="emulator", strict=True)
    print(session.run(None, rows(2))[0].shape, session.stats().engine_builds, file=report)
    worker = Worker("tensorrt_rtx", Options(), None, lambda phase: None)
    (builder,) = sharing._builders.values()
    process = builder._idle.process
    process.kill(); process.wait(); process.poll = lambda: None
    for call in (lambda: worker.query(b"", {}), lambda: trt_ep.InferenceSession("model.onnx")):
        try:
            call()
        except trt_ep.TrtEpError as error:
            print(error, file=report, flush=True)
    """
    (tmp_path / "gone").mkdir()
    ran, killed, relative = run_python(code, tmp_path / "gone").splitlines()
    assert (ran, "was killed" in killed, "current folder has been deleted" in relative) == ("(2, 8) 1", True, True)


@pytest.mark.parametrize("entry", ["", "{}"], ids=["relative", "absolute"])
def test_nothing_is_imported_from_the_current_folder(open_session, tmp_path, monkeypatch, entry):
    open_session(STATIC, cache=False)  # So that this process has nothing left to import.
    for name in ("random", "sitecustomize", "blake3"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('imported from the current folder')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry.format(tmp_path), *sys.path])
    assert open_session(STATIC).stats().engine_builds == 1


def test_the_builder_gets_the_hosts_own_copy_of_the_package(open_session, tmp_path, monkeypatch):
    """As when the host found it through "", and has since moved to another folder."""
    (tmp_path / "trt_ep").mkdir()
    (tmp_path / "trt_ep/__init__.py").write_text("raise SystemExit('another copy')")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *(each for each in sys.path if Path(each).resolve() != ROOT)])
    assert open_session(STATIC).stats().engine_builds == 1


def test_pythons_variables_are_not_passed_on(open_session, monkeypatch):
    for name, value in {"HOME": "/nowhere", "MALLOC": "other", "IOENCODING": "none", "HASHSEED": "x"}.items():
        monkeypatch.setenv(f"PYTHON{name}", value)
    assert open_session(STATIC).stats().engine_builds == 1


@linux_only("SIGCHLD")
def test_a_crash_is_known_for_one_though_the_host_ignores_its_children():
    before, worker = signal.signal(signal.SIGCHLD, signal.SIG_IGN), Worker("tensorrt_rtx", Options(), None, print)
    try:
        with pytest.raises(BuildError, match=r"TensorRT crashed \(SIGSEGV\)"):
            worker.build(lower(CRASHING).subgraph(), (exactly(((1, 4, 8, 16),)),), ["sm89"], b"")
    finally:
        worker.stop()
        signal.signal(signal.SIGCHLD, before)


def test_a_host_that_is_not_python_gets_an_error_or_its_installations_python(open_session, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "frozen", True, raising=False)
        with pytest.raises(DeviceError, match=r"frozen.*trt-ep build"):
            open_session(STATIC)
    monkeypatch.setattr(sys, "executable", "/bin/false")
    assert open_session(STATIC).stats().engine_builds == 1
    monkeypatch.setattr(sys, "exec_prefix", "/nowhere")
    with pytest.raises(DeviceError, match="executable is '/bin/false'"):
        open_session(STATIC, cache=False)
    monkeypatch.setattr(sys, "executable", None)
    assert_runs_right(open_session(STATIC), STATIC, rows(2))  # From the cache.


@linux_only("ulimit")
def test_the_builders_stack_shrinks_to_fit_an_address_limit():
    code = """
    import trt_ep
    from support import STATIC
    from trt_ep.host import system
    start = system.start_process
    def start_limited(command, environment):  # The host's own needs grow with the machine's cores.
        return start(["sh", "-c", 'ulimit -Sv 1200000; exec "$@"', "sh", *command], environment)
    system.start_process = start_limited
    print(trt_ep.InferenceSession(STATIC, device="emulator").stats().engine_builds)
    """
    assert run_python(code) == "1"


@pytest.mark.timeout(PATIENCE)
def test_a_stopped_builder_does_not_outlast_the_time_limit(monkeypatch):
    monkeypatch.setattr("trt_ep.compiler.builder.worker._LEAST_PARSER_SECONDS", 0)
    worker = Worker("tensorrt_rtx", Options(placement=PlacementOptions(build_timeout=0.1)), 0, lambda phase: None)
    worker.start()
    freeze(*builder_processes())
    with pytest.raises(BuildError, match="build_timeout"):
        worker.query(np.ones(1 << 23, np.uint8).tobytes(), {})
    assert builder_processes() == []


def test_a_builder_that_ends_by_itself_leaves_no_zombie(open_session, monkeypatch):
    monkeypatch.setattr(finalizers, "TICK_SECONDS", 0.005)
    session = open_session(STATIC)
    (builder,) = builder_processes()
    kill(builder)
    deadline = time.monotonic() + PATIENCE
    while psutil.pid_exists(builder):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert_runs_right(session, STATIC, rows(2))


@linux_only("user without a home folder")
def test_with_no_home_folder_there_is_no_cache(open_session, monkeypatch, caplog, tmp_path):
    def no_such_user(uid):
        raise KeyError(uid)

    for name in ("HOME", "XDG_CACHE_HOME", "TRT_EP_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", no_such_user)
    monkeypatch.chdir(tmp_path)
    assert_runs_right(open_session(STATIC), STATIC, rows(2))
    assert ("no home folder. Set TRT_EP_CACHE_DIR" in caplog.text, os.listdir()) == (True, [])
    with pytest.raises(trt_ep.TrtEpError, match="build=False"):
        open_session(STATIC, build=False)
