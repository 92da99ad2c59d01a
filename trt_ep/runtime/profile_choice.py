"""Finds which of an engine's profiles hold a run's shapes.

A decoder has dozens of KV caches with the same ranges and ties. Such inputs are checked once for each distinct shape.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from operator import le
from typing import NamedTuple

from trt_ep.spec.profiles import Profiles, Shape, Shapes, Span, Ties, holds


class _Bounds(NamedTuple):
    """The least and greatest shapes of one profile."""

    profile: int
    distinct: list[tuple[Shape, Shape]]
    of_input: list[int]  # Each input's bounds are at this index in `distinct`.


class ProfileMatcher:
    """Matches the shapes of the inputs at `positions`. The engine's other inputs have the shapes in `fixed`."""

    def __init__(self, profiles: Profiles, ties: Ties, positions: Sequence[int], fixed: Mapping[int, Shape]) -> None:
        self.profiles = profiles
        self.ties = ties
        self._tie_check = _TieCheck(ties, positions, fixed) if ties else None
        self._bounds: list[_Bounds] = []
        for index, profile in enumerate(profiles):
            if holds(tuple(profile[at] for at in fixed), tuple(fixed.values())):
                bounds = [_least_and_greatest(profile[at]) for at in positions]
                distinct = list(dict.fromkeys(bounds))
                self._bounds.append(_Bounds(index, distinct, list(map(distinct.index, bounds))))

    def matching(self, shapes: Shapes) -> list[int]:
        """Returns the indices of the profiles that hold the shapes. There are none if tied axes differ."""
        if self._tie_check and not self._tie_check.passes(shapes):
            return []
        found = []
        for profile, distinct, of_input in self._bounds:
            for index, shape in set(zip(of_input, shapes, strict=False)):
                least, most = distinct[index]
                if len(shape) != len(least) or not (all(map(le, least, shape)) and all(map(le, shape, most))):
                    break
            else:
                found.append(profile)
        return found


class _TieCheck:
    """Checks that the axes in each tie have one size."""

    def __init__(self, ties: Ties, positions: Sequence[int], fixed: Mapping[int, Shape]) -> None:
        tied_axes: dict[int, list[tuple[int, int]]] = {}  # Each input has here its tied axes, and the tie of each.
        for tie, members in enumerate(ties):
            for at, axis in members:
                tied_axes.setdefault(at, []).append((axis, tie))
        axes = [tuple(tied_axes.get(at, ())) for at in positions]
        self._distinct = list(dict.fromkeys(axes))
        self._of_input = [self._distinct.index(each) for each in axes]
        self._fixed_sizes = {(tie, fixed[at][axis]) for at in fixed for axis, tie in tied_axes.get(at, ())}
        self._count = len(ties)

    def passes(self, shapes: Shapes) -> bool:
        """Whether each tie has one size."""
        sizes = set(self._fixed_sizes)
        for index, shape in set(zip(self._of_input, shapes, strict=False)):
            for axis, tie in self._distinct[index]:
                sizes.add((tie, shape[axis] if axis < len(shape) else -1))
        return len(sizes) == self._count


def _least_and_greatest(spans: Sequence[Span]) -> tuple[Shape, Shape]:
    return tuple(span.min for span in spans), tuple(span.max for span in spans)
