"""Tells the nodes that cut a model from those that only followed them to the fallback."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence

import onnx_ir as ir

from trt_ep.graph.nodes import label
from trt_ep.graph.partition.grouping import Group, Reasons
from trt_ep.graph.partition.modules import module_path
from trt_ep.graph.partition.prepared import Prepared
from trt_ep.graph.partition.work import Work, terms_of
from trt_ep.spec.findings import Cause, is_consequence


def find_causes(
    prepared: Prepared, groups: Sequence[Group], reasons: Reasons, work: Mapping[ir.Node, Work]
) -> tuple[Cause, ...]:
    """Returns a cause for each reason that is a node's own. Every node on the fallback is in exactly one."""
    leaders = _leaders(prepared, reasons)
    members: dict[tuple[str, str], list[ir.Node]] = {}
    for node in prepared.nodes:
        if node in leaders:
            reason = reasons[leaders[node]]
            # TensorRT gives the same words for different operators, and each needs its own advice.
            operator = leaders[node].op_type if reason.startswith(("TensorRT refuses", "TensorRT fails")) else ""
            members.setdefault((reason, operator), []).append(node)
    edges = (prepared.boundary(group.nodes) for group in groups if group.on_tensorrt and members)
    edge_names = {prepared.name_of(value) for inputs, outputs in edges for value in (*inputs, *outputs)}

    causes = []
    for (reason, _), nodes in members.items():
        own = [node for node in nodes if leaders[node] is node]
        followers: dict[str, list[str]] = {}
        for node in nodes:
            if leaders[node] is not node:
                followers.setdefault(reasons[node], []).append(label(node))
        touched = (prepared.name_of(value) for node in nodes for value in (*prepared.reads[node], *node.outputs))
        cause = Cause(
            reason=reason,
            nodes=tuple(map(label, own)),
            module=".".join(module_path(own[0])),
            followers=followers,
            flops=sum(work[node].flops for node in nodes),
            flop_terms=terms_of(work[node] for node in nodes),
            uncounted=tuple(label(node) for node in nodes if work[node].is_guess),
            tensors=tuple(name for name in dict.fromkeys(touched) if name in edge_names),
        )
        causes.append(cause)
    return tuple(causes)


def _leaders(prepared: Prepared, reasons: Reasons) -> dict[ir.Node, ir.Node]:
    """Returns, for each node on the fallback, the nearest one that is there for a reason of its own."""
    follows = {reason: is_consequence(reason) for reason in set(reasons.values())}
    on_fallback = [node for node in prepared.nodes if node in reasons]
    leaders = {node: node for node in on_fallback if not follows[reasons[node]]}

    def spread(starts: Iterable[ir.Node], upstream_too: bool) -> None:
        pending = deque(starts)
        while pending and len(leaders) < len(on_fallback):
            node = pending.popleft()
            for neighbour in _neighbours(prepared, node, upstream_too):
                if neighbour in reasons and neighbour not in leaders:
                    leaders[neighbour] = leaders[node]
                    pending.append(neighbour)

    # A lost rank passes downstream, so a cause before a node counts for more than one after it.
    spread(list(leaders), upstream_too=False)
    spread(list(leaders), upstream_too=True)
    for node in on_fallback:
        if node not in leaders:  # No cause is connected to it, so its own reason is the cause.
            leaders[node] = node
            spread([node], upstream_too=True)
    return leaders


def _neighbours(prepared: Prepared, node: ir.Node, upstream_too: bool) -> Iterator[ir.Node]:
    for value in node.outputs:
        yield from prepared.readers.get(value, ())
    if upstream_too:
        yield from (producer for value in prepared.reads[node] if (producer := value.producer()) is not None)
