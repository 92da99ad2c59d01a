"""Turns the profiles that a user gives for the model into ranges for each engine's inputs."""

from __future__ import annotations

import logging
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trt_ep.errors import OptionError, suggest
from trt_ep.shapes.dimensions import dependent_dimensions, named_dimensions
from trt_ep.spec import dtypes
from trt_ep.spec.formulas import span_of, variables
from trt_ep.spec.options import Options
from trt_ep.spec.partitioning import Dim, Partition, Partitioning, Port, TensorSpec
from trt_ep.spec.profiles import LARGEST_SIZE, PartialProfile, Profile, Span, holds

log = logging.getLogger("trt_ep")

Spans = tuple[Span, ...]


class InputRanges:
    """Ranges for some of the model's inputs, by name: for their shapes, or for values that decide shapes."""

    def __init__(self) -> None:
        self.shapes: dict[str, Spans] = {}
        self.values: dict[str, Spans] = {}

    @staticmethod
    def of_engine(partitioning: Partitioning, partition: Partition, profile: Profile) -> InputRanges:
        """Returns what an engine's profile says of the model's inputs."""
        ranges = InputRanges()
        fed = {spec.name for spec in partitioning.inputs}
        for spec, port, spans in zip(partition.inputs, partition.network.inputs, profile, strict=True):
            if spec.name in fed:
                by_name = ranges.values if port.is_shape_tensor else ranges.shapes
                by_name[spec.name] = spans
        return ranges

    def holds(self, feeds: Mapping[str, Any], to_host: Callable[[Any], Any]) -> bool:
        """Whether a run's inputs are all within the ranges."""
        fed = [feeds[name].shape for name in self.shapes]
        fed += [tuple(to_host(feeds[name]).ravel().tolist()) for name in self.values]
        return holds((*self.shapes.values(), *self.values.values()), tuple(fed))


class UserProfile(InputRanges):
    """One of the user's profiles, checked against the model."""

    def __init__(self, given: Mapping[str, Any], partitioning: Partitioning, tolerate_unknown: bool) -> None:
        super().__init__()
        self.warnings: list[str] = []
        declared = {spec.name: spec for spec in partitioning.signature.inputs}
        dimensions = named_dimensions(partitioning.signature.inputs)
        by_dimension: dict[str, Span] = {}
        for name, triple in given.items():
            if name in declared and not (name in dimensions and _is_three_numbers(triple)):
                self._add_input(declared[name], triple)
            elif name in dimensions:
                by_dimension[name] = _span(name, triple, least=0)
            elif not any(name in each.boundary[0] for each in partitioning.partitions) or not tolerate_unknown:
                valid = suggest(name, [*sorted(dimensions), *declared])
                problem = f"A profile names {name!r}, which is no input or dimension of the model. {valid}"
                if not tolerate_unknown:
                    raise OptionError(problem)
                self.warnings.append(f"{problem} It is ignored: inner tensors need no entry.")
        self.given_by_input = set(self.shapes)
        self._complete(partitioning, by_dimension)
        self._symbols = _symbol_ranges(partitioning, self.shapes)

    def for_partition(self, partition: Partition) -> PartialProfile:
        """Returns the ranges that follow for an engine's inputs."""
        return tuple(map(self._tensor, partition.inputs, partition.network.inputs))

    def _complete(self, partitioning: Partitioning, by_dimension: dict[str, Span]) -> None:
        """Gives ranges to the inputs that the profile does not name, from those of their dimensions."""
        implied = dict(by_dimension)
        for spec in partitioning.signature.inputs:
            pairs = zip(spec.shape or (), self.shapes.get(spec.name, ()), strict=False)
            implied = {size: span for size, span in pairs if isinstance(size, str)} | implied
        for name, formula in dependent_dimensions(partitioning.signature.inputs).items():
            span = span_of(formula, implied)
            if span:
                by_dimension.setdefault(name, span)
        read = {spec.name for each in partitioning.partitions if each.backend == "tensorrt" for spec in each.inputs}
        for spec in partitioning.inputs:
            if spec.name in self.shapes or spec.shape is None:
                continue
            spans = [Span(n, n, n) if isinstance(n, int) else by_dimension.get(n or "") for n in spec.shape]
            if None not in spans:
                self.shapes[spec.name] = tuple(span for span in spans if span)
            elif spec.name in read:
                axis = spans.index(None)
                problem = (
                    f"A profile gives no range for dimension {spec.shape[axis] or axis!r} of the input {spec.name!r}"
                )
                raise OptionError(" ".join([f"{problem}.", *self.warnings]))

    def _tensor(self, spec: TensorSpec, port: Port) -> tuple[Span | None, ...]:
        known: tuple[Span | None, ...]
        if port.is_shape_tensor:
            known = self.values.get(spec.name) or tuple(map(self._derive, spec.values or ()))
        else:
            derived = map(self._derive, spec.shape or ())
            known = self.shapes.get(spec.name) or tuple(s and Span(*(max(n, 0) for n in s)) for s in derived)
        if len(known) != len(port.sizes):
            known = (None,) * len(port.sizes)
        return tuple(span if size < 0 else Span(size, size, size) for span, size in zip(known, port.sizes, strict=True))

    def _derive(self, size: Dim) -> Span | None:
        if isinstance(size, str):
            return span_of(size, self._symbols)
        return None if size is None else Span(size, size, size)

    def _add_input(self, spec: TensorSpec, triple: Any) -> None:
        try:
            low, opt, high = ([shape] if isinstance(shape, int) else list(shape) for shape in triple)
            columns = list(zip(low, opt, high, strict=True))
        except (TypeError, ValueError):
            raise OptionError(
                f"The profile for the input {spec.name!r} must be three shapes of one rank, not {triple!r}"
            ) from None
        declared = (None,) * len(columns) if spec.shape is None else spec.shape
        if _are_values(spec, columns):
            # Its shape is fixed, so the numbers are its values, as TensorRT has it for shape tensors.
            self.values[spec.name] = tuple(_span(spec.name, column, least=-LARGEST_SIZE) for column in columns)
            return
        if len(columns) != len(declared):
            raise OptionError(
                f"The profile for {spec.name!r} has rank {len(columns)}, but the input has {len(declared)}"
            )
        for axis, (size, column) in enumerate(zip(declared, columns, strict=True)):
            if isinstance(size, int) and column != (size,) * 3:
                self.warnings.append(
                    f"The profile for {spec.name!r} has {column} on axis {axis}, which the model fixes at {size}."
                )
        self.shapes[spec.name] = tuple(
            Span(size, size, size) if isinstance(size, int) else _span(spec.name, column, least=0)
            for size, column in zip(declared, columns, strict=True)
        )


def user_profiles(options: Options, partitioning: Partitioning, warn: bool) -> list[UserProfile]:
    """Returns all the session's profiles. Raises OptionError for one that cannot be used."""
    profiles = [UserProfile(given, partitioning, options.profiles_name_inner_tensors) for given in options.profiles]
    if warn:
        for warning in dict.fromkeys(each for profile in profiles for each in profile.warnings):
            log.warning("%s", warning)
    return profiles


def _are_values(spec: TensorSpec, columns: Sequence[tuple[object, ...]]) -> bool:
    """Whether a profile's entry for an input has a range for each of its elements, and not for each of its axes."""
    sizes = [size for size in spec.shape or () if isinstance(size, int)]
    if spec.type not in dtypes.INDEX_TYPES or spec.shape != tuple(sizes) or math.prod(sizes) != len(columns):
        return False
    return len(sizes) <= 1 or list(columns) != [(size,) * 3 for size in sizes]


def _symbol_ranges(partitioning: Partitioning, shapes: Mapping[str, Spans]) -> dict[str, Span]:
    """Returns the range of each symbol from which the sizes of inner tensors may be worked out."""
    ranges = {symbol: shapes[name][axis] for symbol, (name, axis) in partitioning.symbols.items() if name in shapes}
    doubtful: set[str] = set()
    for kept, other in partitioning.broadcasts:
        # Inference takes a broadcast's size from one operand, which may be the one whose size is 1.
        assumed = span_of(kept, ranges)
        actual = span_of(other, ranges)
        if assumed and actual and assumed.min <= 1 and not assumed.min <= actual.min <= actual.max <= assumed.max:
            doubtful.update(variables(kept))
    return {symbol: span for symbol, span in ranges.items() if symbol not in doubtful}


def _is_three_numbers(triple: Any) -> bool:
    return isinstance(triple, tuple | list) and all(isinstance(size, int) for size in triple)


def _span(name: str, triple: Any, least: int) -> Span:
    try:
        span = Span(*map(operator.index, triple))
    except TypeError:
        raise OptionError(f"The profile for {name!r} must be integers (min, opt, max), not {triple!r}") from None
    if not least <= span.min <= span.opt <= span.max <= LARGEST_SIZE:
        raise OptionError(f"The profile for {name!r} needs {least} <= min <= opt <= max < 2**31, not {tuple(span)}")
    return span
