"""What partitioning finds out only for `explain()`. It is stored, since a warm start never loads the graph."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

TYPICAL_SIZE = 64
"""The size that estimates give to a free dimension."""
MAX_MODULE_DEPTH = 8
MAX_FLOPS = 1e30
"""Estimates stop here, since nested loops could multiply up to infinity."""
MAX_POWER = 4

# A node with such a reason would be on TensorRT, but for some other node on the fallback.
_CONSEQUENCE = re.compile(
    r"min_engine_nodes|only prepares weights|cannot enter or leave an engine|unknown rank|rank\b.* is unknown"
)


Powers = tuple[tuple[str, float], ...]
"""Symbols of the model's free dimensions, each with the power by which some arithmetic grows with it."""


class Term(NamedTuple):
    """Arithmetic that grows in one way with the model's free dimensions."""

    flops: float  # This is for dimensions of TYPICAL_SIZE.
    powers: Powers


@dataclass(frozen=True)
class Cause:
    """Nodes that cut the model for one reason, with those that followed them to the fallback."""

    reason: str
    nodes: tuple[str, ...]
    module: str = ""  # The first node is in this module of the source program.
    followers: Mapping[str, list[str]] = field(default_factory=dict)  # The key is the followers' own reason.
    flops: float = 0.0  # This is the arithmetic that is left on the fallback, with the followers'.
    flop_terms: tuple[Term, ...] = ()
    uncounted: tuple[str, ...] = ()  # The part of `flops` that is due to these nodes is only a guess.
    tensors: tuple[str, ...] = ()  # These enter or leave a step at one of the nodes or the followers.


@dataclass(frozen=True)
class Module:
    """Some of an engine's nodes, under the name that they had in the source program. Its counts include its parts'."""

    name: str
    nodes: int
    flops: float
    precisions: tuple[str, ...] = ()  # The one with the most arithmetic comes first.
    fused_attentions: int = 0
    unfused_attentions: int = 0
    repeats: int = 1  # It stands for this many modules in a row that are alike, and its counts are their sums.
    parts: tuple[Module, ...] = ()


def flops_at(terms: Sequence[Term], sizes: Mapping[str, int]) -> float:
    """Returns the terms' arithmetic for these sizes of the symbols. Any other symbol keeps the typical size."""
    total = 0.0
    for flops, powers in terms:
        factors = ((max(sizes.get(symbol, TYPICAL_SIZE), 1) / TYPICAL_SIZE) ** power for symbol, power in powers)
        total += flops * min(math.prod(factors), MAX_FLOPS)
    return total


def is_consequence(reason: str) -> bool:
    """Returns whether a node with this reason may be on the fallback only because a neighbour is."""
    return bool(_CONSEQUENCE.search(reason))
