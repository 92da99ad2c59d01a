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
    """What TensorRT would detect, log and report as a failure."""


@dataclass
class Inference:
    """A context's inputs as they were bound at an enqueue."""

    machine: Machine
    computation: Computation
    progress: Progress
    sources: Mapping[Port, Region]
    input_shapes: Mapping[Port, Shape]
    sizes: Shapes

    def begin(self, stream: Stream, shapes: Mapping[str, Shape]) -> Mapping[str, Array] | None:
        """The results, if the data decides an output's shape: TensorRT blocks the host until it knows such sizes."""
        if self.progress.last_enqueue and not stream.follows(self.progress.last_enqueue):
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
        version, in_graph = self.progress.version, stream.capture is not None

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
            if in_graph and self.progress.version != version:
                self.machine.violations.append("a graph was launched after its context was modified")
            self.progress.note(mark)

        reads, writes = list(self.sources.values()), [*targets.values(), *scratch]
        stream.enqueue(Work("an engine", perform, reads, writes, self.machine.engine_latency, on_queued))

    def _compute(self) -> Mapping[str, Array]:
        arrays = {
            port.name: np.frombuffer(region.read(), dtype_of(port)).reshape(self.input_shapes[port])
            for port, region in self.sources.items()
        }
        return self.computation.run(arrays)


class Progress:
    """What queued work and graphs know of a context. They must not keep it alive: real ones do not."""

    def __init__(self) -> None:
        self.version = 0
        self.last_enqueue: Mark | None = None

    def note(self, mark: Mark) -> None:
        """Records where the context's latest enqueue ends."""
        self.last_enqueue = mark


def collide(reads: list[Region], writes: list[Region]) -> bool:
    """Whether anything that is written overlaps another region."""
    marked = [(each.address, each.size, is_write) for is_write, side in enumerate((reads, writes)) for each in side]
    read_to = written_to = 0
    for address, size, is_write in sorted(each for each in marked if each[1]):
        if address < (max(read_to, written_to) if is_write else written_to):
            return True
        read_to, written_to = (read_to, address + size) if is_write else (max(read_to, address + size), written_to)
    return False


@lru_cache
def dtype_of(port: Port) -> np.dtype[Any]:
    """The NumPy type of a port's elements."""
    return dtypes.BY_TENSORRT[port.dtype].dtype


def values_in(port: Port, region: Region) -> Shape:
    """What a shape tensor holds now."""
    return tuple(np.frombuffer(region.read(), dtype_of(port)).tolist())
