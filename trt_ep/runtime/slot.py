"""A slot is a stream and memory, with a context for each profile in use: all that one inference needs to itself."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np

from trt_ep.gpu.cuda import ALIGNMENT
from trt_ep.gpu.memory import Arena
from trt_ep.gpu.staged_copy import LARGE_BYTES
from trt_ep.gpu.tensors import AnyTensor, DeviceTensor
from trt_ep.gpu.vendor_types import Enumerator
from trt_ep.runtime.context import BindingKey, Context
from trt_ep.runtime.engine import Engine
from trt_ep.runtime.io_layout import IoLayout, ShapeEntry
from trt_ep.runtime.run import DEVICE, HOST, InPlace, Run, Task
from trt_ep.runtime.staging import StagedArrays, StagingPlan, TensorRoles

ANY_THREAD = 0
_MAX_ROLES = 64


class Slot:
    """Runs one inference at a time, for the holder of its lease.

    After any error but ShapesRefused its state is unknown, and it can only be closed.
    """

    def __init__(self, engine: Engine, lane: int) -> None:
        self.engine = engine
        self.lane = lane  # With exclusive profiles, the engine has a copy of each profile for every lane.

        # The profile manager sets these under its lock.
        self.holder: object = None
        self.thread = ANY_THREAD
        self.profile = 0  # This profile holds the shapes of the holder's run.
        self.is_unwanted = False
        self.is_being_trimmed = False
        self.has_had_siblings = False  # If so, another slot may be the reason when this one lacks memory.

        self.contexts: dict[int, Context] = {}  # They run one at a time, and so share the arenas.
        self.has_large_outputs = False  # If so, the last run left outputs on the device that the host wants.
        self._gpu = engine.gpu
        self._cuda = engine.gpu.cuda
        self._pinned = Arena(self._cuda, pinned=True)
        self._staging = Arena(self._cuda)
        self._scratch = Arena(self._cuda)
        self._plans: OrderedDict[BindingKey, tuple[StagingPlan, StagedArrays]] = OrderedDict()
        self._roles: dict[object, TensorRoles] = {}
        self._in_use: list[object] = []  # These objects keep alive the memory that queued work may touch.
        self._own_stream: int | None = None
        self._done_event: int | None = None  # On the user's stream, this event follows the slot's last run.
        self._has_queued_work = False
        self._peak_staged_since_trim = 0

    def open(self) -> Context:
        """Returns the context for `profile`, and creates it if need be."""
        if self._own_stream is None and self._done_event is None:
            if self._gpu.user_stream is None:
                self._own_stream = self._cuda.new_stream()
                self._stream = self._own_stream
            else:
                self._done_event = self._cuda.new_event()
                self._stream = self._gpu.user_stream
        if self.profile not in self.contexts:
            first_of_lane = self.lane % self.engine.lanes * len(self.engine.profiles)
            self.contexts[self.profile] = Context(self.engine, self._stream, first_of_lane + self.profile)
        return self.contexts[self.profile]

    def compute(self, entry: ShapeEntry, inputs: Sequence[AnyTensor], task: Task, run: Run) -> list[AnyTensor]:
        """Binds the tensors, enqueues the engine, waits, and returns the layout's outputs.

        On the user's stream it waits only if the host needs an output.
        """
        context = self.contexts.get(self.profile) or self.open()
        cuda = self._cuda
        laps = run.laps
        if self._has_queued_work:
            self.finish()
        key = (entry, (entry.layout, task, *map(type, inputs)))
        if key != context.bound_key or (
            task.aliased and run.in_place and context.bound_caches is not run.in_place.token
        ):
            self._bind(context, key, entry, inputs, task, run)
        plan = context.plan
        outputs: list[Any] = [None] * len(entry.layout.outputs)
        if laps:
            laps.lap("context", "bind")

        for index, array in context.input_arrays:
            array[...] = inputs[index]
        if plan.upload_size:
            (status,) = cuda.api.cudaMemcpyAsync(*plan.upload)
            if status:
                raise cuda.error("cudaMemcpyAsync", status)
        if not plan.is_all_staged:
            self._bind_unstaged(context, entry.layout, inputs, outputs, run)
        if laps:
            laps.lap("copy", "copy inputs")

        context.enqueue()
        self.has_large_outputs = False
        if plan.download_size:
            (status,) = cuda.api.cudaMemcpyAsync(*plan.download)
            if status:
                raise cuda.error("cudaMemcpyAsync", status)
        if plan.collected:
            self._collect_unstaged(context, outputs)
        if self._done_event is None or plan.roles.host_reads_outputs:
            (status,) = cuda.api.cudaStreamSynchronize(self._stream)
            if status:
                raise cuda.error("cudaStreamSynchronize", status)
            self._in_use.clear()
        else:
            self._in_use.append(run.in_place)
            cuda.call("cudaEventRecord", self._done_event, self._stream)
            self._has_queued_work = True
        if laps:
            laps.lap("engine", "engine")

        for index, array in plan.output_arrays:
            outputs[index] = array.copy()
        if context.shape_tensors:
            for index, name in plan.roles.shape_outputs:
                outputs[index] = context.shape_tensors[name].copy()
        if laps:
            laps.lap("copy", "copy outputs")
        return outputs

    def finish(self) -> None:
        """Waits for the last run's work, which on the user's stream may still be queued."""
        if self._has_queued_work:
            self._cuda.call("cudaEventSynchronize", self._done_event)
            self._has_queued_work = False
            self._in_use.clear()

    def trim(self) -> None:
        """Frees the memory that only an unusually large run has needed."""
        active = [context for context in self.contexts.values() if context.has_run_since_trim and context.bound_key]
        staged = max([self._peak_staged_since_trim, *(context.plan.size for context in active)])
        scratch = max((context.scratch_size for context in active), default=0)
        self._peak_staged_since_trim = 0
        for context in self.contexts.values():
            context.has_run_since_trim = False
        needs = ((self._pinned, staged), (self._staging, staged), (self._scratch, scratch))
        too_large = [arena for arena, in_use in needs if arena.count_trim(in_use)]
        if too_large:
            with self._cuda.current():
                self.finish()
                self._forget_addresses()
                for arena in too_large:
                    arena.free()

    def close(self) -> None:
        """Frees all that the slot holds. It can be opened again."""
        if self._own_stream is not None or self._done_event is not None:
            self._cuda.clean_up("cudaStreamSynchronize", self._stream)
        while self.contexts:
            self.contexts.popitem()[1].close()
        self._plans.clear()
        self._in_use.clear()
        for arena in (self._scratch, self._pinned, self._staging):
            arena.free()
        if self._done_event is not None:
            self._cuda.clean_up("cudaEventDestroy", self._done_event)
        if self._own_stream is not None:
            self._cuda.clean_up("cudaStreamDestroy", self._own_stream)
        self._own_stream = None
        self._done_event = None
        self._has_queued_work = False

    def _forget_addresses(self) -> None:
        self._plans.clear()
        for context in self.contexts.values():
            context.bound_key = None

    def _bind(
        self, context: Context, key: BindingKey, entry: ShapeEntry, inputs: Sequence[AnyTensor], task: Task, run: Run
    ) -> None:
        """Gives the context the run's shapes, its scratch memory, and the addresses of the staged tensors."""
        layout = entry.layout
        earlier = context.bound_key
        has_same_roles = earlier is not None and earlier[1] == key[1]
        context.bound_key = None
        if not layout.aliased or not run.in_place:
            context.bound_caches = None
        elif context.bound_caches is not run.in_place.token or not has_same_roles:
            self._bind_caches(context, layout, run.in_place)
        context.set_shapes(layout.input_positions, entry.shapes)
        if self._scratch.reserve(context.resolve_shapes()):
            self._forget_addresses()
        context.set_scratch(self._scratch)

        plan, context.input_arrays = self._plans.get(key) or self._plan_for(context, key, inputs, task, has_same_roles)
        if earlier is None or plan is not context.plan:
            if plan.size > self._peak_staged_since_trim:
                self._peak_staged_since_trim = plan.size
            context.set_addresses(plan.names, plan.addresses)
            context.plan = plan
        context.bound_key = key

    def _bind_caches(self, context: Context, layout: IoLayout, in_place: InPlace) -> None:
        """Binds each aliased input, and the output that updates it, to the caller's one buffer."""
        context.bound_caches = None
        context.set_shapes(list(layout.aliased), list(layout.aliased.values()))
        for source, result in layout.aliased_pairs:
            names = (self.engine.inputs[source].name, self.engine.outputs[result].name)
            address = in_place.tensors[layout.all_inputs[source]].address
            context.set_addresses(names, (address, address))
        context.bound_caches = in_place.token

    def _plan_for(
        self, context: Context, key: BindingKey, inputs: Sequence[AnyTensor], task: Task, has_same_roles: bool
    ) -> tuple[StagingPlan, StagedArrays]:
        """Returns the context's present plan if the new shapes fit it, or else a new one, with the inputs' arrays."""
        entry, key_of_roles = key
        plans = self._plans
        if len(plans) >= entry.layout.max_entries:
            plans.popitem(last=False)
        roles = context.plan.roles if has_same_roles else self._roles.get(key_of_roles)
        if roles is None:
            if len(self._roles) >= _MAX_ROLES:
                self._roles.clear()
            roles = TensorRoles(self.engine, entry.layout, inputs, task.places)
            self._roles[key_of_roles] = roles
        allocated_before = len(context.allocator.names) if context.allocator else 0
        output_shapes = context.output_shapes(roles.output_names)
        if has_same_roles and output_shapes == context.plan.output_shapes:
            arrays = context.plan.arrays_for(entry.shapes)
            if arrays is not None:
                return plans.setdefault(key, (context.plan, arrays))

        plan = StagingPlan(roles, entry.shapes, output_shapes)
        # An output that the allocator has just taken over is no longer where older plans look for it.
        if context.allocator and len(context.allocator.names) != allocated_before:
            self._forget_addresses()
        if plan.size > self._pinned.size or plan.size > self._staging.size:
            self._forget_addresses()
            self._pinned.reserve(plan.size)
            self._staging.reserve(plan.size)
        plan.attach(self._pinned, self._staging, self._cuda, self._stream)
        return plans.setdefault(key, (plan, plan.input_arrays))

    def _bind_unstaged(
        self, context: Context, layout: IoLayout, inputs: Sequence[Any], outputs: list[DeviceTensor], run: Run
    ) -> None:
        """Binds the inputs that are on the device, and allocates and binds the outputs that are not staged."""
        roles = context.plan.roles
        self._in_use += inputs
        tensors: list[DeviceTensor] = [inputs[index] for index in roles.device_inputs]
        addresses = [t.address if t.nbytes and not t.address % ALIGNMENT else self._aligned_copy(t) for t in tensors]
        context.set_addresses(roles.device_input_names, addresses)
        for (shape, dtype), group in context.plan.device_outputs.items():
            if run.destinations:
                given = [run.destinations.get(layout.outputs[index]) for index in group]
                tensors = [t if t and t.shape == shape else self._gpu.empty(shape, dtype, self._stream) for t in given]
            else:
                tensors = self._gpu.empty_alike(len(group), shape, dtype, self._stream)
            self._in_use += tensors
            for index, tensor in zip(group, tensors):
                outputs[index] = tensor
            context.set_addresses(group.values(), [tensor.address for tensor in tensors])
        for source, result, name in roles.copied_caches:
            self._fill(outputs[result], inputs[source])
            context.set_addresses([name], [outputs[result].address])

    def _aligned_copy(self, tensor: DeviceTensor) -> int:
        """Returns the address of a copy. TensorRT needs an aligned address, and for an empty tensor one of its own."""
        copy = self._gpu.empty(tensor.shape, tensor.dtype, self._stream)
        self._in_use.append(copy)
        self._fill(copy, tensor)
        return copy.address

    def _collect_unstaged(self, context: Context, outputs: list[Any]) -> None:
        """Takes the outputs that the allocator has received, and queues copies of small ones that the host wants."""
        for index, tensor, is_sized_by_data, place in context.plan.collected:
            if is_sized_by_data and context.allocator:
                outputs[index] = context.allocator.tensor(tensor.name, tensor.dtype)
            on_device: DeviceTensor = outputs[index]
            if place & HOST and on_device.nbytes >= LARGE_BYTES:
                self.has_large_outputs = True
            elif place & HOST:
                on_host = np.empty(on_device.shape, tensor.dtype)
                self._in_use.append(on_host)
                self._copy(on_host.ctypes.data, on_device.address, on_host.nbytes, self._cuda.to_host)
                outputs[index] = on_device.with_host_copy(on_host) if place & DEVICE else on_host
        if context.allocator:
            self._in_use += context.allocator.reset()

    def _fill(self, target: DeviceTensor, source: AnyTensor) -> None:
        if type(source) is DeviceTensor:
            self._copy(target.address, source.address, target.nbytes, self._cuda.within_device)
        else:
            # On the user's stream the run may return before the copy is made, and the caller may then change its array.
            snapshot = np.array(source, order="C")
            self._in_use.append(snapshot)
            self._copy(target.address, snapshot.ctypes.data, target.nbytes, self._cuda.to_device)

    def _copy(self, target: int, source: int, size: int, kind: Enumerator) -> None:
        if size:
            self._cuda.call("cudaMemcpyAsync", target, source, size, kind, self._stream)
