"""Integers of 8 and 16 bits, and bool, inside an engine."""

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lowering_checks import assert_left_on_fallback, assert_one_engine, examples, is_older, side_by_side, widest
from support import floats, lower, make_model

MOVES = [
    "Identity(a)",
    "Transpose(a)",
    "Concat<axis=0>(a, k)",
    "Slice(a, one, three, one)",
    "Gather<axis=1>(a, picks)",
    "Gather(k, picks)",
    "Tile(a, picks)",
    "Reshape(a, flat)",
]
ARITHMETIC = ["Add(a, b)", "Sub(a, k)", "Mul(a, b)", "Div(a, k)", "Mod(a, k)", "Mod<fmod=1>(a, k)", "Abs(a)"]
BITS = ["BitwiseAnd(a, b)", "BitwiseOr(a, k)", "BitwiseXor(a, b)", "BitwiseNot(a)"]
COMPARISONS = ["Less(a, b)", "GreaterOrEqual(a, k)", "Equal(a, b)"]
EIGHT_BITS = ["Clip(a, low, high)", "Max(a, b)", "Min(a, k)", "ReduceMax(a, one)", "ArgMin(a)", "Pad(a, pads, low)"]
ONLY = {
    "uint8": [*EIGHT_BITS, "Where(c, a, k)", 'BitShift<direction="LEFT">(a, n)', 'BitShift<direction="RIGHT">(a, n)'],
    "int8": [*EIGHT_BITS, "Neg(a)", "Relu(a)"],
    "uint16": [],
    "int16": [],
}


@pytest.mark.skipif(is_older(onnxruntime, 1, 32), reason="this ONNX Runtime lacks kernels to compare with")
@pytest.mark.parametrize("name", ONLY)
@examples(1)
@given(st.integers(0, 2**32 - 1))
def test_moves_and_arithmetic_are_exact_and_wrap(name, seed):
    rng, code, limits = np.random.default_rng(seed), onnx.TensorProto.DataType.Value(name.upper()), np.iinfo(name)
    nodes = [*MOVES, *ARITHMETIC, *BITS, *COMPARISONS, *ONLY[name]]
    lines = [f"r@ = {node} y@ = Cast<to=7>(r@)" for node in nodes]
    lines[0] = f"a = Cast<to={code}>(x) b = Cast<to={code}>(z) c = Less(a, b) {lines[0]}"
    constants = {"one": [1], "three": [3], "picks": [2, 1], "flat": [-1], "pads": [0, 1, 0, 2]}
    constants |= {"k": (rng.integers(limits.min, limits.max, (3, 4)) | 2).astype(name)}
    constants |= {"low": np.array(9, name), "high": np.array(99, name), "n": np.array([0, 3, 7, 1], name)}
    model = side_by_side("int32[3,4] x, int64[3,4] z", lines, 18, **constants)
    x, z = rng.integers(-(2**17), 2**17, (2, 3, 4))
    x[0] = limits.min, limits.max, limits.max, limits.min
    z[0] = limits.min, limits.max, limits.min, -1
    x[1, :2] = np.iinfo(np.int32).min, np.iinfo(np.int32).max
    assert_one_engine(model, {"x": x.astype(np.int32), "z": z + 2**40})


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_an_image_is_cropped_pooled_and_given_back_as_bytes(precision):
    model = make_model(
        """(uint8[N,H,8,3] x) => (uint8[N,3,?,?] large, float[N,3,?,?] y, int64[4] shape) {
        t = Transpose<perm=[0,3,1,2]>(x) p = MaxPool<kernel_shape=[2,2]>(t) large = Resize(p, , twice)
        d = MaxPool<kernel_shape=[2,2], dilations=[2,2], pads=[1,1,1,1]>(large) y = Cast<to=1>(d) shape = Shape(t) }""",
        twice=np.float32([1, 1, 2, 2]),
    )
    feed = {"x": np.random.default_rng(0).integers(0, 256, (2, 5, 8, 3), np.uint8)}
    assert_one_engine(model, feed, tolerance=0, precision=precision)


def test_masks_go_through_uint8_and_are_reduced():
    lines = [
        "m = Greater(x, zero) u = Cast<to=2>(m) y@ = Cast<to=1>(u)",
        "y@ = Cast<to=9>(u)",
        "y@ = ReduceMax(m, one)",
        "y@ = ReduceMin<keepdims=0>(m, one)",
        "s = Shape(x) f = ConstantOfShape<value=uint8[1] {1}>(s) y@ = Sub(u, f)",
        "a = Abs(x) q = Cast<to=2>(a) y@ = CastLike(q, x)",
    ]
    model = side_by_side("float[N,2] x", lines, 20, zero=np.float32(0), one=[1])
    assert_one_engine(model, {"x": floats(9, 2) * 20}, tolerance=0, profiles=widest(x=(None, 2)))


def test_a_branch_reads_bytes():
    model = make_model(
        """(uint8[2,2] x, bool c) => (float[2,2] y) { y = If(c) <then_branch = a () => (float[2,2] p)
        { t = Transpose(x) p = Cast<to=1>(t) }, else_branch = b () => (float[2,2] q) { q = Cast<to=1>(x) }> }"""
    )
    assert_one_engine(model, *({"x": np.uint8([[1, 2], [3, 255]]), "c": np.array(c)} for c in (True, False)))


def test_casts_at_the_edge_and_quantized_int8_stay_as_they_are():
    model = make_model(
        """(uint8[2,2] x) => (uint8[2,2] y) { f = Cast<to=1>(x) q = QuantizeLinear(f, s, z) t = Transpose(q)
        d = DequantizeLinear(t, s, z) y = Cast<to=2>(d) }""",
        s=np.float32(2),
        z=np.int8(0),
    )
    casts = [node for node in lower(model).model.graph if node.op_type == "Cast"]
    assert [node.outputs[0].dtype.name for node in casts] == ["FLOAT", "UINT8"]


def test_interpolated_bytes_stay_on_the_fallback():
    graph = '(uint8[1,1,2,2] x) => (uint8[1,1,6,6] y) { y = Resize<mode="linear">(x, , scales) }'
    feed = {"x": np.uint8([[[[0, 7], [200, 255]]]])}
    assert_left_on_fallback(make_model(graph, scales=np.float32([1, 1, 3, 3])), feed, "rounded differently")
