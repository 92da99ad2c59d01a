"""The work that one enqueue of an execution context puts on a stream."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from trt_ep.emulator.computation import Computation
from trt_ep.emulator.machine import Machine
from trt_ep.emulator.memory import Region
from trt_ep.emulator.streams import Mark, Stream, Work
from trt_ep.spec import dtypes
from trt_ep.spec.dtypes import Array
from trt_ep.spec.partitioning import Port
from trt_ep.spec.profiles import Shape, Shapes


class Invalid(Exception):
    """A misuse that TensorRT would detect, log and report as a failure."""


@dataclass
class Inference:
    """A context's inputs as they were bound at an enqueue."""

    machine: Machine
    computation: Computation
    activity: ContextActivity
    sources: Mapping[Port, Region]
    input_shapes: Mapping[Port, Shape]
    sizes: Shapes

    def begin(self, stream: Stream, shapes: Mapping[str, Shape]) -> Mapping[str, Array] | None:
        """Returns the results at once if the data decides an output's shape, and otherwise None.

        TensorRT blocks the host until it knows such sizes.
        """
        if self.activity.last_enqueue and not stream.follows(self.activity.last_enqueue):
            self.machine.violations.append(
                "a context was enqueued on one stream while its work on another was unfinished"
            )
        if not any(-1 in shape for shape in shapes.values()):
            return None
        stream.enqueue(Work("an engine", lambda: None, list(self.sources.values())))
        stream.run_to(stream.mark())
        return self._compute()

    def queue(
        self,
        stream: Stream,
        shapes: Mapping[str, Shape],
        early: Mapping[str, Array] | None,
        targets: Mapping[Port, Region],
        scratch: list[Region],
    ) -> None:
        """Queues the writing of the outputs. `early` is what `begin` returned."""
        version = self.activity.version
        in_graph = stream.capture is not None

        def perform() -> None:
            pairs = zip(self.sources.items(), self.sizes, strict=True)
            if any(port.is_shape_tensor and values_in(port, region) != size for (port, region), size in pairs):
                self.machine.violations.append("a shape tensor was changed while its enqueue was unfinished")
            results = early or self._compute()
            for port, region in targets.items():
                if not early and results[port.name].shape != shapes[port.name]:
                    raise Invalid(f"{port.name} has shape {results[port.name].shape}, not {shapes[port.name]}")
                region.write(results[port.name].tobytes())

        def on_queued(mark: Mark) -> None:
            if in_graph and self.activity.version != version:
                self.machine.violations.append("a graph was launched after its context was modified")
            self.activity.record_enqueue(mark)

        reads = list(self.sources.values())
        writes = [*targets.values(), *scratch]
        stream.enqueue(Work("an engine", perform, reads, writes, self.machine.engine_latency, on_queued))

    def _compute(self) -> Mapping[str, Array]:
        arrays = {
            port.name: np.frombuffer(region.read(), dtype_of(port)).reshape(self.input_shapes[port])
            for port, region in self.sources.items()
        }
        return self.computation.run(arrays)


class ContextActivity:
    """What queued work and graphs know of a context. They must not keep the context alive, as real ones do not."""

    def __init__(self) -> None:
        self.version = 0  # This rises whenever the context is modified.
        self.last_enqueue: Mark | None = None

    def is_pending(self) -> bool:
        """Whether the context's latest enqueue is unfinished."""
        return self.last_enqueue is not None and self.last_enqueue.is_pending()

    def record_enqueue(self, mark: Mark) -> None:
        """Records where the context's latest enqueue ends."""
        self.last_enqueue = mark


def collide(reads: list[Region], writes: list[Region]) -> bool:
    """Whether anything that is written overlaps another region."""
    accesses = [(each.address, each.size, False) for each in reads if each.size]
    accesses += [(each.address, each.size, True) for each in writes if each.size]
    end_of_reads = 0
    end_of_writes = 0
    for address, size, is_write in sorted(accesses):
        if address < end_of_writes or (is_write and address < end_of_reads):
            return True
        if is_write:
            end_of_writes = address + size
        else:
            end_of_reads = max(end_of_reads, address + size)
    return False


@lru_cache
def dtype_of(port: Port) -> np.dtype[Any]:
    """Returns the NumPy type of a port's elements."""
    return dtypes.BY_TENSORRT[port.dtype].dtype


def values_in(port: Port, region: Region) -> Shape:
    """Returns what a shape tensor holds now."""
    return tuple(np.frombuffer(region.read(), dtype_of(port)).tolist())
