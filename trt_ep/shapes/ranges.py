"""Which profiles an engine is built for: the user's, and those that it learns from the shapes that come."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import cast

from trt_ep.errors import BuildError
from trt_ep.runtime.io_layout import usual_shapes
from trt_ep.shapes.axes import FreeAxes
from trt_ep.shapes.user_profiles import UserProfile
from trt_ep.spec.partitioning import Partition, Partitioning
from trt_ep.spec.profiles import (
    LARGEST_SIZE,
    Axis,
    PartialProfile,
    Profile,
    Profiles,
    Shapes,
    Span,
    Ties,
    covers,
    exactly,
    holds,
    keeps_ties,
    nearest,
)

_GROWTH = 4
_MAX_LEARNED = 4  # Each profile costs a build's time.
_LARGEST_USUAL_VALUE = 3840  # TensorRT's TopK takes no larger count.
_LARGEST_VOLUME = 2**40  # TensorRT allows no tensor more elements.

_Bounds = tuple[int, int]


class Width(IntEnum):
    """How much of a free axis a profile takes. The cache stores these numbers."""

    GENEROUS = 0  # It takes as much as leaves TensorRT's memory static.
    GROWN = 1  # It takes the sizes that have been seen and, if those have changed, some times as much.
    PINNED = 2  # It takes one size.


class Ranges:
    """Works out an engine's profiles. It never changes."""

    def __init__(
        self, partition: Partition, partitioning: Partitioning, user_profiles: Sequence[UserProfile], wide: bool
    ) -> None:
        """`wide` is for TensorRT-RTX. The full edition times kernels for its ranges, so there they start narrow."""
        self.axes = FreeAxes(partition, partitioning)
        self.starts_wide = wide
        self.asked = list(dict.fromkeys(profile.for_partition(partition) for profile in user_profiles))
        """What each of the user's profiles says of this engine's inputs."""
        self._ports = partition.network.inputs

        known = self.asked
        if not partition.network.is_dynamic:
            known = [exactly(tuple(port.sizes for port in self._ports))]
        # The usual shapes of the whole model need not suit one branch of an If, so a run must show those of a branch.
        is_branch = bool(partition.guard) and partition.network.is_dynamic
        self.partial = [profile for profile in known if is_branch or any(None in spans for spans in profile)]
        """The user's profiles that leave some size open, which only a run can show."""
        self.whole = tuple(cast(Profile, profile) for profile in known if profile not in self.partial)
        """The user's profiles that decide every size. They come first in every plan."""

    def check_buildable(self, shapes: Shapes) -> None:
        """Raises BuildError for shapes that no engine of this partition can hold."""
        if not self._suit_network(shapes):
            raise BuildError("a tensor's shape is not the one that inference, or an earlier run, gave")
        if _is_beyond_profiles(shapes):
            raise BuildError("a value that decides a shape is beyond 2**31, which no profile can hold")

    def contradict_inference(self, shapes: Shapes) -> bool:
        """Whether a tensor has a higher rank than the network's input, or another size where that has a fixed one."""
        pairs = zip(self._ports, shapes, strict=True)
        return all(len(shape) >= len(port.sizes) for port, shape in pairs) and not self._suit_network(shapes)

    def is_extreme(self, shapes: Shapes) -> bool:
        """Whether a tensor has over a billion elements, or a shape value is beyond what TopK and its like take."""
        return any(
            max(map(abs, sizes), default=0) > _LARGEST_USUAL_VALUE if port.is_shape_tensor else math.prod(sizes) > 2**30
            for port, sizes in zip(self._ports, shapes, strict=True)
        )

    def are_served_by(self, profiles: Profiles, ties: Ties, shapes: Shapes | None, current: Profiles) -> bool:
        """Whether a plan holds the user's profiles, the shapes, and all that the current engine does."""
        return (
            profiles[: len(self.whole)] == self.whole
            and all(any(covers(profile, want) for profile in profiles) for want in (*self.partial, *current))
            and (shapes is None or (nearest(profiles, shapes) is not None and keeps_ties(ties, shapes)))
        )

    def usual(self, history: Sequence[tuple[Shapes, int]]) -> Shapes | None:
        """Returns the usual shapes among those that have run, empty ones aside."""

        def can_be_tuned_for(shapes: Shapes) -> bool:
            is_buildable = self._suit_network(shapes) and not _is_beyond_profiles(shapes)
            return is_buildable and not self.axes.has_empty_tensor(shapes)

        return usual_shapes([(shapes, runs) for shapes, runs in history if can_be_tuned_for(shapes)])

    def extended(
        self, current: Profiles, shapes: Shapes, opt: Shapes, widths: Mapping[Axis, Width], limits: Shapes | None
    ) -> Profiles:
        """Returns `current`, or the user's profiles, with one more that holds `shapes` and is tuned for `opt`.

        `limits` are the builder's answer to `FreeAxes.growth`. Without them no axis is generous.
        """
        learned = list(current[len(self.whole) :])
        last = (current or self.whole)[-1:]
        new = self._new_profile(shapes, opt, widths, limits, last, ())
        learned = [profile for profile in learned if not covers(new, profile)]
        for_user = [profile for profile in learned if any(covers(profile, want) for want in self.partial)][:1]
        others = [profile for profile in learned if profile not in for_user]
        dropped = tuple(others[: 1 - _MAX_LEARNED])
        if dropped:  # The new profile takes over their shapes, or traffic that repeats would rebuild for ever.
            new = self._new_profile(shapes, opt, widths, limits, last, dropped)
        kept = [profile for profile in others[len(dropped) :] if not covers(new, profile)]
        return (*self.whole, *for_user, *kept, new)

    def _suit_network(self, shapes: Shapes) -> bool:
        return all(
            len(shape) == len(port.sizes) and all(f in (-1, size) for f, size in zip(port.sizes, shape, strict=True))
            for port, shape in zip(self._ports, shapes, strict=True)
        )

    def _new_profile(
        self,
        shapes: Shapes,
        opt: Shapes,
        widths: Mapping[Axis, Width],
        limits: Shapes | None,
        last: Profiles,
        absorbed: Profiles,
    ) -> Profile:
        is_within_user_profile = any(_holds_where_known(profile, shapes) for profile in self.partial)
        widest = Width.GENEROUS if limits else Width.GROWN
        bounds = [[(size, size) for size in shape] for shape in shapes]
        for group in self.axes.groups(shapes):
            for at, axis in group:
                width = max(widths.get((at, axis), widest), widest)
                user_spans = [profile[at][axis] for profile in self.partial]
                if is_within_user_profile and all(user_spans):
                    bounds[at][axis] = _around(user_spans)
                elif limits and width == Width.GENEROUS:
                    generous = self._generous(group, shapes[at][axis], limits[at][axis])
                    bounds[at][axis] = _around([generous, *(profile[at][axis] for profile in absorbed)])
                elif width == Width.GROWN:
                    bounds[at][axis] = self._grown((at, axis), shapes[at][axis], opt[at][axis], last)

        for port, tensor, shape in zip(self._ports, bounds, shapes, strict=True):
            if not port.is_shape_tensor and math.prod(high for _, high in tensor) > _LARGEST_VOLUME:
                tensor[:] = [(low, size) for (low, _), size in zip(tensor, shape, strict=True)]
        tuned_for_opt = _profile(bounds, opt)
        return tuned_for_opt if holds(tuned_for_opt, opt) else _profile(bounds, shapes)

    def _generous(self, group: list[Axis], size: int, limit: int) -> _Bounds:
        is_value = self.axes.is_value(group)
        if is_value and abs(limit) == LARGEST_SIZE:  # The value enlarges no tensor, like the bounds of a Slice.
            return -LARGEST_SIZE, LARGEST_SIZE
        least = 0 if is_value or any(map(self.axes.may_be_empty, group)) else 1
        return min(size, limit, least), max(size, limit)

    def _grown(self, free: Axis, size: int, opt: int, last: Profiles) -> _Bounds:
        at, axis = free
        earlier = [profile[at][axis] for profile in last]
        seen: list[Sequence[int] | None] = [(size, opt), *earlier, *(profile[at][axis] for profile in self.partial)]
        if earlier:
            needs_room = not earlier[0].min <= size <= earlier[0].max
        else:  # A first range has room only where nothing is lost by it, or where the data decides the size.
            needs_room = self.starts_wide or bool(self.partial)
        if needs_room:
            seen.append((1, _GROWTH * size))
        low, high = _around(seen)
        return max(low, -LARGEST_SIZE), min(high, LARGEST_SIZE)


def _is_beyond_profiles(shapes: Shapes) -> bool:
    """Whether a size or a shape value has more than the 32 bits that a profile can hold."""
    return any(abs(size) > LARGEST_SIZE for shape in shapes for size in shape)


def _around(spans: Sequence[Sequence[int] | None]) -> _Bounds:
    sizes = [size for span in spans if span for size in span]
    return min(sizes), max(sizes)


def _profile(bounds: Sequence[Sequence[_Bounds]], opt: Shapes) -> Profile:
    return tuple(
        tuple(Span(low, size, high) for (low, high), size in zip(tensor, shape, strict=True))
        for tensor, shape in zip(bounds, opt, strict=True)
    )


def _holds_where_known(profile: PartialProfile, shapes: Shapes) -> bool:
    return all(
        span is None or span.min <= size <= span.max
        for spans, shape in zip(profile, shapes, strict=True)
        for span, size in zip(spans, shape, strict=True)
    )
