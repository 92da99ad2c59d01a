"""Builds that fail for reasons outside the model, or only for groups of nodes."""

import os
import shutil
import signal
import subprocess

import pytest
from support import ONE_ENGINE, STATIC, assert_runs_right, builder_processes, engines, floats, make_model, ops_on, rows

import trt_ep
from trt_ep.compiler.builder.worker import Worker
from trt_ep.errors import BuildError

CHAIN = make_model("(float[2,8] x) => (float[2,8] y) { a = Sin(x) b = Cos(a) c = Tanh(b) y = Exp(c) }")


def fail_builds(monkeypatch, when, error):
    """Fails the builds that `when` picks by their serialized model and profiles. The rest are real."""
    build = Worker.build

    def failing(worker, subgraph, profiles, *arguments):
        if when(subgraph.model, profiles):
            raise error
        return build(worker, subgraph, profiles, *arguments)

    monkeypatch.setattr(Worker, "build", failing)


def test_nodes_that_fail_only_together_are_split_and_stay_on_tensorrt(open_session, monkeypatch):
    fail_builds(monkeypatch, lambda model, _: b"Sin" in model and b"Exp" in model, BuildError("internal error"))
    session = open_session(CHAIN)
    assert_runs_right(session, CHAIN, rows(2))
    assert (len(engines(session)), session.explain().node_share) == (2, 1)
    assert "internal error" in engines(session)[1].reason


@pytest.mark.parametrize("passing", [False, True])
def test_the_outcome_is_cached_unless_the_fault_was_passing(open_session, monkeypatch, passing):
    with monkeypatch.context() as patch:
        fail_builds(patch, lambda model, _: b"Tanh" in model, BuildError("no", passing=passing))
        assert ops_on(open_session(CHAIN), "fallback") == {"Tanh"}
    assert ops_on(open_session(CHAIN), "fallback") == (set() if passing else {"Tanh"})


def test_a_build_past_its_time_limit_is_split(open_session, monkeypatch):
    await_outcome = Worker._await_outcome
    job_for = Worker._job_for

    def note_size(worker, subgraph, **fields):
        worker.too_long = b"Sin" in subgraph.model and b"Exp" in subgraph.model
        return job_for(worker, subgraph, **fields)

    def freeze_if_long(worker, building):
        worker._timeout = 60
        if building and worker.too_long:
            os.kill(worker._process.pid, signal.SIGSTOP)
            worker._timeout = 0
        return await_outcome(worker, building)

    monkeypatch.setattr(Worker, "_job_for", note_size)
    monkeypatch.setattr(Worker, "_await_outcome", freeze_if_long)
    session = open_session(CHAIN)
    assert_runs_right(session, CHAIN, rows(2))
    assert "build_timeout" in engines(session)[1].reason


def test_the_worker_is_reused_and_replaced_when_killed(open_session):
    session = open_session(ONE_ENGINE)
    (worker,) = builder_processes()
    session.run(None, rows(1))
    assert builder_processes() == [worker]
    os.kill(worker, signal.SIGKILL)
    assert_runs_right(session, ONE_ENGINE, rows(100))
    assert (session.stats().engine_builds, session.stats().fallback_runs) == (2, 0)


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
    session, attempts = open_session(ONE_ENGINE), []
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
