"""QuantizeLinear and DequantizeLinear, and the ordinary operators between them. All are exact to the bit."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lowering_checks import examples
from quantized_models import EXACT, IS_OLD, Graph, assert_same_bits, assert_within, grid, integers, seeds
from support import assert_runs_right, floats, lower, ops_on

BYTES = [np.uint8, np.int8]
ALL = [*BYTES, np.int16, np.uint16, ml_dtypes.int4, ml_dtypes.uint4]


@examples(3)
@given(st.data(), seeds)
def test_pairs(data, seed):
    graph, rng = Graph(), np.random.default_rng(seed)
    for dtype in ALL + BYTES:
        domain = data.draw(st.sampled_from(["", "com.microsoft."]))
        # Older kernels do not round float16 to the nearest integer.
        real = np.float32 if domain or IS_OLD else data.draw(st.sampled_from([np.float32, np.float16]))
        axis, shape = data.draw(st.sampled_from([1, -1, -2, 2])), [2, 24, 26]
        form = data.draw(st.sampled_from(["tensor", "axis", "vector of one"] + ["blocks"] * (not domain)))
        sizes = {"tensor": [], "vector of one": [1], "axis": [shape[axis]], "blocks": list(shape)}[form]
        settings = {"axis": axis}
        if form == "blocks":
            sizes[axis], settings["block_size"] = 2, 16
        scale, zero = grid(rng, dtype, *sizes, symmetric=data.draw(st.booleans()))
        parameters, x = [scale.astype(real), zero], floats(*shape, seed=seed).astype(real)
        given_late = data.draw(st.sampled_from(["x", "nothing", "scale"] + ["zero"] * (dtype in BYTES)))
        if given_late in ("scale", "zero"):
            parameters[given_late == "zero"] = graph.input(parameters[given_late == "zero"])
        source = x if given_late == "nothing" else graph.input(x, free=1)
        quantized = graph.add(f"{domain}QuantizeLinear", source, *parameters, **settings)
        back = graph.add(f"{domain}DequantizeLinear", quantized, *parameters, **settings)
        graph.output(graph.add("Mul", back, graph.input(np.ones(1, real))), real)
        if dtype in BYTES and given_late != "nothing":
            graph.output(quantized, dtype)
            entering = graph.input(integers(rng, dtype, *shape), free=1)
            graph.output(graph.add(f"{domain}DequantizeLinear", entering, *parameters, **settings), real)
    assert_within(0, graph)


@pytest.mark.parametrize("opset", [10, 21])
def test_ties_saturation_scalars_and_left_out_zero_points(opset):
    graph, half = Graph(), np.float32(0.5)
    x = graph.input(np.float32([-1e9, -0.75, -0.25, 0.25, 0.75, 1.25, 127.75, 1e9]))
    for zero in (None, np.uint8(3), np.uint8(128)):
        graph.output(graph.add("DequantizeLinear", graph.add("QuantizeLinear", x, half, zero), half, zero), np.float32)
    for zero in (np.int8(0), np.int8(3), graph.input(np.int8(3))):
        scalar = graph.add("QuantizeLinear", graph.input(np.float32(2.3)), half, zero)
        graph.output(graph.add("DequantizeLinear", scalar, half, zero), np.float32)
        graph.output(scalar, np.int8)
    for stored in (np.int8(-7), np.uint8(200), np.int32(70000), np.arange(8, dtype=np.int32)):
        graph.output(graph.add("Add", x, graph.add("DequantizeLinear", stored, half)), np.float32)
    assert_within(0, graph, opset)


@pytest.mark.parametrize("zero", [np.uint8(0), np.uint8(117), np.int8(-3), np.int16(0), np.uint16(65535)], ids=repr)
def test_a_quantized_zero_has_no_sign_and_the_limits_saturate(zero):
    graph = Graph()
    parameters = (np.float32(0.02), zero)

    def pair(value):
        return graph.add("DequantizeLinear", graph.add("QuantizeLinear", value, *parameters), *parameters)

    x = graph.input(np.float32([-np.inf, -3e38, -0.5, -0.004, -0.0, 0, 0.004, 3e38, np.inf]))
    moved = graph.add("Reshape", graph.add("QuantizeLinear", x, *parameters), np.int64([3, 3]))
    halved = graph.add("Mul", pair(x), np.float32(0.5))
    for result in (
        pair(x),
        graph.add("DequantizeLinear", moved, *parameters),
        graph.add("Cast", moved, to=1),
        pair(graph.add("Div", np.float32(1), pair(x))),
        pair(graph.add("Reciprocal", halved)),
    ):
        graph.output(result, np.float32)
    if EXACT == 0:  # Other kernels quantize a NaN differently.
        graph.output(pair(graph.add("Div", pair(x), pair(x))), np.float32)
    assert_same_bits(graph.model(), graph.feed)


@examples(1)
@given(seeds)
def test_dynamic_quantize_linear(seed):
    graph, x = Graph(), floats(3, 40, seed=seed)
    for values in (x, np.abs(x), -np.abs(x), 0 * x, x[:0], x * np.float32(1e37), x * np.float32(1e-35)):
        results = graph.add("DynamicQuantizeLinear", graph.input(values, free=1), outputs=3)
        for result, dtype in zip(results, (np.uint8, np.float32, np.uint8), strict=True):
            graph.output(result, dtype)
    assert_within(0, graph)


def carried(graph, rng, x, dtype):
    """What the quantizer's QOperator format leaves on integers, each applied to `x` of shape [N, 4, 6, 6]."""
    twice = np.float32([1, 1, 2, 2])
    yield graph.add("Transpose", graph.add("Reshape", x, np.int64([-1, 24, 6])), perm=[0, 2, 1])
    yield graph.add("Reshape", graph.add("Flatten", x), graph.add("Shape", x))
    yield graph.add("MaxPool", x, kernel_shape=[3, 3], pads=[1, 1, 1, 1])
    yield graph.add("Concat", *graph.add("Split", x, outputs=2, num_outputs=2, axis=1), axis=2)
    yield graph.add("Gather", x, np.int64([3, 0]), axis=1)
    yield graph.add("Gather", integers(rng, dtype, 300, 8), graph.add("ArgMax", x, axis=1))
    yield graph.add("Pad", x, np.int64([0, 0, 1, 1] * 2), dtype(9))
    yield graph.add("Pad", x, np.int64([0, 0, 1, 1] * 2))
    yield graph.add("Clip", x, dtype(5), dtype(100))
    yield graph.add("ReduceMax", x, np.int64([1]))
    if not IS_OLD:
        yield graph.add("Max", x, integers(rng, dtype, 6))
    yield graph.add("Resize", x, None, twice)
    yield graph.add("Resize", x, None, twice, mode="linear")


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("dtype", BYTES)
def test_operators_on_quantized_tensors(dtype, symmetric):
    graph, rng = Graph(), np.random.default_rng(0)
    parameters = grid(rng, dtype, symmetric=symmetric)
    x = graph.add("QuantizeLinear", graph.input(floats(2, 4, 6, 6), free=1), *parameters)
    entering = graph.add("Transpose", graph.input(integers(rng, dtype, 2, 5), free=1))
    for result in (*carried(graph, rng, x, dtype), entering):
        graph.output(graph.add("DequantizeLinear", result, *parameters), np.float32)
    graph.output(graph.add("Cast", x, to=6), np.int32)
    assert_within(0, graph)


def test_pooling_between_symmetric_pairs_stays_in_int8():
    graph, parameters = Graph(), (np.float32(0.1), np.uint8(128))
    x = graph.add("QuantizeLinear", graph.input(floats(2, 4, 6, 6)), *parameters)
    graph.output(graph.add("DequantizeLinear", graph.add("MaxPool", x, kernel_shape=[2, 2]), *parameters), np.float32)
    pair, lowered = ["QuantizeLinear", "DequantizeLinear"], lower(graph.model())
    assert ([node.op_type for node in lowered.model.graph], lowered.notes) == ([*pair, "MaxPool", *pair], {})


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16])
@pytest.mark.small_engines
def test_a_cut_through_a_quantized_tensor(open_session, dtype):
    graph, parameters = Graph(), grid(np.random.default_rng(0), dtype)
    x = graph.add("QuantizeLinear", graph.add("Abs", graph.input(floats(2, 8), free=1)), *parameters)
    graph.output(graph.add("Neg", graph.add("DequantizeLinear", graph.add("Transpose", x), *parameters)), np.float32)
    session = open_session(graph.model(), exclude_ops=["Transpose"])
    assert_runs_right(session, graph.model(), graph.feed, tolerance=0)
    pair = set() if dtype in BYTES else {"QuantizeLinear", "DequantizeLinear"}  # int16 cannot leave an engine.
    assert ops_on(session, "fallback") == {"Transpose", *pair}
