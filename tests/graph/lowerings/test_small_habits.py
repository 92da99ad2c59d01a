"""The lowerings of one node to a few: Resize, Clip, vectors, unused outputs, Scaler, and sizes from floats."""

import numpy as np
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lowering_checks import (
    assert_left_on_fallback,
    assert_one_engine,
    examples,
    is_older,
    side_by_side,
    widest,
)
from quantized_models import assert_same_bits
from support import assert_runs_right, engines, floats, lower, make_model, ops_on

# Older kernels take only an exact half for a tie.
ROUNDINGS = ["floor", "ceil"] + ["round_prefer_floor", "round_prefer_ceil"] * (not is_older(onnxruntime, 1, 32))
RESIZES = st.tuples(st.sampled_from(ROUNDINGS), st.integers(1, 40), st.booleans())


@examples(2)
@given(st.lists(RESIZES, min_size=10, max_size=10), st.integers(1, 14))
def test_tensorflows_nearest_neighbours(drawn, width):
    lines, constants = [], {"none": np.float32([])}
    for count, (rounding, size, by_scale) in enumerate(drawn):
        constants[f"k{count}"] = np.float32([1, 1, 1, 1 + size / 8]) if by_scale else [1, 1, 6, size]
        settings = f'coordinate_transformation_mode="tf_half_pixel_for_nn", nearest_mode="{rounding}"'
        lines.append(f"y@ = Resize<{settings}>(x, none, {'k@' if by_scale else 'none, k@'})")
    model = side_by_side(f"float[1,1,3,{width}] x", lines, 11, **constants)
    assert_one_engine(model, {"x": floats(1, 1, 3, width)}, tolerance=0)


def test_tensorflows_nearest_neighbours_at_ties_and_any_size():
    lines = []
    for rounding in ROUNDINGS:
        resize = f'Resize<coordinate_transformation_mode="tf_half_pixel_for_nn", nearest_mode="{rounding}">'
        lines += [f"y@ = {resize}(x, none, {target})" for target in ("none, one", "none, seven", "none, many", "more")]
    sizes = {"one": [1, 1, 1, 1], "seven": [1, 1, 7, 7], "many": [1, 1, 39, 19]}
    model = side_by_side("float[1,1,H,W] x", lines, 11, none=np.float32([]), more=np.float32([1, 1, 1.1, 1.2]), **sizes)
    shapes = [(26, 14), (7, 7), (14, 26), (3, 4), (7, 3)]
    assert_one_engine(model, *({"x": floats(1, 1, *shape)} for shape in shapes), tolerance=0)


def extremes(dtype):
    limits = np.finfo(dtype)
    sizes = np.array([0, limits.smallest_subnormal, 0.5, 2, limits.max, np.inf], dtype)
    return np.concatenate([sizes, -sizes])


@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("float16", np.float16)])
def test_clip_loses_its_infinite_bounds(name, dtype):
    bounds = {key: dtype(value) for key, value in {"below": -np.inf, "low": 0, "high": 1, "above": np.inf}.items()}
    lines = [f"y@ = Clip(x, {pair})" for pair in ("below, high", "low, above", "below, above", "below", ", above")]
    model = side_by_side(f"{name}[N] x", lines, **bounds)
    assert "Clip" not in {node.op_type for node in lower(model).model.graph}
    assert_same_bits(model, {"x": extremes(dtype)})


def test_clip_with_infinite_attributes():
    model = side_by_side("float[9] x", ["y@ = Clip<min=0.0, max=inf>(x)"], 9)
    assert "Clip" not in {node.op_type for node in lower(model).model.graph}
    assert_one_engine(model, {"x": floats(9)}, tolerance=0)


def test_added_zeros_still_turn_a_negative_zero_positive():
    lines = ["s = Shape(x) z = ConstantOfShape(s) y@ = Add(x, z)", "a = Add(z, x) y@ = Reciprocal(a)"]
    lines.append("n = ConstantOfShape<value=float[1] {-0.0}>(s) y@ = Add(x, n)")
    assert_same_bits(side_by_side("float[N] x", lines), {"x": extremes(np.float32)})


@pytest.mark.parametrize("length", ["6", "N"])
def test_vectors(length):
    lines = [f"y@ = {kind}(x)" for kind in ("Softmax", "LogSoftmax", "ArgMax", "ArgMin<keepdims=0, axis=-1>")]
    lines += ["y@ = ArgMax<select_last_index=1>(x)", "v, y@ = TopK(x, two)", "y@ = MatMul(v, m)"]
    lines += ["y@ = Hardmax(v)", "i = Cast<to=6>(x) y@ = Relu(i)"]
    model = side_by_side(f"float[{length}] x, float[B,2,3] m", lines, two=[2])
    assert_one_engine(model, {"x": np.float32([1, 5, -3, 5, 0, -3]), "m": floats(4, 2, 3)})


def test_unused_optional_outputs_leave_tensorrts_own_layers():
    lines = [
        "y@, indices = MaxPool<kernel_shape=[2,2]>(x)",
        "y@, mean, spread = LayerNormalization(x, gain)",
        "y@, mask = Dropout(x)",
    ]
    model = side_by_side("float[N,2,4,4] x", lines, gain=floats(4))
    assert not assert_one_engine(model, {"x": floats(2, 2, 4, 4)}).partitions[0].notes


def test_pooling_indices_that_are_read_stay_on_the_fallback():
    model = side_by_side("float[1,1,4,4] x", ["p, y@ = MaxPool<kernel_shape=[2,2]>(x)"])
    assert_left_on_fallback(model, {"x": floats(1, 1, 4, 4)}, "TensorRT refuses it")


@examples(3)
@given(st.sampled_from(["float", "int32", "int64"]), st.sampled_from([(3,), (5, 3)]), st.integers(0, 99))
def test_scaler(name, shape, seed):
    numbers = [floats(2, count, seed=seed).tolist() for count in (1, 3)]
    lines = [f"y@ = ai.onnx.ml.Scaler<offset={offset}, scale={scale}>(x)" for offset, scale in numbers]
    lines.append("y@ = ai.onnx.ml.Binarizer<threshold=0.25>(y1)")
    model = side_by_side(f"{name}[{'N,' * (len(shape) - 1)}3] x", lines, domains=', "ai.onnx.ml": 1')
    assert_one_engine(model, {"x": (floats(*shape) * 9).astype(name.replace("float", "float32"))})


def test_log_sum_exp_in_float16_neither_overflows_nor_rounds_to_zero():
    model = side_by_side("float16[N,2] x", ["e = Exp(x) s = ReduceSum(e, one) y@ = Log(s)"], one=[1])
    assert_one_engine(model, {"x": np.float16([[20, 19]])}, {"x": np.float16([[0, -9]])}, tolerance=2e-3)


@pytest.mark.small_engines
def test_only_the_arithmetic_of_a_size_stays_on_the_host(open_session):
    model = make_model(
        """(float[1,1,4,W] x, float zoom) => (float[1,1,?,?] y) { t = Tanh(x) s = Shape<start=2>(x) f = Cast<to=1>(s)
        m = Mul(f, zoom) hw = Cast<to=7>(m) all = Concat<axis=0>(nc, hw) r = Resize(t, , , all) y = Div(r, zoom) }""",
        nc=[1, 1],
    )
    feeds = [{"x": floats(1, 1, 4, 6), "zoom": np.array(zoom, np.float32)} for zoom in (2.5, 0.5)]
    assert_runs_right(session := open_session(model), model, *feeds)
    assert ops_on(session, "fallback") == {"Mul", "Cast"}
    assert {"Resize", "Div"} <= set(engines(session)[-1].op_types)
    assert any("size from a float input" in (part.reason or "") for part in session.explain().partitions)


def test_a_float_input_that_tensorrt_takes_as_data_stays_in_the_engine():
    model = side_by_side(
        "float[N,2] x, float[2] at",
        ["i = Cast<to=7>(at) y@ = Gather(x, i)", "n = ArgMax(at) y@ = Slice(x, zero, n, zero)"],
        zero=[0],
    )
    assert_one_engine(model, {"x": floats(4, 2), "at": np.float32([1, 3])}, profiles=widest(x=(None, 2)))


@pytest.mark.parametrize("opset", [10, 17])
def test_a_slice_without_axes_applies_to_the_leading_ones(opset):
    lines = [
        "y@ = Slice(x, one, three)",
        "y@ = Slice(x, three, one, , back)",
        "y@ = Slice(x, starts, ends)",
        "y@ = Slice(x, narrow_one, narrow_three)",
        "y@ = Slice(x, given, three)",
    ]
    bounds = {"one": [1], "three": [3], "back": [-1], "starts": [0, 1], "ends": [2, -1]}
    bounds |= {"narrow_one": np.int32([1]), "narrow_three": np.int32([3])}
    model = side_by_side("float[N,4,2] x, int64[1] given", lines, opset, **bounds)
    assert_one_engine(model, {"x": floats(5, 4, 2), "given": np.array([2])}, tolerance=0)
    assert lower(model).model.opset_imports[""] == opset
