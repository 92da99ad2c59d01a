"""The plans that default settings give: static memory, tied axes, RTX 20 cards, and what one request may cost."""

import logging

import numpy as np
import pytest
from click.testing import CliRunner
from internals import engine_of, gpu_of, machine_of, state_of
from support import ONE_ENGINE, assert_runs_right, engines, floats, make_model, ops_on, rows
from systems import crashes_under_wine

import trt_ep
from trt_ep.cli import main
from trt_ep.compiler.compiler import Compiler
from trt_ep.emulator import Emulator
from trt_ep.errors import OutOfMemory
from trt_ep.spec.growth import MAX_TENSOR_BYTES, AxisGroup, Growth, generous_limits
from trt_ep.spec.profiles import exactly

CONVOLUTIONS = make_model(
    "(float[N,3,H,W] x) => (float[N,3,?,?] y) { a = Conv(x, w) b = Relu(a) y = Conv(b, v) }",
    w=floats(64, 3, 3, 3),
    v=floats(3, 64, 3, 3) / 24,
)
TOO_WIDE = [{"N": (1, 1, 4096), "H": (8, 16, 1024), "W": (8, 16, 1024)}]
MASKED = make_model("(float[B,T] x, float[B,T] mask) => (float[B,T] y) { t = Tanh(x) y = Mul(t, mask) }")
SLICE = make_model("(float[8] x, int64[1] end) => (float[K] y) { s = Slice(x, two, end) y = Tanh(s) }", two=[2])
PRODUCTS = make_model(
    "(float[N,64] x) => (float[N,64] y) { a = MatMul(x, w) b = Relu(a) c = Gemm(b, w) d = Tanh(c) y = MatMul(d, w) }",
    w=floats(64, 64) / 8,
)
TURING = [("TensorrtExecutionProvider", {"nv_target_sm": "sm75"}), "CPUExecutionProvider"]


def builds(session):
    return session.stats().engine_builds, session.stats().failed_builds


def image(*shape):
    return {"x": floats(*shape)}


def masked(batch, mask_rows):
    return {"x": floats(batch, 5), "mask": floats(mask_rows, 5)}


def test_images_get_static_memory_from_1_and_a_further_profile_when_traffic_demands(open_emulated):
    session = open_emulated(CONVOLUTIONS)
    assert_runs_right(session, CONVOLUTIONS, image(1, 3, 16, 24), image(9, 3, 40, 8), image(1, 3, 300, 8))
    assert builds(session) == (1, 0)
    (profile,) = engine_of(session).profiles
    assert [span.min for span in profile[0]] == [1, 3, 1, 1]
    assert_runs_right(session, CONVOLUTIONS, image(1, 3, 5, 5000), image(1, 3, 16, 24))
    assert (builds(session), engines(session)[0].allocates_at_run_time) == ((2, 0), [False, False])


@crashes_under_wine
def test_a_length_reaches_the_models_own_limit_and_the_batch_gets_the_rest(open_emulated):
    model = make_model(
        """(float[B,T,8] x) => (float[B,T,8] y) {
        n = Shape<start=1, end=2>(x)
        p = Slice(table, zero, n, zero) a = Add(x, p) s = Shape(x) y = Reshape(a, s) }""",
        table=floats(500, 8),
        zero=[0],
    )
    session = open_emulated(model)
    assert_runs_right(session, model, image(1, 7, 8), image(1, 500, 8), image(2000, 2, 8))
    assert builds(session) == (1, 0)


def test_products_of_one_input_stay_static_though_tensorrt_merges_them(open_emulated):
    model = make_model(
        """(float[B,T,64] x) => (float[B,T,64] y) {
        a = MatMul(x, wa) b = MatMul(x, wb) c = MatMul(x, wc) p = Mul(a, b) y = Add(p, c) }""",
        **{f"w{name}": floats(64, 64, seed=seed) / 8 for seed, name in enumerate("abc")},
    )
    session = open_emulated(model)
    assert_runs_right(session, model, image(2, 16, 64))
    assert (builds(session), engines(session)[0].allocates_at_run_time) == ((1, 0), [False])


def test_axes_that_must_be_equal_grow_together_though_no_name_says_so():
    def measure(shapes):
        (first,), (second,) = shapes
        return 1000 * max(first, second) if first == second or 1 in (first, second) else None

    groups = tuple(AxisGroup(((at, 0),), 1, 2**31 - 1) for at in range(2))
    (first,), (second,) = generous_limits(Growth(((1,), (1,)), groups), measure)
    assert MAX_TENSOR_BYTES / 2000 < first == second <= MAX_TENSOR_BYTES / 1000


def test_explain_and_build_show_the_memory_of_each_profile(open_emulated, tmp_path):
    session = open_emulated(CONVOLUTIONS, profiles=[{"N": (1, 1, 1), "H": (8, 16, 64), "W": (8, 16, 64)}, *TOO_WIDE])
    assert engines(session)[0].allocates_at_run_time == [False, True]
    assert "allocated inside every run" in " ".join(str(session.explain()).split())
    (tmp_path / "model.onnx").write_bytes(CONVOLUTIONS.SerializeToString())
    printed = CliRunner().invoke(main, ["build", str(tmp_path / "model.onnx"), "--profile", "N=1,H=64,W=64"]).stdout
    assert "MB of scratch at the largest shapes, all static" in printed


def test_cudas_pool_keeps_what_a_wide_profile_allocates_within_a_bound(open_emulated, emulator):
    memory = machine_of(emulator).memory
    open_emulated(CONVOLUTIONS).run(None, image(1, 3, 16, 16))
    assert (memory.pool_growths, memory.release_thresholds[0]) == (0, 0)
    session = open_emulated(CONVOLUTIONS, profiles=TOO_WIDE)
    assert_runs_right(session, CONVOLUTIONS, *[image(1, 3, 16, 16)] * 5)
    assert (memory.pool_growths, memory.release_thresholds[0]) == (1, memory.limit // 4)


def test_an_allocation_that_fails_inside_a_run_is_a_lack_of_memory_and_trims_the_pool(open_emulated, emulator):
    memory, session = machine_of(emulator).memory, open_emulated(CONVOLUTIONS, profiles=TOO_WIDE)
    large = image(1, 3, 200, 200)
    session.run(None, large)
    pooled, memory.pooled[0] = memory.pooled[0], 0
    limit, memory.limit = memory.limit, memory.limit - memory.free_on(0) + pooled // 2
    with pytest.raises(OutOfMemory, match="execute_async_v3"):
        session.run(None, large)
    memory.limit = limit
    assert_runs_right(session, CONVOLUTIONS, large, tolerance=1e-3)
    memory.limit -= memory.free_on(0)
    state_of(session).perform(lambda run: gpu_of(session).empty((pooled // 2,), np.dtype("u1")), None)
    assert memory.pooled[0] == 0


def test_axes_of_one_name_are_tied_until_a_run_breaks_that(open_session):
    session = open_session(MASKED)
    assert_runs_right(session, MASKED, masked(1, 1), masked(3, 3))
    assert engine_of(session).ties == (((0, 0), (1, 0)), ((0, 1), (1, 1)))
    with pytest.raises(trt_ep.TrtEpError, match="broadcast"):
        session.run(None, masked(3, 2))
    assert_runs_right(session, MASKED, masked(3, 1), masked(2, 2))
    assert engine_of(session).ties == (((0, 1), (1, 1)),)
    assert (builds(session), session.stats().fallback_runs) == ((2, 0), 0)
    assert_runs_right(warm := open_session(MASKED), MASKED, masked(3, 1))
    assert builds(warm) == (0, 0)


@pytest.mark.parametrize("keywords", [{"build": False}, {"on_new_shape": "error"}, {"on_new_shape": "fallback"}])
def test_a_broken_tie_is_answered_where_a_run_may_not_wait_for_a_build(open_session, keywords):
    profiles = [{"B": (1, 2, 4), "T": (1, 5, 8)}]
    open_session(MASKED, profiles=profiles).close()
    assert_runs_right(open_session(MASKED, profiles=profiles, **keywords), MASKED, masked(3, 1))


def test_a_compiled_file_takes_unequal_axes_of_one_name(open_emulated):
    profiles = [{"B": (1, 2, 4), "T": (1, 5, 8)}]
    open_emulated(MASKED, profiles=profiles).close()
    compiled = trt_ep.ModelCompiler(None, MASKED.SerializeToString(), device="emulator", profiles=profiles)
    assert_runs_right(open_emulated(compiled.compile_to_bytes(), device=Emulator(source=MASKED)), MASKED, masked(3, 1))


def test_an_rtx_20_card_needs_no_failed_build_and_is_told_of_fp16(open_emulated, caplog):
    session = open_emulated(PRODUCTS, providers=TURING, min_engine_nodes=None)
    assert_runs_right(session, PRODUCTS, image(2, 64))
    assert (session.stats().failed_builds, ops_on(session, "fallback") >= {"MatMul", "Gemm"}) == (0, True)
    assert 'precision="fp16" puts them on the GPU' in caplog.text
    in_fp16 = open_emulated(PRODUCTS, providers=TURING, precision="fp16", strict=True)
    assert_runs_right(in_fp16, PRODUCTS, image(2, 64), tolerance=1e-2)
    assert builds(in_fp16) == (1, 0)


@pytest.mark.parametrize("ends", [(5, 2**63 - 1, -(2**63)), (2**63 - 1, 5, 2**31)])
def test_a_slice_to_the_end_runs_on_one_engine(open_session, ends):
    session = open_session(SLICE)
    assert_runs_right(session, SLICE, *({"x": floats(8), "end": np.array([end])} for end in ends))
    assert (builds(session), session.stats().engine_runs) == ((1, 0), 3)


@pytest.mark.parametrize(
    ("graph", "unusual"),
    [
        ("(float[9000] x, int64 n) => (y) { end = Add(n, three) r = Range(n, end, one) y = Cast<to=1>(r) }", 2**40),
        ("(float[9000] x, int64[1] n) => (y) { y, at = TopK(x, n) }", [5000]),
    ],
    ids=["a value beyond 32 bits", "a k that TensorRT refuses"],
)
def test_one_unusual_request_gets_its_answer_and_demotes_nothing(open_session, graph, unusual):
    model = make_model(graph, three=3, one=1)
    usual = {"x": floats(9000), "n": np.full_like(unusual, 5)}
    session = open_session(model)
    assert_runs_right(session, model, usual | {"n": np.array(unusual)})
    assert (session.stats().fallback_runs, sum(builds(session)) <= 4) == (1, True)
    for later in (session, open_session(model)):
        assert_runs_right(later, model, usual)
        assert later.stats().engine_runs == 1


def test_a_run_whose_engine_never_holds_it_stops_building(open_emulated, monkeypatch, caplog):
    build = Compiler.build
    profiles = (exactly(((1, 8),)),)
    monkeypatch.setattr(Compiler, "build", lambda self, part, graph, _, ties: build(self, part, graph, profiles, ties))
    session = open_emulated(ONE_ENGINE, cache=False)
    with caplog.at_level(logging.WARNING):
        assert_runs_right(session, ONE_ENGINE, rows(2))
    assert (session.stats().engine_builds, "8 builds have left no engine" in caplog.text) == (8, True)
