"""The arithmetic of ONNX Runtime's own operators, against that of the standard nodes that they stand for."""

import numpy as np
import pytest
from support import floats, make_model

from trt_ep.graph.io.model_file import ModelFile
from trt_ep.graph.partition import cost
from trt_ep.graph.partition.prepared import Prepared
from trt_ep.graph.partition.work import work_of
from trt_ep.spec.options import Variant

CONSTANTS = {
    "matrix": floats(32, 48),
    "kernel": floats(6, 4, 3, 3),
    "codes": np.ones((32, 48), np.uint8),
    "kernel_codes": np.ones((6, 4, 3, 3), np.uint8),
    "packed": np.ones((48, 1, 16), np.uint8),
    "row": floats(48),
    "s": np.float32(1),
    "z": np.uint8(0),
    "last": np.int32([11]),
    "total": np.int32(12),
}
PRODUCT, CONVOLUTION = 2 * 5 * 32 * 48, 2 * (6 * 7 * 7) * (4 * 3 * 3)


@pytest.mark.parametrize(
    ("inputs", "node", "expected"),
    [
        (
            "float[1,5,32] x",
            "y = com.microsoft.MatMulNBits<K=32, N=48, bits=4, block_size=32>(x, packed, row)",
            PRODUCT,
        ),
        ("float[1,32,5] x", "y = com.microsoft.FusedMatMul<transA=1>(x, matrix)", PRODUCT),
        ("float[32,5] x", 'y = com.microsoft.FusedGemm<transA=1, activation="Relu">(x, matrix)', PRODUCT),
        ("uint8[5,32] x", "y = com.microsoft.QGemm(x, s, z, codes, s, z)", PRODUCT),
        ("uint8[5,32] x", "y = QLinearMatMul(x, s, z, codes, s, z, s, z)", PRODUCT),
        ("float[1,4,9,9] x", 'y = com.microsoft.FusedConv<activation="Relu">(x, kernel)', CONVOLUTION),
        ("uint8[1,4,9,9] x", "y = QLinearConv(x, s, z, kernel_codes, s, z, s, z)", CONVOLUTION),
        ("uint8[5,32] x", "y = com.microsoft.QLinearAdd(x, s, z, x, s, z, s, z)", 5 * 32),
        ("float[1,5,32] x", "y = com.microsoft.Attention<num_heads=2>(x, matrix, row)", PRODUCT + 4 * 5 * 5 * 16),
        (
            "float[1,5,32] x, float[1,9,32] k",
            "y = com.microsoft.MultiHeadAttention<num_heads=2>(x, k, k)",
            4 * 5 * 9 * 32,
        ),
        (
            "float[1,5,64] x, float[1,1,7,16] past",
            "y, k, v = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1>(x, , , past, past, last, total)",
            4 * 5 * 12 * 32,
        ),
    ],
)
def test_multiplications_and_additions_are_counted(inputs, node, expected):
    model = make_model(f"({inputs}) => (y) {{ {node} }}", 17, ', "com.microsoft": 1', **CONSTANTS)
    assert cost.flops(Prepared.load(ModelFile(model), Variant(), None, analyse=True).nodes) == expected


def test_sizes_that_inference_leaves_free_are_estimated_as_if_they_were_fixed():
    model = make_model(
        """(float[N,4,H,W] x, float[64,1,64,64] mask) => (y) {
        c = Conv<strides=[4,4], pads=[1,1,1,1]>(x, kernel)
        s = Shape<start=2>(c)  lead = Shape<end=2>(mask)  to = Concat<axis=0>(lead, s)  m = Resize(mask, , , to)
        g = Mul(c, m)  f = Reshape(g, flat)  t = Transpose<perm=[0,2,1]>(f)  y = MatMul(t, f) }""",
        kernel=floats(6, 4, 3, 3),
        flat=[0, 6, -1],
    )
    prepared = Prepared.load(ModelFile(model), Variant(), None, analyse=True)
    works = work_of(prepared, with_powers=False)
    estimates = [work.flops for node, work in works.items() if node.op_type in ("Conv", "Mul", "MatMul")]
    assert estimates == [2 * 64 * 6 * 256 * 36, 64 * 6 * 256, 2 * 64 * 256 * 256 * 6]
