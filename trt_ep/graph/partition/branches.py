"""Finds the Ifs that are better decided on the host, with each branch partitioned by itself.

Inside one engine, both branches must accept the shapes of every run. They cannot in a decoder whose first step and
later steps were merged under one If.
"""

from __future__ import annotations

import onnx_ir as ir

from trt_ep.graph.nodes import bodies, op_of, reads
from trt_ep.graph.types import element_count

_MAX_INPUT_ELEMENTS = 64


def is_decided_on_host(node: ir.Node) -> bool:
    """Returns whether the node is an If whose condition follows from shapes and from a few input values alone."""
    if op_of(node) != "If" or not node.inputs or node.inputs[0] is None or node.inputs[0].is_initializer():
        return False
    pending = [node.inputs[0]]
    seen = set()
    while pending:
        value = pending.pop()
        producer = value.producer()
        if producer is None and not value.is_initializer():
            count = element_count(value)
            if count is None or count > _MAX_INPUT_ELEMENTS:
                return False
        elif producer is not None and producer not in seen and op_of(producer) not in ("Shape", "Size"):
            seen.add(producer)
            pending += reads(producer)
    return True


def branches_need_other_shapes(node: ir.Node) -> bool:
    """Returns whether one branch of an If reads a tensor of free shape that the other does not."""
    captured = reads(node)[1:]
    free = {value for value in captured if element_count(value) is None}
    first, second = (free.intersection(value for inner in body for value in reads(inner)) for body in bodies(node))
    return first != second
