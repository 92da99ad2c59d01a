"""A step that TensorRT runs."""

from __future__ import annotations

import logging
import threading
import traceback
from collections.abc import Callable
from typing import Any

from trt_ep.errors import OutOfMemory
from trt_ep.gpu.tensors import Gpu
from trt_ep.runtime.context import ShapesRefused
from trt_ep.runtime.fallback_step import FallbackStep
from trt_ep.runtime.profile_manager import ProfileManager
from trt_ep.runtime.run import Places, Run
from trt_ep.spec.options import Options
from trt_ep.spec.partitioning import StepSpec
from trt_ep.spec.profiles import Shapes

log = logging.getLogger("trt_ep")


class EngineStep:
    def __init__(
        self,
        spec: StepSpec,
        gpu: Gpu,
        options: Options,
        on_miss: Callable[[EngineStep, Shapes, Run], str | None],
        make_standby: Callable[[], FallbackStep],
    ) -> None:
        """`on_miss` is for shapes that no profile holds. It returns None to retry, or why the standby answers."""
        assert spec.network
        self.spec = spec
        self.inputs = [tensor.name for tensor in spec.inputs]
        self.outputs = [tensor.name for tensor in spec.outputs]
        self._shape_tensors = [index for index, port in enumerate(spec.network.inputs) if port.is_shape_tensor]
        self.device_inputs = set(self.inputs) - {self.inputs[index] for index in self._shape_tensors}
        self.manager = ProfileManager(gpu, self.outputs, options.contexts, options.per_thread)
        self.standby_reason: str | None = None  # Why the fallback last answered in this engine's place.
        self._gpu = gpu
        self._strict = options.strict
        self._on_miss = on_miss
        self._make_standby = make_standby
        self._standby: FallbackStep | None = None
        self._standby_lock = threading.Lock()

    @property
    def fallback_runs(self) -> int:
        return self._standby.fallback_runs if self._standby else 0

    def run(self, values: dict[str, Any], places: Places, run: Run) -> None:
        inputs = [values[name] for name in self.inputs]
        shapes = tuple([value.shape for value in inputs])
        if self._shape_tensors:
            shapes = self._read_shape_tensors(inputs, shapes)
        manager = self.manager
        try:
            while True:
                lease = manager.acquire(shapes, run)
                if lease is None:
                    if reason := self._on_miss(self, shapes, run):
                        break
                    continue
                if run.laps:
                    run.laps.lap("wait", "wait for a context")
                try:
                    outputs = lease.slot.compute(lease.profile, shapes, inputs, places, run)
                except OutOfMemory as error:
                    traceback.clear_frames(error.__traceback__)
                    if not manager.shed(lease):
                        raise
                except ShapesRefused as error:
                    manager.release(lease, ran=False)
                    if self._strict:
                        raise
                    reason = str(error)
                    break
                else:
                    manager.release(lease)
                    values.update(zip(self.outputs, outputs, strict=False))
                    return
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # Or they would keep the context alive past its engine.
            manager.abandon(run)
            raise
        self._stand_in(reason, values, places, run)

    def standby(self) -> FallbackStep:
        """The same nodes on ONNX Runtime."""
        with self._standby_lock:
            self._standby = self._standby or self._make_standby()
            return self._standby

    def retire(self) -> None:
        """Runs that hold a slot finish first, and free it as they leave."""
        self.manager.publish(None)

    def close(self) -> None:
        """No run may be under way."""
        self.retire()
        if self._standby:
            self._standby.close()

    def _stand_in(self, reason: str, values: dict[str, Any], places: Places, run: Run) -> None:
        self.standby().run(values, places, run)  # If the shapes are wrong for the model, this says how.
        if self.standby_reason is None:
            log.warning("The fallback answered in place of an engine of %s: %s", self.spec.extent, reason)
        self.standby_reason = reason

    def _read_shape_tensors(self, inputs: list[Any], shapes: Shapes) -> Shapes:
        sizes = list(shapes)
        for index in self._shape_tensors:
            inputs[index] = self._gpu.to_host(inputs[index])
            sizes[index] = tuple(inputs[index].ravel().tolist())
        return tuple(sizes)
