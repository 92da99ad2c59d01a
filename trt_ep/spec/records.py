"""Reads dataclasses back from the JSON that `dataclasses.asdict` gave."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from types import UnionType
from typing import Any, Literal, get_args, get_origin, get_type_hints

_fields = cache(get_type_hints)


def from_json(kind: Any, stored: Any) -> Any:
    """A value of the annotated type `kind`. Raises TypeError or ValueError if `stored` is not one."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return stored if type(stored) in parts else from_json(parts[0], stored)
    if origin is tuple and isinstance(stored, list):
        parts = parts[:1] * len(stored) if parts[-1] is ... else parts
        return tuple(from_json(part, item) for part, item in zip(parts, stored, strict=True))
    if origin is list and isinstance(stored, list):
        return [from_json(parts[0], item) for item in stored]
    if origin in (dict, Mapping) and isinstance(stored, dict):
        return {name: from_json(parts[1], item) for name, item in stored.items()}
    if hasattr(kind, "_fields"):
        return kind(*from_json(tuple[*_fields(kind).values()], stored))  # type: ignore[misc]
    if hasattr(kind, "__dataclass_fields__") and isinstance(stored, dict) and stored.keys() <= _fields(kind).keys():
        return kind(**{name: from_json(_fields(kind)[name], item) for name, item in stored.items()})
    if kind is Any or type(stored) is kind or (origin is Literal and stored in parts):
        return stored
    raise TypeError(f"{str(stored)[:40]} is not a {getattr(kind, '__name__', kind)}")
