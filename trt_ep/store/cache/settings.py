"""Where the cache is and how large it may grow, and sizes and ages as people type them."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path

import platformdirs

_SIZE_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_AGE_UNITS = {
    name + plural: seconds
    for names, seconds in (
        ("s sec second", 1),
        ("m min minute", 60),
        ("h hr hour", 3600),
        ("d day", 86400),
        ("w week", 604800),
    )
    for name in names.split()
    for plural in (("", "s") if len(name) > 1 else ("",))
}


def cache_folder(given: str | os.PathLike[str] | None = None) -> Path:
    """The cache's full path. Raises ValueError if that needs a home or current folder that this process lacks."""
    try:
        chosen = given or os.environ.get("TRT_EP_CACHE_DIR") or platformdirs.user_cache_dir("trt_ep")
        return Path(os.path.abspath(Path(chosen).expanduser()))
    except RuntimeError:
        problem = "this user has no home folder"
    except FileNotFoundError:
        problem = "the current folder has been deleted"
    raise ValueError(f"There is no cache, since {problem}. Set TRT_EP_CACHE_DIR to a folder's full path.")


def size_limit() -> int:
    """The most bytes that the cache may hold, from TRT_EP_CACHE_SIZE. Raises ValueError."""
    try:
        return parse_size(os.environ.get("TRT_EP_CACHE_SIZE") or "20GB")
    except ValueError as error:
        raise ValueError(f"TRT_EP_CACHE_SIZE: {error}") from None


def parse_size(text: str) -> int:
    """The bytes in a text such as "2GB" or "1.5 GiB". Raises ValueError."""
    return round(_parse(text, _SIZE_UNITS, "a size such as 2GB or 1.5 GiB"))


def parse_age(text: str) -> float:
    """The seconds in a text such as "30d" or "2 weeks". Raises ValueError."""
    return _parse(text, _AGE_UNITS, "an age such as 30d, 12h or 2 weeks")


def format_size(size: float) -> str:
    """Bytes in decimal units, as in "1.5 GB"."""
    power = next((power for power in (4, 3, 2, 1) if size >= 1000**power), 0)
    return f"{size / 1000**power:.1f} {' kMGT'[power]}B" if power else f"{size:.0f} B"


def format_age(seconds: float) -> str:
    """Seconds in the largest whole unit up to days, as in "3h"."""
    unit = next((unit for unit in "dhm" if seconds >= _AGE_UNITS[unit]), "s")
    return f"{max(seconds, 0) // _AGE_UNITS[unit]:.0f}{unit}"


def _parse(text: str, units: Mapping[str, int], expected: str) -> float:
    match = re.fullmatch(r"\s*(\d{1,20}\.?\d*|\.\d+)\s*([a-z]*)\s*", text.lower())
    if not match or match[2] not in units:
        raise ValueError(f"{text!r} is not {expected}")
    return float(match[1]) * units[match[2]]
