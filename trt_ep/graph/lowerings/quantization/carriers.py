"""Ordinary operators that the quantizer leaves on integers, such as a Reshape between two quantized products."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from trt_ep.graph.lowerings.quantization import tensors
from trt_ep.graph.lowerings.quantization.tensors import FLOAT, INT8, Levels, recorded, rules
from trt_ep.graph.lowerings.signed_zeros import with_positive_zeros
from trt_ep.graph.lowerings.single_precision import in_fp32
from trt_ep.graph.nodes import attribute, constant, is_used, made_by, op_of
from trt_ep.graph.rewrite import OPSET, Results, Writer

# Each element of the result is one of the operands', so these commute with dequantizing.
SELECTING = {
    *("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Expand", "Tile", "Concat", "Split"),
    *("Slice", "Gather", "GatherElements", "GatherND", "DepthToSpace", "SpaceToDepth", "Where"),
    *("MaxPool", "Max", "Min", "ReduceMax", "ReduceMin"),
}
_CARRYING = SELECTING | {"Pad", "Resize", "Relu", "Clip"}
_QUANTIZED_READERS = ("QLinear", "QGemm", "DequantizeLinear", "MatMulInteger", "ConvInteger")
_WIDE = (FLOAT, ir.DataType.FLOAT16, ir.DataType.INT32, ir.DataType.INT64)


@rules.on(*_CARRYING)
def _carry(op: Writer, node: ir.Node) -> Results:
    dtype = node.outputs[0].dtype
    if dtype is None or not dtype.is_integer() or dtype.bitwidth > 16 or attribute(node, "antialias"):
        return None
    data = [value for value in node.inputs if value is not None and value.dtype == dtype]
    if not (any(map(recorded, data)) or _is_read_as_quantized(node)):
        return None
    if node.op_type == "MaxPool" and any(map(is_used, node.outputs[1:])):
        return None
    interpolates = node.op_type == "Resize" and attribute(node, "mode", "nearest") != "nearest"
    crops = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    selects = node.op_type in SELECTING or (node.op_type == "Resize" and not interpolates and not crops)
    if selects and (scale := _common_scale(data)):  # As the QDQ format has it, which TensorRT keeps in int8.
        results = _again(op, node, {value: op.DequantizeLinear(tensors.to_int8(op, value), scale) for value in data})
        return [tensors.from_int8(op, op.QuantizeLinear(each, scale, output_dtype=INT8), dtype) for each in results]
    zero = tensors.levels_of(op, data[0]).zero if selects else 0
    results = _again(op, node, {value: tensors.less(op, value, zero) for value in data})
    if interpolates:  # ONNX Runtime drops the fraction.
        results = [op.Cast(op.Cast(results[0], to=ir.DataType.INT32), to=FLOAT)]
    return [tensors.as_integers(op, Levels(each, zero), dtype) for each in results]


@rules.on("Shape", "Size", "ArgMax", "ArgMin")
def _measure(op: Writer, node: ir.Node) -> Results:
    (x,) = node.inputs
    return _again(op, node, {x: known.floats}) if x is not None and (known := recorded(x)) else None


@rules.on("Cast")
def _widen(op: Writer, node: ir.Node) -> Results:
    (x,) = node.inputs
    to = attribute(node, "to")
    if x is None or not recorded(x) or to not in _WIDE:
        return None
    floats = tensors.less(op, x)
    if (
        ir.DataType(to).is_floating_point() and x.dtype != ir.DataType.INT32
    ):  # Sums start from 0.0, and need no mending.
        floats = with_positive_zeros(op, floats)
    return op.cast(floats, ir.DataType(to))


def _again(op: Writer, node: ir.Node, floats: dict[ir.Value, ir.Value]) -> Sequence[ir.Value]:
    """Writes the node again, on floats in place of integers."""
    inputs = [value and floats.get(value, value) for value in node.inputs]
    attributes = {name: each.value for name, each in node.attributes.items()}
    count = 1 if node.op_type == "MaxPool" else len(node.outputs)
    results = op.node(node.op_type, inputs, attributes, count, node.version or OPSET).outputs
    in_fp32(results[0])
    return results


def _is_read_as_quantized(node: ir.Node) -> bool:
    readers = (reader for value in node.outputs for reader in value.consumers())
    return any(
        reader.op_type.startswith(_QUANTIZED_READERS) or (op_of(reader) in _CARRYING and _is_read_as_quantized(reader))
        for reader in readers
    )


def _common_scale(data: list[ir.Value]) -> ir.Value | None:
    """Returns the one scalar by which real QuantizeLinear nodes have made all of these."""
    signed = (known.signed if (known := recorded(value)) else value for value in data)
    scales = [source.inputs[1] if (source := made_by(value, "QuantizeLinear")) else None for value in signed]
    numbers = {None if each is None or each.size != 1 else each.item() for each in map(constant, scales)}
    return scales[0] if len(numbers) == 1 and None not in numbers else None
