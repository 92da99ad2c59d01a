"""Optimization profiles, and the rule for choosing among them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

_MOST_NAMED_ALIKE = 3

_Item = TypeVar("_Item")
Shape = tuple[int, ...]
# One entry for each engine input: its shape or, for a shape tensor, its values.
Shapes = tuple[Shape, ...]

Axis = tuple[int, int]
"""An input's position, and that of one of its dimensions or, for a shape tensor, of its elements."""

Ties = tuple[tuple[Axis, ...], ...]
"""Groups of axes that share a dimension name in an engine, which takes only shapes in which they are equal."""

LARGEST_SIZE = 2**31 - 1


class Span(NamedTuple):
    """The sizes that one dimension, or one element of a shape tensor, may take."""

    min: int
    opt: int
    max: int


Profile = tuple[tuple[Span, ...], ...]
Profiles = tuple[Profile, ...]
# A profile with gaps (None) where only a run can tell the range.
PartialProfile = tuple[tuple[Span | None, ...], ...]


def exactly(shapes: Shapes) -> Profile:
    """Returns the profile that holds only these shapes."""
    return tuple(tuple(Span(size, size, size) for size in shape) for shape in shapes)


def opt_shapes(profile: Profile) -> Shapes:
    """Returns the shapes that a profile is tuned for."""
    return tuple(tuple(span.opt for span in spans) for spans in profile)


def holds(profile: Profile, shapes: Shapes) -> bool:
    """Whether every size is within its range."""
    return all(
        len(spans) == len(shape) and all(span.min <= size <= span.max for span, size in zip(spans, shape, strict=True))
        for spans, shape in zip(profile, shapes, strict=True)
    )


def keeps_ties(ties: Ties, shapes: Shapes) -> bool:
    """Whether the axes of each group are equally long."""
    return all(len({shapes[at][axis] for at, axis in group}) == 1 for group in ties)


def covers(profile: Profile, wanted: PartialProfile) -> bool:
    """Whether the profile holds every range that `wanted` has."""
    return all(
        want is None or (span.min <= want.min and want.max <= span.max)
        for span, want in zip(_flat(profile), _flat(wanted), strict=True)
    )


def nearest(profiles: Sequence[Profile], shapes: Shapes) -> int | None:
    """Returns the index of the profile that holds `shapes` and has the closest opt shapes. None if none holds them."""

    def distance(index: int) -> int:
        return sum(abs(span.opt - size) for span, size in zip(_flat(profiles[index]), _flat(shapes), strict=True))

    return min((i for i, profile in enumerate(profiles) if holds(profile, shapes)), key=distance, default=None)


def describe(names: Sequence[str], profile: PartialProfile) -> str:
    """Formats a profile for a message, as in `x[1:2:8,3]`."""

    def size(span: Span | None) -> str:
        if span is None:
            return "?"
        return str(span.min) if span.min == span.max else ":".join(map(str, span))

    return ", ".join(f"{name}[{','.join(map(size, spans))}]" for name, spans in zip(names, profile, strict=True))


def summarize(names: Sequence[str], profiles: Profiles) -> str:
    """Formats profiles for the log. Where many inputs have the same ranges, as a decoder's caches do, one is named."""
    texts = []
    for profile in profiles:
        alike: dict[tuple[Span, ...], list[str]] = {}
        for name, spans in zip(names, profile, strict=True):
            alike.setdefault(spans, []).append(name)
        parts = []
        for spans, group in alike.items():
            if len(group) > _MOST_NAMED_ALIKE:
                parts.append(f"{describe(group[:1], (spans,))} and {len(group) - 1} like it")
            else:
                parts.append(describe(group, (spans,) * len(group)))
        texts.append(", ".join(parts))
    return "; ".join(texts)


def _flat(nested: Iterable[Iterable[_Item]]) -> Iterator[_Item]:
    return (item for inner in nested for item in inner)
