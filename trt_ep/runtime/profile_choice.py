"""Finds which of an engine's profiles hold a run's shapes.

A decoder has dozens of KV caches with the same ranges and ties. Such inputs are checked once for each new shape.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from operator import contains

from trt_ep.spec.profiles import Profiles, Shape, Shapes, Span, Ties, holds


class _Bounds:
    """The ranges of an input's axes in one profile, and the last shape that they have held."""

    __slots__ = ("last_held", "ranges")

    def __init__(self, spans: Sequence[Span]) -> None:
        self.ranges = [range(span.min, span.max + 1) for span in spans]
        self.last_held: Shape | None = None


class ProfileMatcher:
    """Matches the shapes of the inputs at `positions`. The engine's other inputs have the shapes in `fixed`."""

    def __init__(self, profiles: Profiles, ties: Ties, positions: Sequence[int], fixed: Mapping[int, Shape]) -> None:
        self.profiles = profiles
        self.ties = ties
        index_of = {at: index for index, at in enumerate(positions)}
        # Each tie has here the sizes that the fixed inputs give it, and its axes among the other inputs.
        self._tied: list[tuple[set[int], list[tuple[int, int]]]] = []
        for tie in ties:
            fixed_sizes = {fixed[at][axis] for at, axis in tie if at in fixed}
            self._tied.append((fixed_sizes, [(index_of[at], axis) for at, axis in tie if at in index_of]))
        self._bounds: list[tuple[int, list[_Bounds]]] = []
        for index, profile in enumerate(profiles):
            if holds(tuple(profile[at] for at in fixed), tuple(fixed.values())):
                distinct = {profile[at]: _Bounds(profile[at]) for at in positions}
                self._bounds.append((index, [distinct[profile[at]] for at in positions]))

    def matching(self, shapes: Shapes) -> list[int]:
        """Returns the indices of the profiles that hold the shapes. There are none if tied axes differ."""
        found = []
        for profile, of_inputs in self._bounds:
            for bounds, shape in zip(of_inputs, shapes):
                if shape != bounds.last_held:
                    if len(shape) != len(bounds.ranges) or False in map(contains, bounds.ranges, shape):
                        break
                    bounds.last_held = shape
            else:
                found.append(profile)
        if found:  # Only then is every shape known to have its tied axes.
            for fixed_sizes, axes in self._tied:
                sizes = fixed_sizes.copy()
                for index, axis in axes:
                    sizes.add(shapes[index][axis])
                if len(sizes) > 1:
                    return []
        return found
