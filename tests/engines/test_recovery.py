"""Builds that fail for reasons outside the model, or only for groups of nodes."""

import shutil
import subprocess

import ml_dtypes
import numpy as np
import pytest
from support import (
    ONE_ENGINE,
    STATIC,
    assert_runs_right,
    builder_processes,
    engines,
    fail_builds,
    floats,
    hammer,
    make_model,
    ops_on,
    rows,
)
from systems import environment_of, freeze, kill

import trt_ep
from trt_ep.compiler.builder.worker import Worker
from trt_ep.emulator import Emulator
from trt_ep.emulator.facade import EmulatedDevice
from trt_ep.errors import BuildError
from trt_ep.host import system

CHAIN = make_model("(float[2,8] x) => (float[2,8] y) { a = Sin(x) b = Cos(a) c = Tanh(b) y = Exp(c) }")


def test_nodes_that_fail_only_together_are_split_and_stay_on_tensorrt(open_session, monkeypatch):
    fail_builds(monkeypatch, lambda model, _: b"Sin" in model and b"Exp" in model, BuildError("internal error"))
    session = open_session(CHAIN)
    assert_runs_right(session, CHAIN, rows(2))
    assert (len(engines(session)), session.explain().node_share) == (2, 1)
    assert "internal error" in engines(session)[1].reason


@pytest.mark.parametrize("transient", [False, True])
@pytest.mark.small_engines
def test_the_outcome_is_cached_unless_the_fault_was_transient(open_session, monkeypatch, transient):
    with monkeypatch.context() as patch:
        fail_builds(patch, lambda model, _: b"Tanh" in model, BuildError("no", transient=transient))
        assert ops_on(open_session(CHAIN), "fallback") == {"Tanh"}
    assert ops_on(open_session(CHAIN), "fallback") == (set() if transient else {"Tanh"})


@pytest.mark.parametrize("building", [True, False], ids=["build", "parser"])
def test_a_job_past_its_time_limit_is_split(open_session, monkeypatch, building):
    perform = Worker._perform

    def freeze_if_long(worker, job, weights):
        worker._timeout = 60
        if bool(job.profiles) == building and b"Sin" in job.model and b"Exp" in job.model:
            freeze(*builder_processes())
            worker._timeout = 0
        return perform(worker, job, weights)

    monkeypatch.setattr(Worker, "_perform", freeze_if_long)
    monkeypatch.setattr("trt_ep.compiler.builder.worker._LEAST_PARSER_SECONDS", 0)
    session = open_session(CHAIN)
    assert_runs_right(session, CHAIN, rows(2))
    assert "build_timeout" in engines(session)[1].reason


@pytest.mark.parametrize("job", ["query", "build"])
def test_a_transient_fault_is_retried_and_splits_nothing(open_session, monkeypatch, job):
    faults, perform = [BuildError("out of memory", transient=True)] * 2, getattr(Worker, job)

    def flaky(*arguments):
        if faults:
            raise faults.pop()
        return perform(*arguments)

    monkeypatch.setattr(Worker, job, flaky)
    session = open_session(CHAIN)
    assert ([part.nodes for part in engines(session)], faults) == ([4], [])


def test_with_no_room_for_two_engines_the_old_one_is_drained_and_the_plan_built_once(open_session):
    model = make_model(
        "(float[N,8] x) => (float[N,8] y) { p = MatMul(x, u) t = Tanh(p) y = MatMul(t, v) }",
        u=floats(8, 1 << 15),
        v=floats(1 << 15, 8) / 99,
    )
    device = Emulator(memory_bytes=3_600_000)  # The weights take 2.1 MB.
    with open_session(model, device=device, cache=False, profiles=[{"N": (1, 2, 4)}]) as session:
        hammer(session, model, lengths=(1, 30, 1, 30, 300), threads=4)
        assert (session.stats().engine_builds, session.stats().fallback_runs) == (2, 0)
    assert (device.violations, device.allocated_bytes) == ([], 0)


def test_a_plan_that_does_not_fit_is_not_built_again_for_each_run(open_session):
    session = open_session(ONE_ENGINE, device=Emulator(memory_bytes=1000), cache=False)
    for _ in range(2):
        with pytest.raises(trt_ep.TrtEpError, match="no room for an engine"):
            session.run(None, rows(2))
    assert session.stats().engine_builds == 1


def test_a_context_that_cannot_be_compiled_is_answered_by_the_fallback(open_emulated, emulator, caplog):
    session, strict = open_emulated(STATIC), open_emulated(STATIC, strict=True)
    for _ in range(3):
        emulator.fail_next("create_execution_context")
    with pytest.raises(trt_ep.TrtEpError, match="cannot make a context"):
        strict.run(None, rows(2))
    assert_runs_right(session, STATIC, *[rows(2)] * 4)
    assert (session.stats().fallback_runs, emulator.calls["create_execution_context"]) == (4, 3)
    assert "cannot make a context" in engines(session)[0].notes[0]
    assert "cannot make a context" in caplog.text


@pytest.mark.small_engines
def test_an_fp8_model_on_a_gpu_without_fp8_fails_where_recovery_sees_it(open_emulated, monkeypatch):
    model = make_model(
        """(float[16,16] x) => (float[16,16] y) { q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s, z)
        b = DequantizeLinear(w, s, z) p = MatMul(a, b) y = Tanh(p) }""",
        opset=21,
        w=floats(16, 16).astype(ml_dtypes.float8_e4m3fn),
        s=np.float32(0.5),
        z=np.zeros((), ml_dtypes.float8_e4m3fn),
    )
    assert open_emulated(model, cache=False).explain().node_share == 1
    monkeypatch.setattr(EmulatedDevice, "architecture", "sm86")
    start, hidden = system.start_process, {"CUDA_VISIBLE_DEVICES": ""}  # The machine's own GPU is no sm86.
    monkeypatch.setattr(system, "start_process", lambda command, variables: start(command, variables | hidden))
    session = open_emulated(model)
    assert "QuantizeLinear" in ops_on(session, "fallback")
    assert "Tanh" in ops_on(session, "tensorrt")


def test_the_worker_is_reused_and_replaced_when_killed(open_session):
    session = open_session(ONE_ENGINE, profiles=[{"N": (1, 2, 4)}])
    (worker,) = builder_processes()
    session.run(None, rows(1))
    assert builder_processes() == [worker]
    kill(worker)
    assert_runs_right(session, ONE_ENGINE, rows(100))
    assert (session.stats().engine_builds, session.stats().fallback_runs) == (2, 0)


def test_the_builder_of_an_emulated_device_sees_no_gpu(open_emulated):
    open_emulated(STATIC)
    (worker,) = builder_processes()
    assert environment_of(worker)["CUDA_VISIBLE_DEVICES"] == "-1"


def test_a_builder_that_builds_nothing_is_an_error_and_blames_no_node(open_session, monkeypatch):
    fail_builds(monkeypatch, lambda *_: True, BuildError("unsupported GPU"))
    with pytest.raises(trt_ep.TrtEpError, match=r"cannot build for .* unsupported GPU"):
        open_session(STATIC)


def test_a_wide_profile_that_fails_gives_way_to_the_exact_one(open_session, monkeypatch):
    fail_builds(monkeypatch, lambda _, profiles: profiles[0][0][0].max > 5, BuildError("too wide"))
    session = open_session(ONE_ENGINE)
    assert_runs_right(session, ONE_ENGINE, rows(5))
    assert engines(session)[0].profiles == ["x[5,8]"]


def test_a_given_profile_that_does_not_build_is_an_error(open_session, monkeypatch):
    fail_builds(monkeypatch, lambda _, profiles: profiles[0][0][0].max > 5, BuildError("too wide"))
    with pytest.raises(trt_ep.TrtEpError, match=r"not for the profiles x\[1:2:64,8\]: too wide"):
        open_session(ONE_ENGINE, profiles=[{"N": (1, 2, 64)}])


def test_a_failed_rebuild_leaves_the_old_engine_serving_and_is_not_repeated(open_session, monkeypatch, caplog):
    session, attempts = open_session(ONE_ENGINE, profiles=[{"N": (1, 2, 4)}]), []
    session.run(None, rows(2))
    fail_builds(monkeypatch, lambda *_: not attempts.append(1), BuildError("no kernel"))
    assert_runs_right(session, ONE_ENGINE, rows(500), rows(2))
    tried = len(attempts)
    assert_runs_right(session, ONE_ENGINE, rows(500))
    assert (len(attempts), session.stats().engine_runs, session.stats().fallback_runs) == (tried, 2, 2)
    assert "no kernel" in caplog.text
    assert "no kernel" in engines(session)[0].notes[0]


def test_a_first_feed_that_is_wrong_for_the_model_condemns_no_node(open_session):
    model = make_model("(float[N] x) => (float[K,4] y) { r = Reshape(x, shape) y = Tanh(r) }", shape=[-1, 4])
    session = open_session(model)
    with pytest.raises(trt_ep.TrtEpError, match=r"(?i)reshape"):
        session.run(None, {"x": floats(7)})
    assert_runs_right(session, model, {"x": floats(8)})
    with pytest.raises(trt_ep.TrtEpError, match=r"(?i)reshape"):
        session.run(None, {"x": floats(9)})  # Inside the profile, yet not valid.
    assert_runs_right(session, model, {"x": floats(12)})
    assert (session.explain().node_share, session.stats().engine_runs) == (1, 2)


def test_plugin_libraries_are_loaded_by_the_builder_and_keyed_by_content(open_emulated, tmp_path):
    def providers(note):
        source = f"""#include <stdio.h>
        __attribute__((constructor)) static void hello(void) {{ fclose(fopen("{tmp_path / note}", "w")); }}"""
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "plugin.so"]
        subprocess.run(command, input=source, text=True, check=True)
        return [("TensorrtExecutionProvider", {"trt_extra_plugin_lib_paths": str(tmp_path / "plugin.so")})]

    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    for note in ("first", "second"):
        assert open_emulated(STATIC, providers=providers(note)).stats().engine_builds == 1
        assert (tmp_path / note).exists()
    (tmp_path / "plugin.so").write_text("not a library")
    with pytest.raises(trt_ep.TrtEpError, match=r"plugin library does not load.*plugin\.so"):
        open_emulated(
            STATIC, providers=[("TensorrtExecutionProvider", {"trt_extra_plugin_lib_paths": tmp_path / "plugin.so"})]
        )
