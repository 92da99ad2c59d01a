"""How much of an engine's weights stays on the GPU, in the units of NVIDIA's provider."""

from __future__ import annotations

import re
from typing import Any, Literal, NamedTuple

_UNITS = {"": 1, "B": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


class Budget(NamedTuple):
    """How much of an engine's weights stays on the GPU. The rest is streamed from host memory at each run."""

    unit: Literal["automatic", "bytes", "percent"]
    amount: float = 0


def parse_budget(value: Any) -> Budget | None:
    """A budget as typed, or None for a bare 0, which turns streaming off. Raises ValueError with what was expected."""
    text = str(value).strip().upper()
    special = {"0": None, "-1": Budget("automatic"), "1": Budget("bytes")}
    if text in special:
        return special[text]
    if match := re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]+)?) ?([BKMG%]?)", text):
        if match[2] != "%":
            return Budget("bytes", float(match[1]) * _UNITS[match[2]])
        if float(match[1]) <= 100:
            return Budget("percent", float(match[1]))
    raise ValueError("-1 (automatic), 0 (off), 1 (the least), bytes with B, K, M or G, or a percentage up to 100%")
