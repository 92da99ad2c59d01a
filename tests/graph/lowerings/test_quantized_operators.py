"""Integer products and the QLinear operators. Float arithmetic is exact, and real int8 may be a step off."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lowering_checks import assert_left_on_fallback, examples
from quantized_models import EXACT, IS_OLD, Graph, assert_within, grid, integers, seeds, weights
from support import floats

BYTES = st.sampled_from([np.uint8, np.int8])
SYMMETRY = pytest.mark.parametrize(("symmetric", "steps"), [(False, EXACT), (True, 1)], ids=["float", "int8"])


class Drawn(Graph):
    """A graph with operands of one drawn type."""

    def __init__(self, data, seed, symmetric):
        super().__init__()
        self.rng, self.symmetric, self.dtype = np.random.default_rng(seed), symmetric, data.draw(BYTES)
        self.pick = lambda *choices: data.draw(st.sampled_from(choices))

    def grid(self, scale=0.02):
        return grid(self.rng, self.dtype, symmetric=self.symmetric, scale=scale)

    def activation(self, *shape):
        return self.input(integers(self.rng, self.dtype, *shape), free=len(shape) > 1), *self.grid()

    def weight(self, shape, channels, same_zeros=False):
        dtype = np.int8 if self.dtype == np.int8 else self.pick(np.int8, np.uint8)
        scale, zero = grid(self.rng, dtype, *self.pick((), (channels,)), symmetric=self.symmetric)
        return weights(self.rng, dtype, *shape), scale, np.full_like(zero, zero.flat[0]) if same_zeros else zero

    def bias(self, *shape):
        return self.rng.integers(-5000, 5000, shape, np.int32) if self.pick(True, False) else None

    def result(self, op, *operands, dtype=None, **attributes):
        self.output(self.add(op, *operands, **attributes), dtype or self.dtype)


@SYMMETRY
@examples(2)
@given(st.data(), seeds)
def test_matrix_products(symmetric, steps, data, seed):
    graph = Drawn(data, seed, symmetric)
    depth, columns = graph.pick(64, 5, 600), graph.pick(24, 1)
    (a, a_scale, a_zero), b = graph.activation(2, 9, depth), graph.weight((depth, columns), columns)
    graph.result("QLinearMatMul", a, a_scale, a_zero, *b, *graph.grid(0.5))
    right = graph.input(weights(graph.rng, graph.dtype, 2, depth, 3), free=1)
    graph.result("QLinearMatMul", a, a_scale, a_zero, right, *graph.grid(), *graph.grid(0.5))

    zeros = (a_zero, b[2]) if graph.pick(True, False) else (None, None)
    graph.result("MatMulInteger", a, b[0], *zeros, dtype=np.int32)
    graph.result("Cast", graph.add("MatMulInteger", a, b[0], a_zero, b[2]), to=1, dtype=np.float32)
    bias = graph.pick(None, 1) and floats(columns)
    graph.result("com.microsoft.MatMulIntegerToFloat", a, b[0], a_scale, b[1], a_zero, b[2], bias, dtype=np.float32)
    graph.result("com.microsoft.DynamicQuantizeMatMul", graph.input(floats(3, depth), 1), *b, bias, dtype=np.float32)

    for result in (graph.grid(0.5), ()):
        flips = {"transA": graph.pick(0, 1), "transB": graph.pick(0, 1)}
        left = graph.activation(*(9, depth)[:: -1 if flips["transA"] else 1])
        right = graph.weight((depth, columns)[:: -1 if flips["transB"] else 1], columns)
        bias, alpha = graph.bias(*graph.pick((columns,), (9, columns), (9, 1), ())), graph.pick(1.0, 0.3)
        dtype = graph.dtype if result else np.float32
        graph.result("com.microsoft.QGemm", *left, *right, bias, *result, alpha=alpha, dtype=dtype, **flips)
    assert_within(steps, graph)


@SYMMETRY
@examples(2)
@given(st.data(), seeds)
def test_convolutions(symmetric, steps, data, seed):
    graph = Drawn(data, seed, symmetric)
    for op in ("QLinearConv", "com.microsoft.QLinearConv", "ConvInteger"):
        rank, group, channels = graph.pick(2, 1, 3), graph.pick(1, 2), graph.pick(4, 32)
        settings = graph.pick({"pads": [1] * rank + [2] * rank}, {"dilations": [2] * rank}, {"auto_pad": "SAME_UPPER"})
        settings = settings | {"strides": [graph.pick(1, 2)] * rank, "group": group}
        shape, kernel = (2, channels, *[7] * rank), (6, channels // group, *[3] * rank)
        if op == "ConvInteger":  # Older kernels take only uint8, and one zero point.
            x, w = graph.input(integers(graph.rng, np.uint8, *shape), free=1), weights(graph.rng, np.uint8, *kernel)
            zeros = (grid(graph.rng, np.uint8, symmetric=symmetric)[1] for _ in "xw")
            graph.result(op, x, w, *zeros, dtype=np.int32, **settings)
            continue
        if "." in op and graph.pick(True, False):
            shape, settings = (2, *shape[2:], channels), settings | {"channels_last": 1}
        w = graph.weight(kernel, 6, same_zeros=True)
        graph.result(op, *graph.activation(*shape), *w, *graph.grid(0.5), graph.bias(6), **settings)
    assert_within(steps, graph)


@SYMMETRY
@examples(2)
@given(st.data(), seeds)
def test_elementwise_operators_on_every_pair_of_integers(symmetric, steps, data, seed):
    graph = Drawn(data, seed, symmetric)
    every = np.arange(256).astype(graph.dtype)
    column, row = graph.input(every[:, None], free=1), graph.input(every)
    square = graph.input(np.repeat(every, 256).reshape(256, 256), free=1)
    for left, right in ((square, row), (column, row), (row, column), (square, every), (every[77], square)):
        for op, scale in (("Add", 0.03), ("Mul", 0.04)):
            graph.result(f"com.microsoft.QLinear{op}", left, *graph.grid(), right, *graph.grid(), *graph.grid(scale))
    graph.result("com.microsoft.QLinearSigmoid", row, *graph.grid(), *graph.grid(0.005))
    graph.result("com.microsoft.QLinearLeakyRelu", row, *graph.grid(), *graph.grid(), alpha=graph.pick(0.01, 0.3))
    shared = graph.grid()
    graph.result("com.microsoft.QLinearConcat", *shared, column, *shared, square, *graph.grid(), axis=-1)
    choice = graph.input(graph.rng.random((256, 1)) < 0.5)
    graph.result("com.microsoft.QLinearWhere", choice, row, *graph.grid(), square, *shared, *shared)
    assert_within(steps, graph)


@pytest.mark.skipif(IS_OLD, reason="older kernels wrap around where a softmax should saturate")
@examples(3)
@given(st.data(), seeds, st.booleans())
def test_softmax_and_pooling(data, seed, symmetric):
    """Their float sums run in another order than the kernel's, so a near tie may round the other way."""
    graph = Drawn(data, seed, symmetric)
    x = graph.activation(2, 7, 7, 7)
    for opset in (11, 13):
        result = np.float32(graph.pick(1 / 256, 0.013)), graph.grid()[1]
        graph.result("com.microsoft.QLinearSoftmax", *x, *result, opset=opset, axis=graph.pick(-1, 1, 2))
    graph.result("com.microsoft.QLinearGlobalAveragePool", *x, *graph.grid(), channels_last=graph.pick(0, 1))
    for window in (
        {"kernel_shape": [2, 2], "strides": [2, 2]},
        {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 0, 1, 1]},
        {"kernel_shape": [3, 2], "auto_pad": "SAME_LOWER", "ceil_mode": 0},
        {"kernel_shape": [7, 7]},
    ):
        flags = {name: graph.pick(0, 1) for name in ("ceil_mode", "count_include_pad", "channels_last")}
        graph.result("com.microsoft.QLinearAveragePool", *x, *graph.grid(), **flags | window)
    assert_within(1, graph)


def test_scales_and_zero_points_that_are_inputs_or_left_out():
    graph, rng = Graph(), np.random.default_rng(0)
    a, b = (graph.input(weights(rng, np.uint8, 8, 8)) for _ in "ab")
    late = [[graph.input(each) for each in grid(rng, np.uint8, scale=scale)] for scale in (0.02, 0.02, 0.1)]
    for op in ("QLinearMatMul", "com.microsoft.QLinearAdd", "com.microsoft.QLinearMul"):
        graph.output(graph.add(op, a, *late[0], b, *late[1], *late[2]), np.uint8)
    scale, zero = np.float32(0.1), np.uint8(9)
    graph.output(graph.add("com.microsoft.QLinearAdd", a, scale, zero, b, scale, zero, np.float32(0.3)), np.uint8)
    assert_within(1, graph)


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_weights_far_from_the_middle_of_their_type(precision):
    """Their zero point's share is then far larger than the product, above all after a Relu."""
    graph = Graph()
    rng = np.random.default_rng(0)
    x = graph.input(np.abs(floats(3, 2048)), free=1)
    for zeros in (np.uint8(20), rng.integers(20, 108, 6, np.uint8)):
        matrix = (zeros + rng.integers(-20, 21, (2048, 6))).astype(np.uint8)
        scales = np.full(zeros.shape, 0.01, np.float32)
        graph.output(graph.add("com.microsoft.DynamicQuantizeMatMul", x, matrix, scales, zeros), np.float32)
    assert_within(1000 if precision else EXACT, graph, precision=precision)


def test_int32_sums_beyond_what_float32_holds():
    def product(depth):
        graph, rng = Graph(), np.random.default_rng(0)
        a, b = (rng.integers(200, 256, shape, np.uint8) for shape in ((3, depth), (depth, 4)))
        graph.output(graph.add("MatMulInteger", graph.input(a), b), np.int32)
        return graph

    assert_within(0, product(4096), precision="fp16")
    assert_left_on_fallback(product(5000).model(), product(5000).feed, "may not hold these sums")
