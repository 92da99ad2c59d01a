"""Quantized models in float16 on sm75, which has no int4 and no matrix products in float32."""

from random import Random

import ml_dtypes
import numpy as np
import pytest
from drawn_models import PRECISIONS
from lowering_checks import assert_one_engine
from quantized_models import Graph, add_drawn_products, for_target, grid, integers, weights
from support import floats, lower


def assert_runs_on_sm75(graph, tolerance=1e-2, **keywords):
    return assert_one_engine(graph.model(), graph.feed, tolerance=tolerance, providers=for_target("sm75"), **keywords)


@pytest.mark.parametrize("precision", ["float16", "converted"])
def test_weight_only_products_and_tables(precision):
    dtype, keywords, _ = PRECISIONS[precision]
    graph = Graph()
    rng = np.random.default_rng(0)
    add_drawn_products(graph, Random(precision), rng, dtype)
    ids = graph.input(np.int64([3, 60]), free=1)
    scale = (floats(64, 2) / 20).astype(dtype)
    table = integers(rng, ml_dtypes.int4, 64, 64)
    x = graph.add("com.microsoft.GatherBlockQuantized", table, ids, scale, block_size=32)
    for bits, zeros in ((4, None), (4, integers(rng, np.uint8, 64, 1)), (8, integers(rng, np.uint8, 64, 2))):
        operands = integers(rng, np.uint8, 64, 2, 4 * bits), scale, zeros
        graph.output(graph.add("com.microsoft.MatMulNBits", x, *operands, K=64, N=64, bits=bits, block_size=32), dtype)
    assert "dequantized ahead of time" in str(assert_runs_on_sm75(graph, **keywords))


@pytest.mark.parametrize("symmetric", [False, True], ids=["float", "int8"])
def test_products_of_quantized_activations(symmetric):
    graph = Graph()
    rng = np.random.default_rng(0)
    x = graph.input(floats(5, 64), free=1)
    pair = (np.float32(0.03), np.int8(0 if symmetric else -9))
    levels = graph.add("QuantizeLinear", x, *pair)
    back = graph.add("DequantizeLinear", levels, *pair)
    matrix = weights(rng, np.int8, 64, 64)
    scale, zero = grid(rng, np.int8, 64, symmetric=symmetric, scale=1e-6)  # float16 cannot hold such scales.
    by_columns = graph.add("DequantizeLinear", matrix, scale * 1000, zero)
    by_rows = graph.add("DequantizeLinear", matrix, scale * 1000, zero, axis=0)
    for result in (
        graph.add("MatMul", back, by_columns),
        graph.add("MatMul", back, by_rows),
        graph.add("MatMul", back, graph.add("Transpose", back)),
        graph.add("Gemm", back, by_rows, floats(64), transB=1, alpha=0.5, beta=2.0),
        graph.add("com.microsoft.QGemm", levels, *pair, matrix, scale, zero, np.arange(64, dtype=np.int32), transB=1),
        graph.add("Cast", graph.add("MatMulInteger", levels, matrix, pair[1], zero), to=1),
        graph.add("com.microsoft.DynamicQuantizeMatMul", x, matrix, scale, zero),
    ):
        graph.output(result, np.float32)
    assert_runs_on_sm75(graph, precision="fp16")


def test_symmetric_operands_stay_in_int8():
    graph = Graph()
    pair = (np.float32(0.03), np.int8(0))
    levels = graph.add("QuantizeLinear", graph.input(floats(5, 64)), *pair)
    operands = weights(np.random.default_rng(0), np.int8, 64, 64), np.float32(0.01), np.int8(0)
    result = graph.add("QLinearMatMul", levels, *pair, *operands, *pair)
    graph.output(graph.add("DequantizeLinear", result, *pair), np.float32)
    assert_runs_on_sm75(graph, precision="fp16")
    (product,) = (node for node in lower(graph.model(), half=True).model.graph if node.op_type == "MatMul")
    sources = [value.producer() for value in product.inputs]
    assert [(node.op_type, node.inputs[0].dtype.name) for node in sources] == [("DequantizeLinear", "INT8")] * 2
