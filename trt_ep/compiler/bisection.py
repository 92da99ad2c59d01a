"""Narrows a failure of TensorRT's down to the smallest parts that still fail."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from trt_ep.graph.partition.grouping import narrowest_cut
from trt_ep.graph.partition.prepared import Nodes, Prepared


class Failure(NamedTuple):
    """TensorRT failed on these nodes together."""

    nodes: Nodes
    message: str
    suspects: Nodes = ()  # These are the nodes that the message names.


Trial = Callable[[Nodes], Failure | None]


def least_failures(prepared: Prepared, failure: Failure, trial: Trial) -> Iterator[Failure]:
    """Halves the nodes for as long as a half fails too. What is left is a single node, or a part to split."""
    failing = [failure]
    while failing:
        failure = failing.pop()
        smaller = _smaller_failures(prepared, failure, trial)
        failing += smaller
        if not smaller:
            yield failure


def _smaller_failures(prepared: Prepared, failure: Failure, trial: Trial) -> list[Failure]:
    """Tries the nodes that TensorRT's message names, each alone, and if those pass then the two halves."""
    nodes = failure.nodes
    if len(nodes) <= 1:
        return []
    alone = [trial((node,)) for node in failure.suspects[:2]]
    if any(alone):
        return [each for each in alone if each]
    at = narrowest_cut(prepared, nodes)
    return [each for each in (trial(nodes[:at]), trial(nodes[at:])) if each]
