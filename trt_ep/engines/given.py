"""From the profiles that a user gives for the model, to profiles for each engine."""

from __future__ import annotations

import logging
import operator
from collections.abc import Callable, Mapping
from typing import Any

from trt_ep.errors import OptionError, suggest
from trt_ep.spec import dtypes
from trt_ep.spec.options import Options
from trt_ep.spec.partitioning import Dim, Partition, Partitioning, TensorSpec
from trt_ep.spec.profiles import LARGEST_SIZE, PartialProfile, Span, holds

log = logging.getLogger("trt_ep")

Spans = tuple[Span, ...]


class GivenProfile:
    """One of the user's profiles, checked against the model."""

    def __init__(self, given: Mapping[str, Any], partitioning: Partitioning, tolerate_unknown: bool) -> None:
        self._symbols = partitioning.symbols
        self._inputs = {spec.name: spec for spec in partitioning.signature.inputs}
        self.shapes: dict[str, Spans] = {}
        self.values: dict[str, Spans] = {}
        dimensions = {size for spec in self._inputs.values() for size in spec.shape or () if isinstance(size, str)}
        by_dimension: dict[Dim, Span] = {}
        for name, triple in given.items():
            if name in self._inputs and not (name in dimensions and _is_three_numbers(triple)):
                self._add_input(self._inputs[name], triple)
            elif name in dimensions:
                by_dimension[name] = _span(name, triple, least=0)
            elif tolerate_unknown:
                log.info("The profile for %r is ignored: ranges of inner tensors are derived", name)
            else:
                valid = suggest(name, [*sorted(dimensions), *self._inputs])
                raise OptionError(f"A profile names {name!r}, which is no input or dimension of the model. {valid}")
        read = {spec.name for each in partitioning.partitions if each.backend == "tensorrt" for spec in each.inputs}
        for spec in self._inputs.values():
            if spec.name in self.shapes or spec.shape is None:
                continue
            spans = [Span(size, size, size) if isinstance(size, int) else by_dimension.get(size) for size in spec.shape]
            if None not in spans:
                self.shapes[spec.name] = tuple(span for span in spans if span)
            elif spec.name in read:
                axis = spans.index(None)
                raise OptionError(
                    f"A profile gives no range for dimension {spec.shape[axis] or axis!r} of the input {spec.name!r}"
                )

    def holds(self, feeds: Mapping[str, Any], to_host: Callable[[Any], Any]) -> bool:
        fed = [feeds[name].shape for name in self.shapes]
        fed += [tuple(to_host(feeds[name]).ravel().tolist()) for name in self.values]
        return holds((*self.shapes.values(), *self.values.values()), tuple(fed))

    def for_partition(self, partition: Partition) -> PartialProfile:
        """The ranges that follow for an engine's inputs."""
        return tuple(
            self._tensor(spec, port.is_shape_tensor, port.shape)
            for spec, port in zip(partition.inputs, partition.network.inputs, strict=True)
        )

    def _tensor(self, spec: TensorSpec, is_shape_tensor: bool, shape: tuple[int, ...]) -> tuple[Span | None, ...]:
        if not is_shape_tensor:
            return self.shapes.get(spec.name) or tuple(map(self._derive, spec.shape or ()))
        count = shape[0] if shape else 1
        derived = tuple(map(self._derive, spec.values or ()))
        known = self.values.get(spec.name, derived)
        return known if len(known) == count else (None,) * count

    def _derive(self, size: Dim) -> Span | None:
        if not isinstance(size, str):
            return None if size is None else Span(size, size, size)
        spans = {s: self.shapes[name][axis] for s, (name, axis) in self._symbols.items() if name in self.shapes}
        if size in spans:
            return spans[size]
        from trt_ep.graph.formulas import evaluate  # Imports onnx, which most warm starts can do without.

        low, opt, high = (evaluate(size, {symbol: span[k] for symbol, span in spans.items()}) for k in range(3))
        if low is None or opt is None or high is None:
            return None
        return Span(max(min(low, opt, high), min(opt, 0)), opt, max(low, opt, high))

    def _add_input(self, spec: TensorSpec, triple: Any) -> None:
        try:
            low, opt, high = ([shape] if isinstance(shape, int) else list(shape) for shape in triple)
            columns = list(zip(low, opt, high, strict=True))
        except (TypeError, ValueError):
            raise OptionError(
                f"The profile for the input {spec.name!r} must be three shapes of one rank, not {triple!r}"
            ) from None
        declared = (None,) * len(columns) if spec.shape is None else spec.shape
        if spec.type in dtypes.INDEX_TYPES and (declared == (len(columns),) or (declared == () and len(columns) == 1)):
            # Its shape is fixed, so the numbers are its values, as TensorRT has it for shape tensors.
            self.values[spec.name] = tuple(_span(spec.name, column, least=-LARGEST_SIZE) for column in columns)
            return
        if len(columns) != len(declared):
            raise OptionError(
                f"The profile for {spec.name!r} has rank {len(columns)}, but the input has {len(declared)}"
            )
        self.shapes[spec.name] = tuple(
            Span(size, size, size) if isinstance(size, int) else _span(spec.name, column, least=0)
            for size, column in zip(declared, columns, strict=True)
        )


def given_profiles(options: Options, partitioning: Partitioning) -> list[GivenProfile]:
    return [GivenProfile(given, partitioning, options.profiles_name_inner_tensors) for given in options.profiles]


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
