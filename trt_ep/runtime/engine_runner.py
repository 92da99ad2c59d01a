"""Runs one partition's engine: checks the inputs, leases a slot that suits them, and computes on it."""

from __future__ import annotations

import dataclasses
import logging
import traceback
from functools import partial
from typing import NamedTuple

import numpy as np

from trt_ep.errors import BuildError, DeviceLost, OutOfMemory, TrtEpError
from trt_ep.gpu.tensors import AnyTensor
from trt_ep.runtime import transfers
from trt_ep.runtime.context import ShapesRefused
from trt_ep.runtime.engine import ContextRefused, Engine
from trt_ep.runtime.input_checks import InputChecks
from trt_ep.runtime.io_layout import IoLayout, ShapeEntry, ShapeHistory
from trt_ep.runtime.profile_manager import ProfileManager
from trt_ep.runtime.resources import SessionResources
from trt_ep.runtime.run import HOST, InPlace, Run, Task, Values
from trt_ep.runtime.slot import Slot
from trt_ep.spec.dtypes import Array
from trt_ep.spec.options import Options, Variant
from trt_ep.spec.partitioning import Partition
from trt_ep.spec.profiles import Shapes, opt_shapes

log = logging.getLogger("trt_ep")

_MAX_LAYOUTS = 64
# A run that lacks memory tries again this often. Other runs could otherwise keep it trying for ever.
_MAX_RETRIES = 3


class Unserved(NamedTuple):
    """A run that the engine could not serve."""

    shapes: Shapes  # These are the shapes of all the engine's inputs.
    entry: ShapeEntry  # If the fallback answers, the run counts this entry, so that the shapes are remembered.
    refusal: ShapesRefused | ContextRefused | None = None  # It is None if no profile holds the shapes.


class EngineRunner:
    """Runs whichever engine its profile manager has, for any number of threads. It never builds or loads one."""

    def __init__(self, partition: Partition, gpu: SessionResources, options: Options, variant: Variant | None) -> None:
        """`variant` is the model's. With None, the engine is never unloaded to make room for another variant's."""
        partition = dataclasses.replace(partition, outputs=partition.engine_outputs)  # The flag is an output here.
        self.partition = partition
        self.inputs, self.outputs = partition.boundary
        # `history` gives the shapes of these inputs.
        self.observed = list(zip(self.inputs, partition.network.inputs, strict=True))
        self.device_inputs = {name for name, port in self.observed if not port.is_shape_tensor}
        self.profile_manager = ProfileManager(gpu, options.contexts, options.per_thread, variant)
        self._plain_history = ShapeHistory(IoLayout(partition, aliased={}))
        # Each set of aliased inputs, with their shapes, has a layout and a history of its own.
        self._histories: dict[object, ShapeHistory] = {(): self._plain_history}
        self._checks = InputChecks(partition.conditions, self.inputs) if partition.conditions else None
        self._gpu = gpu

    def run(self, values: Values, task: Task, run: Run) -> Engine | Unserved:
        """Reads its inputs from `values`, and adds its outputs. Returns the engine that computed them, if one did."""
        history = self._plain_history
        if task.aliased and run.in_place:
            history = run.in_place.histories.get(task) or self._history_for(run.in_place, task)
        layout = history.layout
        given: list[AnyTensor] = []
        sizes = []
        for name in layout.inputs:
            value = values[name]
            given.append(value)
            sizes.append(value.shape)
        shapes = tuple(sizes)
        if layout.shape_tensors:
            shapes = self._read_shape_tensors(layout, given, shapes)
        entry = history.entries.get(shapes) or history.add(shapes)
        if self._checks:
            if not entry.meets_conditions:
                if not history.has_usual_ranks(entry):
                    return Unserved(layout.with_aliased(shapes), entry)
                self._checks.check_shapes(values)
                entry.meets_conditions = True
            self._checks.check_values(values)
        if run.warming is not None and not layout.aliased:
            run.warming.setdefault(self, []).append((entry, given, task))

        gpu = self._gpu
        manager = self.profile_manager
        inputs = given
        retries = 0
        try:
            if entry.large_inputs and manager.engine:
                inputs = transfers.upload(gpu, entry, given, run)
            while slot := manager.acquire(entry, run):
                if run.laps:
                    run.laps.lap("wait", "wait for a context")
                try:
                    outputs = slot.compute(entry, inputs, task, run)
                except OutOfMemory as error:
                    traceback.clear_frames(error.__traceback__)
                    may_gain_by_waiting = bool(gpu.transferring) or gpu.pool.has_idle or retries > 0
                    if not slot.has_had_siblings:  # Other failures need no limit, since each shrinks the pool.
                        retries += 1
                    has_made_room = manager.evict_slot(slot)
                    if retries > _MAX_RETRIES or not (has_made_room or may_gain_by_waiting):
                        gpu.shortage.end()
                        raise
                    if not has_made_room:
                        inputs = given
                        gpu.wait_for_transfers(run)
                    continue
                except ShapesRefused as error:
                    traceback.clear_frames(error.__traceback__)
                    manager.release(slot, ran=False)
                    return Unserved(layout.with_aliased(shapes), entry, error.with_traceback(None))
                except ContextRefused as error:
                    traceback.clear_frames(error.__traceback__)
                    manager.abandon(run)
                    return Unserved(layout.with_aliased(shapes), entry, error.with_traceback(None))
                if slot.has_large_outputs:
                    transfers.download(gpu, layout, outputs, task.places, run, partial(manager.release, slot))
                else:
                    manager.release(slot)
                values.update(zip(layout.outputs, outputs))
                run.shape_entries.append(entry)
                return slot.engine
            return Unserved(layout.with_aliased(shapes), entry)
        except BaseException as error:
            # The traceback's variables would keep TensorRT's context alive after its engine has been destroyed.
            traceback.clear_frames(error.__traceback__)
            manager.abandon(run)
            raise
        finally:
            if gpu.transferring:
                del inputs  # This comes first, since whoever waits for this run's transfers wants their memory.
                gpu.transferring.discard(run)

    def history(self) -> list[tuple[Shapes, int]]:
        """Returns the shapes of the runs that have succeeded, with how often each came."""
        return [each for history in list(self._histories.values()) for each in history.counts()]

    def warm(self, run: Run) -> None:
        """Creates the contexts ahead of need and runs each once, on the warm-up's inputs if those suit its profile."""
        recorded = (run.warming or {}).get(self, ())
        by_profile = {(entry.engine, entry.profile): (entry, inputs, task) for entry, inputs, task in recorded}
        # On sample data a loop might never end, and a KV cache might be written past its end.
        takes_samples = "Loop" not in self.partition.op_types and not self.partition.network.aliases

        def warm_slot(slot: Slot) -> None:
            for index, profile in enumerate(slot.engine.profiles):
                slot.profile = index
                if slot.open().has_run:
                    continue
                if (slot.engine, index) in by_profile:
                    slot.compute(*by_profile[slot.engine, index], run)
                elif takes_samples:
                    self._run_sample(slot, opt_shapes(profile), run)

        self.profile_manager.for_each_slot(warm_slot, fill=True)
        self.profile_manager.save_kernels()

    def write_back_caches(self, values: Values, task: Task) -> None:
        """Copies results into the KV caches that the caller bound in place, if the run did not update them there."""
        for result, source in self.partition.network.aliases:
            if self.inputs[source] in task.aliased:
                self._gpu.overwrite(values[self.inputs[source]], values[self.outputs[result]], self.outputs[result])

    def _run_sample(self, slot: Slot, shapes: Shapes, run: Run) -> None:
        inputs = [
            np.reshape(shape, tensor.shape).astype(tensor.dtype) if tensor.on_host else np.ones(shape, tensor.dtype)
            for tensor, shape in zip(slot.engine.inputs, shapes, strict=True)
        ]
        entry = ShapeEntry(self._plain_history.layout, shapes, large_inputs=[])
        try:
            slot.compute(entry, inputs, Task(places=(0,) * len(self.outputs)), run)
        except (DeviceLost, OutOfMemory):
            raise
        except TrtEpError as error:
            log.info("An engine of %s cannot be warmed on sample inputs: %s", self.partition.extent, error)
            traceback.clear_frames(error.__traceback__)
            slot.close()
            slot.open()

    def _history_for(self, in_place: InPlace, task: Task) -> ShapeHistory:
        aliased = {at: in_place.tensors[name].shape for at, name in enumerate(self.inputs) if name in task.aliased}
        if len(self._histories) >= _MAX_LAYOUTS:
            self._histories = {(): self._plain_history}
        history = self._histories.setdefault(tuple(aliased.items()), ShapeHistory(IoLayout(self.partition, aliased)))
        in_place.histories[task] = history
        return history

    def _read_shape_tensors(self, layout: IoLayout, inputs: list[AnyTensor], shapes: Shapes) -> Shapes:
        """Moves the shape tensors in `inputs` to the host. Returns `shapes`, with each shape tensor's values."""
        sizes = list(shapes)
        for index, port in layout.shape_tensors.items():
            array = self._gpu.to_host(inputs[index])
            inputs[index] = array
            sizes[index] = port.values_in(array) if array.shape == port.shape else ()  # No profile holds the last.
        return tuple(sizes)


def run_once(
    gpu: SessionResources, engine: Engine, partition: Partition, options: Options, feeds: dict[str, Array]
) -> list[Array]:
    """Runs a trial engine on host inputs, frees it, and returns its outputs. Raises BuildError if it refuses them."""
    runner = EngineRunner(partition, gpu, options, variant=None)
    values: Values = dict(feeds)
    run = Run()
    run.shape_entries = []
    try:
        runner.profile_manager.publish(engine)
        outcome = runner.run(values, Task((HOST,) * len(runner.outputs)), run)
    finally:
        runner.profile_manager.close()
    if isinstance(outcome, Unserved):
        raise BuildError(str(outcome.refusal or "the trial engine does not take its own shapes"))
    return [values[name] for name in partition.boundary[1]]
