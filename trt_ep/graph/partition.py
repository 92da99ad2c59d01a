"""Sorts nodes into as few steps as their order allows."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from trt_ep.graph.extract import boundary
from trt_ep.graph.model import Graph
from trt_ep.graph.screen import crossing_objection

Cut = tuple[int, int]


class Group(NamedTuple):
    on_tensorrt: bool
    nodes: tuple[int, ...]


def partition(graph: Graph, rejected: Mapping[int, str], cuts: Collection[Cut]) -> tuple[list[Group], dict[int, str]]:
    """Groups in run order, and the reason for each node on the fallback: `rejected`, and what follows from it."""
    reasons = dict(rejected)
    while True:
        _follow_rejections(graph, reasons)
        arrangements = [_stages(graph, reasons, last_on_tensorrt) for last_on_tensorrt in (True, False)]
        stages = min(arrangements, key=lambda groups: sum(group.on_tensorrt for group in groups))
        groups = [part for stage in stages for part in _split(stage, cuts)]
        engines = (group for group in groups if group.on_tensorrt)
        blocked = {index: why for group in engines for index, why in bad_crossings(graph, group.nodes).items()}
        if not blocked:
            return groups, reasons
        reasons |= blocked


def bad_crossings(graph: Graph, nodes: tuple[int, ...]) -> dict[int, str]:
    """The nodes that would take in, or give out, a tensor that cannot cross an engine's edge."""
    inputs, outputs = boundary(graph, nodes)
    entering = {name: why for name in inputs if (why := crossing_objection(graph, name, entering=True))}
    found = {index: entering[name] for index in nodes for name in graph.nodes[index].inputs if name in entering}
    leaving = {graph.producer[name]: crossing_objection(graph, name, entering=False) for name in outputs}
    return found | {index: why for index, why in leaving.items() if why}


def _follow_rejections(graph: Graph, reasons: dict[int, str]) -> None:
    """One sweep each way, where finding a long chain of these a round at a time would take quadratic time."""
    from_constants = set(graph.constants)
    for index, node in enumerate(graph.nodes):
        if node.inputs and from_constants.issuperset(node.inputs):
            from_constants.update(node.outputs)
        for name in node.inputs:
            outside = graph.producer[name] in reasons if name in graph.producer else name not in graph.constants
            if outside and index not in reasons and (why := crossing_objection(graph, name, entering=True)):
                reasons[index] = why
    for index in reversed(range(len(graph.nodes))):
        for name in graph.nodes[index].outputs:
            readers = graph.consumers.get(name)
            if name in from_constants and readers and all(reader in reasons for reader in readers):
                reasons.setdefault(index, "it only prepares weights for nodes on the fallback")


def _stages(graph: Graph, reasons: Mapping[int, str], last_on_tensorrt: bool) -> list[Group]:
    """Stages alternate between the backends. Each node runs as late as it can, which keeps cuts narrow."""
    from_end = [0] * len(graph.nodes)
    for index in reversed(range(len(graph.nodes))):
        readers = (reader for name in graph.nodes[index].outputs for reader in graph.consumers.get(name, ()))
        stage = max((from_end[reader] for reader in readers), default=0)
        stage_on_tensorrt = (stage % 2 == 0) == last_on_tensorrt
        from_end[index] = stage + (stage_on_tensorrt == (index in reasons))
    members: dict[int, list[int]] = {}
    for index, stage in enumerate(from_end):
        members.setdefault(stage, []).append(index)
    return [Group(nodes[0] not in reasons, tuple(nodes)) for _, nodes in sorted(members.items(), reverse=True)]


def _split(group: Group, cuts: Collection[Cut]) -> list[Group]:
    if not group.on_tensorrt or not cuts:
        return [group]
    inside = set(group.nodes)
    starts = {after for before, after in cuts if before in inside and after in inside}
    parts: list[list[int]] = [[]]
    for index in group.nodes:
        if index in starts:
            parts.append([])
        parts[-1].append(index)
    return [Group(True, tuple(part)) for part in parts]


def narrowest_cut(graph: Graph, nodes: tuple[int, ...]) -> int:
    """A position near the middle of `nodes` that few tensors cross, and none that cannot."""
    position = {index: at for at, index in enumerate(nodes)}
    change = [0] * (len(nodes) + 1)
    for at, index in enumerate(nodes):
        for name in graph.nodes[index].outputs:
            last_read = max((position.get(reader, at) for reader in graph.consumers.get(name, ())), default=at)
            width = len(nodes) ** 2 if crossing_objection(graph, name, entering=True) else 1
            change[at + 1] += width
            change[last_read + 1] -= width
    crossing = [0]
    for step in change[1:]:
        crossing.append(crossing[-1] + step)
    margin = max(1, len(nodes) // 4)
    return min(range(margin, len(nodes) - margin + 1), key=lambda at: (crossing[at], abs(2 * at - len(nodes))))
