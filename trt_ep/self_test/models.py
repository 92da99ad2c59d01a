"""The small models that the checks build, and seeded inputs for them."""

from __future__ import annotations

import numpy as np
import numpy.typing as npt
import onnx

from trt_ep.spec.dtypes import Array


def floats(*shape: int, seed: int = 0) -> Array:
    """Returns normally distributed numbers, which are the same for the same arguments."""
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def rows(count: int, seed: int = 0) -> dict[str, Array]:
    """Returns a feed for any model whose one input is `float[N,8] x`."""
    return {"x": floats(count, 8, seed=seed)}


def _model(graph: str, opset: int = 17, **constants: npt.ArrayLike) -> onnx.ModelProto:
    opsets = f'"": {opset}'
    if "com.microsoft" in graph:
        opsets += ', "com.microsoft": 1'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{opsets}]> self_test {graph}")
    for name, value in constants.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return model


DENSE = _model("(float[N,8] x) => (float[N,8] y) { p = MatMul(x, w) y = Tanh(p) }", w=floats(8, 8))
NEEDS_SCRATCH = _model(
    "(float[N,8] x) => (float[N,8] y) { p = MatMul(x, up) q = Softmax(p) y = MatMul(q, down) }",
    up=floats(8, 512) / 2,
    down=floats(512, 8),
)
NORMALIZED = _model(
    "(float[N,8] x) => (float[N,8] y) { p = MatMul(x, up) q = LayerNormalization(p, gain) y = MatMul(q, down) }",
    up=floats(8, 256),
    gain=np.ones(256, np.float32),
    down=floats(256, 8) / 16,
)
PLAIN_ATTENTION = _model(
    """(float[B,T,8] x) => (float[B,T,8] y) {
    q = MatMul(x, w) k = Transpose<perm=[0,2,1]>(x) s = MatMul(q, k) p = Softmax(s) y = MatMul(p, x) }""",
    w=floats(8, 8) / 8,
)
CAUSAL_ATTENTION = _model(
    """(float[1,4,T,64] q, float[1,4,T,64] k, float[1,4,T,64] v) => (float[1,4,T,64] y) {
    y = Attention<is_causal=1>(q, k, v) }""",
    opset=23,
)
CACHED_ATTENTION = _model(
    """(float16[B,S,64] q, float16[B,S,32] k, float16[B,2,P,16] past_k, float16[B,2,P,16] past_v, int32[B] last,
    int32 total) => (float16[B,S,64] y, float16[B,2,L,16] present_k, float16[B,2,L,16] present_v) {
    y, present_k, present_v = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2>(
        q, k, k, past_k, past_v, last, total) }""",
    opset=21,
)
CACHE_UPDATE = _model(
    """(float[1,2,16,8] past, float[1,2,1,8] x, int64[1] at) => (float[1,2,16,8] y) {
    row = Neg(x) y = TensorScatter<axis=2>(past, row, at) }""",
    opset=24,
)
JOINED = _model("(float[N] a, float[M] b) => (float[K] y, float[M] z) { y = Concat<axis=0>(a, b) z = Neg(b) }")
SIZED_BY_INPUT = _model(
    "(float[1] x, int64[2] size) => (float[A,B] y, int64[2] twice) { y = Expand(x, size) twice = Add(size, size) }"
)
SIZED_BY_DATA = _model(
    "(float[N] x) => (float[K] y) { a = Abs(x) s = ReduceSum(a) n = Cast<to=7>(s) y = Slice(x, start, n) }",
    start=[0],
)
