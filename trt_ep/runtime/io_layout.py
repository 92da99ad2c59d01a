"""The inputs and outputs that a step handles in each run, and the shapes that those inputs have had."""

from __future__ import annotations

import math
from collections import OrderedDict, deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain, compress, count, islice
from operator import le

import numpy as np

from trt_ep.gpu.staged_copy import LARGE_BYTES
from trt_ep.runtime.profile_choice import ProfileMatcher
from trt_ep.spec import dtypes
from trt_ep.spec.partitioning import Partition, Port
from trt_ep.spec.profiles import Profiles, Shape, Shapes, Ties, nearest

_MAX_REMEMBERED_SHAPES = 16384  # A decoder meets the same few thousand lengths in every conversation.
_SUMMARY_BATCH = 32


class IoLayout:
    """An engine's inputs and outputs, without the aliased ones: the KV caches that runs update in place.

    Those keep their shapes and addresses from run to run, so leaving them out makes a run's work independent of their
    number. A position counts among all the engine's inputs or outputs, and an index only among those of the layout.
    """

    def __init__(self, partition: Partition, aliased: Mapping[int, Shape]) -> None:
        """`aliased` has the shape of each aliased input, by its position."""
        inputs, outputs = partition.boundary
        network = partition.network
        self.all_inputs = inputs
        self.aliased = aliased
        self.aliased_pairs = [(source, result) for result, source in network.aliases if source in aliased]
        self.input_positions = [at for at in range(len(inputs)) if at not in aliased]
        self.inputs = [inputs[at] for at in self.input_positions]
        updated = {result for _, result in self.aliased_pairs}
        self.output_positions = [at for at in range(len(outputs)) if at not in updated]
        self.outputs = [outputs[at] for at in self.output_positions]
        self.input_ports = [network.inputs[at] for at in self.input_positions]
        self.shape_tensors = {index: port for index, port in enumerate(self.input_ports) if port.is_shape_tensor}
        # What is remembered of a set of shapes grows with the number of tensors, so a wide layout remembers fewer.
        self.max_entries = max(_MAX_REMEMBERED_SHAPES // (len(self.inputs) + len(self.outputs) + 2), _SUMMARY_BATCH)
        self._matcher: ProfileMatcher | None = None

    def with_aliased(self, shapes: Shapes) -> Shapes:
        """Returns the shapes of all the engine's inputs, given those of the layout's."""
        known = {**self.aliased, **dict(zip(self.input_positions, shapes, strict=True))}
        return tuple(known[at] for at in range(len(known)))

    def choose_profile(self, profiles: Profiles, ties: Ties, shapes: Shapes) -> int | None:
        """Returns the index of the profile that holds the shapes and has the nearest `opt`, or None if none does."""
        matcher = self._matcher
        if matcher is None or matcher.profiles is not profiles or matcher.ties is not ties:
            matcher = ProfileMatcher(profiles, ties, self.input_positions, self.aliased)
            self._matcher = matcher
        matching = matcher.matching(shapes)
        if len(matching) > 1:
            return nearest(profiles, self.with_aliased(shapes))
        return matching[0] if matching else None


class ShapeEntry:
    """What is known of one set of shapes for a layout's inputs. Its identity, which is quick to hash, is a key."""

    __slots__ = ("engine", "large_inputs", "layout", "meets_conditions", "profile", "runs", "shapes")

    def __init__(self, layout: IoLayout, shapes: Shapes, large_inputs: list[int]) -> None:
        self.layout = layout
        self.shapes = shapes
        self.large_inputs = large_inputs  # The inputs at these indices are uploaded before a slot is leased.
        self.meets_conditions = False  # This is set once the shapes have passed the engine's input checks.
        self.runs = 0  # This counts the runs that have succeeded. Threads may lose a count, which does no harm.
        self.profile: int | None = None
        self.engine: object = None  # `profile` was chosen among this engine's profiles.


class ShapeHistory:
    """An entry for each recent set of shapes of a layout's inputs, and a summary of the older ones."""

    def __init__(self, layout: IoLayout) -> None:
        self.layout = layout
        self.entries: OrderedDict[Shapes, ShapeEntry] = OrderedDict()
        self._ranks = [len(port.sizes) for port in layout.input_ports]
        self._large_sizes = [_large_size(port) for port in layout.input_ports]
        self._least_large_size = min(self._large_sizes, default=math.inf)
        self._evicted: list[ShapeEntry] = []
        self._summaries: deque[ShapeEntry] = deque(maxlen=_SUMMARY_BATCH)
        self._extremes: list[Shapes] = []  # These are the least and the greatest sizes of the forgotten entries.

    def add(self, shapes: Shapes) -> ShapeEntry:
        """Adds an entry for shapes that `entries` lacks, and returns it."""
        if len(self.entries) >= self.layout.max_entries:
            with suppress(KeyError):
                self._evicted.append(self.entries.popitem(last=False)[1])
            if len(self._evicted) >= _SUMMARY_BATCH:
                self._summarize()
        large_inputs = []
        for shape in shapes:
            if math.prod(shape) >= self._least_large_size:
                is_large = map(le, self._large_sizes, map(math.prod, shapes))
                large_inputs = list(compress(count(), is_large))
                break
        return self.entries.setdefault(shapes, ShapeEntry(self.layout, shapes, large_inputs))

    def counts(self) -> list[tuple[Shapes, int]]:
        """Returns the shapes that have run, each with its count of runs.

        The least and greatest sizes that have ever run are always included, though their count may be 0.
        """
        entries = [*self._summaries, *self._evicted, *list(self.entries.values())]
        counted = [(entry.shapes, entry.runs) for entry in entries if self._has_run(entry)]
        counted += [(shapes, 0) for shapes in self._extremes]
        return [(self.layout.with_aliased(shapes), runs) for shapes, runs in counted]

    def has_usual_ranks(self, entry: ShapeEntry) -> bool:
        """Whether each input has the rank that the network gives it. A rank that a run has shown may vary."""
        return list(map(len, entry.shapes)) == self._ranks

    def _has_run(self, entry: ShapeEntry) -> bool:
        return entry.runs > 0 and self.has_usual_ranks(entry)

    def _summarize(self) -> None:
        """Forgets the evicted entries, and keeps only their extreme sizes and the most frequent one."""
        evicted = self._evicted
        self._evicted = []
        batch = list(filter(self._has_run, evicted))
        if not batch:
            return
        shapes = [*(entry.shapes for entry in batch), *self._extremes]
        sizes = np.fromiter(chain.from_iterable(chain.from_iterable(shapes)), np.int64).reshape(len(shapes), -1)
        self._extremes = [self._as_shapes(sizes.min(axis=0).tolist()), self._as_shapes(sizes.max(axis=0).tolist())]
        most_frequent = max(batch, key=lambda entry: entry.runs)
        most_frequent.runs = sum(entry.runs for entry in batch)
        self._summaries.append(most_frequent)

    def _as_shapes(self, sizes: list[int]) -> Shapes:
        remaining = iter(sizes)
        return tuple(tuple(islice(remaining, rank)) for rank in self._ranks)


def _large_size(port: Port) -> float:
    """Returns the number of elements from which an input counts as large. A shape tensor never does."""
    if port.is_shape_tensor:
        return math.inf
    return LARGE_BYTES / dtypes.BY_TENSORRT[port.dtype].dtype.itemsize


def usual_shapes(history: Sequence[tuple[Shapes, int]]) -> Shapes | None:
    """Returns the shapes of the median run by size, which no outlier can move, or None if there has been no run."""
    by_size = sorted((pair for pair in history if pair[1]), key=lambda pair: sum(abs(math.prod(s)) for s in pair[0]))
    runs_to_median = sum(runs for _, runs in by_size) / 2
    for shapes, runs in by_size:
        runs_to_median -= runs
        if runs_to_median <= 0:
            return shapes
    return None
