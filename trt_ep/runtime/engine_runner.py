"""A step that TensorRT runs."""

from __future__ import annotations

import logging
import traceback
from functools import partial
from typing import Any, Protocol

import numpy as np

from trt_ep.errors import DeviceLost, OutOfMemory, TrtEpError
from trt_ep.gpu.tensors import DeviceResources
from trt_ep.runtime import transfers
from trt_ep.runtime.context import ShapesRefused
from trt_ep.runtime.engine import ContextRefused, Engine
from trt_ep.runtime.fallback_step import FallbackStep
from trt_ep.runtime.input_checks import InputChecks
from trt_ep.runtime.io_layout import IoLayout, ShapeEntry
from trt_ep.runtime.profile_manager import ProfileManager
from trt_ep.runtime.run import InPlace, Run, Task
from trt_ep.runtime.slot import Slot
from trt_ep.spec.options import Options
from trt_ep.spec.partitioning import Partition
from trt_ep.spec.profiles import Shapes, opt_shapes

log = logging.getLogger("trt_ep")

_MAX_VIEWS = 64
_MAX_SHORTAGES = 3  # Other runs can renew the hope of room for ever, and each try destroys a context.


class Owner(Protocol):
    """Decides for a run that the engine cannot serve. It gives the step that answers instead, or raises."""

    def on_miss(self, shapes: Shapes, run: Run) -> FallbackStep | None:
        """For shapes that no profile holds. None means that one may by now."""

    def on_refusal(self, error: BaseException) -> FallbackStep:
        """For shapes, or a context, that TensorRT refuses."""


class Verifier(Protocol):
    """Takes over the runs that are to be checked."""

    def is_due(self, run: Run) -> bool:
        """Before a run."""

    def is_suspect(self, values: dict[str, Any]) -> bool:
        """After one."""

    def check(self, values: dict[str, Any], run: Run) -> None:
        """Adds right outputs to `values`."""


class EngineRunner:
    """Leases a slot that suits the inputs, and computes on it."""

    def __init__(self, partition: Partition, gpu: DeviceResources, options: Options, owner: Owner) -> None:
        self.partition = partition
        self.inputs, self.outputs = partition.boundary
        self.observed = list(zip(self.inputs, partition.network.inputs, strict=True))  # What `history` describes.
        self._view = IoLayout(partition, {})
        self._views: dict[object, IoLayout] = {(): self._view}
        self.device_inputs = set(self.inputs) - {self.inputs[index] for index in self._view.shape_tensors}
        self.manager = ProfileManager(gpu, options.contexts, options.per_thread)
        self.verifier: Verifier | None = None
        self._checks = InputChecks(partition.conditions, self.inputs) if partition.conditions else None
        self._gpu = gpu
        self._owner = owner

    def run(self, values: dict[str, Any], task: Task, run: Run, unchecked: bool = False) -> Engine | None:
        """Reads its inputs from `values`, and adds its outputs. Returns the engine, if one answered and unchecked."""
        view, verifier = self._view, None if unchecked else self.verifier
        if verifier and verifier.is_due(run):
            self._check(verifier, values, task, run)
            return None
        if task.carried and run.in_place:
            view = run.in_place.views.get(task) or self._view_for(run.in_place, task)
        inputs = [values[name] for name in view.inputs]
        shapes = tuple([value.shape for value in inputs])
        if view.shape_tensors:
            shapes = self._read_shape_tensors(view, inputs, shapes)
        usage = view.usages.get(shapes) or view.add(shapes)
        if checks := self._checks:
            if not usage.suits:
                checks.check_shapes(values)
                usage.suits = True
            checks.check_values(values)
        run.usages.append(usage)
        if run.warming is not None and not view.carried:
            run.warming.setdefault(self, []).append((usage, inputs, task))
        manager, gpu, standby, given, shortages = self.manager, self._gpu, None, inputs, 0
        try:
            if usage.large and manager.engine:
                inputs = transfers.upload(gpu, usage, given, run)
            while not standby:
                slot = manager.acquire(usage, run)
                if slot is None:
                    inputs = given  # A build may need their room, and no run should wait as long for it.
                    gpu.transferring.discard(run)
                    standby = self._owner.on_miss(view.whole(shapes), run)
                    continue
                if verifier and verifier.is_due(run):  # The engine has been replaced since the run began.
                    manager.release(slot, ran=False)
                    break
                if run.laps:
                    run.laps.lap("wait", "wait for a context")
                try:
                    outputs = slot.compute(usage, inputs, task, run)
                except OutOfMemory as error:
                    traceback.clear_frames(error.__traceback__)
                    may_clear = bool(gpu.transferring or shortages) or gpu.pool.has_idle
                    shortages += len(slot.generation.slots) == 1  # With more, each failure leaves one slot fewer.
                    has_room = manager.shed(slot)
                    if shortages > _MAX_SHORTAGES or not (has_room or may_clear):
                        raise
                    if not has_room:
                        inputs = given
                        transfers.make_way(gpu, run)
                except ShapesRefused as error:
                    manager.release(slot, ran=False)
                    standby = self._owner.on_refusal(error)
                except ContextRefused as error:
                    manager.abandon(run)
                    standby = self._owner.on_refusal(error)
                else:
                    if slot.has_large_outputs:
                        release = partial(manager.release, slot)
                        transfers.download(gpu, view, outputs, task.places, run, release)
                    else:
                        manager.release(slot)
                    values.update(zip(view.outputs, outputs, strict=False))
                    if verifier and verifier.is_suspect(values):
                        break
                    return slot.generation.engine
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # Or they would keep the context alive past its engine.
            manager.abandon(run)
            raise
        finally:
            if gpu.transferring:
                del inputs  # First, since whoever waits for this run's transfers is waiting for their memory.
                gpu.transferring.discard(run)
        if not standby:
            assert verifier
            self._check(verifier, values, task, run)
            return None
        standby.run(values, task, run)  # If the shapes are wrong for the model, this says how.
        self._update_caches(values, task)
        return None

    def history(self) -> list[tuple[Shapes, int]]:
        """The shapes of the runs that have succeeded, with how often each came."""
        return [each for view in list(self._views.values()) for each in view.history()]

    def warm(self, run: Run) -> None:
        """Creates contexts ahead of traffic and runs each, on the warm-up's own inputs where those suit its profile."""
        real = {usage.choice: (usage, inputs, task) for usage, inputs, task in (run.warming or {}).get(self, ())}

        def exercise(slot: Slot) -> None:
            engine = slot.generation.engine
            for choice, profile in enumerate(engine.profiles):
                slot.choice = choice
                if slot.open().has_run:
                    continue
                if choice in real and real[choice][0].generation is slot.generation:
                    slot.compute(*real[choice], run)
                # On sample data a loop might never end, and a cache might be written past its end.
                elif "Loop" not in self.partition.op_types and not self.partition.network.aliases:
                    self._run_sample(slot, opt_shapes(profile), run)

        self.manager.for_each_slot(exercise, fill=True)
        self.manager.save_kernels()

    def _check(self, verifier: Verifier, values: dict[str, Any], task: Task, run: Run) -> None:
        verifier.check(values, run)
        self._update_caches(values, task)

    def _update_caches(self, values: dict[str, Any], task: Task) -> None:
        """For a run whose results were not written in place, though the caller bound them so."""
        for result, source in self.partition.network.aliases:
            if self.inputs[source] in task.carried:
                self._gpu.overwrite(values[self.inputs[source]], values[self.outputs[result]], self.outputs[result])

    def _run_sample(self, slot: Slot, shapes: Shapes, run: Run) -> None:
        inputs = [
            np.reshape(shape, tensor.shape).astype(tensor.dtype) if tensor.on_host else np.ones(shape, tensor.dtype)
            for tensor, shape in zip(slot.generation.engine.inputs, shapes, strict=True)
        ]
        try:
            slot.compute(ShapeEntry(self._view, shapes, []), inputs, Task((0,) * len(self.outputs)), run)
        except (DeviceLost, OutOfMemory):
            raise
        except TrtEpError as error:
            log.info("An engine of %s cannot be warmed on sample inputs: %s", self.partition.extent, error)
            traceback.clear_frames(error.__traceback__)
            slot.close()
            slot.open()

    def _view_for(self, in_place: InPlace, task: Task) -> IoLayout:
        carried = {at: in_place.tensors[name].shape for at, name in enumerate(self.inputs) if name in task.carried}
        if len(self._views) >= _MAX_VIEWS:
            self._views = {(): self._view}
        view = in_place.views[task] = self._views.setdefault(tuple(carried.items()), IoLayout(self.partition, carried))
        return view

    def _read_shape_tensors(self, view: IoLayout, inputs: list[Any], shapes: Shapes) -> Shapes:
        sizes = list(shapes)
        for index, port in view.shape_tensors.items():
            inputs[index] = self._gpu.to_host(inputs[index])
            sizes[index] = port.values_in(inputs[index])
        return tuple(sizes)
