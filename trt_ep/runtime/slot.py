"""A context with its own stream and staging memory: all that one inference needs to itself."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from trt_ep.gpu.cuda import ALIGNMENT
from trt_ep.gpu.memory import Arena
from trt_ep.gpu.tensors import DeviceTensor
from trt_ep.runtime.context import Context
from trt_ep.runtime.frame import Frame
from trt_ep.runtime.run import DEVICE, HOST, Places, Run
from trt_ep.spec.profiles import Shapes

if TYPE_CHECKING:
    from trt_ep.runtime.generation import Generation

ANY_THREAD = 0
_MOST_FRAMES = 256


class Slot:
    """Only the holder of its lease may call it. After an error other than ShapesRefused, it can only be closed."""

    def __init__(self, generation: Generation, lane: int, output_names: Sequence[str]) -> None:
        # The profile manager's, under its lock:
        self.generation = generation
        self.lane = lane  # With exclusive profiles, the engine has a copy of each for every lane.
        self.holder: object = None
        self.thread = ANY_THREAD
        self.choice = 0  # The profile for its holder's shapes.
        self.shortages_before = generation.shortages
        self.unwanted = False

        self._engine = engine = generation.engine
        self._output_names = output_names
        self._gpu = engine.gpu
        self._cuda = engine.gpu.cuda
        self._pinned = Arena(self._cuda, pinned=True)
        self._staging = Arena(self._cuda)
        self._frames: dict[object, Frame] = {}
        self._bound: object = None  # The key of `_frame`, while the context is set up for it.
        self._frame: Frame
        self._in_use: list[object] = []  # Memory that queued work may touch.
        self._own_stream: int | None = None
        self._done: int | None = None  # With the user's stream: the event that ends this slot's last run.
        self._unfinished = False
        self.context: Context | None = None

    def open(self) -> Context:
        if self.context is None:
            if self._gpu.user_stream is None:
                self._stream = self._own_stream = self._cuda.new_stream()
            else:
                self._stream, self._done = self._gpu.user_stream, self._cuda.new_event()
            self.context = Context(self._engine, self._stream)
        return self.context

    def compute(self, shapes: Shapes, inputs: Sequence[Any], places: Places, run: Run) -> list[Any]:
        """Binds, enqueues and waits. On the user's stream it waits only if the host needs an output."""
        context = self.context or self.open()
        call, stream, laps = self._cuda.call, self._stream, run.laps
        if self._unfinished:
            call("cudaEventSynchronize", self._done)
            self._unfinished = False
            self._in_use.clear()
        key = (shapes, places, *map(type, inputs))
        if key != self._bound:
            self._bind(context, key, shapes, inputs, places)
        frame = self._frame
        outputs: list[Any] = [None] * len(places)
        if laps:
            laps.lap("context", "bind")

        for index, view in frame.input_views:
            view[...] = inputs[index]
        if frame.upload_size:
            call("cudaMemcpyAsync", *frame.upload, self._cuda.to_device, stream)
        if not frame.all_staged:
            self._bind_unstaged(context, frame, inputs, outputs, run)
        if laps:
            laps.lap("copy", "copy inputs")

        context.enqueue()
        if frame.download_size:
            call("cudaMemcpyAsync", *frame.download, self._cuda.to_host, stream)
        if not frame.all_staged:
            self._collect_unstaged(context, frame, outputs)
        if self._done is None or frame.reads_back:
            call("cudaStreamSynchronize", stream)
            self._in_use.clear()
        else:
            call("cudaEventRecord", self._done, stream)
            self._unfinished = True
        if laps:
            laps.lap("engine", "engine")

        for index, view in frame.output_views:
            outputs[index] = view.copy()
        if context.on_host:
            for index, tensor, _, _ in frame.unstaged_outputs:
                if tensor.on_host:
                    outputs[index] = context.on_host[tensor.name].copy()
        if laps:
            laps.lap("copy", "copy outputs")
        return outputs

    def close(self) -> None:
        if self._own_stream is not None or self._done is not None:
            self._cuda.clean_up("cudaStreamSynchronize", self._stream)
        context, self.context = self.context, None
        if context:
            context.close()
        self._frames.clear()
        self._in_use.clear()
        self._pinned.free()
        self._staging.free()
        if self._done is not None:
            self._cuda.clean_up("cudaEventDestroy", self._done)
        if self._own_stream is not None:
            self._cuda.clean_up("cudaStreamDestroy", self._own_stream)
        self._own_stream = self._done = None

    def _bind(self, context: Context, key: object, shapes: Shapes, inputs: Sequence[Any], places: Places) -> None:
        self._bound = None
        context.set_shapes(self.choice + self.lane * len(self._engine.profiles) * self._engine.has_lanes, shapes)
        frame = self._frames.get(key)
        if frame is None:
            allocated = context.allocated_outputs
            frame = Frame(self._engine, context, inputs, places)
            moved = self._pinned.reserve(frame.size) | self._staging.reserve(frame.size)
            # An output that the allocator has just taken over is no longer where older frames look for it.
            if moved or context.allocated_outputs != allocated or len(self._frames) >= _MOST_FRAMES:
                self._frames.clear()
            frame.attach(self._pinned, self._staging)
            self._frames[key] = frame
        for name, address in frame.addresses:
            context.set_address(name, address)
        self._frame, self._bound = frame, key

    def _bind_unstaged(
        self, context: Context, frame: Frame, inputs: Sequence[Any], outputs: list[Any], run: Run
    ) -> None:
        for index, name in frame.device_inputs:
            value = inputs[index]
            self._in_use.append(value)
            if value.address % ALIGNMENT or not value.nbytes:
                source, value = value, self._gpu.empty(value.shape, value.dtype)
                self._in_use.append(value)
                self._copy(value.address, source, self._cuda.within_device)
            context.set_address(name, value.address)
        for index, tensor, shape, _ in frame.unstaged_outputs:
            if shape is not None and not tensor.on_host:
                target = run.destinations.get(self._output_names[index])
                if target is None or target.shape != shape:
                    target = self._gpu.empty(shape, tensor.dtype)
                self._in_use.append(target)
                outputs[index] = target
                context.set_address(tensor.name, target.address)

    def _collect_unstaged(self, context: Context, frame: Frame, outputs: list[Any]) -> None:
        for index, tensor, shape, place in frame.unstaged_outputs:
            if shape is None and context.allocator:
                outputs[index] = context.allocator.tensor(tensor.name, tensor.dtype)
            if place & HOST and not tensor.on_host:
                on_device = outputs[index]
                on_host = np.empty(on_device.shape, tensor.dtype)
                self._in_use.append(on_host)
                self._copy(on_host.ctypes.data, on_device, self._cuda.to_host)
                if place & DEVICE:  # A new tensor, since the caller's own must not keep a copy that can go stale.
                    outputs[index] = DeviceTensor(
                        on_device.address, on_device.shape, tensor.dtype, on_device.owner, on_host
                    )
                else:
                    outputs[index] = on_host
        if context.allocator:
            self._in_use += context.allocator.reset()

    def _copy(self, target: int, source: DeviceTensor, kind: Any) -> None:
        if source.nbytes:
            self._cuda.call("cudaMemcpyAsync", target, source.address, source.nbytes, kind, self._stream)
