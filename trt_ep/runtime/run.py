"""The state of one call to `run`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, Protocol

from trt_ep.errors import Fail
from trt_ep.gpu.tensors import AnyTensor, DeviceTensor
from trt_ep.runtime.io_layout import ShapeEntry, ShapeHistory
from trt_ep.runtime.trace import Laps

HOST = 1
DEVICE = 2
Places = tuple[int, ...]
"""Where a step is to leave each output. HOST and DEVICE combine as bits, and 0 means that nothing reads it."""

Values = dict[str, Any]
"""A run's values by name: arrays, device tensors, and the sequences and maps that pass between fallback steps."""

_NO_DESTINATIONS: Mapping[str, DeviceTensor] = MappingProxyType({})


class RunOptions(Protocol):
    """What the runtime reads of ONNX Runtime's class of this name."""

    terminate: bool

    def get_run_config_entry(self, name: str, /) -> str:
        """Returns an entry's value. Raises RuntimeError if it is not set."""


class Task:
    """What a run asks of one step."""

    def __init__(self, places: Places, aliased: frozenset[str] = frozenset()) -> None:
        self.places = places
        self.aliased = aliased  # The caller has bound these inputs also as the outputs that update them.


class InPlace:
    """The buffers that a binding has as both an input and an output. The binding makes a new one when they change."""

    def __init__(self, outputs: Mapping[str, str], tensors: Mapping[str, DeviceTensor]) -> None:
        """For each such input's name, `outputs` has the output's name and `tensors` has the buffer."""
        self.pairs = frozenset(outputs.items())
        self.tensors = tensors
        self.token = object()  # A context remembers this, and not the object, which would keep the buffers alive.
        self.histories: dict[Task, ShapeHistory] = {}  # Each step keeps here the history that suits these buffers.


class Run:
    """One call's feeds, options and progress. The class attributes are defaults, so that a plain run sets few."""

    feeds: Mapping[str, Any]
    shape_entries: list[ShapeEntry]  # Each of these entries gains a count if the whole run succeeds.
    delivered: Sequence[str]  # These outputs are returned: all that were asked for, except those updated in place.
    on_device: frozenset[str] = frozenset()  # The caller wants these outputs left on the GPU.
    destinations = _NO_DESTINATIONS  # The caller has given its own memory for these outputs.
    in_place: InPlace | None = None
    options: RunOptions | None = None
    builds: tuple[object, ...] = ()  # This names an engine once for each build or load that the run has asked for.
    build_errors: Mapping[object, BaseException] = MappingProxyType({})  # These are those builds' errors, by engine.
    laps: Laps | None = None
    # In a warm-up, each engine's runner records here the inputs that it has had.
    warming: dict[object, list[tuple[ShapeEntry, list[AnyTensor], Task]]] | None = None

    def check_terminate(self) -> None:
        """Raises if the caller has set `RunOptions.terminate`."""
        if self.options is not None and self.options.terminate:
            raise Fail("Exiting due to terminate flag being set to true.")
