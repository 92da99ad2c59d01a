"""verify with no option set: it is bounded, cheap, and never fails a program that worked."""

import os
import threading
import weakref

import numpy as np
import onnx
import onnx_ir
import pytest
from internals import engine_of, finish_builds
from support import (
    ONE_ENGINE,
    PATIENCE,
    STATIC,
    Gate,
    assert_runs_right,
    builder_processes,
    engines,
    floats,
    make_model,
    ops_on,
    rows,
)
from tampering import like_a_gpu, tampered, wrong

import trt_ep
from trt_ep.compiler.builder.worker import Worker
from trt_ep.emulator import Emulator
from trt_ep.emulator.facade import EmulatedDevice
from trt_ep.store.cache.folder import Store
from trt_ep.verify import comparison
from trt_ep.verify.footprint import footprint
from trt_ep.verify.measure import error_of
from trt_ep.verify.reference import Reference

THREE = make_model("(float[N,8] x) => (float[N,8] y) { a = Sin(x) b = Atan(a) y = Neg(b) }")
PROFILES = [{"N": (1, 2, 4)}]


@pytest.mark.mismatch
@pytest.mark.small_engines
def test_a_wrong_kernel_is_caught_and_repaired(open_session, warnings):
    session = open_session(THREE, device=tampered(wrong("Atan")))
    assert_runs_right(session, THREE, rows(2), rows(3))
    assert (ops_on(session, "fallback"), len(warnings())) == ({"Atan"}, 1)


@pytest.mark.mismatch
def test_where_nothing_may_be_built_the_fallback_answers_with_one_warning(open_emulated, warnings):
    open_emulated(THREE, profiles=PROFILES).close()
    session = open_emulated(THREE, device=tampered(wrong("Atan")), build=False)
    assert_runs_right(session, THREE, rows(2), rows(3))
    (warning,) = warnings()
    assert ("verify found it wrong" in warning, session.stats().fallback_runs, builder_processes()) == (True, 2, [])
    for keywords in ({"strict": True}, {"verify": True}):
        with pytest.raises(trt_ep.TrtEpError, match="disagrees"):
            open_emulated(THREE, device=tampered(wrong("Atan")), build=False, **keywords).run(None, rows(2))


def test_the_reference_runs_while_the_builder_works_and_only_once(open_session, monkeypatch, references):
    session, computed = open_session(ONE_ENGINE), threading.Event()
    run, build = Reference.run, Worker.build
    monkeypatch.setattr(Reference, "run", lambda *arguments: (run(*arguments), computed.set())[0])
    monkeypatch.setattr(Worker, "build", lambda *arguments: computed.wait(PATIENCE) and build(*arguments))
    assert_runs_right(session, ONE_ENGINE, rows(2), rows(3))
    assert (len(references), engines(session)[0].verification[:8]) == (1, "verified")


def test_a_background_build_is_checked_on_its_own_input_while_runs_go_on(open_session, monkeypatch, references):
    session = open_session(ONE_ENGINE, profiles=PROFILES, on_new_shape="background")
    session.run(None, rows(2))
    old = engine_of(session)
    with Gate(monkeypatch, Reference, "run") as gate:
        session.run(None, rows(9))
        gate.await_arrivals()
        assert_runs_right(session, ONE_ENGINE, rows(2))
        assert engine_of(session) is old
    finish_builds(session)
    assert_runs_right(session, ONE_ENGINE, rows(2), rows(9))
    assert (len(references), engines(session)[0].verification[:8], session.stats().fallback_runs) == (2, "verified", 1)
    assert session.stats().engine_runs == 4


def test_the_checked_outputs_are_not_kept(open_session):
    session = open_session(ONE_ENGINE)
    output = weakref.ref(session.run(None, rows(2))[0])
    for thread in threading.enumerate():
        if thread.name == "trt_ep-verify":
            thread.join(PATIENCE)
    assert output() is None


def test_an_input_of_nan_verifies_nothing(open_session):
    session = open_session(THREE)
    session.run(None, {"x": np.full((2, 8), np.nan, np.float32)})
    assert engines(session)[0].verification.startswith("not verified")
    session.run(None, rows(2))
    assert engines(session)[0].verification.startswith("verified")


@pytest.mark.parametrize("mask", [-1e4, -3.4e38])
def test_a_mask_in_an_output_hides_no_error(mask):
    expected, wrong_signs = floats(2, 64), -floats(2, 64)
    expected[:, 0] = wrong_signs[:, 0] = mask
    assert error_of(wrong_signs, expected, quantized=False) > 1


def test_the_empty_part_of_a_cache_changes_no_error():
    expected, room = floats(4, 64), ((0, 1020), (0, 0))
    result = expected + 0.01
    assert error_of(np.pad(result, room), np.pad(expected, room), False) == error_of(result, expected, False)


def test_a_warm_start_checks_nothing_not_even_in_a_warm_up(open_session, references):
    open_session(ONE_ENGINE).run(None, rows(2))
    warm = open_session(ONE_ENGINE)
    warm.warmup(rows(3))
    assert (len(references), engines(warm)[0].verification[:8]) == (1, "verified")


def test_a_cache_from_elsewhere_is_checked_once_on_each_model_of_gpu(open_emulated, monkeypatch, references):
    open_emulated(STATIC).run(None, rows(2))
    monkeypatch.setattr(EmulatedDevice, "is_hardware", True)
    for _ in range(2):
        open_emulated(STATIC, build=False, providers=["TensorrtExecutionProvider"]).run(None, rows(2))
    assert len(references) == 2


def test_a_cache_that_cannot_be_written_is_checked_once_in_a_process(open_emulated, monkeypatch, references):
    def refuse(*arguments):
        raise PermissionError("read-only")

    open_emulated(STATIC).close()
    monkeypatch.setattr(Store, "write", refuse)
    for _ in range(2):
        open_emulated(STATIC).run(None, rows(2))
    assert len(references) == 1


def test_a_reference_that_would_not_fit_is_left_out_until_verify_is_asked_for(
    open_session, monkeypatch, references, warnings
):
    model = make_model("(float[N,8] x) => (float[N,N] y) { t = Transpose(x) y = MatMul(x, t) }")
    monkeypatch.setattr(comparison, "free_bytes", lambda: 200 << 20)
    feed = rows(4096)
    for _ in range(2):
        session = open_session(model)
        session.run(None, feed)
        assert "not verified: ONNX Runtime would need about" in engines(session)[0].verification
    assert (references, len(warnings())) == ([], 1)
    asked = open_session(model, verify=True)
    asked.run(None, rows(2))
    assert engines(asked)[0].verification.startswith("verified")


def test_the_estimate_counts_scores_that_no_tensor_shows():
    graph = """(float[B,S,64] q) => (float[B,S,64] y) { y = com.microsoft.MultiHeadAttention<num_heads=4>(q, q, q) }"""
    model = onnx_ir.from_proto(make_model(graph, domains=', "com.microsoft": 1'))
    assert footprint(model, {"q": floats(2, 1000, 64)}).total > 2 * 4 * 1000 * 1000 * 4


def test_a_slow_reference_is_not_waited_for_unless_verify_is_asked_for(open_session, monkeypatch, warnings):
    monkeypatch.setattr(comparison, "PATIENCE_SECONDS", 0)
    session = open_session(STATIC, cache=False)
    with Gate(monkeypatch, Reference, "run"):
        assert_runs_right(session, STATIC, rows(2), rows(2))
    assert engines(session)[0].verification == "not verified: ONNX Runtime took over 0 seconds"
    assert len(warnings()) == 1

    asked, polls = open_session(STATIC, cache=False, verify=True), threading.Semaphore(0)
    wait = comparison.wait
    monkeypatch.setattr(comparison, "wait", lambda *arguments: (polls.release(), wait(*arguments))[1])
    with Gate(monkeypatch, Reference, "run"):
        run = asked.submit(None, rows(2))
        assert all(polls.acquire(timeout=PATIENCE) for _ in range(3))
    run.result()
    assert engines(asked)[0].verification.startswith("verified")


def test_a_reference_that_fails_does_not_fail_the_run_and_is_given_up(open_session, monkeypatch, warnings):
    def fail(*arguments):
        tries.append(1)
        raise MemoryError("no room")

    tries = []
    monkeypatch.setattr(Reference, "run", fail)
    session = open_session(STATIC)
    assert_runs_right(session, STATIC, *(rows(2, seed) for seed in range(6)))
    assert (len(tries), len(warnings())) == (3, 1)
    with pytest.raises(MemoryError):
        open_session(STATIC, verify=True).run(None, rows(2))


def test_a_model_file_that_is_gone_does_not_fail_the_run(open_session, tmp_path):
    onnx.save(STATIC, tmp_path / "model.onnx")
    session = open_session(tmp_path / "model.onnx")
    os.remove(tmp_path / "model.onnx")
    assert_runs_right(session, STATIC, rows(2))


def test_empty_outputs_cost_one_reference_until_there_is_something_to_compare(open_session, references, warnings):
    session = open_session(ONE_ENGINE)
    assert_runs_right(session, ONE_ENGINE, rows(0), rows(0), rows(0))
    assert len(references) == 1
    assert_runs_right(session, ONE_ENGINE, rows(2), rows(3))
    assert (len(references), engines(session)[0].verification[:8], warnings()) == (2, "verified", [])
    assert session.stats().engine_runs == 5


def test_a_compiled_file_is_not_verified_and_says_nothing(open_emulated, tmp_path, warnings):
    trt_ep.ModelCompiler(None, STATIC.SerializeToString(), device="emulator").compile_to_file(tmp_path / "c.onnx")
    session = open_emulated(tmp_path / "c.onnx", device=Emulator(source=STATIC))
    assert_runs_right(session, STATIC, rows(2))
    assert ("compiled file" in engines(session)[0].verification, warnings()) == (True, [])


@pytest.mark.mismatch
@pytest.mark.small_engines
def test_one_tie_does_not_excuse_a_wrong_kernel_behind_argmax(open_session):
    weights = floats(8, 8)
    weights[:, 1] = weights[:, 0] * np.float32(1 + 1e-5)
    model = make_model(
        "(float[N,8] x) => (int64[N,1] y) { a = Atan(x) p = MatMul(a, w) s = Sin(p) y = ArgMax<axis=1>(s) }", w=weights
    )
    session = open_session(model, device=tampered(wrong("Sin")))
    session.run(None, {"x": floats(2000, 8) * 3})
    assert "Sin" in ops_on(session, "fallback")


def test_rounding_as_on_a_gpu_raises_no_alarm(open_session, warnings):
    layers = " ".join(f"p{n} = MatMul(t{n}, w{n}) t{n + 1} = Tanh(p{n})" for n in range(12))
    weights = {f"w{n}": floats(256, 256, seed=n) / 12 for n in range(12)}
    model = make_model(f"(float[N,256] t0) => (float[N,256] t12) {{ {layers} }}", **weights)
    session = open_session(model, device=tampered(like_a_gpu))
    session.run(None, {"t0": floats(64, 256)})
    assert (engines(session)[0].verification[:8], warnings()) == ("verified", [])
    assert "its error is 0," not in engines(session)[0].verification
