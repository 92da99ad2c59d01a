"""Steps in run order. An executor never changes: a new partitioning makes a new one."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from trt_ep.errors import InvalidArgument, suggest
from trt_ep.gpu.tensors import DeviceTensor, Gpu
from trt_ep.runtime.engine_step import EngineStep
from trt_ep.runtime.fallback_step import FallbackStep
from trt_ep.runtime.run import DEVICE, HOST, Places, Run
from trt_ep.spec.partitioning import Partitioning

Step = EngineStep | FallbackStep

_MOST_ROUTES = 64


class Route(NamedTuple):
    """How to compute one choice of outputs."""

    stages: list[tuple[Step, Places, list[str]]]  # Each with the values that nothing reads after it.
    outputs: Sequence[str]
    aliased: set[int]  # Positions of outputs that are an input, or an earlier output, over again.


class Repartitioned(Exception):
    """The run's executor was replaced while it waited. It starts again on the new one."""


class Executor:
    """A partitioning made runnable."""

    def __init__(self, partitioning: Partitioning, steps: Sequence[Step], gpu: Gpu | None) -> None:
        self.partitioning = partitioning
        self.steps = steps
        self._gpu = gpu
        self._outputs = [spec.name for spec in partitioning.signature.outputs]
        self._routes: dict[object, Route] = {}

    def run(self, names: tuple[str, ...], run: Run) -> list[Any]:
        """No names means all outputs. What is returned belongs to the caller."""
        stages, outputs, aliased = self._routes.get((names, run.on_device)) or self._route(names, run.on_device)
        values = dict(run.feeds)
        for step, places, finished in stages:
            if run.options is not None:
                run.check_terminate()
            step.run(values, places, run)
            for name in finished:
                del values[name]
        results = [values[name] for name in outputs]
        del values  # Delivering may need the room.
        for position, value in enumerate(results):
            if type(value) is not np.ndarray or aliased or run.on_device:
                results[position] = self._deliver(value, outputs[position] in run.on_device, position in aliased)
        return results

    def _deliver(self, value: Any, on_device: bool, aliased: bool) -> Any:
        is_on_device = type(value) is DeviceTensor
        if self._gpu and on_device and (is_on_device or (type(value) is np.ndarray and value.dtype != object)):
            result = self._gpu.clone(value) if aliased or not is_on_device else value
            result.host = None  # Its new owner may write to it, which would leave the copy stale.
            return result
        value = self._gpu.to_host(value) if self._gpu else value
        return copy.deepcopy(value) if aliased else value

    def _route(self, names: tuple[str, ...], on_device: frozenset[str]) -> Route:
        for name in names:
            if name not in self._outputs:
                raise InvalidArgument(f"The model has no output {name!r}. {suggest(name, self._outputs)}")
        outputs = names or self._outputs
        wanted = {name: DEVICE if name in on_device else HOST for name in outputs}
        stages = []
        for step in reversed(self.steps):
            if any(name in wanted for name in step.outputs):
                places = tuple(wanted.get(name, 0) for name in step.outputs)
                stages.append((step, places, [name for name in (*step.inputs, *step.outputs) if name not in wanted]))
                for name in step.inputs:
                    wanted[name] = wanted.get(name, 0) | (DEVICE if name in step.device_inputs else HOST)
        if stages:
            stages[0][2].clear()  # All goes when the run ends.
        computed = {name for step in self.steps for name in step.outputs}
        first = {name: position for position, name in reversed(list(enumerate(outputs)))}
        aliased = {position for position, name in enumerate(outputs) if name not in computed or first[name] != position}
        if len(self._routes) >= _MOST_ROUTES:
            self._routes.clear()
        route = self._routes[names, on_device] = Route(stages[::-1], outputs, aliased)
        return route
