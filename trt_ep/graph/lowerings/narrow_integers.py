"""Integers of 8 and 16 bits are carried as int32 inside an engine, and wrapped wherever a result can leave their range.

TensorRT has no 16-bit integers, takes uint8 only at an engine's edge, and allows int8 constants only as quantized
weights. Each result is cast back to its own type. Its readers look through that cast, which stays only at the edge.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from trt_ep.graph.context import Fact, MetaView, ModelContext
from trt_ep.graph.nodes import attribute, is_quantizer
from trt_ep.graph.rewrite import OPSET, Results, Rules, Unsupported, Writer

_INT32 = ir.DataType.INT32
_FLOAT = ir.DataType.FLOAT
_BOOL = ir.DataType.BOOL
_NARROW = (ir.DataType.UINT8, ir.DataType.INT8, ir.DataType.UINT16, ir.DataType.INT16)
_STAYING_IN_RANGE = (
    *("Identity", "Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Concat", "Split", "Slice", "Expand"),
    *("Tile", "Pad", "Where", "Trilu", "DepthToSpace", "SpaceToDepth", "ReverseSequence", "OneHot", "Scatter"),
    *("Gather", "GatherElements", "GatherND", "Min", "Max", "Clip", "Relu", "Sign", "Mod", "ArgMax", "ArgMin", "TopK"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
)
_WRAPPING = ("Add", "Sub", "Mul", "Div", "Neg", "Abs", "ScatterElements", "ScatterND")

rules = Rules()


class _NarrowContext(MetaView):
    wide = Fact[ir.Value | None](None)
    """The same numbers in int32, if a rule has already computed them."""


@rules.on(*_STAYING_IN_RANGE, *_WRAPPING)
def _in_int32(op: Writer, node: ir.Node) -> Results:
    if not (dtype := _narrow_type(op, *node.inputs)):
        return None
    results = _again(
        op, node, [_widened(op, value) if value and value.dtype in _NARROW else value for value in node.inputs]
    )
    if node.op_type in _WRAPPING:
        results = [_wrapped(op, results[0], dtype)]
    return [
        _narrowed(op, new, dtype) if old.dtype == dtype else new for old, new in zip(node.outputs, results, strict=True)
    ]


@rules.on("ReduceMax", "ReduceMin")
def _reduce(op: Writer, node: ir.Node) -> Results:
    """Reduces in int32. Over no elements, the result is the end of the narrow type's own range."""
    x, *rest = node.inputs
    if x is None or not (dtype := _BOOL if x.dtype == _BOOL else _narrow_type(op, x)):
        return None
    (result,) = _again(op, node, [_widened(op, x), *rest])
    low, high = (0, 1) if dtype == _BOOL else (dtype.min, dtype.max)
    return _narrowed(op, op.Max(result, low) if node.op_type == "ReduceMax" else op.Min(result, high), dtype)


@rules.on("MaxPool", "Resize", "Upsample")
def _in_float(op: Writer, node: ir.Node) -> Results:
    """Computes in float32, which is exact since these operators only pick elements.

    TensorRT has them only for floats.
    """
    x, *rest = node.inputs
    if x is None or not (dtype := _narrow_type(op, x)):
        return None
    if attribute(node, "mode", "nearest") != "nearest":
        raise Unsupported("interpolated integers would be rounded differently; cast the image to float before it")
    result, *others = _again(op, node, [op.Cast(_widened(op, x), to=_FLOAT), *rest])
    return [_narrowed(op, op.Cast(result, to=_INT32), dtype), *others]


@rules.on("Cast", "CastLike")
def _cast(op: Writer, node: ir.Node) -> Results:
    x = node.inputs[0]
    (result,) = node.outputs
    if x is None or not x.dtype or not (to := result.dtype) or not _narrow_type(op, *node.inputs, result):
        return None
    enters = x.is_graph_input() and x.graph is node.graph and to not in _NARROW
    leaves = not result.uses() and x.dtype.is_floating_point()
    if node.op_type == "Cast" and (enters or leaves):
        return None
    wide = _widened(op, x) if x.dtype in _NARROW else x
    if to not in _NARROW:
        return op.cast(wide, to)
    wide = wide if wide.dtype == ir.DataType.INT64 else op.cast(wide, _INT32)
    fits = x.dtype == _BOOL or (x.dtype in _NARROW and to.min <= x.dtype.min and x.dtype.max <= to.max)
    return _narrowed(op, wide if fits else op.cast(_wrapped(op, wide, to), _INT32), to)


@rules.on("Shape", "Size")
def _measure(op: Writer, node: ir.Node) -> Results:
    (x,) = node.inputs
    wide = _NarrowContext(x).wide if x else None
    return _again(op, node, [wide]) if wide else None


@rules.on("ConstantOfShape")
def _fill(op: Writer, node: ir.Node) -> Results:
    if not (dtype := _narrow_type(op, *node.outputs)):
        return None
    value = ir.Tensor(attribute(node, "value").numpy().astype(np.int32))
    return _narrowed(op, op.ConstantOfShape(*node.inputs, value=value), dtype)


@rules.on("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot")
def _bitwise(op: Writer, node: ir.Node) -> Results:
    """Computes And bit by bit along a new axis, and the other operators from it. TensorRT has no bitwise operators."""
    if not (dtype := _narrow_type(op, *node.inputs)):
        return None
    wide = [_widened(op, value) for value in node.inputs if value]
    if node.op_type == "BitwiseNot":
        return _narrowed(op, op.Sub(dtype.min + dtype.max, wide[0]), dtype)
    places = 1 << np.arange(dtype.bitwidth)
    unsigned = [op.Mod(value, 1 << dtype.bitwidth) for value in wide]
    bits = [op.Mod(op.Div(op.Unsqueeze(value, [-1]), places), 2) for value in unsigned]
    result = op.ReduceSum(op.Mul(op.Mul(*bits), places), [-1], keepdims=0)
    if node.op_type != "BitwiseAnd":
        result = op.Sub(op.Add(*unsigned), op.Mul(result, 1 if node.op_type == "BitwiseOr" else 2))
    return _narrowed(op, _wrapped(op, result, dtype), dtype)


@rules.on("BitShift")
def _shift(op: Writer, node: ir.Node) -> Results:
    if not (dtype := _narrow_type(op, *node.inputs)) or dtype.is_signed():
        return None
    x, places = (_widened(op, value) for value in node.inputs if value)
    factor = op.Gather(op.constant(1 << np.arange(dtype.bitwidth + 1), _INT32), op.Min(places, dtype.bitwidth))
    if attribute(node, "direction") == "RIGHT":
        return _narrowed(op, op.Div(x, factor), dtype)
    return _narrowed(op, op.Mul(op.Mod(x, op.Div(1 << dtype.bitwidth, factor)), factor), dtype)


def _narrow_type(op: Writer, *values: ir.Value | None) -> ir.DataType | None:
    """Returns the narrow type to widen, if any. In a quantized graph int8 stays, since it selects int8 kernels."""
    dtype = next((v.dtype for v in values if v and isinstance(v.type, ir.TensorType) and v.dtype in _NARROW), None)
    if dtype == ir.DataType.INT8:
        context = ModelContext(op.model)
        if context.has_quantizers is None:
            context.has_quantizers = any(map(is_quantizer, op.model.graph.all_nodes()))
        if context.has_quantizers:
            return None
    return dtype


def _again(op: Writer, node: ir.Node, inputs: Sequence[object]) -> list[ir.Value]:
    return list(op.node(node.op_type, inputs, dict(node.attributes), len(node.outputs), node.version or OPSET).outputs)


def _widened(op: Writer, value: ir.Value) -> ir.Value:
    if wide := _NarrowContext(value).wide:
        return wide
    if (tensor := value.const_value) is not None:
        return op.lazy(lambda: ir.Tensor(tensor.numpy().astype(np.int32)), _INT32, tensor.shape.numpy())
    first = len(op.nodes)
    graph = op.model.graph
    wide = op.Cast(_by_way_of_float(op, value, value.dtype), to=_INT32)
    if value in graph.inputs:  # An input is cast once, at the edge, since not even a branch may capture uint8.
        graph.insert_before(graph[0], op.nodes[first:])
        del op.nodes[first:]
        _NarrowContext(value).wide = wide
    return wide


def _narrowed(op: Writer, wide: ir.Value, dtype: ir.DataType) -> ir.Value:
    """Casts to `dtype` a value that is within its range, and remembers the value for later rules."""
    result = op.Cast(_by_way_of_float(op, wide, dtype), to=dtype)
    _NarrowContext(result).wide = wide
    return result


def _by_way_of_float(op: Writer, value: ir.Value, dtype: ir.DataType | None) -> ir.Value:
    """Casts to float32 first if `dtype` is uint8, which TensorRT casts only to and from floats."""
    return op.Cast(value, to=_FLOAT) if dtype == ir.DataType.UINT8 else value


def _wrapped(op: Writer, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    if not dtype.is_signed():
        return op.Mod(value, 1 << dtype.bitwidth)
    return op.Add(op.Mod(op.Sub(value, dtype.min), 1 << dtype.bitwidth), dtype.min)
