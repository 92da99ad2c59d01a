"""The free axes of one engine's inputs: their names, which of them vary together, and how far they may grow."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from trt_ep.shapes.dimensions import dependent_dimensions, past_dimensions
from trt_ep.spec.formulas import span_of
from trt_ep.spec.growth import AxisGroup, Growth
from trt_ep.spec.partitioning import Dim, Partition, Partitioning
from trt_ep.spec.profiles import LARGEST_SIZE, Axis, PartialProfile, Profiles, Shapes, Span, Ties

_USUAL_LIMIT = 32767  # NVIDIA's own provider builds up to this size when it is told nothing.
_MAX_GROWTH = 256  # An axis passes that limit only if it is long already, as sound is.
# A quantized plan holds 8 bytes for each index that a tensor's third axis from the end may have.
_MAX_QUANTIZED_GROWTH = 4
# A batch doubles as often as a length does, once the length has reached these sizes.
_USUAL_LENGTH = 128
_USUAL_PAST = 512
_RESERVE_TENSOR_BYTES = 1 << 40  # TensorRT allows a tensor that many elements.
# A model with none of these operators only maps rows to rows, and a program may well give it no rows.
_NEED_ELEMENTS = re.compile("Conv|Pool|Reshape|Attention|LSTM|GRU|RNN|Resize")


class FreeAxes:
    """Each axis is a pair of the input's position and the axis's. A shape tensor's values count as its axes."""

    def __init__(self, partition: Partition, partitioning: Partitioning) -> None:
        model_inputs = partitioning.signature.inputs
        self._ports = partition.network.inputs
        self._max_growth = _MAX_QUANTIZED_GROWTH if partition.network.is_quantized else _MAX_GROWTH
        self._formulas = dependent_dimensions(model_inputs)
        self._pasts = past_dimensions(model_inputs)
        self._names = _names_of(partition, partitioning)
        fed = {spec.name for spec in model_inputs}
        self._inner = {(at, axis) for at, axis in self._names if partition.inputs[at].name not in fed}
        self._maps_rows = not any(map(_NEED_ELEMENTS.search, partition.op_types))

    def is_value(self, group: Sequence[Axis]) -> bool:
        """Whether these are all values of shape tensors."""
        return all(self._ports[at].is_shape_tensor for at, _ in group)

    def may_be_empty(self, axis: Axis) -> bool:
        """Whether its range starts from 0. That can double a build's time, since every Reshape must allow for it."""
        name = self._names[axis]
        is_sized_by_data = axis in self._inner and (name is None or "UpTo" in str(name))
        return self._maps_rows or is_sized_by_data or name in self._pasts

    def has_empty_tensor(self, shapes: Shapes) -> bool:
        """Whether a free dimension is 0."""
        return 0 in self._sizes(shapes).values()

    def without_empty(self, shapes: Shapes) -> Shapes:
        """Returns the nearest shapes that have no empty tensor. A mask that covers a past grows with it."""
        if not self.has_empty_tensor(shapes):
            return shapes
        sizes = {axis: size or 1 for axis, size in self._sizes(shapes).items()}
        known = {str(self._names[axis]): Span(size, size, size) for axis, size in sizes.items()}
        for axis in sizes:
            span = span_of(self._formula(axis), known)
            if span:
                sizes[axis] = span.opt
        return tuple(tuple(sizes.get((at, axis), n) for axis, n in enumerate(shape)) for at, shape in enumerate(shapes))

    def groups(self, shapes: Shapes) -> list[list[Axis]]:
        """Returns the axes in groups that probably vary together, and whose ranges are therefore tried together."""
        found: dict[object, list[Axis]] = {}
        for (at, axis), name in self._names.items():
            size = shapes[at][axis]
            # A sample can give an inner vector one element by chance, which does not make it a batch.
            is_alone = name is None and size == 1 and self._is_inner_vector(at)
            key = at if is_alone else (name or axis, size)
            found.setdefault(key, []).append((at, axis))
        return list(found.values())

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
                size = shapes[at][axis] if shapes else None
                found.setdefault((name, spans, size, tied_before.get((at, axis))), []).append((at, axis))
        return tuple(tuple(group) for group in found.values() if len(group) > 1)

    def growth(self, shapes: Shapes, user_ranges: Sequence[PartialProfile]) -> Growth:
        """Describes how the axes may grow from these shapes, for the builder to find their limits."""
        start = self.without_empty(shapes)
        names = {name: axis for axis, name in self._names.items() if isinstance(name, str)}
        known = {name: Span(*[start[at][axis]] * 3) for name, (at, axis) in names.items()}
        formulas = {}
        for at, axis in self._names:
            formula = self._formula((at, axis))
            span = span_of(formula, known)
            if span and span.opt == start[at][axis]:
                formulas[at, axis] = formula
        leading = (axes for axes in self.groups(start) if axes[0] not in formulas)
        groups = tuple(self._growing_group(axes, start, user_ranges) for axes in leading)
        return Growth(start, groups, formulas, names)

    def growth_for_reserve(self, growth: Growth) -> Growth | None:
        """Returns the growth for a last profile, in which inner tensors are as large as TensorRT allows.

        Such a tensor's size can depend on the data, so that no sample shows its limit. A run that needs this profile
        allocates memory, but it gets an answer where nothing may be built. Returns None if no such size is open.
        """
        groups = []
        for group in growth.groups:
            is_open = group.usual != math.inf and self._inner.issuperset(group.axes)
            groups.append(replace(group, most=LARGEST_SIZE) if is_open else group)
        if tuple(groups) == growth.groups:
            return None
        return replace(growth, groups=tuple(groups), max_tensor_bytes=_RESERVE_TENSOR_BYTES)

    def _growing_group(self, axes: list[Axis], start: Shapes, user_ranges: Sequence[PartialProfile]) -> AxisGroup:
        at, axis = axes[0]
        size = abs(start[at][axis])
        spans = [profile[at][axis] for profile in user_ranges]
        if spans and all(spans):  # The user's ranges are spent first, and the other axes get the room that is left.
            return AxisGroup(tuple(axes), math.inf, max(size, *(span.max for span in spans if span)))
        if self.is_value(axes):
            return AxisGroup(tuple(axes), max(size, _USUAL_LENGTH), LARGEST_SIZE)

        is_batch = axis == 0 and not (self._names[at, axis] is None and self._is_inner_vector(at))
        if self._names[at, axis] in self._pasts:
            usual = _USUAL_PAST
        else:
            usual = 1 if is_batch else _USUAL_LENGTH
        most = min(max(_USUAL_LIMIT, self._max_growth * size), LARGEST_SIZE)
        power = 1 if axis == 0 else self._ports[at].shape[1:].count(-1)
        return AxisGroup(tuple(axes), max(size, usual), most, power)

    def _is_inner_vector(self, at: int) -> bool:
        port = self._ports[at]
        return len(port.shape) == 1 and not port.is_shape_tensor and (at, 0) in self._inner

    def _sizes(self, shapes: Shapes) -> Mapping[Axis, int]:
        return {(at, axis): shapes[at][axis] for at, axis in self._names if not self._ports[at].is_shape_tensor}

    def _formula(self, axis: Axis) -> str:
        return self._formulas.get(str(self._names[axis]), "")


def _names_of(partition: Partition, partitioning: Partitioning) -> dict[Axis, Dim]:
    """Returns each free axis's name. One that a tensor has twice, as in `[n, n]` or `[?, ?]`, tells nothing."""
    names: dict[Axis, Dim] = {}
    for at, (spec, port) in enumerate(zip(partition.inputs, partition.network.inputs, strict=True)):
        dims = (None,) * len(port.sizes) if port.is_shape_tensor else partitioning.as_declared(spec).shape or ()
        for axis, size in enumerate(port.sizes):
            if size < 0:
                names[at, axis] = dims[axis] if dims.count(dims[axis]) == 1 else None
    return names
