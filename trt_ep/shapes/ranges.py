"""Which profiles an engine is built for: the user's, and those that it learns from the shapes that come."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import cast

from trt_ep.errors import BuildError
from trt_ep.runtime.io_layout import usual_shapes
from trt_ep.shapes.dimensions import dependent_dimensions, past_dimensions
from trt_ep.shapes.user_profiles import UserProfile
from trt_ep.spec.formulas import span_of
from trt_ep.spec.growth import AxisGroup, Growth
from trt_ep.spec.partitioning import Dim, Partition, Partitioning
from trt_ep.spec.profiles import (
    LARGEST_SIZE,
    Axis,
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
_USUAL_LIMIT = 32767  # What NVIDIA's own provider builds for when it is told nothing.
_MAX_GROWTH = 256  # An axis passes that limit only where it is long already, as sound is.
_LARGEST_USUAL_VALUE = 3840
_LARGEST_VOLUME = 2**40  # TensorRT's limit on the elements of a tensor.
# A batch doubles as often as a length does once that has reached these sizes.
_USUAL_LENGTH = 128
_USUAL_PAST = 512
# A model with none of these only maps rows to rows, and a program may well give it none.
_NEED_ELEMENTS = re.compile("Conv|Pool|Reshape|Attention|LSTM|GRU|RNN|Resize")


class Width(IntEnum):
    """How much of a free axis a profile takes."""

    GENEROUS = 0  # As much as leaves TensorRT's memory static.
    GROWN = 1  # What has been seen and, if that has changed, some times as much.
    PINNED = 2


class Ranges:
    """The user's profiles are `whole` where they decide every size. The rest is learned."""

    def __init__(
        self, partition: Partition, partitioning: Partitioning, given: Sequence[UserProfile], wide: bool
    ) -> None:
        """`wide` is for TensorRT-RTX. The full edition times kernels for its ranges, so there they start narrow."""
        self._ports = partition.network.inputs
        self.starts_wide = wide
        # A quantized plan holds 8 bytes for each index that a tensor's third axis from the end may have.
        self._most_growth = _GROWTH if partition.network.is_quantized else _MAX_GROWTH
        self.asked = list(dict.fromkeys(profile.for_partition(partition) for profile in given))
        derived = self.asked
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
        self._pasts = past_dimensions(partitioning.signature.inputs)
        self._may_be_empty = self._axes_that_may_be_empty(partition, partitioning)

    def admit(self, shapes: Shapes) -> bool:
        """Whether the shapes agree with all that the network fixes."""
        return all(
            len(shape) == len(port.sizes) and all(f in (-1, size) for f, size in zip(port.sizes, shape, strict=True))
            for port, shape in zip(self._ports, shapes, strict=True)
        )

    def check_buildable(self, shapes: Shapes) -> None:
        """Raises BuildError for shapes that no engine of this partition can hold."""
        if not self.admit(shapes):
            raise BuildError("a tensor's shape is not the one that ONNX's shape inference gives")
        if self.is_beyond_profiles(shapes):
            raise BuildError("a value that decides a shape is beyond 2**31, which no profile can hold")

    def is_beyond_profiles(self, shapes: Shapes) -> bool:
        """Whether a size or a shape value has more than the 32 bits that a profile can hold."""
        return any(abs(size) > LARGEST_SIZE for shape in shapes for size in shape)

    def is_extreme(self, shapes: Shapes) -> bool:
        """Whether a tensor has over a billion elements, or a shape value is beyond what TopK and its like take."""
        pairs = zip(self._ports, shapes, strict=True)
        return any(
            max(map(abs, sizes), default=0) > _LARGEST_USUAL_VALUE if port.is_shape_tensor else math.prod(sizes) > 2**30
            for port, sizes in pairs
        )

    def has_empty_tensor(self, shapes: Shapes) -> bool:
        """Whether a free dimension is 0."""
        return any(not shapes[at][axis] and not self._ports[at].is_shape_tensor for at, axis in self._names)

    def serve(self, shapes: Shapes | None, current: Profiles, profiles: Profiles, ties: Ties) -> bool:
        """Whether a plan with `profiles` will do. One that held less than `current` could take turns with it."""
        return (
            profiles[: len(self.whole)] == self.whole
            and all(any(covers(profile, want) for profile in profiles) for want in (*self._partial, *current))
            and (shapes is None or (nearest(profiles, shapes) is not None and keeps_ties(ties, shapes)))
        )

    def ties(self, profiles: Profiles, shapes: Shapes | None, earlier: Ties | None) -> Ties:
        """Returns the axes that share a name in the model and have always been equal, which TensorRT is then told.

        `earlier` has the ties of the engine that is being replaced, if there is one.
        """
        tied_before = {axis: group for group in earlier or () for axis in group}
        found: dict[object, list[Axis]] = {}
        for (at, axis), name in self._names.items():
            is_named = isinstance(name, str) and name != "None" and "?" not in name and "UpTo" not in name
            if is_named and (earlier is None or (at, axis) in tied_before):
                spans = tuple(profile[at][axis] for profile in profiles)
                key = name, spans, shapes and shapes[at][axis], tied_before.get((at, axis))
                found.setdefault(key, []).append((at, axis))
        return tuple(tuple(group) for group in found.values() if len(group) > 1)

    def growth(self, shapes: Shapes) -> Growth:
        """Describes how the free axes may grow from these shapes, for the builder to find their limits."""
        start = self.without_empty(shapes)
        names = {name: axis for axis, name in self._names.items() if isinstance(name, str)}
        known = {name: Span(*[start[at][axis]] * 3) for name, (at, axis) in names.items()}
        formulas = {}
        for (at, axis), name in self._names.items():
            formula = self._dependent.get(str(name), "")
            if (span := span_of(formula, known)) and span.opt == start[at][axis]:
                formulas[at, axis] = formula
        groups = [self._axis_group(axes, start) for axes in self.groups(start) if axes[0] not in formulas]
        return Growth(start, tuple(groups), formulas, names)

    def groups(self, shapes: Shapes) -> list[list[Axis]]:
        """Free axes that probably vary together, and so are tried together."""
        found: dict[object, list[Axis]] = {}
        for (at, axis), name in self._names.items():
            found.setdefault((name or axis, shapes[at][axis]), []).append((at, axis))
        return list(found.values())

    def usual(self, history: Sequence[tuple[Shapes, int]]) -> Shapes | None:
        """The usual shapes among those that have run, empty ones aside."""
        return usual_shapes(
            [
                pair
                for pair in history
                if self.admit(pair[0]) and not self.is_beyond_profiles(pair[0]) and not self.has_empty_tensor(pair[0])
            ]
        )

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

    def extended(
        self, current: Profiles, shapes: Shapes, opt: Shapes, widths: Mapping[Axis, Width], limits: Shapes | None
    ) -> Profiles:
        """`current`, or the user's profiles, with one that holds `shapes`. It is tuned for `opt` where it can be.

        `limits` are the builder's answer to `growth`. Without them no axis is generous.
        """
        inside = any(all(not s or s.min <= n <= s.max for s, n in _pairs(p, shapes)) for p in self._partial)
        last = (current or self.whole)[-1:]
        sized = [[(size, size) for size in shape] for shape in shapes]
        for group in self.groups(shapes):
            for at, axis in group:
                width = max(widths.get((at, axis), Width.GENEROUS), Width.GENEROUS if limits else Width.GROWN)
                given = [profile[at][axis] for profile in self._partial]
                if inside and all(given):
                    sized[at][axis] = min(s.min for s in given if s), max(s.max for s in given if s)
                elif limits and width == Width.GENEROUS:
                    sized[at][axis] = self._generous(group, shapes[at][axis], limits[at][axis])
                elif width == Width.GROWN:
                    sized[at][axis] = self._grown((at, axis), shapes[at][axis], opt[at][axis], last)
        for port, spans, shape in zip(self._ports, sized, shapes, strict=True):
            if not port.is_shape_tensor and math.prod(high for _, high in spans) > _LARGEST_VOLUME:
                spans[:] = [(low, size) for (low, _), size in zip(spans, shape, strict=True)]
        ranges = tuple(tuple(Span(low, low, high) for low, high in spans) for spans in sized)
        best = opt if holds(ranges, opt) else shapes
        new = tuple(
            tuple(s._replace(opt=n) for s, n in zip(*pair, strict=True)) for pair in zip(ranges, best, strict=True)
        )
        kept = self.whole
        learned = [profile for profile in current[len(kept) :] if not covers(new, profile)]
        asked = [profile for profile in learned if any(covers(profile, want) for want in self._partial)][:1]
        recent = [profile for profile in learned if profile not in asked][1 - _MAX_LEARNED :]
        return (*kept, *asked, *recent, new)

    def _axes_that_may_be_empty(self, partition: Partition, partitioning: Partitioning) -> set[Axis]:
        """A range from 0 makes the builder allow for empty tensors in every Reshape, which can double its time."""
        if not any(map(_NEED_ELEMENTS.search, partition.op_types)):
            return set(self._names)
        model_inputs = {spec.name for spec in partitioning.signature.inputs}
        found = set()
        for (at, axis), name in self._names.items():
            is_inner = partition.inputs[at].name not in model_inputs
            is_sized_by_data = is_inner and (name is None or "UpTo" in str(name))
            if is_sized_by_data or name in self._pasts:
                found.add((at, axis))
        return found

    def _axis_group(self, axes: list[Axis], start: Shapes) -> AxisGroup:
        at, axis = axes[0]
        size = abs(start[at][axis])
        given = [profile[at][axis] for profile in self._partial]
        if given and all(given):  # The user's ranges are spent first, and the other axes get the room that is left.
            return AxisGroup(tuple(axes), math.inf, max(size, *(span.max for span in given if span)))
        if all(self._ports[position].is_shape_tensor for position, _ in axes):
            return AxisGroup(tuple(axes), max(size, _USUAL_LENGTH), LARGEST_SIZE)
        usual = _USUAL_PAST if self._names[at, axis] in self._pasts else _USUAL_LENGTH if axis else 1
        most = min(max(_USUAL_LIMIT, self._most_growth * size), LARGEST_SIZE)
        power = self._ports[at].shape[1:].count(-1) if axis else 1
        return AxisGroup(tuple(axes), max(size, usual), most, power)

    def _generous(self, group: list[Axis], size: int, limit: int) -> tuple[int, int]:
        is_value = all(self._ports[at].is_shape_tensor for at, _ in group)
        if is_value and abs(limit) == LARGEST_SIZE:  # It enlarges no tensor, like the bounds of a Slice.
            return -LARGEST_SIZE, LARGEST_SIZE
        least = 1 if self._may_be_empty.isdisjoint(group) and not is_value else 0
        return min(size, limit, least), max(size, limit)

    def _grown(self, free: Axis, size: int, opt: int, last: Profiles) -> tuple[int, int]:
        at, axis = free
        earlier = [profile[at][axis] for profile in last]
        given = [profile[at][axis] for profile in self._partial]
        seen = [size, opt, *(n for span in (*earlier, *given) if span for n in span)]
        # A first range has room only where nothing is lost by it, or where the data decides the size.
        has_outgrown = not earlier[0].min <= size <= earlier[0].max if earlier else self.starts_wide or self.has_gaps
        if has_outgrown:
            seen += [1, _GROWTH * size]
        return max(min(seen), -LARGEST_SIZE), min(max(seen), LARGEST_SIZE)


def _pairs(profile: Sequence[Sequence[Span | None]], shapes: Shapes) -> list[tuple[Span | None, int]]:
    return [pair for spans, shape in zip(profile, shapes, strict=True) for pair in zip(spans, shape, strict=True)]
