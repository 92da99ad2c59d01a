"""Shapes as people and other tools write them: `image:1x3x64x64`, `image=1,3,64,64` or `[1, 3, 64, 64]`."""

from __future__ import annotations

import re

from trt_ep.spec.profiles import Shape

_SIZE = r"-?\d{1,20}"
_TIMES = r"\s*[xX*\u00d7]\s*"
_SIZES = rf"{_SIZE}(?:(?:{_TIMES}{_SIZE})+|(?:\s*,\s*{_SIZE})+|(?:\s+{_SIZE})+)?"
_INSIDE = rf"\s*(?:{_SIZES}\s*,?\s*)?"
_SHAPE = rf"(?:\[{_INSIDE}\]|\({_INSIDE}\)|{_SIZES})"
_RANGE = rf"{_SHAPE}(?:\s*:\s*{_SHAPE}\s*:\s*{_SHAPE})?"


def parse_shape(text: str) -> Shape:
    """The sizes in one shape's text. Raises ValueError."""
    if not re.fullmatch(_SHAPE, text.strip()):
        raise ValueError(text)
    return tuple(map(int, re.findall(_SIZE, text)))


def named_shapes(text: str) -> list[tuple[str, Shape]]:
    """Reads `name=SHAPE,...` or `name:SHAPE,...`. A name may hold either sign, and commas. Raises ValueError."""
    sign = "=" if text.rfind("=") > text.rfind(":") else ":"
    return [(name, parse_shape(shape)) for name, shape in _entries(text, sign, _SHAPE)]


def named_ranges(text: str) -> list[tuple[str, list[str]]]:
    """As `named_shapes`, with one shape or `MIN:OPT:MAX` for each name. Each shape is left for `parse_shape`."""
    return [(name, shapes.split(":")) for name, shapes in _entries(text, "=" if "=" in text else ":", _RANGE)]


def _entries(text: str, sign: str, value: str) -> list[tuple[str, str]]:
    name = "[^=]+?" if sign == "=" else ".+?"
    entry = re.compile(rf"\s*(?:'(.+?)'|\"(.+?)\"|({name}))\s*{sign}\s*({value})\s*(?:[,;]\s*|$)")
    found, at = list[tuple[str, str]](), 0
    while at < len(text) or not found:
        if not (match := entry.match(text, at)):
            raise ValueError(text)
        found.append((match[1] or match[2] or match[3], match[4]))
        at = match.end()
    return found
