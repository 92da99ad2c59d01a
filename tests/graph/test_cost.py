"""The arithmetic of ONNX Runtime's own operators, against that of the standard nodes that they stand for."""

import numpy as np
import pytest
from support import floats, make_model

from trt_ep.graph.io.model_file import ModelFile
from trt_ep.graph.partition import cost
from trt_ep.graph.partition.prepared import Prepared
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
