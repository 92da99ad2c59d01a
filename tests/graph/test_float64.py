"""Float64 inside a model, when fp16 is asked for."""

import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lowering_checks import assert_one_engine, examples, side_by_side
from support import assert_runs_right, floats, lower, make_model, ops_on, runs_on_onnxruntime

CONSTANTS = {"rates": 100.0 ** -(np.arange(8) / 8), "w": floats(8, 8), "huge": 1e200, "tiny": 1e-200}
ROTARY = make_model(
    """(float[T,1] ids, float[T,8] x) => (float[T,8] y) { places = Cast<to=11>(ids) angles = Mul(places, rates)
    wide = Cos(angles) cos = Cast<to=1>(wide) turned = Mul(x, cos) y = MatMul(turned, w) }""",
    **CONSTANTS,
)
FEED = {"ids": np.float32([[0], [2049], [4097]]), "x": floats(3, 8)}
STEPS = ["Mul({}, rates)", "Add({}, rates)", "Div({}, rates)", "Sin({})", "Cos({})", "Neg({})", "Max({}, rates)"]
NEEDS_COSINE = pytest.mark.skipif(not runs_on_onnxruntime(ROTARY), reason="This ONNX Runtime has no Cos in float64")


@NEEDS_COSINE
@examples(3)
@given(st.lists(st.lists(st.sampled_from(STEPS), min_size=1, max_size=3), min_size=4, max_size=4))
def test_the_arithmetic_keeps_the_precision_of_float32(chains):
    lines = []
    for chain in chains:
        steps = " ".join(f"d{at + 1}_@ = {step.format(f'd{at}_@')}" for at, step in enumerate(chain))
        lines.append(f"d0_@ = Cast<to=11>(x) {steps} y@ = Cast<to=1>(d{len(chain)}_@)")
    assert_one_engine(side_by_side("float[T,8] x", lines, **CONSTANTS), {"x": floats(5, 8)}, precision="fp16")


@NEEDS_COSINE
def test_rotary_tables_join_the_engine_and_are_not_rounded_to_fp16():
    report = assert_one_engine(ROTARY, FEED, precision="fp16", tolerance=5e-3)
    assert any("not float64" in note for note in report.partitions[0].notes)
    types = {node.op_type: node.outputs[0].dtype for node in lower(ROTARY, half=True).model.graph}
    assert (types["Cos"], types["MatMul"]) == (ir.DataType.FLOAT, ir.DataType.FLOAT16)


def test_positions_may_be_counted_in_float64():
    line = """shape = Shape(x) size = Gather(shape, zero) count = Cast<to=11>(size) places = Range(start, count, step)
        sines = Sin(places) y@ = Cast<to=1>(sines)"""
    model = side_by_side("float[T] x", [line], zero=0, start=0.0, step=1.0)
    assert_one_engine(model, {"x": floats(5)}, precision="fp16")


@NEEDS_COSINE
@pytest.mark.parametrize("options", [{}, {"precision": "fp16", "keep_fp32": ["Cos"]}])
@pytest.mark.small_engines
def test_float64_stays_without_fp16_and_where_a_node_is_kept(open_session, options):
    assert "Cos" in ops_on(open_session(ROTARY, **options), "fallback")


@pytest.mark.parametrize(
    "nodes",
    [
        "a = Mul(d, huge) b = Mul(a, tiny) y = Cast<to=1>(b)",
        "a = Mul(d, rates) b = Floor(a) y = Cast<to=1>(b)",
        "a = Mul(d, rates) y = Cast<to=7>(a)",
        "y = Mul(d, rates)",
    ],
)
def test_what_float32_would_spoil_stays_on_the_fallback(open_session, nodes):
    model = make_model(f"(float[T,8] x) => (y) {{ d = Cast<to=11>(x) {nodes} }}", **CONSTANTS)
    session = open_session(model, precision="fp16", verify=False)
    assert_runs_right(session, model, {"x": floats(3, 8)})
    assert "Mul" in ops_on(session, "fallback")


@pytest.mark.mismatch
def test_verify_finds_a_difference_that_needs_float64(open_session):
    model = make_model(
        "(int64[T] t) => (float[T] y) { d = Cast<to=11>(t) since = Sub(d, epoch) y = Cast<to=1>(since) }", epoch=1.7e9
    )
    session = open_session(model, precision="fp16", verify=True)
    assert_runs_right(session, model, {"t": 1_700_000_000 + np.arange(5)})
    assert "Sub" in ops_on(session, "fallback")
