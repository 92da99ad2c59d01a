"""Puts a cost and advice to each cause of a cut, and ranks them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from trt_ep.explaining.advice import reason_and_advice
from trt_ep.explaining.records import CauseReport
from trt_ep.explaining.tensors import Crossing
from trt_ep.spec.findings import Cause, is_consequence
from trt_ep.spec.partitioning import Partition, Partitioning

_FLOPS_PER_BYTE = 4  # Moving a byte costs as much as this many operations, as in the test of whether an engine pays.


def cause_reports(partitioning: Partitioning, crossings: Mapping[str, Crossing]) -> list[CauseReport]:
    """Returns the causes of the partitioning's cuts, the costliest first."""
    partitions = [partition for partition in partitioning.partitions if partition.nodes]
    total_flops = sum(partition.flops for partition in partitions)
    step_of = {
        node: number
        for number, partition in enumerate(partitions, 1)
        for nodes in partition.reasons.values()
        for node in nodes
    }
    causes = [*(partitioning.causes or _from_reasons(partitions)), *_between_engines(partitions)]
    reports = []
    for cause in causes:
        reason, advice = reason_and_advice(cause.reason, cause.nodes, partitioning)
        followers: dict[str, list[str]] = {}
        for text, nodes in cause.followers.items():  # Their own advice is dropped, since it treats a symptom.
            followers.setdefault(reason_and_advice(text, cause.nodes, partitioning)[0], []).extend(nodes)
        report = CauseReport(
            nodes=list(cause.nodes),
            steps=sorted({step_of[node] for node in cause.nodes if node in step_of}),
            reason=reason,
            advice=advice,
            module=cause.module,
            moved_bytes=sum(crossings[name].bytes for name in cause.tensors if name in crossings),
            flop_share=min(cause.flops / total_flops, 1.0) if total_flops else 0.0,
            uncounted=list(cause.uncounted),
            followers=followers,
        )
        reports.append(report)
    reports.sort(key=lambda each: each.flop_share * total_flops + _FLOPS_PER_BYTE * each.moved_bytes, reverse=True)
    return [*reports, *_opened_ifs(partitioning, partitions)]


def _from_reasons(partitions: list[Partition]) -> Iterator[Cause]:
    """Stands in for the causes that an older release did not store. Each fallback step is charged to one of its own."""
    for partition in partitions:
        if partition.backend != "fallback" or not partition.reasons:
            continue
        reasons = {reason: nodes for reason, nodes in partition.reasons.items() if nodes}
        own = [reason for reason in reasons if not is_consequence(reason)] or list(reasons)[:1]
        inputs, outputs = partition.boundary
        has_ranks = all(tensor.shape is not None for tensor in (*partition.inputs, *partition.outputs))
        for reason in own[:1]:
            yield Cause(
                reason=reason,
                nodes=tuple(reasons[reason]),
                followers={other: nodes for other, nodes in reasons.items() if other not in own},
                flops=partition.flops,
                uncounted=() if has_ranks else tuple(reasons[reason]),
                tensors=(*inputs, *outputs),
            )
        yield from (Cause(reason, tuple(reasons[reason])) for reason in own[1:])


def _between_engines(partitions: list[Partition]) -> Iterator[Cause]:
    """Yields the first node of each engine that TensorRT could not build in one with the engine before it."""
    for partition in partitions:
        if partition.backend == "tensorrt":
            yield from (Cause(reason, tuple(nodes)) for reason, nodes in partition.reasons.items() if nodes)


def _opened_ifs(partitioning: Partitioning, partitions: list[Partition]) -> Iterator[CauseReport]:
    """Yields the Ifs that the host decides, which cut a model although no node is on the fallback."""
    by_reason: dict[str, list[str]] = {}
    for name, reason in partitioning.constraints.opened.items():
        by_reason.setdefault(reason, []).append(f"{name} (If)")
    steps = [number for number, partition in enumerate(partitions, 1) if partition.guard]
    for text, nodes in by_reason.items():
        reason, advice = reason_and_advice(text, nodes, partitioning)
        yield CauseReport(nodes, steps, f"{reason}, so the host chooses the branch", advice)
