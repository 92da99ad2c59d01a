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
    """Returns the sizes in one shape's text. Raises ValueError."""
    if not re.fullmatch(_SHAPE, text.strip()):
        raise ValueError(text)
    return tuple(map(int, re.findall(_SIZE, text)))


def named_shapes(text: str) -> list[tuple[str, Shape]]:
    """Reads `name=SHAPE,...` or `name:SHAPE,...`. A name may hold either sign, and commas. Raises ValueError."""
    sign = "=" if text.rfind("=") > text.rfind(":") else ":"
    return [(name, parse_shape(shape)) for name, shape in _entries(text, sign, _SHAPE)]


def named_ranges(text: str) -> list[tuple[str, list[str]]]:
    """Reads as `named_shapes` does, but a name may also have `MIN:OPT:MAX`. The shapes are returned as text."""
    return [(name, shapes.split(":")) for name, shapes in _entries(text, "=" if "=" in text else ":", _RANGE)]


def _entries(text: str, sign: str, value: str) -> list[tuple[str, str]]:
    """Splits a list into names and values. `sign` comes between the two, and `value` is a value's pattern."""
    name = "[^=]+?" if sign == "=" else ".+?"
    entry = re.compile(rf"\s*(?:'(.+?)'|\"(.+?)\"|({name}))\s*{sign}\s*({value})\s*(?:[,;]\s*|$)")
    found: list[tuple[str, str]] = []
    position = 0
    while position < len(text) or not found:
        match = entry.match(text, position)
        if not match:
            raise ValueError(text)
        single_quoted, double_quoted, bare, value_text = match.groups()
        found.append((single_quoted or double_quoted or bare, value_text))
        position = match.end()
    return found
