"""What the names of a model's input dimensions say of how they depend on each other."""

from __future__ import annotations

import re
from collections.abc import Sequence

from trt_ep.spec.formulas import variables
from trt_ep.spec.partitioning import TensorSpec


def named_dimensions(inputs: Sequence[TensorSpec]) -> list[str]:
    """In order of first appearance."""
    return list(dict.fromkeys(size for spec in inputs for size in spec.shape or () if isinstance(size, str)))


def past_dimensions(inputs: Sequence[TensorSpec]) -> list[str]:
    """The lengths of a decoder's key-value cache, which are 0 at its first step."""
    return [name for name in named_dimensions(inputs) if name.isidentifier() and "past" in name.lower()]


def dependent_dimensions(inputs: Sequence[TensorSpec]) -> dict[str, str]:
    """Those that follow from others, each with its formula.

    A decoder's mask covers its past and its new tokens. Exporters call that length a total, or the past plus 1.
    """
    names, pasts = named_dimensions(inputs), past_dimensions(inputs)
    found = {
        name: name
        for name in names
        if not name.isidentifier() and {*variables(name)} <= {*names} - {name} and variables(name)
    }
    if pasts:
        total = re.compile(rf"total\w*|{re.escape(pasts[0])} *\+ *1", re.IGNORECASE)
        lengths = (spec.shape[1] for spec in inputs if spec.shape and len(spec.shape) in (2, 3))
        new = next(
            (
                size
                for size in lengths
                if isinstance(size, str) and size.isidentifier() and size not in pasts and not total.fullmatch(size)
            ),
            None,
        )
        found |= {name: f"{pasts[0]} + {new}" for name in names if new and total.fullmatch(name)}
    return found
