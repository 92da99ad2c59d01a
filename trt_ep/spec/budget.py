"""How much of an engine's weights stays on the GPU, in the units of NVIDIA's provider."""

from __future__ import annotations

from typing import Literal, NamedTuple

from trt_ep.spec.units import parse_amount

_UNITS = {"": 1, "b": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "%": 1}
_EXPECTED = "-1 (automatic), 0 (off), 1 (the least), bytes with B, K, M or G, or a percentage up to 100%"


class Budget(NamedTuple):
    """How much of an engine's weights stays on the GPU. The rest is streamed from host memory at each run."""

    unit: Literal["automatic", "bytes", "percent"]
    amount: float = 0


def parse_budget(value: object) -> Budget | None:
    """Returns the budget, or None for a bare 0, which turns streaming off. Raises ValueError with what was expected."""
    text = str(value).strip()
    special = {"0": None, "-1": Budget("automatic"), "1": Budget("bytes")}
    if text in special:
        return special[text]
    try:
        amount = parse_amount(text, _UNITS, _EXPECTED)
    except ValueError:
        raise ValueError(_EXPECTED) from None
    if not text.endswith("%"):
        return Budget("bytes", amount)
    if amount > 100:
        raise ValueError(_EXPECTED)
    return Budget("percent", amount)
