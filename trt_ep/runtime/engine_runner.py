"""Runs one partition's engine: checks the inputs, leases a slot that suits them, and computes on it."""

from __future__ import annotations

import logging
import traceback
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from trt_ep.errors import BuildError, DeviceLost, OutOfMemory, TrtEpError
from trt_ep.gpu.tensors import DeviceResources
from trt_ep.runtime import transfers
from trt_ep.runtime.context import ShapesRefused
from trt_ep.runtime.engine import ContextRefused, Engine
from trt_ep.runtime.input_checks import InputChecks
from trt_ep.runtime.io_layout import IoLayout, ShapeEntry
from trt_ep.runtime.profile_manager import ProfileManager
from trt_ep.runtime.run import HOST, InPlace, Run, Task, Values
from trt_ep.runtime.slot import Slot
from trt_ep.spec.dtypes import Array
from trt_ep.spec.options import Options, Variant
from trt_ep.spec.partitioning import Partition
from trt_ep.spec.profiles import Shapes, opt_shapes

log = logging.getLogger("trt_ep")

_MAX_VIEWS = 64
_MAX_SHORTAGES = 3  # Other runs can renew the hope of room for ever, and each try destroys a context.


class Unserved(NamedTuple):
    """A run that the engine could not serve."""

    shapes: Shapes  # Those of all the engine's inputs.
    entry: ShapeEntry  # The run adds it to its `usages` if the fallback answers, so that the shapes are remembered.
    refusal: ShapesRefused | ContextRefused | None = None  # It is None if no profile holds the shapes.


class EngineRunner:
    """Any number of threads may run it. It knows nothing of where engines come from."""

    def __init__(self, partition: Partition, gpu: DeviceResources, options: Options, variant: Variant | None) -> None:
        """`variant` is the model's. With None, the engine is never unloaded to make room for another variant's."""
        self.partition = partition
        self.inputs, self.outputs = partition.boundary
        self.observed = list(zip(self.inputs, partition.network.inputs, strict=True))  # What `history` describes.
        self._view = IoLayout(partition, {})
        self._views: dict[object, IoLayout] = {(): self._view}
        self.device_inputs = set(self.inputs) - {self.inputs[index] for index in self._view.shape_tensors}
        self.profile_manager = ProfileManager(gpu, options.contexts, options.per_thread, variant)
        self._checks = InputChecks(partition.conditions, self.inputs) if partition.conditions else None
        self._gpu = gpu

    def run(self, values: Values, task: Task, run: Run) -> Engine | Unserved:
        """Reads its inputs from `values`, and adds its outputs. Returns the engine that computed them."""
        view = self._view
        if task.carried and run.in_place:
            view = run.in_place.views.get(task) or self._view_for(run.in_place, task)
        given = [values[name] for name in view.inputs]
        shapes = tuple([value.shape for value in given])
        if view.shape_tensors:
            shapes = self._read_shape_tensors(view, given, shapes)
        usage = view.usages.get(shapes) or view.add(shapes)
        if checks := self._checks:
            if not usage.suits:
                checks.check_shapes(values)
                usage.suits = True
            checks.check_values(values)
        if run.warming is not None and not view.carried:
            run.warming.setdefault(self, []).append((usage, given, task))

        manager = self.profile_manager
        inputs = given
        shortages = 0
        try:
            if usage.large and manager.engine:
                inputs = transfers.upload(self._gpu, usage, given, run)
            while slot := manager.acquire(usage, run):
                if run.laps:
                    run.laps.lap("wait", "wait for a context")
                try:
                    outputs = slot.compute(usage, inputs, task, run)
                except OutOfMemory as error:
                    traceback.clear_frames(error.__traceback__)
                    may_clear = bool(self._gpu.transferring or shortages) or self._gpu.pool.has_idle
                    shortages += len(slot.generation.slots) == 1  # With more, each failure leaves one slot fewer.
                    has_room = manager.shed(slot)
                    if shortages > _MAX_SHORTAGES or not (has_room or may_clear):
                        raise
                    if not has_room:
                        inputs = given
                        transfers.make_way(self._gpu, run)
                    continue
                except ShapesRefused as error:
                    traceback.clear_frames(error.__traceback__)
                    manager.release(slot, ran=False)
                    return Unserved(view.whole(shapes), usage, error.with_traceback(None))
                except ContextRefused as error:
                    traceback.clear_frames(error.__traceback__)
                    manager.abandon(run)
                    return Unserved(view.whole(shapes), usage, error.with_traceback(None))
                if slot.has_large_outputs:
                    transfers.download(self._gpu, view, outputs, task.places, run, partial(manager.release, slot))
                else:
                    manager.release(slot)
                values.update(zip(view.outputs, outputs, strict=False))
                run.usages.append(usage)
                return slot.generation.engine
            return Unserved(view.whole(shapes), usage)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # The frames would keep the context alive past its engine.
            manager.abandon(run)
            raise
        finally:
            if self._gpu.transferring:
                del inputs  # This comes first, since whoever waits for this run's transfers wants their memory.
                self._gpu.transferring.discard(run)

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

        self.profile_manager.for_each_slot(exercise, fill=True)
        self.profile_manager.save_kernels()

    def write_back_caches(self, values: Values, task: Task) -> None:
        """Copies results into the caches that the caller bound in place, for a run that did not update them there."""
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


def run_once(engine: Engine, partition: Partition, options: Options, feeds: dict[str, Array]) -> list[Array]:
    """Runs a trial engine on host inputs, frees it, and returns its outputs. Raises BuildError if it refuses them."""
    runner = EngineRunner(partition, engine.gpu, options, variant=None)
    values: Values = dict(feeds)
    run = Run()
    run.usages = []
    try:
        runner.profile_manager.publish(engine)
        outcome = runner.run(values, Task((HOST,) * len(partition.outputs)), run)
    finally:
        runner.profile_manager.publish(None)
        engine.gpu.managers.remove(runner.profile_manager)
    if isinstance(outcome, Unserved):
        raise BuildError(str(outcome.refusal or "the trial engine does not take its own shapes"))
    return [values[name] for name in runner.outputs]
