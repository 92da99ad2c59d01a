"""Keeps on the host the arithmetic that turns a float input into a size.

TensorRT computes sizes before a run, from inputs that must be integers. It would refuse the whole path, and with it the
Resize or Reshape at its end. If the path runs on the fallback up to its last cast, that node gets an integer input.
"""

from __future__ import annotations

import onnx_ir as ir

from trt_ep.graph.context import NodeContext
from trt_ep.graph.nodes import all_nodes, reads
from trt_ep.graph.types import element_count

_LONGEST_SHAPE_TENSOR = 64
_REASON = "it computes a size from a float input, and TensorRT takes sizes only as integers"
# TensorRT treats a size that passes through one of these as data-dependent, and computes it during the run.
_ONLY_IN_A_RUN = {"Softmax", "LogSoftmax", "Hardmax", "ArgMax", "ArgMin", "TopK", "CumSum"}
# These are the operands whose values decide the shape of a result.
_SIZING_OPERANDS = {
    **dict.fromkeys(("ConstantOfShape", "Loop"), slice(0, 1)),
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Pad", "TopK", "Split", "OneHot"), slice(1, 2)),
    "Range": slice(0, 3),
    "Slice": slice(1, 5),
    "Resize": slice(3, 4),
}


def keep_on_host(model: ir.Model) -> None:
    """Marks as unsupported each node that reads floats on a path from a float input to a size."""
    from_floats = _computed_early_from_floats(model.graph)
    if not from_floats:
        return
    pending: list[ir.Value] = []
    for node in all_nodes(model.graph):
        sizing = node.inputs[_SIZING_OPERANDS.get(node.op_type, slice(0))]
        pending += [value for value in sizing if value and not _is_float(value)]
    while pending:
        value = pending.pop()
        producer = value.producer()
        if value not in from_floats or producer is None:
            continue
        from_floats.remove(value)
        pending += reads(producer)
        if any(map(_is_float, reads(producer))):
            context = NodeContext(producer)
            context.unsupported_reason = context.unsupported_reason or _REASON


def _computed_early_from_floats(graph: ir.Graph) -> set[ir.Value]:
    """Returns the values that depend on a small float input, and that TensorRT would compute before a run."""
    early = set(filter(_is_small, graph.inputs))
    from_floats = set(filter(_is_float, early))
    if not from_floats:
        return from_floats
    for node in graph:
        read = [value for value in reads(node) if not value.is_initializer()]
        if node.op_type in ("Shape", "Size"):
            early.update(node.outputs)
        elif node.op_type not in _ONLY_IN_A_RUN and early.issuperset(read) and all(map(_is_small, node.outputs)):
            early.update(node.outputs)
            if not from_floats.isdisjoint(read):
                from_floats.update(node.outputs)
    return from_floats


def _is_small(value: ir.Value) -> bool:
    count = element_count(value)
    return count is not None and count <= _LONGEST_SHAPE_TENSOR


def _is_float(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()
