"""Runs the steps of a partitioning in order. An executor never changes: a new partitioning makes a new one."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from trt_ep.errors import InvalidArgument, suggest
from trt_ep.gpu.tensors import DeviceResources, DeviceTensor
from trt_ep.runtime.run import DEVICE, HOST, Run, Task, Values
from trt_ep.spec.partitioning import Guard, Partition, Partitioning

_MAX_ROUTES = 64


class Interruption(Protocol):
    """What a step returns when it needs something that only the executor's caller can do."""

    @property
    def is_answered(self) -> bool:
        """Whether the step has given its outputs all the same."""


Request = TypeVar("Request", bound=Interruption, covariant=True)


class Step(Protocol[Request]):
    """A partition made runnable."""

    partition: Partition
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    device_inputs: set[str]  # The inputs that it would rather have on the GPU.

    def run(self, values: Values, task: Task, run: Run) -> Request | None:
        """Reads its inputs from `values`, and adds its outputs."""


_Stage = tuple[Step[Request], Guard, Task, list[str]]  # The last has the values that nothing reads after the step.


@dataclass
class Pause(Generic[Request]):
    """A run that has stopped at a step's request. Pass it to `Executor.run` to go on."""

    step: Step[Request]
    request: Request
    values: Values
    remaining: list[_Stage[Request]]


class Route(NamedTuple, Generic[Request]):
    """How to compute one choice of outputs."""

    stages: list[_Stage[Request]]
    outputs: Sequence[str]
    repeated: set[int]  # These outputs are an input or an earlier output over again, and so need a copy.


class Executor(Generic[Request]):
    """A partitioning made runnable."""

    def __init__(self, partitioning: Partitioning, steps: Sequence[Step[Request]], gpu: DeviceResources | None) -> None:
        self.partitioning = partitioning
        self.steps = steps
        self._gpu = gpu
        self._outputs = [spec.name for spec in partitioning.signature.outputs]
        self._routes: dict[object, Route[Request]] = {}

    def run(self, names: tuple[str, ...], run: Run, pause: Pause[Request] | None = None) -> list[Any] | Pause[Request]:
        """Returns the named outputs, or all if there are no names. They belong to the caller."""
        key = (names, run.on_device, run.in_place and run.in_place.pairs)
        stages, outputs, repeated = self._routes.get(key) or self._route(key, names, run)
        if pause is None:
            values = dict(run.feeds)
            run.shape_entries = []
            run.delivered = outputs
        else:
            stages = pause.remaining
            values = pause.values
            pause.values = {}
        for stage in stages:
            step, guard, task, finished = stage
            if run.options is not None:
                run.check_terminate()
            if not guard or self._is_taken(guard, values):
                request = step.run(values, task, run)
                if request is not None:
                    return Pause(step, request, values, stages[stages.index(stage) + request.is_answered :])
            for name in finished:
                values.pop(name, None)

        results = []
        on_device = run.on_device
        is_ready = not repeated
        for name in outputs:
            value = values[name]
            results.append(value)
            if name in on_device:
                if type(value) is not DeviceTensor or value.host is not None:
                    is_ready = False
            elif type(value) is not np.ndarray:
                is_ready = False
        if not is_ready:
            del values  # Delivering may need the room.
            for position, value in enumerate(results):
                results[position] = self._deliver(value, outputs[position] in on_device, position in repeated)
        for entry in run.shape_entries:
            entry.runs += 1
        return results

    def _is_taken(self, guard: Guard, values: dict[str, Any]) -> bool:
        for name, wanted in guard:
            condition = self._gpu.to_host(values[name]) if self._gpu else values[name]
            if condition.size != 1:
                raise InvalidArgument(f"The condition {name!r} of an If must have one element, not {condition.size}")
            if bool(condition.item()) != wanted:
                return False
        return True

    def _deliver(self, value: Any, on_device: bool, is_repeated: bool) -> Any:
        is_on_device = type(value) is DeviceTensor
        if self._gpu and on_device and (is_on_device or (type(value) is np.ndarray and value.dtype != object)):
            result = self._gpu.clone(value) if is_repeated or not is_on_device else value
            result.host = None  # Its new owner may write to it, which would leave the copy stale.
            return result
        value = self._gpu.to_host(value) if self._gpu else value
        return copy.deepcopy(value) if is_repeated else value

    def _route(self, key: object, names: tuple[str, ...], run: Run) -> Route[Request]:
        for name in set(names).difference(self._outputs):
            raise InvalidArgument(f"The model has no output {name!r}. {suggest(name, self._outputs)}")
        asked = names or self._outputs
        in_place = self._updated_in_place(names, run)
        places = {name: DEVICE if name in run.on_device else HOST for name in asked}
        stages = self._stages_for(places, frozenset(in_place))

        outputs = [name for name in asked if name not in in_place.values()]
        not_yet_delivered = {name for step in self.steps for name in step.outputs}
        repeated = set()
        for position, name in enumerate(outputs):
            if name not in not_yet_delivered:
                repeated.add(position)
            not_yet_delivered.discard(name)
        if len(self._routes) >= _MAX_ROUTES:
            self._routes.clear()
        route = Route(stages, outputs, repeated)
        self._routes[key] = route
        return route

    def _stages_for(self, places: dict[str, int], aliased: frozenset[str]) -> list[_Stage[Request]]:
        """Returns the steps that the tensors in `places` need. It works backwards, and adds their inputs there."""
        stages = []
        for step in reversed(self.steps):
            if not any(name in places for name in step.outputs):
                continue
            guard = step.partition.guard
            conditions = [name for name, _ in guard]
            task = Task(tuple(places.get(name, 0) for name in step.outputs), aliased.intersection(step.inputs))
            touched = dict.fromkeys((*step.inputs, *step.outputs, *conditions))
            stages.append((step, guard, task, [name for name in touched if name not in places]))
            for name in step.inputs:
                places[name] = places.get(name, 0) | (DEVICE if name in step.device_inputs else HOST)
            for name in conditions:
                places[name] = places.get(name, 0) | HOST
        if stages:
            stages[0][3].clear()  # The last step need drop nothing, since the run then ends.
        return stages[::-1]

    def _updated_in_place(self, names: tuple[str, ...], run: Run) -> dict[str, str]:
        """Returns the bound pairs that an engine updates in place, and that nothing else needs before or after it."""
        if not run.in_place:
            return {}
        readers = Counter(name for step in self.steps for name in step.inputs)
        found = {}
        for step in self.steps:
            if step.partition.guard:
                continue
            for result_at, source_at in step.partition.network.aliases:
                source = step.inputs[source_at]
                result = step.outputs[result_at]
                is_private = readers[source] == 1 and not readers[result] and source not in names
                if is_private and (source, result) in run.in_place.pairs:
                    found[source] = result
        return found
