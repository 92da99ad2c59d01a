"""Which Ifs are better decided on the host, with each branch partitioned by itself.

Inside one engine, both branches must accept the shapes of every run. In a merged decoder they cannot.
"""

from __future__ import annotations

import math

import onnx_ir as ir

from trt_ep.graph.nodes import bodies, op_of, reads
from trt_ep.graph.types import static_sizes

_SMALL = 64


def is_decided_on_host(node: ir.Node) -> bool:
    """Whether it is an If whose condition follows from shapes and from a few input values alone."""
    if op_of(node) != "If" or not node.inputs or node.inputs[0] is None or node.inputs[0].is_initializer():
        return False
    wanted, seen = [node.inputs[0]], set()
    while wanted:
        value = wanted.pop()
        sizes, producer = static_sizes(value), value.producer()
        if producer is None and not value.is_initializer():
            if sizes is None or None in sizes or math.prod(size or 0 for size in sizes) > _SMALL:
                return False
        elif producer is not None and producer not in seen and op_of(producer) not in ("Shape", "Size"):
            seen.add(producer)
            wanted += reads(producer)
    return True


def branches_need_other_shapes(node: ir.Node) -> bool:
    """Whether one branch reads a tensor of free shape that the other does not."""
    free = {value for value in reads(node)[1:] if None in (static_sizes(value) or [None] * (value.shape is None))}
    first, second = (free.intersection(value for inner in body for value in reads(inner)) for body in bodies(node))
    return first != second
