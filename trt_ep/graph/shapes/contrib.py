"""Infers types and shapes for ONNX Runtime's own operators, as far as the lowerings need them.

Only the ranks in a file can be trusted, and the libraries that know these operators misjudge the length of a KV cache.
The lowerings need head sizes, so the sizes that weights and attributes fix are worked out here. No rule guesses.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress

import onnx
import onnx_ir as ir

from trt_ep.graph.nodes import attribute, op_of, operands
from trt_ep.graph.types import declared_spec, spec_of
from trt_ep.spec.partitioning import Dim

_Dims = Sequence[Dim] | None
_Result = tuple[ir.DataType | None, _Dims]
_Rule = Callable[[ir.Node], Sequence[_Result]]

CONV_ATTRIBUTES = ("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides")
GEMM_ATTRIBUTES = ("alpha", "beta", "transA", "transB")
_RULES: dict[str, _Rule] = {}
_FLOAT = ir.DataType.FLOAT


def has_shape_rule(node: ir.Node) -> bool:
    """Returns whether `infer_contrib` knows the operator."""
    return op_of(node) in _RULES and not (op_of(node) == "LayerNormalization" and (node.version or 0) >= 17)


def infer_contrib(node: ir.Node) -> None:
    """Types the node's outputs, as far as its inputs tell."""
    with suppress(TypeError, ValueError, LookupError, ZeroDivisionError):  # Whoever runs a malformed node reports it.
        for value, (dtype, dims) in zip(node.outputs, _RULES[op_of(node)](node), strict=False):
            if value.name and dtype is not None:
                value.type = ir.TensorType(dtype)
                if dims is not None:
                    value.shape = ir.Shape(dims)


def matmul_axes(node: ir.Node, side: str, rank: int) -> list[int]:
    """Returns the order in which FusedMatMul reads the axes of its input "A" or "B"."""
    axes = list(range(rank))
    if rank > 2 and attribute(node, f"transBatch{side}"):
        axes = [*axes[1:-1], 0, axes[-1]]
    if attribute(node, f"trans{side}"):
        axes[-2:] = reversed(axes[-2:])
    return axes


def _on(*op_types: str, domain: str = "com.microsoft.") -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        _RULES.update({domain + op_type: rule for op_type in op_types})
        return rule

    return register


def _type(node: ir.Node, position: int = 0) -> ir.DataType | None:
    value = operands(node, position + 1)[position]
    return value.dtype if value else None


def _dims(node: ir.Node, position: int = 0) -> _Dims:
    value = operands(node, position + 1)[position]
    return spec_of(value).shape if value else None


def _dim(node: ir.Node, position: int, axis: int) -> Dim:
    dims = _dims(node, position)
    return dims[axis] if dims else None


def _ending_in(dims: _Dims, last: Dim) -> _Dims:
    return [*dims[:-1], last] if dims else None


def _widened_by(node: ir.Node, weight: int) -> _Dims:
    """Returns the first input's dimensions, with the last one taken from a weight if that has a fixed width."""
    width = _dim(node, weight, -1)
    return _ending_in(_dims(node), width) if isinstance(width, int) else _dims(node)


def _scaled(size: Dim, times: int = 1, over: int = 1) -> int | None:
    return size * times // over if isinstance(size, int) else None


def _as_standard(node: ir.Node, op_type: str, attributes: Sequence[str], *inputs: _Dims) -> _Dims:
    """Returns the shape that ONNX infers for a standard operator with these inputs and attributes of the node."""
    if None in inputs:
        return None
    types = {str(at): onnx.helper.make_tensor_type_proto(_FLOAT, dims) for at, dims in enumerate(inputs)}
    settings = {name: attribute(node, name) for name in attributes}
    standard = onnx.helper.make_node(op_type, list(types), ["result"], **settings)
    try:
        found = onnx.shape_inference.infer_node_outputs(onnx.defs.get_schema(op_type), standard, types)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return None
    return declared_spec(onnx.ValueInfoProto(type=found["result"])).shape


@_on("FusedConv")
def _convolution(node: ir.Node) -> list[_Result]:
    return [(_type(node), _as_standard(node, "Conv", CONV_ATTRIBUTES, _dims(node), _dims(node, 1)))]


@_on("NhwcConv")
def _channels_last_convolution(node: ir.Node) -> list[_Result]:
    inputs = (dims and [dims[0], dims[-1], *dims[1:-1]] for dims in (_dims(node), _dims(node, 1)))
    found = _as_standard(node, "Conv", CONV_ATTRIBUTES, *inputs)
    return [(_type(node), found and [found[0], *found[2:], found[1]])]


@_on("FusedGemm")
def _gemm(node: ir.Node) -> list[_Result]:
    return [(_type(node), _as_standard(node, "Gemm", GEMM_ATTRIBUTES, _dims(node), _dims(node, 1)))]


@_on("FusedMatMul", "TransposeMatMul", "GemmFastGelu")
def _matmul(node: ir.Node) -> list[_Result]:
    sides = (("A", _dims(node)), ("B", _dims(node, 1)))
    inputs = (dims and [dims[axis] for axis in matmul_axes(node, side, len(dims))] for side, dims in sides)
    return [(_type(node), _as_standard(node, "MatMul", (), *inputs))]


@_on("BiasSplitGelu")
def _halved(node: ir.Node) -> list[_Result]:
    return [(_type(node), _ending_in(_dims(node), _scaled(_dim(node, 1, 0), over=2)))]


@_on("Gelu", "QuickGelu", "RotaryEmbedding", "BiasSoftmax", "GroupNorm", "SkipGroupNorm")
def _same(node: ir.Node) -> list[_Result]:
    return [(_type(node), _dims(node))] * len(node.outputs)


@_on("BiasGelu", "FastGelu", "BiasAdd")
def _with_bias(node: ir.Node) -> list[_Result]:
    return [(_type(node), _widened_by(node, 1))]


@_on("SimplifiedLayerNormalization")
@_on("SimplifiedLayerNormalization", "LayerNormalization", domain="")
def _normalization(node: ir.Node) -> list[_Result]:
    """Covers LayerNormalization too, since ONNX Runtime's optimizer writes it into opsets that lack it."""
    dims = _dims(node)
    axis = attribute(node, "axis", -1)
    reduced = dims and [*dims[:axis], *[1] * len(dims[axis:])]
    statistic = (ir.DataType(attribute(node, "stash_type", _FLOAT)), reduced)
    return [(_type(node, 1), dims), statistic, statistic]


@_on("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
def _skip_normalization(node: ir.Node) -> list[_Result]:
    whole = (_type(node), _widened_by(node, 2))
    reduced = (_FLOAT, _ending_in(_dims(node), 1))
    return [whole, reduced, reduced, whole]


@_on("EmbedLayerNormalization", "QEmbedLayerNormalization")
def _embedding(node: ir.Node) -> list[_Result]:
    dtype = _type(node, 8 if node.op_type.startswith("Q") else 2)
    embedded = (dtype, [_dim(node, 0, 0), _dim(node, 0, 1), _dim(node, 2, 1)])
    return [embedded, (ir.DataType.INT32, [_dim(node, 0, 0)]), embedded]


@_on("Attention", "QAttention")
def _attention(node: ir.Node) -> list[_Result]:
    dtype = _type(node, 2 if node.op_type == "QAttention" else 0)
    heads = attribute(node, "num_heads")
    width = attribute(node, "qkv_hidden_sizes", [_scaled(_dim(node, 1, 1), over=3)])[-1]
    present = [2, _dim(node, 0, 0), heads, None, _scaled(width, over=heads)]
    return [(dtype, [_dim(node, 0, 0), _dim(node, 0, 1), width]), (dtype, present)]


@_on("MultiHeadAttention")
def _multi_head_attention(node: ir.Node) -> list[_Result]:
    heads = attribute(node, "num_heads")
    batch = _dim(node, 0, 0)
    length = _dim(node, 0, 1)

    def head_size(position: int) -> int | None:
        has_joined_heads = len(_dims(node, position) or ()) == 3
        return _scaled(_dim(node, position, -1), over=heads if has_joined_heads else 1)

    value_size = head_size(2 if operands(node, 3)[2] else 0)
    result = [batch, length, _scaled(value_size, heads)]
    keys = [batch, heads, None, head_size(0)]
    values = [batch, heads, None, value_size]
    scores = [batch, heads, length, None]
    return [(_type(node), dims) for dims in (result, keys, values, scores)]


@_on("GroupQueryAttention")
def _group_query_attention(node: ir.Node) -> list[_Result]:
    heads = attribute(node, "num_heads")
    kv_heads = attribute(node, "kv_num_heads")
    batch = _dim(node, 0, 0)
    length = _dim(node, 0, 1)
    is_packed = operands(node, 2)[1] is None  # The first input then holds the keys and values too.
    head_size = _scaled(_dim(node, 0, 2), over=heads + 2 * kv_heads if is_packed else heads)
    is_quantized = attribute(node, "k_quant_type", "NONE") != "NONE"
    cache = [batch, kv_heads, None, None if is_quantized else head_size]
    cache_types = [_type(node, position if operands(node, 5)[position] else 0) for position in (3, 4)]
    result = [batch, length, _scaled(head_size, heads)]
    scores = [batch, heads, length, None]
    return [(_type(node), result), (cache_types[0], cache), (cache_types[1], cache), (_type(node), scores)]


@_on("MatMulNBits")
def _quantized_product(node: ir.Node) -> list[_Result]:
    return [(_type(node), _ending_in(_dims(node), attribute(node, "N")))]


@_on("GatherBlockQuantized")
def _quantized_gather(node: ir.Node) -> list[_Result]:
    table = _dims(node)
    indices = _dims(node, 1)
    if table is None or indices is None:
        return [(_type(node, 2), None)]
    if _type(node) == ir.DataType.UINT8:
        table = [*table[:-1], _scaled(table[-1], 8, attribute(node, "bits", 4))]
    axis = attribute(node, "gather_axis", 0) % len(table)
    return [(_type(node, 2), [*table[:axis], *indices, *table[axis + 1 :]])]
