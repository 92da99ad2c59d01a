"""Keeps on the host the arithmetic that turns a float input into a size.

TensorRT computes sizes before a run, from inputs that must be integers. It would refuse the whole path, and with it the
Resize or Reshape at its end. Cut off at its last cast, the path gives that node an integer input.
"""

from __future__ import annotations

import math

import onnx_ir as ir

from trt_ep.graph.nodes import reads
from trt_ep.graph.types import static_sizes

_LONGEST_SHAPE_TENSOR = 64
_REASON = "it computes a size from a float input, and TensorRT takes sizes only as integers"
# After these, TensorRT takes a size as one that the data decides, and has no need of the host.
_ONLY_IN_A_RUN = {"Softmax", "LogSoftmax", "Hardmax", "ArgMax", "ArgMin", "TopK", "CumSum"}
# The operands whose values decide the shape of a result.
_SIZING_OPERANDS = {
    **dict.fromkeys(("ConstantOfShape", "Loop"), slice(0, 1)),
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Pad", "TopK", "Split", "OneHot"), slice(1, 2)),
    "Range": slice(0, 3),
    "Slice": slice(1, 5),
    "Resize": slice(3, 4),
}


def keep_on_host(model: ir.Model) -> None:
    """Objects to each node on such a path that reads floats."""
    from_floats = {value for value in model.graph.inputs if _is_small(value) and _is_float(value)}
    if not from_floats:
        return
    before_the_run = {value for value in model.graph.inputs if _is_small(value)}
    for node in model.graph:
        read = [value for value in reads(node) if not value.is_initializer()]
        if node.op_type in ("Shape", "Size"):
            before_the_run.update(node.outputs)
        elif (
            node.op_type not in _ONLY_IN_A_RUN and before_the_run.issuperset(read) and all(map(_is_small, node.outputs))
        ):
            before_the_run.update(node.outputs)
            from_floats.update(() if from_floats.isdisjoint(read) else node.outputs)
    sizing = (node.inputs[_SIZING_OPERANDS.get(node.op_type, slice(0))] for node in model.graph.all_nodes())
    wanted = [value for values in sizing for value in values if value and not _is_float(value)]
    while wanted:
        if (value := wanted.pop()) in from_floats and (producer := value.producer()):
            from_floats.remove(value)
            wanted += (read := reads(producer))
            if any(map(_is_float, read)):
                producer.meta.setdefault("objection", _REASON)


def _is_small(value: ir.Value) -> bool:
    sizes = static_sizes(value)
    return sizes is not None and None not in sizes and math.prod(size or 0 for size in sizes) <= _LONGEST_SHAPE_TENSOR


def _is_float(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()
