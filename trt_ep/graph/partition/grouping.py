"""Sorts nodes into as few partitions as their order allows."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping
from typing import NamedTuple

import onnx_ir as ir

from trt_ep.graph.known_bugs import crossing_objection
from trt_ep.graph.partition.prepared import Nodes, Prepared

Reasons = dict[ir.Node, str]


class Group(NamedTuple):
    """The nodes of one partition."""

    on_tensorrt: bool
    nodes: Nodes


def group_nodes(
    prepared: Prepared, rejected: Reasons, cuts: Collection[tuple[str, str, str]]
) -> tuple[list[Group], Reasons]:
    """Groups in run order, and the reason for each node on the fallback: `rejected`, and what follows from it."""
    reasons = dict(rejected)
    while True:
        _follow_rejections(prepared, reasons)
        groups: list[Group] = []
        for _, branch in itertools.groupby(prepared.nodes, prepared.guards.__getitem__):
            nodes = tuple(branch)
            arrangements = [_stages(prepared, nodes, reasons, last_on_tensorrt) for last_on_tensorrt in (True, False)]
            stages = min(arrangements, key=lambda groups: sum(group.on_tensorrt for group in groups))
            groups += (part for stage in stages for part in _split(stage, cuts))
        engines = (group for group in groups if group.on_tensorrt)
        blocked = {node: why for group in engines for node, why in bad_crossings(prepared, group.nodes).items()}
        if not blocked:
            return groups, reasons
        reasons |= blocked


def bad_crossings(prepared: Prepared, nodes: Nodes) -> Reasons:
    """The nodes that would take in, or give out, a tensor that cannot cross an engine's edge."""
    inputs, outputs = prepared.boundary(nodes)
    entering = {value: why for value in inputs if (why := crossing_objection(value, entering=True))}
    leaving = {value: why for value in outputs if (why := crossing_objection(value, entering=False))}
    found = {node: entering[value] for node in nodes for value in prepared.reads[node] if value in entering}
    return found | {node: leaving[value] for node in nodes for value in node.outputs if value in leaving}


def narrowest_cut(prepared: Prepared, nodes: Nodes) -> int:
    """A position near the middle of `nodes` that few tensors cross, and none that cannot."""
    position = {node: at for at, node in enumerate(nodes)}
    change = [0] * (len(nodes) + 1)
    for at, node in enumerate(nodes):
        for value in node.outputs:
            last_read = max((position.get(reader, at) for reader in prepared.readers.get(value, ())), default=at)
            width = len(nodes) ** 2 if crossing_objection(value, entering=True) else 1
            change[at + 1] += width
            change[last_read + 1] -= width
    crossing, margin = list(itertools.accumulate(change)), max(1, len(nodes) // 4)
    return min(range(margin, len(nodes) - margin + 1), key=lambda at: (crossing[at], abs(2 * at - len(nodes))))


def _follow_rejections(prepared: Prepared, reasons: Reasons) -> None:
    """One sweep each way, where finding a long chain of these a round at a time would take quadratic time."""
    from_constants: set[ir.Value] = set()
    for node in prepared.nodes:
        if node.inputs and from_constants.issuperset(prepared.reads[node]):
            from_constants.update(node.outputs)
        for value in prepared.reads[node]:
            outside = value.producer() is None or value.producer() in reasons
            if outside and node not in reasons and (why := crossing_objection(value, entering=True)):
                reasons[node] = why
    for node in reversed(prepared.nodes):
        for value in node.outputs:
            readers = prepared.readers.get(value)
            if value in from_constants and readers and all(reader in reasons for reader in readers):
                reasons.setdefault(node, "it only prepares weights for nodes on the fallback")


def _stages(prepared: Prepared, nodes: Nodes, reasons: Mapping[ir.Node, str], last_on_tensorrt: bool) -> list[Group]:
    """Stages alternate between the backends. Each node runs as late as it can, which keeps cuts narrow."""
    from_end: dict[ir.Node, int] = {}
    members: dict[int, list[ir.Node]] = {}
    for node in reversed(nodes):
        readers = (reader for value in node.outputs for reader in prepared.readers.get(value, ()))
        stage = max((from_end.get(reader, 0) for reader in readers), default=0)
        stage_on_tensorrt = (stage % 2 == 0) == last_on_tensorrt
        from_end[node] = stage + (stage_on_tensorrt == (node in reasons))
    for node in nodes:
        # A reader of what cannot cross a cut, such as a sequence, joins its producer if nothing else holds it back.
        made = {value: from_end[maker] for value in prepared.reads[node] if (maker := value.producer()) in from_end}
        earliest = min(made.values(), default=0)
        if node not in reasons and (earliest % 2 == 0) == last_on_tensorrt and earliest > from_end[node]:
            bound = any(stage == earliest and crossing_objection(value, entering=True) for value, stage in made.items())
            from_end[node] = earliest if bound else from_end[node]
        members.setdefault(from_end[node], []).append(node)
    return [Group(each[0] not in reasons, tuple(each)) for _, each in sorted(members.items(), reverse=True)]


def _split(group: Group, cuts: Collection[tuple[str, str, str]]) -> list[Group]:
    if not group.on_tensorrt or not cuts:
        return [group]
    inside = {node.name for node in group.nodes}
    starts = {after for before, after, _ in cuts if before in inside and after in inside}
    edges = [0, *(at for at, node in enumerate(group.nodes) if at and node.name in starts), len(group.nodes)]
    return [Group(True, group.nodes[start:end]) for start, end in itertools.pairwise(edges)]
