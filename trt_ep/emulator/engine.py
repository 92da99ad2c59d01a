"""Stands in for TensorRT's runtime, engine, runtime config and kernel cache."""

from __future__ import annotations

import weakref
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from trt_ep.emulator.computation import Computation
from trt_ep.emulator.context import ExecutionContext
from trt_ep.emulator.machine import Machine, tensorrt_call
from trt_ep.gpu.device import EngineOrigin
from trt_ep.spec.partitioning import Bytes

_PLAN_MAGICS = (b"ftrt", b"vtrt")
_KERNELS = b"kernels of the emulator"
_CONTEXT_BYTES = 4096


class _ThreadSafe:
    _machine: Machine

    def _entered(self, function: str) -> AbstractContextManager[None]:
        return nullcontext()


class Runtime(_ThreadSafe):
    def __init__(self, machine: Machine, trt: Any, origin: EngineOrigin) -> None:
        self._machine = machine
        self._trt = trt
        self._origin = origin

    @tensorrt_call(failure=None, releases_gil=True)
    def deserialize_cuda_engine(self, serialized_engine: Bytes) -> CudaEngine | None:
        plan = memoryview(serialized_engine)
        self._machine.require_device(self._machine.device, "deserialize_cuda_engine")
        if bytes(plan[:4]) not in _PLAN_MAGICS or not self._machine.memory.has_room(len(plan)):
            return None
        return CudaEngine(self._machine, self._trt, self._origin, len(plan))


class CudaEngine(_ThreadSafe):
    def __init__(self, machine: Machine, trt: Any, origin: EngineOrigin, size: int) -> None:
        self._machine = machine
        machine.memory.held[id(self)] = size
        self._trt = trt
        self._origin = origin
        self._device = machine.device
        self._ports = {port.name: port for port in (*origin.network.inputs, *origin.network.outputs)}
        self._computation = Computation(origin)
        self._contexts: weakref.WeakSet[ExecutionContext] = weakref.WeakSet()
        self._configs: weakref.WeakSet[RuntimeConfig] = weakref.WeakSet()
        dynamic = any(port.is_shape_tensor or -1 in port.shape for port in origin.network.inputs)
        self.num_optimization_profiles = len(origin.profiles) if dynamic else 1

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

    @tensorrt_call(failure=None, releases_gil=True)
    def create_runtime_config(self) -> RuntimeConfig:
        config = RuntimeConfig(self._machine, self._trt)
        self._configs.add(config)
        return config

    @tensorrt_call(failure=None, releases_gil=True)
    def create_execution_context(self, runtime_config: RuntimeConfig) -> ExecutionContext | None:
        self._machine.require_device(self._device, "create_execution_context")
        with self._machine.lock:
            if not self._machine.memory.has_room(_CONTEXT_BYTES):
                return None
            user_managed = runtime_config._strategy == self._trt.ExecutionContextAllocationStrategy.USER_MANAGED
            context = ExecutionContext(self, user_managed)
            self._machine.memory.held[id(context)] = _CONTEXT_BYTES
            self._contexts.add(context)
            runtime_config._adopt(context)
        return context


class RuntimeConfig(_ThreadSafe):
    """As in the real bindings, nothing keeps it, or its cache, alive for the contexts that use it."""

    def __init__(self, machine: Machine, trt: Any) -> None:
        self._machine = machine
        self._strategy = trt.ExecutionContextAllocationStrategy.STATIC
        self._contexts: weakref.WeakSet[ExecutionContext] = weakref.WeakSet()
        self._cache: weakref.ref[RuntimeCache] | None = None
        self.cuda_graph_strategy = trt.CudaGraphStrategy.DISABLED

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
        return memoryview(self._contents)
