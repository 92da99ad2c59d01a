"""Quantized weights stay quantized while they run. The builder's scratch memory shows a matrix that is expanded."""

import ml_dtypes
import numpy as np
import pytest
from drawn_models import PRECISIONS
from quantized_models import Graph, grid, integers, scratch_and_plan_size

SIZE = 2048
# A fused product needs 8 MB, and one of these matrices needs 8 MB more in float16.
MAX_SCRATCH = 13e6


class Chain(Graph):
    """Products that each read the one before, so that they share their scratch memory."""

    def __init__(self, dtype):
        super().__init__()
        self.rng = np.random.default_rng(0)
        self.dtype = dtype
        self.weight_bytes = 0

    def matrix(self, kind, *shape):
        result = integers(self.rng, kind, *(shape or (SIZE, SIZE)))
        self.weight_bytes += result.size * ml_dtypes.iinfo(kind).bits // 8
        return result

    def grid(self, kind, *shape, symmetric=False):
        scale, zero = grid(self.rng, kind, *shape, symmetric=symmetric)
        return scale.astype(self.dtype), zero

    def dequantized(self, kind, *scales, symmetric=False, shape=(), **settings):
        parameters = self.grid(kind, *scales, symmetric=symmetric)
        return self.add("DequantizeLinear", self.matrix(kind, *shape), *parameters, **settings)

    def rows(self):
        return self.input(np.zeros((1, SIZE), self.dtype), free=1, free_name="rows")


def in_blocks(chain):
    x = chain.rows()
    for has_zeros in (False, True):
        scale, zero = chain.grid(np.uint8, SIZE, SIZE // 64)
        operands = chain.matrix(np.uint8, SIZE, SIZE // 64, 64), scale, zero if has_zeros else None
        x = chain.add("com.microsoft.MatMulNBits", x, *operands, K=SIZE, N=SIZE, bits=8, block_size=64)
    x = chain.add("MatMul", x, chain.dequantized(np.int8, SIZE // 64, SIZE, symmetric=True, axis=0, block_size=64))
    return chain.add("Gemm", x, chain.dequantized(np.uint8, SIZE, SIZE // 64, axis=1, block_size=64), transB=1)


def by_columns(chain):
    x = chain.add("MatMul", chain.rows(), chain.dequantized(np.uint8))
    x = chain.add("MatMul", x, chain.add("Transpose", chain.dequantized(np.int8, SIZE, axis=0)))
    x = chain.add("MatMul", x, chain.dequantized(ml_dtypes.int4, SIZE, symmetric=True))
    x = chain.add("MatMul", x, chain.dequantized(np.int8, SIZE + 1, symmetric=True, shape=(SIZE, SIZE + 1)))
    one_row = chain.add("ReduceMax", x, np.int64([0]))
    one_row = chain.add("Slice", one_row, np.int64([0]), np.int64([SIZE]), np.int64([1]))
    return chain.add("MatMul", one_row, chain.dequantized(np.int8, SIZE, symmetric=True))


def of_integers(chain):
    x = chain.rows()
    for kind, scales, symmetric in ((np.int8, (), True), (np.uint8, (SIZE,), False)):
        levels, own_scale, own_zero = chain.add("DynamicQuantizeLinear", x, outputs=3)
        scale, zero = chain.grid(kind, *scales, symmetric=symmetric)
        sums = chain.add("MatMulInteger", levels, chain.matrix(kind), own_zero, zero)
        x = chain.add("Mul", chain.add("Cast", sums, to=1), chain.add("Mul", own_scale, scale))
    x = chain.add("com.microsoft.DynamicQuantizeMatMul", x, chain.matrix(np.uint8), *chain.grid(np.uint8))
    pair = chain.grid(np.uint8)
    x = chain.add("QuantizeLinear", x, *pair)
    x = chain.add("QLinearMatMul", x, *pair, chain.matrix(np.int8), *chain.grid(np.int8, symmetric=True), *pair)
    return chain.add("com.microsoft.QGemm", x, *pair, chain.matrix(np.uint8), *chain.grid(np.uint8, SIZE), transB=1)


def from_tables(chain):
    ids = chain.input(np.int64([0]), free=1, free_name="rows")
    operands = chain.matrix(np.uint8, 2 * SIZE, SIZE), ids, *chain.grid(np.uint8, 2 * SIZE, SIZE // 64)
    in_blocks = chain.add("com.microsoft.GatherBlockQuantized", *operands, bits=8, block_size=64)
    by_rows = chain.add("Gather", chain.dequantized(np.uint8, 2 * SIZE, shape=(2 * SIZE, SIZE), axis=0), ids)
    return chain.add("Add", in_blocks, by_rows)


@pytest.mark.parametrize(
    ("write", "precision"),
    [
        (in_blocks, "float16"),
        (by_columns, "converted"),
        (of_integers, "float32"),
        (from_tables, "float32"),
        pytest.param(in_blocks, "float32", marks=pytest.mark.large),
        pytest.param(in_blocks, "converted", marks=pytest.mark.large),
        pytest.param(by_columns, "float32", marks=pytest.mark.large),
        pytest.param(by_columns, "float16", marks=pytest.mark.large),
        pytest.param(of_integers, "converted", marks=pytest.mark.large),
        pytest.param(from_tables, "converted", marks=pytest.mark.large),
    ],
)
def test_weights_are_expanded_neither_in_scratch_nor_in_the_plan(tmp_path, caplog, write, precision):
    dtype, keywords, _ = PRECISIONS[precision]
    chain = Chain(dtype)
    chain.output(write(chain), dtype)
    scratch, plan = scratch_and_plan_size(chain.model(), tmp_path, caplog, **keywords)
    assert scratch < MAX_SCRATCH
    assert plan < 1.2 * chain.weight_bytes
