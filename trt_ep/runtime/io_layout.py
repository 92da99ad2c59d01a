"""What a step looks at in each run, and what it remembers of each set of shapes."""

from __future__ import annotations

import math
from collections import OrderedDict, deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain, compress, count, islice
from operator import le

import numpy as np

from trt_ep.gpu.staged_copy import LARGE_BYTES
from trt_ep.spec import dtypes
from trt_ep.spec.partitioning import Partition
from trt_ep.spec.profiles import Profiles, Shape, Shapes, Span, Ties, holds, nearest

_MAX_REMEMBERED_SHAPES = 16384  # A decoder meets the same few thousand lengths in every conversation.
_BATCH = 32


# A profile's index, its distinct least and greatest shapes, and which of those each input has. Caches share one.
_Bounds = tuple[int, list[tuple[Shape, Shape]], list[int]]


class ShapeEntry:
    """One set of shapes for a view's inputs. Memos elsewhere go by its identity, which is quick to hash."""

    __slots__ = ("choice", "generation", "large", "runs", "shapes", "suits", "view")

    def __init__(self, view: IoLayout, shapes: Shapes, large: list[int]) -> None:
        self.view = view
        self.shapes = shapes
        self.large = large  # The inputs that are uploaded before a slot is leased.
        self.suits = False  # Whether these shapes have met the engine's conditions.
        self.runs = 0  # That succeeded. Threads may lose a count, which does no harm.
        self.generation: object = None  # Whose profile `choice` is.
        self.choice: int | None = None


class _Tied:
    """Checks an engine's ties on a view's shapes. Inputs that are tied alike, such as caches, are checked once."""

    def __init__(self, ties: Ties, positions: Sequence[int], carried: Mapping[int, Shape]) -> None:
        members: dict[int, list[tuple[int, int]]] = {}
        for number, group in enumerate(ties):
            for at, axis in group:
                members.setdefault(at, []).append((axis, number))
        labels = [tuple(members.get(at, ())) for at in positions]
        self._labels = list(dict.fromkeys(labels))
        self._kinds = [self._labels.index(each) for each in labels]
        self._fixed = {(number, carried[at][axis]) for at in carried for axis, number in members.get(at, ())}
        self._count = len(ties)

    def are_equal(self, shapes: Shapes) -> bool:
        """Whether each group has one size."""
        sizes = set(self._fixed)
        for kind, shape in set(zip(self._kinds, shapes, strict=False)):
            for axis, number in self._labels[kind]:
                sizes.add((number, shape[axis] if axis < len(shape) else -1))
        return len(sizes) == self._count


class IoLayout:
    """An engine's inputs and outputs, less the caches that runs carry in place.

    Those keep their shapes and addresses from run to run, so a run's work does not grow with their number.
    """

    def __init__(self, partition: Partition, carried: Mapping[int, Shape]) -> None:
        """`carried` has the shape of each such cache, by its position among the inputs."""
        inputs, outputs = partition.boundary
        network = partition.network
        self.all_inputs = inputs
        self.carried = carried
        self.carried_pairs = [(source, result) for result, source in network.aliases if source in carried]
        self.positions = [at for at in range(len(inputs)) if at not in carried]
        self.inputs = [inputs[at] for at in self.positions]
        updated = {result for _, result in self.carried_pairs}
        self.output_positions = [at for at in range(len(outputs)) if at not in updated]
        self.outputs = [outputs[at] for at in self.output_positions]
        ports = [network.inputs[at] for at in self.positions]
        self.shape_tensors = {index: port for index, port in enumerate(ports) if port.is_shape_tensor}
        self.usages: OrderedDict[Shapes, ShapeEntry] = OrderedDict()
        self.most_usages = max(_MAX_REMEMBERED_SHAPES // (len(self.inputs) + len(self.outputs) + 2), _BATCH)
        self._ranks = [len(port.sizes) for port in ports]
        self._least_large = [
            math.inf if port.is_shape_tensor else LARGE_BYTES / dtypes.BY_TENSORRT[port.dtype].dtype.itemsize
            for port in ports
        ]
        self._least_of_large = min(self._least_large, default=math.inf)
        self._evicted: list[ShapeEntry] = []
        self._summary: deque[ShapeEntry] = deque(maxlen=_BATCH)
        self._extremes: list[Shapes] = []  # Of the usages that have been forgotten.
        self._profiles: Profiles | None = None
        self._bounds: list[_Bounds] = []
        self._ties: Ties = ()
        self._tied: _Tied | None = None

    def add(self, shapes: Shapes) -> ShapeEntry:
        """For shapes that `usages` lacks."""
        if len(self.usages) >= self.most_usages:
            with suppress(KeyError):
                self._evicted.append(self.usages.popitem(last=False)[1])
            if len(self._evicted) >= _BATCH:
                self._summarize()
        large = []
        if max(map(math.prod, set(shapes)), default=0) >= self._least_of_large:
            large = [*compress(count(), map(le, self._least_large, map(math.prod, shapes)))]
        return self.usages.setdefault(shapes, ShapeEntry(self, shapes, large))

    def whole(self, shapes: Shapes) -> Shapes:
        """The shapes of all the engine's inputs."""
        known = {**self.carried, **dict(zip(self.positions, shapes, strict=True))}
        return tuple(known[at] for at in range(len(known)))

    def choose(self, profiles: Profiles, ties: Ties, shapes: Shapes) -> int | None:
        """The profile that holds the shapes and has the nearest opt. Called under the profile manager's lock."""
        if profiles is not self._profiles or ties is not self._ties:
            self._profiles, self._bounds = profiles, []
            self._ties = ties
            self._tied = _Tied(ties, self.positions, self.carried) if ties else None
            for index, profile in enumerate(profiles):
                if holds(tuple(profile[at] for at in self.carried), tuple(self.carried.values())):
                    boxes = [_corners(profile[at]) for at in self.positions]
                    distinct = list(dict.fromkeys(boxes))
                    self._bounds.append((index, distinct, list(map(distinct.index, boxes))))
        if self._tied and not self._tied.are_equal(shapes):
            return None
        found = None
        for index, boxes, kinds in self._bounds:
            for kind, shape in set(zip(kinds, shapes, strict=False)):
                least, most = boxes[kind]
                if len(shape) != len(least) or not (all(map(le, least, shape)) and all(map(le, shape, most))):
                    break
            else:
                if found is not None:
                    return nearest(profiles, self.whole(shapes))
                found = index
        return found

    def history(self) -> list[tuple[Shapes, int]]:
        """The shapes that have run, with how often. The least and greatest sizes are all there, if only with 0."""
        usages = [*self._summary, *self._evicted, *list(self.usages.values())]
        counted = [(usage.shapes, usage.runs) for usage in usages if self._has_run(usage)]
        return [(self.whole(shapes), runs) for shapes, runs in (*counted, *((each, 0) for each in self._extremes))]

    def _has_run(self, usage: ShapeEntry) -> bool:
        return usage.runs > 0 and list(map(len, usage.shapes)) == self._ranks

    def _summarize(self) -> None:
        """Of a batch of evicted usages, only the extremes and the usual one are remembered."""
        evicted, self._evicted = self._evicted, []
        if batch := list(filter(self._has_run, evicted)):
            shapes = [*(usage.shapes for usage in batch), *self._extremes]
            sizes = np.fromiter(chain.from_iterable(chain.from_iterable(shapes)), np.int64).reshape(len(shapes), -1)
            bounds = (iter(sizes.min(axis=0).tolist()), iter(sizes.max(axis=0).tolist()))
            self._extremes = [tuple(tuple(islice(each, rank)) for rank in self._ranks) for each in bounds]
            usual = max(batch, key=lambda usage: usage.runs)
            usual.runs = sum(usage.runs for usage in batch)
            self._summary.append(usual)


def _corners(spans: Sequence[Span]) -> tuple[Shape, Shape]:
    return tuple(span.min for span in spans), tuple(span.max for span in spans)


def usual_shapes(history: Sequence[tuple[Shapes, int]]) -> Shapes | None:
    """The median by size, which no outlier can move."""
    counted = sorted((pair for pair in history if pair[1]), key=lambda pair: sum(abs(math.prod(s)) for s in pair[0]))
    left = sum(runs for _, runs in counted) / 2
    return next((shapes for shapes, runs in counted if (left := left - runs) <= 0), None)
