"""Narrows a failure of TensorRT's down to the smallest parts that still fail."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from trt_ep.graph.partition.grouping import narrowest_cut
from trt_ep.graph.partition.prepared import Nodes, Prepared

_LONGEST_QUOTE = 200
# The parser looks for a plugin whenever it has nothing for an operator, and then reports only that.
_NO_IMPORTER = re.compile(r"Plugin not found|plugin creator version \d+ was not found")
# This matches places in TensorRT's source, and names that mean nothing outside a partition.
_NOISE = re.compile(
    r"Invalid Node - \S*|node_[\d_]+: |^:|\[\w+\.cpp:[^\]]*\]|Assertion \S+ failed\.|"
    r"\S+::\w+: |Error Code \d+: |(Internal|API Usage) Error \(|"
    r"\s?In \w+ at \S+:\d+\)?|\S+\.cpp:\d+:?|Assertion failed: .*?: (?=[A-Z])"
)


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


def quote(message: str) -> str:
    """Returns TensorRT's message without what only its own developers can use."""
    text = " ".join(_NOISE.sub("", message).split())
    if text == "false" or _NO_IMPORTER.search(text):
        return "the operator is not implemented"
    if not text:
        return "one of its own assertions fails"
    if "allDimsGtEq(kernelSize" in text:
        return "it needs the kernel's size when it builds, and the model leaves that free or makes it too large"
    if "has no runners" in text:
        return "this edition has no kernel for it"
    text += ")" * (text.count("(") - text.count(")"))  # The noise may have held the closing one.
    return text if len(text) <= _LONGEST_QUOTE else text[: _LONGEST_QUOTE - 3] + "..."
