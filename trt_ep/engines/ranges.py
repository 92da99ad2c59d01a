"""Which profiles an engine is built for: the user's, and those that it learns from the shapes that come."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import cast

from trt_ep.engines.dimensions import dependent_dimensions
from trt_ep.engines.given import GivenProfile
from trt_ep.runtime.view import usual_shapes
from trt_ep.spec.formulas import span_of
from trt_ep.spec.partitioning import Dim, Partition, Partitioning
from trt_ep.spec.profiles import LARGEST_SIZE, Profile, Profiles, Shapes, Span, covers, exactly, holds, nearest

Axis = tuple[int, int]
"""An input's position, and that of one of its dimensions or, for a shape tensor, of its elements."""

_LARGEST_VOLUME = 2**40  # TensorRT's limit on the elements of a tensor.
_MODERATE_SIZE = 32767  # What NVIDIA's own provider builds for when it is told nothing.
_GROWTH = 4
_MOST_LEARNED = 4  # Each profile costs a build's time.


class Width(IntEnum):
    """How much of a free axis a profile takes."""

    WIDE = 0  # All that TensorRT allows.
    MODERATE = 1
    GROWN = 2  # What has been seen and, if that has changed, some times as much.
    PINNED = 3


class Ranges:
    """The user's profiles are `whole` where they decide every size. The rest is learned."""

    def __init__(
        self, partition: Partition, partitioning: Partitioning, given: Sequence[GivenProfile], wide: bool
    ) -> None:
        """`wide` is for TensorRT-RTX. The full edition times kernels for its ranges, so there they start narrow."""
        self._ports = partition.network.inputs
        self._start_wide = wide
        # A quantized plan holds 8 bytes for each index that a tensor's third axis from the end may have.
        self._widest = _MODERATE_SIZE if partition.network.is_quantized else LARGEST_SIZE
        derived = list(dict.fromkeys(profile.for_partition(partition) for profile in given))
        if not partition.network.is_dynamic:
            derived = [exactly(tuple(port.sizes for port in self._ports))]
        # The usual shapes of the whole model need not suit one branch of an If, so a run must show those of a branch.
        is_branch = bool(partition.guard) and partition.network.is_dynamic
        self._partial = [each for each in derived if is_branch or any(None in spans for spans in each)]
        self.whole = tuple(cast(Profile, profile) for profile in derived if profile not in self._partial)
        self.has_gaps = bool(self._partial)
        self._dependent = dependent_dimensions(partitioning.signature.inputs)
        self._names: dict[Axis, Dim] = {}
        for at, (spec, port) in enumerate(zip(partition.inputs, self._ports, strict=True)):
            dims = (None,) * len(port.sizes) if port.is_shape_tensor else partitioning.as_declared(spec).shape or ()
            free = (axis for axis, size in enumerate(port.sizes) if size < 0)
            self._names |= {(at, axis): dims[axis] if dims.count(dims[axis]) == 1 else None for axis in free}

    def admit(self, shapes: Shapes) -> bool:
        """Whether the shapes agree with all that the network fixes."""
        return all(
            len(shape) == len(port.sizes) and all(f in (-1, size) for f, size in zip(port.sizes, shape, strict=True))
            for port, shape in zip(self._ports, shapes, strict=True)
        )

    def has_empty_tensor(self, shapes: Shapes) -> bool:
        """Whether a free dimension is 0."""
        return any(not shapes[at][axis] and not self._ports[at].is_shape_tensor for at, axis in self._names)

    def serve(self, shapes: Shapes | None, current: Profiles, profiles: Profiles) -> bool:
        """Whether a plan with `profiles` will do. One that held less than `current` could take turns with it."""
        return (
            profiles[: len(self.whole)] == self.whole
            and all(any(covers(profile, want) for profile in profiles) for want in (*self._partial, *current))
            and (shapes is None or nearest(profiles, shapes) is not None)
        )

    def groups(self, shapes: Shapes) -> list[list[Axis]]:
        """Free axes that probably vary together, and so are tried together. Nothing takes them to be equal."""
        found: dict[object, list[Axis]] = {}
        for (at, axis), name in self._names.items():
            found.setdefault((name or axis, shapes[at][axis]), []).append((at, axis))
        return list(found.values())

    def usual(self, history: Sequence[tuple[Shapes, int]]) -> Shapes | None:
        """The usual shapes among those that have run, empty ones aside."""
        return usual_shapes([pair for pair in history if self.admit(pair[0]) and not self.has_empty_tensor(pair[0])])

    def without_empty(self, shapes: Shapes) -> Shapes:
        """The nearest shapes that have no empty tensor. A mask that covers a past grows with it."""
        sizes = {key: shapes[key[0]][key[1]] for key in self._names if not self._ports[key[0]].is_shape_tensor}
        if 0 not in sizes.values():
            return shapes
        sizes = {key: size or 1 for key, size in sizes.items()}
        named = {str(self._names[key]): Span(size, size, size) for key, size in sizes.items()}
        for key in sizes:
            if span := span_of(self._dependent.get(str(self._names[key]), ""), named):
                sizes[key] = span.opt
        return tuple(tuple(sizes.get((at, axis), n) for axis, n in enumerate(shape)) for at, shape in enumerate(shapes))

    def extended(self, current: Profiles, shapes: Shapes, opt: Shapes, widths: Mapping[Axis, Width]) -> Profiles:
        """`current`, or the user's profiles, with one that holds `shapes`. It is tuned for `opt` where it can be."""
        inside = [p for p in self._partial if all(not s or s.min <= n <= s.max for s, n in _pairs(p, shapes))]
        sized = [
            self._spans(at, shapes, opt, widths, (current or self.whole)[-1:], bool(inside))
            for at in range(len(shapes))
        ]
        ranges = tuple(tuple(Span(low, low, high) for low, high in spans) for spans in sized)
        best = opt if holds(ranges, opt) else shapes
        new = tuple(
            tuple(s._replace(opt=n) for s, n in zip(*pair, strict=True)) for pair in zip(ranges, best, strict=True)
        )
        kept = self.whole
        learned = [profile for profile in current[len(kept) :] if not covers(new, profile)]
        asked = [profile for profile in learned if any(covers(profile, want) for want in self._partial)][:1]
        recent = [profile for profile in learned if profile not in asked][1 - _MOST_LEARNED :]
        return (*kept, *asked, *recent, new)

    def _spans(
        self, at: int, shapes: Shapes, opt: Shapes, widths: Mapping[Axis, Width], last: Profiles, inside_given: bool
    ) -> list[tuple[int, int]]:
        port, spans, wide = self._ports[at], [], []
        for axis, size in enumerate(shapes[at]):
            width = max(widths.get((at, axis), Width.WIDE), Width.WIDE if self._start_wide else Width.GROWN)
            given = [profile[at][axis] for profile in self._partial]
            seen = [size, opt[at][axis], *(n for profile in last for n in profile[at][axis])]
            seen += [n for span in given if span for n in span]
            low, high = min(seen), max(seen)
            if (at, axis) not in self._names:
                low = high = size
            elif inside_given and all(given):
                low, high = min(span.min for span in given if span), max(span.max for span in given if span)
            elif width == Width.PINNED:
                low = high = size
            elif width == Width.WIDE:
                low, high = -LARGEST_SIZE, LARGEST_SIZE
                wide += [axis] * (not port.is_shape_tensor)
            elif width == Width.MODERATE:
                low, high = min(low, 1), max(high, _GROWTH * size if size > _MODERATE_SIZE else _MODERATE_SIZE)
            elif self._has_outgrown(size, [profile[at][axis] for profile in last]):
                low, high = min(low, 1, _GROWTH * size), max(high, _GROWTH * size)
            spans.append((max(low, -LARGEST_SIZE), min(high, LARGEST_SIZE)))
        # Wide axes share what the limit on a tensor's volume leaves, and one that is already large goes first.
        room = _LARGEST_VOLUME // math.prod(max(high, 1) for axis, (_, high) in enumerate(spans) if axis not in wide)
        for left, axis in zip(range(len(wide), 0, -1), sorted(wide, key=lambda axis: -shapes[at][axis]), strict=True):
            share = min(int(room ** (1 / left)) if left > 1 else room, self._widest)
            size = shapes[at][axis]
            spans[axis] = 0, min(max(share, min(_GROWTH * size, room), size, 1), LARGEST_SIZE)
            room //= spans[axis][1]
        return spans

    def _has_outgrown(self, size: int, last: Sequence[Span]) -> bool:
        """A first range has room only where nothing is lost by it, or where the data decides the size."""
        return not last[0].min <= size <= last[0].max if last else self._start_wide or self.has_gaps


def _pairs(profile: Sequence[Sequence[Span | None]], shapes: Shapes) -> list[tuple[Span | None, int]]:
    return [pair for spans, shape in zip(profile, shapes, strict=True) for pair in zip(spans, shape, strict=True)]
