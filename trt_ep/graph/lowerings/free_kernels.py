"""Lowers a Conv whose kernel has free sizes, as a tracker's template has. TensorRT needs them when it builds.

The rule waits until TensorRT has refused the node, since its parser finds some sizes that ONNX's inference does not.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from trt_ep.graph.context import NodeContext
from trt_ep.graph.lowerings.heads import fixed_size, size_of
from trt_ep.graph.lowerings.single_precision import widened
from trt_ep.graph.nodes import attribute, operands, walk
from trt_ep.graph.rewrite import Results, Rules, Writer
from trt_ep.graph.types import element_count, static_sizes

_IN_A_LOOP = "computed one tap at a time, since its kernel's size is free; fixing that size in the model is faster"

rules = Rules()


@rules.on("Conv", "ConvTranspose")
def _free_kernel(op: Writer, node: ir.Node) -> Results:
    x, weight, bias = operands(node, 3)
    if x is None or weight is None or weight.shape is None or element_count(weight) is not None:
        return None
    if not NodeContext(node).levels_to_expand:
        return None
    sizes = _stated_sizes(node, x, weight)
    if None not in sizes:
        result = op.node(node.op_type, [x, op.Reshape(weight, sizes), bias], dict(node.attributes)).outputs[0]
    elif node.op_type == "Conv":
        result = _tap_by_tap(op, node, x, weight, bias)
        op.notes.append(_IN_A_LOOP)
    else:
        return None
    for written in (inner for outer in op.nodes for inner in walk(outer)):
        NodeContext(written).expansion_level = 1
    return result


def _stated_sizes(node: ir.Node, x: ir.Value, weight: ir.Value) -> list[int | None]:
    """Returns the kernel's sizes, with those that the node's attributes or its input's channels settle."""
    sizes = static_sizes(weight) or []
    sizes[2:] = attribute(node, "kernel_shape", sizes[2:])
    channels = fixed_size(x, 1)
    if channels and node.op_type == "Conv":
        sizes[1] = channels // attribute(node, "group", 1)
    elif channels:
        sizes[0] = channels
    return sizes


def _tap_by_tap(op: Writer, node: ir.Node, x: ir.Value, weight: ir.Value, bias: ir.Value | None) -> ir.Value:
    """Adds up one product for each tap, in a loop. Its time and memory are in proportion to the convolution's."""
    count = len(weight.shape or ()) - 2
    groups = attribute(node, "group", 1)
    strides = attribute(node, "strides", [1] * count)
    dilations = attribute(node, "dilations", [1] * count)
    kernel = op.Shape(weight, start=2)
    reach = op.Mul(op.Sub(kernel, 1), dilations)
    padded = _padded(op, node, x, reach, strides)
    padded_sizes = op.Shape(padded, start=2)
    slack = op.Sub(op.Sub(padded_sizes, reach), 1)
    # A kernel that does not fit gets a size of -2 or less, which TensorRT refuses. The result would otherwise be empty.
    result_sizes = op.Add(op.Min(op.Div(slack, strides), op.Mul(slack, 3)), 1)
    windows = _flat_positions(op, result_sizes, strides, padded_sizes)
    taps = _flat_positions(op, kernel, dilations, padded_sizes)

    batch = size_of(op, x, 0)
    filters = size_of(op, weight, 0)
    filters_each = op.Div(filters, groups)
    channels_each = size_of(op, weight, 1)
    area = op.ReduceProd(padded_sizes)
    planes = op.Reshape(padded, op.Concat(batch, [groups], channels_each, area, axis=0), allowzero=1)
    matrices = op.Reshape(weight, op.Concat([groups], filters_each, channels_each, op.Shape(taps), axis=0), allowzero=1)
    planes = widened(op, planes)
    matrices = widened(op, matrices)
    is_depthwise = fixed_size(weight, 1) == 1

    def add_tap(inside: Writer, trip: ir.Value, total: ir.Value) -> list[ir.Value]:
        shifted = inside.Gather(planes, inside.Add(windows, inside.Gather(taps, trip)), axis=3)
        multiply = inside.Mul if is_depthwise else inside.MatMul
        return [inside.Add(total, multiply(inside.Gather(matrices, trip, axis=3), shifted))]

    zeros = op.Expand(op.constant(0, planes.dtype), op.Concat(batch, [groups], filters_each, op.Shape(windows), axis=0))
    (total,) = op.loop(op.Size(taps), None, [zeros], add_tap)
    result = op.Reshape(total, op.Concat(batch, filters, result_sizes, axis=0), allowzero=1)
    if bias is not None:
        result = op.Add(result, op.Unsqueeze(widened(op, bias), list(range(1, count + 1))))
    return op.cast(result, x.dtype)


def _padded(op: Writer, node: ir.Node, x: ir.Value, reach: ir.Value, strides: Sequence[int]) -> ir.Value:
    count = len(strides)
    auto_pad = attribute(node, "auto_pad", "NOTSET")
    if not auto_pad.startswith("SAME"):
        pads = attribute(node, "pads", ())
        return op.Pad(x, [0, 0, *pads[:count], 0, 0, *pads[count:]]) if any(pads) else x
    last = op.Sub(op.Shape(x, start=2), 1)
    total = op.Max(op.Sub(op.Add(op.Mul(op.Div(last, strides), strides), reach), last), 0)
    start = op.Div(total if auto_pad == "SAME_UPPER" else op.Add(total, 1), 2)
    return op.Pad(x, op.Concat([0, 0], start, [0, 0], op.Sub(total, start), axis=0))


def _flat_positions(op: Writer, counts: ir.Value, steps: Sequence[int], sizes: ir.Value) -> ir.Value:
    """Returns where the points of a grid lie in a flattened array of these sizes, as a vector."""
    positions = op.constant([0])
    for axis, step in enumerate(steps):
        along_axis = op.Mul(op.Range(0, op.Gather(counts, axis), 1), step)
        earlier = op.Unsqueeze(op.Mul(positions, op.Gather(sizes, axis)), [1])
        positions = op.Reshape(op.Add(earlier, along_axis), [-1])
    return positions
