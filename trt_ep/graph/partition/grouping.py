"""Sorts nodes into as few partitions as their order allows."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping
from typing import NamedTuple

import onnx_ir as ir

from trt_ep.graph.known_bugs import why_cannot_cross
from trt_ep.graph.partition.prepared import Nodes, Prepared

Reasons = dict[ir.Node, str]
"""The nodes that run on the fallback, each with the reason."""


class Group(NamedTuple):
    """The nodes of one partition."""

    on_tensorrt: bool
    nodes: Nodes


def group_nodes(
    prepared: Prepared, rejected: Reasons, cuts: Collection[tuple[str, str, str]]
) -> tuple[list[Group], Reasons]:
    """Returns the groups in run order, and the reason for each node on the fallback.

    Besides the `rejected` nodes, the fallback gets those whose tensors could not enter or leave their engine.
    """
    reasons = dict(rejected)
    while True:
        _follow_rejections(prepared, reasons)
        groups: list[Group] = []
        for nodes in prepared.branches():
            arrangements = [_stages(prepared, nodes, reasons, last_on_tensorrt) for last_on_tensorrt in (True, False)]
            stages = min(arrangements, key=_engine_count)
            groups += (part for stage in stages for part in _split(stage, cuts))
        engines = (group for group in groups if group.on_tensorrt)
        blocked = {node: why for group in engines for node, why in bad_crossings(prepared, group.nodes).items()}
        if not blocked:
            return groups, reasons
        reasons |= blocked


def _engine_count(groups: list[Group]) -> int:
    return sum(group.on_tensorrt for group in groups)


def bad_crossings(prepared: Prepared, nodes: Nodes) -> Reasons:
    """Returns the nodes that would take in, or give out, a tensor that cannot cross an engine's edge."""
    inputs, outputs = prepared.boundary(nodes)
    entering = {value: why for value in inputs if (why := why_cannot_cross(value, entering=True))}
    leaving = {value: why for value in outputs if (why := why_cannot_cross(value, entering=False))}
    found = {node: entering[value] for node in nodes for value in prepared.reads[node] if value in entering}
    return found | {node: leaving[value] for node in nodes for value in node.outputs if value in leaving}


def narrowest_cut(prepared: Prepared, nodes: Nodes) -> int:
    """Returns a position in the middle half of `nodes` that the fewest tensors cross."""
    position = {node: at for at, node in enumerate(nodes)}
    change = [0] * (len(nodes) + 1)  # This holds how the width of a cut changes from one position to the next.
    prohibitive = len(nodes) ** 2
    for at, node in enumerate(nodes):
        for value in node.outputs:
            last_read = max((position.get(reader, at) for reader in prepared.readers.get(value, ())), default=at)
            width = prohibitive if why_cannot_cross(value, entering=True) else 1
            change[at + 1] += width
            change[last_read + 1] -= width
    crossing = list(itertools.accumulate(change))
    margin = max(1, len(nodes) // 4)
    return min(range(margin, len(nodes) - margin + 1), key=lambda at: (crossing[at], abs(2 * at - len(nodes))))


def _follow_rejections(prepared: Prepared, reasons: Reasons) -> None:
    """Adds to `reasons` the nodes that must follow a rejected node to the fallback.

    It sweeps once forward and once backward. Regrouping after each node would take quadratic time on a long chain.
    """
    from_constants: set[ir.Value] = set()
    for node in prepared.nodes:
        if node.inputs and from_constants.issuperset(prepared.reads[node]):
            from_constants.update(node.outputs)
        for value in prepared.reads[node]:
            outside = value.producer() is None or value.producer() in reasons
            if outside and node not in reasons and (why := why_cannot_cross(value, entering=True)):
                reasons[node] = why
    for node in reversed(prepared.nodes):
        for value in node.outputs:
            readers = prepared.readers.get(value)
            if value in from_constants and readers and all(reader in reasons for reader in readers):
                reasons.setdefault(node, "it only prepares weights for nodes on the fallback")


def _stages(prepared: Prepared, nodes: Nodes, reasons: Mapping[ir.Node, str], last_on_tensorrt: bool) -> list[Group]:
    """Sorts nodes into stages that alternate between TensorRT and the fallback, and returns them in run order.

    Each node runs as late as it can, so that few tensors cross a cut. Stages are numbered from the last, which is 0.
    """
    if not reasons:
        return [Group(True, nodes)]

    def is_engine(stage: int) -> bool:
        return (stage % 2 == 0) == last_on_tensorrt

    stage_of: dict[ir.Node, int] = {}
    for node in reversed(nodes):
        stage = 0
        for value in node.outputs:
            for reader in prepared.readers.get(value, ()):
                stage = max(stage, stage_of.get(reader, 0))
        if is_engine(stage) == (node in reasons):  # That stage has the wrong backend, so the node runs one earlier.
            stage += 1
        stage_of[node] = stage

    members: dict[int, list[ir.Node]] = {}
    for node in nodes:
        # A node that reads what cannot cross a cut, such as a sequence, moves up to its producer's engine if it can.
        sources = {value: stage_of[maker] for value in prepared.reads[node] if (maker := value.producer()) in stage_of}
        earliest = min(sources.values(), default=0)
        may_move = node not in reasons and is_engine(earliest) and earliest > stage_of[node]
        made_there = (value for value, stage in sources.items() if stage == earliest)
        if may_move and any(why_cannot_cross(value, entering=True) for value in made_there):
            stage_of[node] = earliest
        members.setdefault(stage_of[node], []).append(node)
    return [Group(each[0] not in reasons, tuple(each)) for _, each in sorted(members.items(), reverse=True)]


def _split(group: Group, cuts: Collection[tuple[str, str, str]]) -> list[Group]:
    """Splits an engine's group at each cut. A cut names the node before it, the node after it, and its reason."""
    if not group.on_tensorrt or not cuts:
        return [group]
    inside = {node.name for node in group.nodes}
    starts = {after for before, after, _ in cuts if before in inside and after in inside}
    edges = [0, *(at for at, node in enumerate(group.nodes) if at and node.name in starts), len(group.nodes)]
    return [Group(True, group.nodes[start:end]) for start, end in itertools.pairwise(edges)]
