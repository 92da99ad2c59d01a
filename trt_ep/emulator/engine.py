"""Stands in for TensorRT's runtime, engine, runtime config and kernel cache."""

from __future__ import annotations

import weakref
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from trt_ep.emulator.computation import Computation
from trt_ep.emulator.context import ExecutionContext
from trt_ep.emulator.machine import Machine, tensorrt_call
from trt_ep.gpu.device import EngineOrigin
from trt_ep.spec.digest import Bytes, digest

_PLAN_MAGICS = (b"ftrt", b"vtrt")
_PLAN_SIZE_FIELD = slice(16, 24)
_KERNELS = b"kernels of the emulator"
_CONTEXT_BYTES = 4096
_STREAMED_AT_ONCE = 16  # One part in this many. A real engine needs room for its largest layers.


class _ThreadSafe:
    _machine: Machine

    def _entered(self, function: str) -> AbstractContextManager[None]:
        return nullcontext()


class Runtime(_ThreadSafe):
    """Stands in for IRuntime. It loads only a whole plan that matches the builder's record."""

    def __init__(self, machine: Machine, trt: Any, origin: EngineOrigin) -> None:
        self._machine = machine
        self._trt = trt
        self._origin = origin

    @tensorrt_call(failure=None, releases_gil=True)
    def deserialize_cuda_engine(self, serialized_engine: Bytes) -> CudaEngine | None:
        plan = memoryview(serialized_engine)
        self._machine.require_device(self._machine.device, "deserialize_cuda_engine")
        is_whole = bytes(plan[:4]) in _PLAN_MAGICS and int.from_bytes(plan[_PLAN_SIZE_FIELD], "little") == len(plan)
        record = self._origin.record
        streamable = min(record.streamable_bytes, len(plan)) if record else 0  # These weights start on the host.
        if not is_whole or self._machine.memory.free_on(self._machine.device) < len(plan) - streamable:
            return None
        if record and record.plan != digest(plan):
            self._machine.violations.append("a plan is not the one that TensorRT built for its partition")
            return None
        if record and (record.profiles, record.ties) != (self._origin.profiles, self._origin.ties):
            self._machine.violations.append("a plan was built for other ranges than those that it is used for")
            return None
        return CudaEngine(self._machine, self._trt, self._origin, len(plan) - streamable, streamable)


class CudaEngine(_ThreadSafe):
    """Stands in for ICudaEngine, and holds as much device memory as its plan's resident part."""

    _context_type = ExecutionContext

    def __init__(self, machine: Machine, trt: Any, origin: EngineOrigin, size: int, streamable: int) -> None:
        self._machine = machine
        machine.memory.held[id(self)] = machine.device, size
        self._trt = trt
        self._origin = origin
        self._device = machine.device
        self._ports = {port.name: port for port in (*origin.network.inputs, *origin.network.outputs)}
        inputs, outputs = origin.network.inputs, origin.network.outputs
        self._aliases = {outputs[result].name: inputs[source].name for result, source in origin.network.aliases}
        self._computation = Computation(origin, machine)
        self._contexts: weakref.WeakSet[ExecutionContext] = weakref.WeakSet()
        self._configs: weakref.WeakSet[RuntimeConfig] = weakref.WeakSet()
        self.num_optimization_profiles = len(origin.profiles) if origin.network.is_dynamic else 1
        self.num_io_tensors = len(self._ports)
        self.refittable = False
        self.streamable_weights_size = self._budget = streamable
        self._size = size

    @property
    def weight_streaming_budget_v2(self) -> int:
        return self._budget

    @weight_streaming_budget_v2.setter
    def weight_streaming_budget_v2(self, budget: int) -> None:
        """As in the real bindings, a budget that is refused raises nothing, and leaves the old one."""
        self._machine.require_device(self._device, "weight_streaming_budget_v2")
        if self._contexts:
            self._machine.violations.append("a weight streaming budget was set while the engine had contexts")
        elif self.streamable_weights_size and budget >= 0 and self._upload(min(budget, self.streamable_weights_size)):
            self._budget = min(budget, self.streamable_weights_size)

    @property
    def weight_streaming_scratch_memory_size(self) -> int:
        return -((self._budget - self.streamable_weights_size) // _STREAMED_AT_ONCE)

    @tensorrt_call()
    def get_weight_streaming_automatic_budget(self) -> int:
        budget = int(min(self.streamable_weights_size, self._machine.memory.free_on(self._device) / 2))
        return (budget + 2**31) % 2**32 - 2**31  # The real binding returns an int32.

    def _upload(self, resident: int) -> bool:
        with self._machine.lock:
            more = self._size + resident - self._machine.memory.held[id(self)][1]
            if has_room := self._machine.memory.free_on(self._device) >= more:
                self._machine.memory.held[id(self)] = self._device, self._size + resident
            return has_room

    @tensorrt_call()
    def get_tensor_name(self, index: int) -> str:
        return list(self._ports)[index]

    @tensorrt_call()
    def get_tensor_mode(self, name: str) -> Any:
        modes = self._trt.TensorIOMode
        return modes.INPUT if self._ports[name] in self._origin.network.inputs else modes.OUTPUT

    @tensorrt_call()
    def get_tensor_profile_shape(self, name: str, profile: int) -> list[Any]:
        spans = self._origin.profiles[profile][self._origin.network.inputs.index(self._ports[name])]
        return [self._trt.Dims(list(sizes)) for sizes in zip(*spans, strict=True)]

    @tensorrt_call()
    def get_tensor_profile_values(self, profile: int, name: str) -> list[list[int]]:
        spans = self._origin.profiles[profile][self._origin.network.inputs.index(self._ports[name])]
        return [list(values) for values in zip(*spans, strict=True)]

    def __del__(self) -> None:
        self._machine.memory.held.pop(id(self), None)
        if self._configs:
            self._machine.violations.append("an engine was destroyed before its runtime config")

    @tensorrt_call()
    def get_tensor_dtype(self, name: str) -> Any:
        return getattr(self._trt.DataType, self._ports[name].dtype)

    @tensorrt_call()
    def get_tensor_shape(self, name: str) -> Any:
        return self._trt.Dims(self._ports[name].shape)

    @tensorrt_call()
    def get_tensor_location(self, name: str) -> Any:
        return self._trt.TensorLocation.HOST if self._ports[name].is_shape_tensor else self._trt.TensorLocation.DEVICE

    @tensorrt_call()
    def is_shape_inference_io(self, name: str) -> bool:
        return self._ports[name].is_shape_tensor

    @tensorrt_call()
    def get_aliased_input_tensor(self, name: str) -> str | None:
        return self._aliases.get(name)

    @tensorrt_call(failure=None, releases_gil=True)
    def create_runtime_config(self) -> RuntimeConfig:
        config = RuntimeConfig(self._machine, self._trt)
        self._configs.add(config)
        return config

    @tensorrt_call(failure=None, releases_gil=True)
    def create_execution_context(self, runtime_config: RuntimeConfig) -> ExecutionContext | None:
        self._machine.require_device(self._device, "create_execution_context")
        with self._machine.lock:
            if not self._upload(self._budget) or self._machine.memory.free_on(self._device) < _CONTEXT_BYTES:
                return None
            user_managed = runtime_config._strategy == self._trt.ExecutionContextAllocationStrategy.USER_MANAGED
            context = self._context_type(self, user_managed)
            self._machine.memory.held[id(context)] = self._device, _CONTEXT_BYTES
            self._contexts.add(context)
            runtime_config._adopt(context)
        return context


class RuntimeConfig(_ThreadSafe):
    """Stands in for IRuntimeConfig. As in the real bindings, its contexts keep neither it nor its cache alive."""

    def __init__(self, machine: Machine, trt: Any) -> None:
        self._machine = machine
        self._strategy = trt.ExecutionContextAllocationStrategy.STATIC
        self._contexts: weakref.WeakSet[ExecutionContext] = weakref.WeakSet()
        self._cache: weakref.ref[RuntimeCache] | None = None
        self.cuda_graph_strategy = trt.CudaGraphStrategy.DISABLED
        self.dynamic_shapes_kernel_specialization_strategy = trt.DynamicShapesKernelSpecializationStrategy.LAZY

    def __del__(self) -> None:
        if self._contexts:
            self._machine.violations.append("a runtime config was destroyed before its context")

    @tensorrt_call()
    def set_execution_context_allocation_strategy(self, strategy: Any) -> None:
        self._strategy = strategy

    @tensorrt_call(failure=None)
    def create_runtime_cache(self) -> RuntimeCache:
        return RuntimeCache(self._machine)

    @tensorrt_call(failure=False)
    def set_runtime_cache(self, cache: RuntimeCache) -> bool:
        self._cache = weakref.ref(cache)
        return True

    def _adopt(self, context: ExecutionContext) -> None:
        self._contexts.add(context)
        if self._cache and (cache := self._cache()):
            cache._contexts.add(context)
            cache._contents = _KERNELS
        elif self._cache:
            self._machine.violations.append("a context was made with a runtime cache that is destroyed")


class RuntimeCache(_ThreadSafe):
    """Stands in for IRuntimeCache, TensorRT-RTX's kernel cache."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._contents = b""
        self._contexts: weakref.WeakSet[ExecutionContext] = weakref.WeakSet()

    def __del__(self) -> None:
        if self._contexts:
            self._machine.violations.append("a runtime cache was destroyed before its context")

    @tensorrt_call(failure=False)
    def deserialize(self, blob: Bytes) -> bool:
        self._machine.require_device(self._machine.device, "deserialize")
        if blob == _KERNELS:
            self._contents = _KERNELS
        return blob == _KERNELS

    @tensorrt_call(failure=None)
    def serialize(self) -> memoryview:
        if any(context._is_running() for context in list(self._contexts)):
            self._machine.violations.append("a runtime cache was serialized while one of its contexts was running")
        return memoryview(self._contents)
