"""A stream and memory, with a context for each profile in use: all that one inference needs to itself."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from trt_ep.gpu.cuda import ALIGNMENT
from trt_ep.gpu.memory import Arena
from trt_ep.gpu.staged_copy import LARGE_BYTES
from trt_ep.gpu.tensors import DeviceTensor
from trt_ep.runtime.context import Context
from trt_ep.runtime.io_layout import IoLayout, ShapeEntry
from trt_ep.runtime.run import DEVICE, HOST, Run, Task
from trt_ep.runtime.staging import Roles, StagingPlan

if TYPE_CHECKING:
    from trt_ep.runtime.generation import Generation

ANY_THREAD = 0
_MAX_ROLES = 64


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
        self.unwanted = self.is_under_review = False

        self.contexts: dict[int, Context] = {}  # They run one at a time, and so share the memory below.
        self.has_large_outputs = False  # The last run left some that the host wants on the device.
        self._engine = engine = generation.engine
        self._gpu = engine.gpu
        self._cuda = engine.gpu.cuda
        self._pinned = Arena(self._cuda, pinned=True)
        self._staging = Arena(self._cuda)
        self._scratch = Arena(self._cuda)
        self._frames: OrderedDict[object, StagingPlan] = OrderedDict()
        self._roles: dict[object, Roles] = {}
        self._in_use: list[object] = []  # Memory that queued work may touch.
        self._own_stream: int | None = None
        self._done: int | None = None  # With the user's stream: the event that ends this slot's last run.
        self._unfinished = False
        self._staged_lately = 0  # The most since the last review.

    def open(self) -> Context:
        """The context for the profile `choice`, which is created if need be."""
        if self._own_stream is None and self._done is None:
            if self._gpu.user_stream is None:
                self._stream = self._own_stream = self._cuda.new_stream()
            else:
                self._stream, self._done = self._gpu.user_stream, self._cuda.new_event()
        if self.choice not in self.contexts:
            profile = self.choice + self.lane % self._engine.lanes * len(self._engine.profiles)
            self.contexts[self.choice] = Context(self._engine, self._stream, profile)
        return self.contexts[self.choice]

    def compute(self, usage: ShapeEntry, inputs: Sequence[Any], task: Task, run: Run) -> list[Any]:
        """Binds, enqueues and waits. On the user's stream it waits only if the host needs an output."""
        context = self.contexts.get(self.choice) or self.open()
        cuda, stream, laps = self._cuda, self._stream, run.laps
        if self._unfinished:
            self._await_last_run()
        key = (usage, task, *map(type, inputs))
        if key != context.bound or (task.carried and run.in_place and context.carried is not run.in_place.token):
            self._bind(context, key, usage, inputs, task, run)
        frame: StagingPlan = context.frame
        outputs: list[Any] = [None] * len(usage.view.outputs)
        if laps:
            laps.lap("context", "bind")

        for index, view in frame.input_views:
            view[...] = inputs[index]
        if frame.upload_size and (status := cuda.api.cudaMemcpyAsync(*frame.upload)[0]):
            raise cuda.error("cudaMemcpyAsync", status)
        if not frame.all_staged:
            self._bind_unstaged(context, usage.view, inputs, outputs, run)
        if laps:
            laps.lap("copy", "copy inputs")

        context.enqueue()
        self.has_large_outputs = False
        if frame.download_size and (status := cuda.api.cudaMemcpyAsync(*frame.download)[0]):
            raise cuda.error("cudaMemcpyAsync", status)
        if frame.collected:
            self._collect_unstaged(context, outputs)
        if self._done is None or frame.roles.reads_back:
            if status := cuda.api.cudaStreamSynchronize(stream)[0]:
                raise cuda.error("cudaStreamSynchronize", status)
            self._in_use.clear()
        else:
            self._in_use.append(run.in_place)
            cuda.call("cudaEventRecord", self._done, stream)
            self._unfinished = True
        if laps:
            laps.lap("engine", "engine")

        for index, view in frame.output_views:
            outputs[index] = view.copy()
        if context.on_host:
            for index, name in frame.roles.shape_outputs:
                outputs[index] = context.on_host[name].copy()
        if laps:
            laps.lap("copy", "copy outputs")
        return outputs

    def finish(self) -> None:
        """Waits for the last run's work, which on the user's stream may still be queued."""
        if self._unfinished:
            self._await_last_run()

    def review(self) -> None:
        """Frees the memory that only an outlier has needed."""
        active = [context for context in self.contexts.values() if context.ran_lately and context.bound]
        staged, self._staged_lately = max([self._staged_lately, *(context.frame.size for context in active)]), 0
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
        self, context: Context, key: tuple[Any, ...], usage: ShapeEntry, inputs: Sequence[Any], task: Task, run: Run
    ) -> None:
        view, in_place = usage.view, run.in_place
        if not view.carried or not in_place:
            context.carried = None
        elif context.carried is not in_place.token or context.bound is None or context.bound[1] is not task:
            context.bound = context.carried = None
            context.set_shapes(list(view.carried), list(view.carried.values()))
            for source, result in view.carried_pairs:
                names = self._engine.inputs[source].name, self._engine.outputs[result].name
                context.set_addresses(names, [in_place.tensors[view.all_inputs[source]].address] * 2)
            context.carried = in_place.token
        context.bound = None
        context.set_shapes(view.positions, usage.shapes)
        if self._scratch.reserve(context.settle()):
            self._forget_addresses()
        context.set_scratch(self._scratch)
        frame = self._frames.get(key) or self._new_frame(context, key, view, inputs, task)
        if frame.size > self._staged_lately:
            self._staged_lately = frame.size
        context.set_addresses(frame.names, frame.addresses)
        context.frame, context.bound = frame, key

    def _new_frame(
        self, context: Context, key: tuple[Any, ...], view: IoLayout, inputs: Sequence[Any], task: Task
    ) -> StagingPlan:
        if len(self._frames) >= view.most_usages:
            self._frames.popitem(last=False)
        if len(self._roles) >= _MAX_ROLES:
            self._roles.clear()
        kind = (view, *key[1:])
        roles = self._roles.get(kind) or self._roles.setdefault(kind, Roles(self._engine, view, inputs, task.places))
        allocated = context.allocator and len(context.allocator.names)
        frame = StagingPlan(roles, context, inputs)
        # An output that the allocator has just taken over is no longer where older frames look for it.
        if context.allocator and allocated != len(context.allocator.names):
            self._forget_addresses()
        if frame.size > self._pinned.size or frame.size > self._staging.size:
            self._forget_addresses()
            self._pinned.reserve(frame.size)
            self._staging.reserve(frame.size)
        frame.attach(self._pinned, self._staging, self._cuda, self._stream)
        self._frames[key] = frame
        return frame

    def _bind_unstaged(
        self, context: Context, view: IoLayout, inputs: Sequence[Any], outputs: list[Any], run: Run
    ) -> None:
        roles, in_use = context.frame.roles, self._in_use
        in_use += inputs
        tensors = [inputs[index] for index in roles.device_inputs]
        addresses = [t.address if t.nbytes and not t.address % ALIGNMENT else self._realign(t) for t in tensors]
        context.set_addresses(roles.device_input_names, addresses)
        for (shape, dtype), alike in context.frame.device_outputs.items():
            if run.destinations:
                given = [run.destinations.get(view.outputs[index]) for index in alike]
                tensors = [t if t and t.shape == shape else self._gpu.empty(shape, dtype, self._stream) for t in given]
            else:
                tensors = self._gpu.empty_alike(len(alike), shape, dtype, self._stream)
            in_use += tensors
            for index, tensor in zip(alike, tensors, strict=False):
                outputs[index] = tensor
            context.set_addresses(alike.values(), [tensor.address for tensor in tensors])
        for source, result, name in roles.copied_caches:  # The engine updates a copy, and spares the input.
            self._fill(outputs[result], inputs[source])
            context.set_addresses([name], [outputs[result].address])

    def _realign(self, tensor: DeviceTensor) -> int:
        """TensorRT needs an aligned address, and for an empty tensor one of its own."""
        self._in_use.append(twin := self._gpu.empty(tensor.shape, tensor.dtype, self._stream))
        self._fill(twin, tensor)
        return twin.address

    def _collect_unstaged(self, context: Context, outputs: list[Any]) -> None:
        for index, tensor, is_sized_by_data, place in context.frame.collected:
            if is_sized_by_data and context.allocator:
                outputs[index] = context.allocator.tensor(tensor.name, tensor.dtype)
            on_device = outputs[index]
            if place & HOST and on_device.nbytes >= LARGE_BYTES:
                self.has_large_outputs = True
            elif place & HOST:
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
