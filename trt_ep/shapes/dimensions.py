"""What the names of a model's input dimensions say of how they depend on each other."""

from __future__ import annotations

import re
from collections.abc import Sequence

from trt_ep.spec.formulas import variables
from trt_ep.spec.partitioning import TensorSpec


def named_dimensions(inputs: Sequence[TensorSpec]) -> list[str]:
    """Returns the names of the inputs' dimensions, in order of first appearance."""
    return list(dict.fromkeys(size for spec in inputs for size in spec.shape or () if isinstance(size, str)))


def past_dimensions(inputs: Sequence[TensorSpec]) -> list[str]:
    """Returns the names of the lengths of a decoder's key-value cache, which are 0 at its first step."""
    return [name for name in named_dimensions(inputs) if name.isidentifier() and "past" in name.lower()]


def dependent_dimensions(inputs: Sequence[TensorSpec]) -> dict[str, str]:
    """Returns the dimensions that follow from others, each with its formula.

    A decoder's mask covers its past and its new tokens. Exporters call that length a total, or the past plus 1.
    """
    names = named_dimensions(inputs)
    found = {}
    for name in names:
        terms = set(variables(name))
        if not name.isidentifier() and terms and terms <= set(names) - {name}:
            found[name] = name

    pasts = past_dimensions(inputs)
    if not pasts:
        return found
    total = re.compile(rf"total\w*|{re.escape(pasts[0])} *\+ *1", re.IGNORECASE)
    for spec in inputs:
        length = spec.shape[1] if spec.shape and len(spec.shape) in (2, 3) else None
        if isinstance(length, str) and length.isidentifier() and length not in pasts and not total.fullmatch(length):
            return found | {name: f"{pasts[0]} + {length}" for name in names if total.fullmatch(name)}
    return found
