"""The state of one call to `run`."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

from trt_ep.errors import Fail
from trt_ep.gpu.tensors import DeviceTensor
from trt_ep.runtime.io_layout import IoLayout, ShapeEntry
from trt_ep.runtime.trace import Laps

HOST, DEVICE = 1, 2
Places = tuple[int, ...]
"""Where a step is to leave each output. HOST and DEVICE combine; with neither, nothing reads it."""

Values = dict[str, Any]
"""A run's tensors by name: arrays, device tensors, and whatever else passes between fallback steps."""

_NO_DESTINATIONS: Mapping[str, DeviceTensor] = MappingProxyType({})


class InPlace:
    """Buffers that are each bound as both an input and an output. It is replaced when one changes."""

    def __init__(self, outputs: Mapping[str, str], tensors: Mapping[str, DeviceTensor]) -> None:
        """Both are by the input's name."""
        self.pairs = frozenset(outputs.items())
        self.tensors = tensors
        self.token = object()  # For a context to know it by, without keeping the memory alive.
        self.views: dict[object, IoLayout] = {}


class Run:
    """Class attributes are the defaults, so a plain run sets few."""

    feeds: Mapping[str, Any]
    usages: list[ShapeEntry]  # To be counted if the whole run succeeds.
    delivered: Sequence[str]  # The outputs that were returned: all that were asked for, less those updated in place.
    on_device: frozenset[str] = frozenset()  # Outputs that the caller wants left on the GPU.
    destinations = _NO_DESTINATIONS  # The caller's own memory for some of those.
    in_place: InPlace | None = None
    options: Any = None
    builds: tuple[object, ...] = ()  # An entry for each build or load that it has asked for, naming the engine.
    build_errors: Mapping[object, BaseException] = MappingProxyType({})  # The errors of those builds, by engine.
    laps: Laps | None = None
    warming: dict[object, list[tuple[ShapeEntry, list[Any], Task]]] | None = None  # In a warm-up: each step's inputs.

    def without_bindings(self) -> Run:
        """Returns a copy of the run that writes to none of the caller's buffers."""
        unbound = copy.copy(self)
        unbound.in_place = None
        unbound.destinations = _NO_DESTINATIONS
        return unbound

    def check_terminate(self) -> None:
        """Raises if the caller has set `RunOptions.terminate`."""
        if self.options is not None and self.options.terminate:
            raise Fail("Exiting due to terminate flag being set to true.")


class Task:
    """What a route asks of one step."""

    def __init__(self, places: Places, carried: frozenset[str] = frozenset()) -> None:
        self.places = places
        self.carried = carried  # The inputs that the caller has also bound as the outputs which update them.
