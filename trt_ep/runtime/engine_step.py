"""A step that TensorRT runs."""

from __future__ import annotations

import traceback
from typing import Any, Protocol

from trt_ep.errors import OutOfMemory
from trt_ep.gpu.tensors import Gpu
from trt_ep.runtime.context import ShapesRefused
from trt_ep.runtime.engine import ContextRefused
from trt_ep.runtime.fallback_step import FallbackStep
from trt_ep.runtime.profile_manager import ProfileManager
from trt_ep.runtime.run import Places, Run
from trt_ep.spec.options import Options
from trt_ep.spec.partitioning import Partition
from trt_ep.spec.profiles import Shapes


class Owner(Protocol):
    """Decides for a run that the engine cannot serve. It gives the step that answers instead, or raises."""

    def on_miss(self, shapes: Shapes, run: Run) -> FallbackStep | None:
        """For shapes that no profile holds. None means that one may by now."""

    def on_refusal(self, error: BaseException) -> FallbackStep:
        """For shapes, or a context, that TensorRT refuses."""


class EngineStep:
    """Leases a slot that suits the inputs, and computes on it."""

    def __init__(self, partition: Partition, gpu: Gpu, options: Options, owner: Owner) -> None:
        self.partition = partition
        self.inputs, self.outputs = partition.boundary
        self._shape_tensors = [index for index, port in enumerate(partition.network.inputs) if port.is_shape_tensor]
        self.device_inputs = set(self.inputs) - {self.inputs[index] for index in self._shape_tensors}
        self.manager = ProfileManager(gpu, self.outputs, options.contexts, options.per_thread)
        self._gpu = gpu
        self._owner = owner

    def run(self, values: dict[str, Any], places: Places, run: Run) -> None:
        """Reads its inputs from `values`, and adds its outputs."""
        inputs = [values[name] for name in self.inputs]
        shapes = tuple([value.shape for value in inputs])
        if self._shape_tensors:
            shapes = self._read_shape_tensors(inputs, shapes)
        manager, standby = self.manager, None
        try:
            while not standby:
                slot = manager.acquire(shapes, run)
                if slot is None:
                    standby = self._owner.on_miss(shapes, run)
                    continue
                if run.laps:
                    run.laps.lap("wait", "wait for a context")
                try:
                    outputs = slot.compute(shapes, inputs, places, run)
                except OutOfMemory as error:
                    traceback.clear_frames(error.__traceback__)
                    if not manager.shed(slot):
                        raise
                except ShapesRefused as error:
                    manager.release(slot, ran=False)
                    standby = self._owner.on_refusal(error)
                except ContextRefused as error:
                    manager.abandon(run)
                    standby = self._owner.on_refusal(error)
                else:
                    manager.release(slot)
                    values.update(zip(self.outputs, outputs, strict=False))
                    return
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # Or they would keep the context alive past its engine.
            manager.abandon(run)
            raise
        standby.run(values, places, run)  # If the shapes are wrong for the model, this says how.

    def _read_shape_tensors(self, inputs: list[Any], shapes: Shapes) -> Shapes:
        sizes = list(shapes)
        for index in self._shape_tensors:
            inputs[index] = self._gpu.to_host(inputs[index])
            sizes[index] = tuple(inputs[index].ravel().tolist())
        return tuple(sizes)
