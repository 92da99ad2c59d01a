"""Sizes and ages, as people type them and as messages show them."""

from __future__ import annotations

import re
from collections.abc import Mapping

_SIZE_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_AGE_UNITS = {
    name: seconds
    for names, seconds in (
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
        ("w week weeks", 604800),
    )
    for name in names.split()
}


def parse_amount(text: str, units: Mapping[str, int], expected: str) -> float:
    """Returns a number times its unit, in either case. Raises ValueError, which says what was `expected`."""
    match = re.fullmatch(r"\s*(\d{1,20}\.?\d*|\.\d+)\s*([a-z%]*)\s*", text.lower())
    if not match or match[2] not in units:
        raise ValueError(f"{text!r} is not {expected}")
    return float(match[1]) * units[match[2]]


def parse_size(text: str) -> int:
    """Returns the bytes in a text such as "2GB" or "1.5 GiB". Raises ValueError."""
    return round(parse_amount(text, _SIZE_UNITS, "a size such as 2GB or 1.5 GiB"))


def parse_age(text: str) -> float:
    """Returns the seconds in a text such as "30d" or "2 weeks". Raises ValueError."""
    return parse_amount(text, _AGE_UNITS, "an age such as 30d, 12h or 2 weeks")


def format_size(size: float) -> str:
    """Formats bytes in decimal units, as in "1.5 GB"."""
    for unit in ("TB", "GB", "MB", "kB"):
        if size >= _SIZE_UNITS[unit.lower()]:
            return f"{size / _SIZE_UNITS[unit.lower()]:.1f} {unit}"
    return f"{size:.0f} B"


def format_age(seconds: float) -> str:
    """Formats seconds in the largest whole unit up to days, as in "3h"."""
    unit = next((unit for unit in "dhm" if seconds >= _AGE_UNITS[unit]), "s")
    return f"{max(seconds, 0) // _AGE_UNITS[unit]:.0f}{unit}"
