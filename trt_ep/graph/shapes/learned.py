"""Ranks that inference cannot find, and sizes that it gets wrong, as a run of the model shows them.

Neither is trusted: every run checks the shapes that enter an engine, and the fallback answers one that differs.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import onnx_ir as ir

from trt_ep.graph.nodes import op_of, reads
from trt_ep.graph.types import static_sizes
from trt_ep.spec.partitioning import Constraints
from trt_ep.spec.profiles import Shape

_VARYING = ("Squeeze", "If", "Loop")  # The sizes or the data of a run may decide the ranks of their results.


def learn(graph: ir.Graph, shapes: Mapping[str, Shape], constraints: Constraints) -> None:
    """Adds to the constraints what a run's shapes tell beyond the graph's own.

    A rank is only ever raised. A Squeeze drops a free axis in just those runs where it is 1, so its highest rank is its
    usual one.
    """
    for value in _values(graph):
        name = value.name or ""
        if name not in shapes:
            continue
        seen = shapes[name]
        sizes = static_sizes(value)
        if sizes is None or len(sizes) < len(seen):
            constraints.ranks[name] = len(seen)
        elif len(sizes) == len(seen):
            wrong = {axis for axis, size in enumerate(sizes) if size not in (None, seen[axis])}
            if wrong:
                constraints.free_axes[name] = tuple(sorted(wrong.union(constraints.free_axes.get(name, ()))))


def with_varying_rank(graph: ir.Graph) -> set[str]:
    """Returns the names of the values of unknown rank that may have another rank in each run."""
    varying = {value for value in graph.inputs if value.shape is None}
    for node in graph:
        if op_of(node) in _VARYING or not varying.isdisjoint(reads(node)):
            varying.update(value for value in node.outputs if value.shape is None and _is_tensor(value))
    return {value.name or "" for value in varying}


def apply_learned(graph: ir.Graph, constraints: Constraints) -> None:
    """Gives values the ranks that have been learned, and frees the sizes that have been wrong."""
    for value in _values(graph):
        rank = constraints.ranks.get(value.name or "")
        if rank is not None and (value.shape is None or len(value.shape) != rank):
            value.shape = ir.Shape([None] * rank)
        free = constraints.free_axes.get(value.name or "")
        if free and value.shape is not None:
            value.shape = ir.Shape([None if axis in free else size for axis, size in enumerate(value.shape)])


def _is_tensor(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType)


def _values(graph: ir.Graph) -> Iterator[ir.Value]:
    yield from graph.inputs
    for node in graph:
        yield from node.outputs
