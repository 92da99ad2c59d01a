"""A stream and memory, with a context for each profile in use: all that one inference needs to itself."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from trt_ep.gpu.cuda import ALIGNMENT
from trt_ep.gpu.memory import Arena
from trt_ep.gpu.relay import LARGE_BYTES
from trt_ep.gpu.tensors import DeviceTensor
from trt_ep.runtime.context import Context
from trt_ep.runtime.frame import Frame
from trt_ep.runtime.run import DEVICE, HOST, Places, Run
from trt_ep.runtime.view import Usage, View

if TYPE_CHECKING:
    from trt_ep.runtime.generation import Generation

ANY_THREAD = 0
_MOST_FRAMES = 256


class Slot:
    """Only the holder of its lease may call it. After an error other than ShapesRefused, it can only be closed."""

    def __init__(self, generation: Generation, lane: int) -> None:
        # The profile manager's, under its lock:
        self.generation = generation
        self.lane = lane  # With exclusive profiles, the engine has a copy of each for every lane.
        self.holder: object = None
        self.thread = ANY_THREAD
        self.choice = 0  # The profile for its holder's shapes.
        self.shortages_before = generation.shortages
        self.unwanted = False

        self.contexts: dict[int, Context] = {}  # They run one at a time, and so share the memory below.
        self.has_large_outputs = False  # The last run left some that the host wants on the device.
        self._engine = engine = generation.engine
        self._gpu = engine.gpu
        self._cuda = engine.gpu.cuda
        self._pinned = Arena(self._cuda, pinned=True)
        self._staging = Arena(self._cuda)
        self._scratch = Arena(self._cuda)
        self._frames: dict[object, Frame] = {}
        self._in_use: list[object] = []  # Memory that queued work may touch.
        self._own_stream: int | None = None
        self._done: int | None = None  # With the user's stream: the event that ends this slot's last run.
        self._unfinished = False

    def open(self) -> Context:
        """The context for the profile `choice`, which is created if need be."""
        if self._own_stream is None and self._done is None:
            if self._gpu.user_stream is None:
                self._stream = self._own_stream = self._cuda.new_stream()
            else:
                self._stream, self._done = self._gpu.user_stream, self._cuda.new_event()
        if self.choice not in self.contexts:
            profile = self.choice + self.lane * len(self._engine.profiles) * self._engine.has_lanes
            self.contexts[self.choice] = Context(self._engine, self._stream, profile)
        return self.contexts[self.choice]

    def compute(self, usage: Usage, inputs: Sequence[Any], places: Places, run: Run) -> list[Any]:
        """Binds, enqueues and waits. On the user's stream it waits only if the host needs an output."""
        context = self.contexts.get(self.choice) or self.open()
        call, stream, laps = self._cuda.call, self._stream, run.laps
        if self._unfinished:
            self._await_last_run()
        key = (usage, places, run.in_place and run.in_place.token, *map(type, inputs))
        if key != context.bound:
            self._bind(context, key, usage, inputs, places, run)
        frame: Frame = context.frame
        outputs: list[Any] = [None] * len(usage.view.outputs)
        if laps:
            laps.lap("context", "bind")

        for index, view in frame.input_views:
            view[...] = inputs[index]
        if frame.upload_size:
            call("cudaMemcpyAsync", *frame.upload, self._cuda.to_device, stream)
        if not frame.all_staged:
            self._bind_unstaged(context, usage.view, inputs, outputs, run)
        if laps:
            laps.lap("copy", "copy inputs")

        context.enqueue()
        self.has_large_outputs = False
        if frame.download_size:
            call("cudaMemcpyAsync", *frame.download, self._cuda.to_host, stream)
        if not frame.all_staged:
            self._collect_unstaged(context, outputs)
        if self._done is None or frame.reads_back:
            call("cudaStreamSynchronize", stream)
            self._in_use.clear()
        else:
            self._in_use.append(run.in_place)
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

    def review(self) -> None:
        """Frees the memory that only an outlier has needed."""
        active = [context for context in self.contexts.values() if context.ran_lately and context.bound]
        staged = max((context.frame.size for context in active), default=0)
        scratch = max((context.scratch_size for context in active), default=0)
        for context in self.contexts.values():
            context.ran_lately = False
        needs = ((self._pinned, staged), (self._staging, staged), (self._scratch, scratch))
        if needless := [arena for arena, in_use in needs if arena.review(in_use)]:
            with self._cuda.current():
                if self._unfinished:
                    self._await_last_run()
                self._forget_addresses()
                for arena in needless:
                    arena.free()

    def close(self) -> None:
        """Frees all that it holds. It can be opened again."""
        if self._own_stream is not None or self._done is not None:
            self._cuda.clean_up("cudaStreamSynchronize", self._stream)
        while self.contexts:
            self.contexts.popitem()[1].close()
        self._frames.clear()
        self._in_use.clear()
        for arena in (self._scratch, self._pinned, self._staging):
            arena.free()
        if self._done is not None:
            self._cuda.clean_up("cudaEventDestroy", self._done)
        if self._own_stream is not None:
            self._cuda.clean_up("cudaStreamDestroy", self._own_stream)
        self._own_stream = self._done = None
        self._unfinished = False

    def _await_last_run(self) -> None:
        self._cuda.call("cudaEventSynchronize", self._done)
        self._unfinished = False
        self._in_use.clear()

    def _forget_addresses(self) -> None:
        self._frames.clear()
        for context in self.contexts.values():
            context.bound = None

    def _bind(
        self, context: Context, key: object, usage: Usage, inputs: Sequence[Any], places: Places, run: Run
    ) -> None:
        context.bound, view = None, usage.view
        if not view.carried or not run.in_place:
            context.carried = None
        elif context.carried != (view, run.in_place.token):
            context.carried = None
            context.set_shapes(list(view.carried), list(view.carried.values()))
            for source, result in view.carried_pairs:
                for tensor in (self._engine.inputs[source], self._engine.outputs[result]):
                    context.set_address(tensor.name, run.in_place.tensors[view.all_inputs[source]].address)
            context.carried = view, run.in_place.token
        context.set_shapes(view.positions, usage.shapes)
        if self._scratch.reserve(context.settle()):
            self._forget_addresses()
        context.set_scratch(self._scratch)
        frame = self._frames.get(key)
        if frame is None:
            allocated = context.allocator and len(context.allocator.names)
            frame = Frame(self._engine, context, view, inputs, places)
            moved = self._pinned.reserve(frame.size) | self._staging.reserve(frame.size)
            # An output that the allocator has just taken over is no longer where older frames look for it.
            if moved or allocated != (context.allocator and len(context.allocator.names)):
                self._forget_addresses()
            elif len(self._frames) >= _MOST_FRAMES:
                self._frames.clear()
            frame.attach(self._pinned, self._staging)
            self._frames[key] = frame
        else:  # They have the room, but must know that it is still needed.
            self._pinned.reserve(frame.size)
            self._staging.reserve(frame.size)
        for name, address in frame.addresses:
            context.set_address(name, address)
        context.frame, context.bound = frame, key

    def _bind_unstaged(self, context: Context, view: View, inputs: Sequence[Any], outputs: list[Any], run: Run) -> None:
        frame: Frame = context.frame
        self._in_use += inputs
        for index, name in frame.device_inputs:
            value = inputs[index]
            if value.address % ALIGNMENT or not value.nbytes:
                value = self._gpu.empty(value.shape, value.dtype, self._stream)
                self._in_use.append(value)
                self._fill(value, inputs[index])
            context.set_address(name, value.address)
        for index, tensor, shape, _ in frame.unstaged_outputs:
            if shape is not None and not tensor.on_host:
                target = run.destinations.get(view.outputs[index])
                if target is None or target.shape != shape:
                    target = self._gpu.empty(shape, tensor.dtype, self._stream)
                self._in_use.append(target)
                outputs[index] = target
                context.set_address(tensor.name, target.address)
        for index, (source, name) in frame.copied_caches.items():  # The engine updates a copy, and spares the input.
            self._fill(outputs[index], inputs[source])
            context.set_address(name, outputs[index].address)

    def _collect_unstaged(self, context: Context, outputs: list[Any]) -> None:
        for index, tensor, shape, place in context.frame.unstaged_outputs:
            if shape is None and context.allocator:
                outputs[index] = context.allocator.tensor(tensor.name, tensor.dtype)
            if place & HOST and not tensor.on_host:
                on_device = outputs[index]
                if on_device.nbytes >= LARGE_BYTES:
                    self.has_large_outputs = True
                    continue
                on_host = np.empty(on_device.shape, tensor.dtype)
                self._in_use.append(on_host)
                self._copy(on_host.ctypes.data, on_device.address, on_host.nbytes, self._cuda.to_host)
                outputs[index] = on_device.with_host_copy(on_host) if place & DEVICE else on_host
        if context.allocator:
            self._in_use += context.allocator.reset()

    def _fill(self, target: DeviceTensor, source: Any) -> None:
        if type(source) is DeviceTensor:
            self._copy(target.address, source.address, target.nbytes, self._cuda.within_device)
        else:
            self._in_use.append(own := np.array(source, order="C"))  # On the user's stream the run may return first.
            self._copy(target.address, own.ctypes.data, target.nbytes, self._cuda.to_device)

    def _copy(self, target: int, source: int, size: int, kind: Any) -> None:
        if size:
            self._cuda.call("cudaMemcpyAsync", target, source, size, kind, self._stream)
