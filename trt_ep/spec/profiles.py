"""Optimization profiles, and the rules for choosing and growing them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

Shape = tuple[int, ...]
# One entry for each engine input: its shape or, for a shape tensor, its values.
Shapes = tuple[Shape, ...]

GROWTH = 4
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
    return tuple(tuple(Span(size, size, size) for size in shape) for shape in shapes)


def opt_shapes(profile: Profile) -> Shapes:
    return tuple(tuple(span.opt for span in spans) for spans in profile)


def holds(profile: Profile, shapes: Shapes) -> bool:
    return all(
        len(spans) == len(shape) and all(span.min <= size <= span.max for span, size in zip(spans, shape, strict=True))
        for spans, shape in zip(profile, shapes, strict=True)
    )


def covers(profile: Profile, wanted: PartialProfile) -> bool:
    return all(
        want is None or (span.min <= want.min and want.max <= span.max)
        for span, want in zip(_flat(profile), _flat(wanted), strict=True)
    )


def nearest(profiles: Sequence[Profile], shapes: Shapes) -> int | None:
    """The index of the profile that holds `shapes` and has its opt shapes closest to them."""

    def distance(index: int) -> int:
        return sum(abs(span.opt - size) for span, size in zip(_flat(profiles[index]), _flat(shapes), strict=True))

    return min((i for i, profile in enumerate(profiles) if holds(profile, shapes)), key=distance, default=None)


def candidates(shapes: Shapes, fixed: Sequence[Sequence[bool]], include: Sequence[PartialProfile]) -> list[Profile]:
    """Profiles that hold `shapes` and all of `include`, widest first.

    Every free size grows by one factor, so sizes in proportion stay so. The narrower candidates
    are for models whose smallest or largest shape TensorRT refuses.
    """

    def profile(down: bool, up: bool) -> Profile:
        def span(tensor: int, axis: int, size: int) -> Span:
            if fixed[tensor][axis]:
                return Span(size, size, size)
            known = [span for other in include if (span := other[tensor][axis])]
            low = min([min(size, 1) if down else size, *(span.min for span in known)])
            grown = min(max(size, 1) * GROWTH, LARGEST_SIZE) if up and size >= 0 else size
            high = max([size, grown, *(span.max for span in known)])
            return Span(low, size, high)

        return tuple(tuple(span(i, axis, size) for axis, size in enumerate(shape)) for i, shape in enumerate(shapes))

    return list(dict.fromkeys([profile(True, True), profile(False, True), profile(False, False)]))


def describe(names: Sequence[str], profile: PartialProfile) -> str:
    def size(span: Span | None) -> str:
        if span is None:
            return "?"
        return str(span.min) if span.min == span.max else ":".join(map(str, span))

    return ", ".join(f"{name}[{','.join(map(size, spans))}]" for name, spans in zip(names, profile, strict=True))


def _flat(nested: Iterable[Iterable[Any]]) -> Iterator[Any]:
    return (item for inner in nested for item in inner)
