"""Stands in for TensorRT's execution context."""

from __future__ import annotations

import math
import threading
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any

from trt_ep.emulator.inference import ContextActivity, Inference, Invalid, collide, dtype_of, values_in
from trt_ep.emulator.machine import TensorRtObject, tensorrt_call
from trt_ep.emulator.memory import Region
from trt_ep.emulator.plan import LoadedPlan
from trt_ep.emulator.streams import Stream, Work, find_stream, log
from trt_ep.errors import TrtEpError
from trt_ep.gpu.cuda import ALIGNMENT
from trt_ep.gpu.vendor_types import IOutputAllocator
from trt_ep.spec.dtypes import Array
from trt_ep.spec.partitioning import Port
from trt_ep.spec.profiles import Shape, Shapes, holds, keeps_ties

_holds = lru_cache(holds)  # It is cached because every enqueue asks it.


class ExecutionContext(TensorRtObject):
    """Stands in for IExecutionContext.

    It reaches CUDA only through `_find_stream` and `_region`, so that tests can put a real GPU behind those.
    """

    def __init__(self, plan: LoadedPlan, user_managed: bool) -> None:
        self._plan = plan
        self._machine = plan.machine
        self._network = plan.plan_info.network
        self._user_managed = user_managed
        self._inside = threading.Lock()
        self._shapes: dict[str, Shape] = {}
        self._addresses: dict[str, int] = {}
        self._allocators: dict[str, IOutputAllocator] = {}
        self._scratch = (0, 0)
        self._laid_out_for: Shapes | None = None
        self._activity = ContextActivity()
        self._inferred_shapes: Mapping[str, Shape] = {}
        self._inferred_at_version: int | None = None
        is_first_profile_taken = self._machine.exclusive_profiles and 0 in self._profiles_of_others()
        plan.context_profiles[id(self)] = None if is_first_profile_taken and self._network.is_dynamic else 0

    def __del__(self) -> None:
        self._plan.context_profiles.pop(id(self), None)
        self._machine.memory.held.pop(id(self), None)
        self._activity.version = -1
        if self._activity.is_pending():
            self._machine.violations.append("a context was destroyed while its work was queued")

    @tensorrt_call(failure=RuntimeError)
    def set_optimization_profile_async(self, profile_index: int, stream_handle: int) -> bool:
        self._modify("set_optimization_profile_async")
        stream = self._find_stream(stream_handle)
        with self._machine.lock:
            if not stream or not 0 <= profile_index < self._plan.profile_count:
                raise RuntimeError("Error in set optimization profile async.")
            if self._machine.exclusive_profiles and profile_index in self._profiles_of_others():
                self._machine.violations.append(f"two contexts asked for profile {profile_index}")
                raise RuntimeError("Error in set optimization profile async.")
            self._plan.context_profiles[id(self)] = profile_index
            self._laid_out_for = None
        self._shapes.clear()
        stream.enqueue(Work("a profile switch", lambda: None, on_queued=self._activity.record_enqueue))
        return True

    @tensorrt_call(failure=False)
    def set_input_shape(self, name: str, shape: Shape) -> bool:
        self._modify("set_input_shape")
        index = next((i for i, port in enumerate(self._network.inputs) if port.name == name), None)
        if index is None or self._profile is None:
            return False
        port = self._network.inputs[index]
        spans = self._plan.plan_info.profiles[self._profile][index]
        shape = tuple(shape)
        is_valid = shape == port.shape if port.is_shape_tensor else holds((spans,), (shape,))
        if is_valid:
            self._shapes[name] = shape
        return is_valid

    @tensorrt_call(failure=False)
    def set_tensor_address(self, name: str, memory: int) -> bool:
        self._activity.version += 1
        if name not in self._plan.ports or memory % ALIGNMENT:
            return False
        self._addresses[name] = memory
        return True

    @tensorrt_call(failure=False)
    def set_output_allocator(self, name: str, output_allocator: IOutputAllocator) -> bool:
        if all(port.name != name for port in self._network.outputs):
            return False
        self._allocators[name] = output_allocator
        return True

    @tensorrt_call(failure=RuntimeError, releases_gil=True)
    def infer_shapes(self) -> list[str]:
        unset = [port.name for port in self._network.inputs if self._size_of(port) is None]
        if unset:
            return unset
        try:
            self._output_shapes(self._sizes())
        except Invalid as error:
            raise RuntimeError(str(error)) from None
        return []

    @tensorrt_call()
    def get_tensor_shape(self, name: str) -> Any:
        shape = self._shapes.get(name, self._plan.ports[name].shape)
        with suppress(Invalid):
            # The shapes are kept until the context changes, since a model may have hundreds of outputs to ask about.
            if self._inferred_at_version != self._activity.version:
                self._inferred_shapes = self._output_shapes(self._sizes())
                self._inferred_at_version = self._activity.version
            shape = self._inferred_shapes.get(name, shape)
        return self._plan.trt.Dims(shape)

    @tensorrt_call(failure=0)
    def update_device_memory_size_for_shapes(self) -> int:
        self._modify("update_device_memory_size_for_shapes")
        try:
            self._laid_out_for = self._sizes()
        except Invalid:
            return 0
        return self._scratch_needed(self._laid_out_for)

    @tensorrt_call(failure=None)
    def set_device_memory(self, memory: int, size: int) -> None:
        self._modify("set_device_memory")
        self._scratch = (memory, size) if memory % ALIGNMENT == 0 else (0, 0)

    @tensorrt_call(failure=False, releases_gil=True)
    def execute_async_v3(self, stream_handle: int) -> bool:
        self._machine.require_device(self._plan.device, "execute_async_v3")
        try:
            stream = self._find_stream(stream_handle)
            if stream is None or stream.device != self._plan.device:
                self._machine.violations.append("enqueued on a stream that is not of the engine's device")
                raise Invalid("invalid stream")
            streams_weights = bool(self._plan.streaming_scratch_size)
            if stream.capture and (streams_weights or not self._plan.computation.capturable):
                stream.capture.valid = False
                return False
            self._enqueue(stream, stream_handle)
            if streams_weights:  # Weight streaming makes the call synchronous.
                stream.run_to(stream.mark())
        except (Invalid, TrtEpError) as error:
            # The text is logged, because a handler may keep its arguments, and the error refers to this context.
            log.error("execute_async_v3 failed: %s", str(error))
            return False
        return True

    @property
    def _profile(self) -> int | None:
        return self._plan.context_profiles[id(self)]

    def _profiles_of_others(self) -> set[int | None]:
        return {profile for context, profile in self._plan.context_profiles.copy().items() if context != id(self)}

    def _find_stream(self, handle: int) -> Stream | None:
        return find_stream(self._machine, handle)

    def _enqueue(self, stream: Stream, handle: int) -> None:
        sizes = self._sizes()
        shapes = self._output_shapes(sizes)
        input_shapes = {port: self._shapes.get(port.name, port.shape) for port in self._network.inputs}
        sources = {port: self._bound(port, shape) for port, shape in input_shapes.items()}
        scratch = self._checked_scratch(sizes)
        self._allocate_activations(sizes)
        inference = Inference(self._machine, self._plan.computation, self._activity, sources, input_shapes, sizes)
        early = inference.begin(stream, shapes)
        targets = {port: self._target(port, shapes[port.name], early, handle) for port in self._network.outputs}
        aliases = self._plan.aliases
        if any(self._addresses[result] != self._addresses[source] for result, source in aliases.items()):
            raise Invalid("an output that updates a cache is not bound to that cache's address")
        only_read = [region for port, region in sources.items() if port.name not in aliases.values()]
        if collide(only_read, [*targets.values(), *scratch]):
            self._machine.violations.append("an engine's output overlaps another of its buffers")
        inference.queue(stream, shapes, early, targets, scratch)

    def _target(self, port: Port, shape: Shape, results: Mapping[str, Array] | None, stream: int) -> Region:
        """Returns the memory for an output: at its bound address, or from its allocator."""
        allocator = self._allocators.get(port.name)
        if allocator is None:
            if -1 in shape:
                raise Invalid(f"{port.name} has a data-dependent shape, and no allocator")
            return self._bound(port, shape)
        shape = results[port.name].shape if results else shape
        request = 2 * math.prod(shape) * dtype_of(port).itemsize + 1  # TensorRT may allocate for an upper bound.
        try:
            address = allocator.reallocate_output_async(port.name, 0, request, ALIGNMENT, stream)
            allocator.notify_shape(port.name, self._plan.trt.Dims(shape))
        except Exception:  # The bindings print it, and carry on.
            traceback.print_exc()
            address = 0
        if not address or address % ALIGNMENT:
            raise Invalid(f"the allocator gave no usable memory for {port.name}")
        whole = self._region(address, request, self._plan.device, port.name)
        return whole._replace(size=request // 2)

    def _bound(self, port: Port, shape: Shape) -> Region:
        if not self._addresses.get(port.name):
            raise Invalid(f"{port.name} has no address")
        device = None if port.is_shape_tensor else self._plan.device
        return self._region(self._addresses[port.name], math.prod(shape) * dtype_of(port).itemsize, device, port.name)

    def _region(self, address: int, size: int, device: int | None, what: str) -> Region:
        with self._machine.lock:
            region = self._machine.memory.region(address, size, device, what)
        if region is None:
            raise Invalid(f"{what} is not bound to valid memory")
        return region

    def _checked_scratch(self, sizes: Shapes) -> list[Region]:
        if not self._user_managed:
            return []
        assert self._profile is not None
        largest = tuple(tuple(span.max for span in spans) for spans in self._plan.plan_info.profiles[self._profile])
        address, size = self._scratch
        if self._laid_out_for not in (None, sizes) or size < self._scratch_needed(self._laid_out_for or largest):
            raise Invalid("the scratch memory is too small, or was laid out for other shapes")
        if not address and self._scratch_needed(largest):
            raise Invalid("an engine that needs scratch memory for any shape has none")
        return [self._region(address, size, self._plan.device, "scratch memory")] if address else []

    def _allocate_activations(self, sizes: Shapes) -> None:
        """Takes the activations from CUDA's pool, as a profile that is too wide for static memory does."""
        memory = self._plan.plan_info.memory
        if memory and memory[self._profile or 0].allocates_at_run_time:
            with self._machine.lock:
                if not self._machine.memory.grow_pool(self._plan.device, self._scratch_needed(sizes)):
                    raise Invalid("cudaMallocAsync failed: out of memory")

    def _scratch_needed(self, sizes: Shapes) -> int:
        pairs = zip(self._network.inputs, sizes, strict=True)
        activations = sum(4 * math.prod(shape) for port, shape in pairs if not port.is_shape_tensor)
        return activations + self._plan.streaming_scratch_size

    def _size_of(self, port: Port) -> Shape | None:
        """Returns an input's shape, or a shape tensor's values. Returns None if they have not been set."""
        if port.is_shape_tensor:
            return values_in(port, self._bound(port, port.shape)) if self._addresses.get(port.name) else None
        return self._shapes.get(port.name) if -1 in port.shape else port.shape

    def _sizes(self) -> Shapes:
        sizes = tuple(size for port in self._network.inputs if (size := self._size_of(port)) is not None)
        if len(sizes) < len(self._network.inputs) or self._profile is None:
            raise Invalid("the profile or a shape is not set")
        if not _holds(self._plan.plan_info.profiles[self._profile], sizes):
            raise Invalid(f"{sizes} is outside the profile")
        if not keeps_ties(self._plan.plan_info.ties, sizes):
            raise Invalid("dimensions with the same name must be equal")
        return sizes

    def _output_shapes(self, sizes: Shapes) -> Mapping[str, Shape]:
        shapes = self._plan.computation.output_shapes(sizes)
        if isinstance(shapes, str):
            raise Invalid(shapes)
        return shapes

    def _is_running(self) -> bool:
        return self._inside.locked() or self._activity.is_pending()

    def _modify(self, function: str) -> None:
        self._activity.version += 1
        if self._activity.is_pending():
            self._machine.violations.append(f"{function} while the context's work was unfinished")

    @contextmanager
    def _entered(self, function: str) -> Iterator[None]:
        if self._inside.locked():
            self._machine.violations.append(f"{function}: two threads are inside one context")
        with self._inside:
            yield
