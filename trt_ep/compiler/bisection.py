"""Narrows a failure of TensorRT's down to single nodes, or to a place to split."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from trt_ep.errors import BuildError
from trt_ep.graph.extract import named_positions
from trt_ep.graph.model import Graph
from trt_ep.graph.partition import Cut, narrowest_cut

_LONGEST_QUOTE = 200
# The parser looks for a plugin whenever it has nothing for an operator, and then reports only that.
_NO_IMPORTER = re.compile(r"Plugin not found|plugin creator version \d+ was not found")
# Where in TensorRT's source an error arose, and names that mean nothing outside a partition.
_NOISE = re.compile(
    r"Invalid Node - \S*|node_[\d_]+: |^:|\[\w+\.cpp:[^\]]*\]|Assertion \S+ failed\.|"
    r"\S+::\w+: |Error Code \d+: |(Internal|API Usage) Error \(|"
    r"\s?In \w+ at \S+:\d+\)?|\S+\.cpp:\d+:?|Assertion failed: .*?: (?=[A-Z])"
)


@dataclass
class Verdicts:
    rejected: dict[int, str] = field(default_factory=dict)
    cuts: dict[Cut, str] = field(default_factory=dict)

    def reject(self, node: int, verb: str, error: BuildError) -> None:
        self.rejected[node] = f"{verb} it: {quote(error)}"

    def merge(self, found: Verdicts) -> None:
        self.rejected |= found.rejected
        if not found.rejected:  # Otherwise the cuts may be needless, and the next attempt will tell.
            self.cuts |= found.cuts


def assign_blame(
    graph: Graph,
    nodes: tuple[int, ...],
    error: BuildError,
    trial: Callable[[tuple[int, ...]], BuildError | None],
    verb: str,
) -> Verdicts:
    """Halves `nodes`, which failed with `error`, for as long as a half fails too."""
    found = Verdicts()
    failing = [(nodes, error)]
    while failing:
        part, failure = failing.pop()
        if len(part) == 1:
            found.reject(part[0], verb, failure)
            continue
        suspects = [part[position] for position in named_positions(str(failure))[:2] if position < len(part)]
        if guilty := [((index,), alone) for index in suspects if (alone := trial((index,)))]:
            failing += guilty
            continue
        at = narrowest_cut(graph, part)
        halves = [(half, problem) for half in (part[:at], part[at:]) if (problem := trial(half))]
        failing += halves
        if not halves:
            found.cuts[part[at - 1], part[at]] = f"{verb} it in one engine with what comes before: {quote(failure)}"
    return found


def quote(error: BuildError) -> str:
    text = " ".join(_NOISE.sub("", str(error)).split())
    if text == "false" or _NO_IMPORTER.search(text):
        return "the operator is not implemented"
    if not text:
        return "one of its own assertions fails"
    if "has no runners" in text:
        return "this edition has no kernel for it"
    return text if len(text) <= _LONGEST_QUOTE else text[: _LONGEST_QUOTE - 3] + "..."
