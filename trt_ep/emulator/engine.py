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
        is_whole = bytes(plan[:4]) in _PLAN_MAGICS and int.from_bytes(plan[_PLAN_SIZE_FIELD], "little") == len(plan)
        if not is_whole or self._machine.memory.free_on(self._machine.device) < len(plan):
            return None
        if (receipt := self._origin.receipt) and receipt.plan != digest(plan):
            self._machine.violations.append("a plan is not the one that TensorRT built for its partition")
            return None
        if receipt and receipt.profiles != self._origin.profiles:
            self._machine.violations.append("a plan was built for other ranges than those that it is used for")
            return None
        return CudaEngine(self._machine, self._trt, self._origin, len(plan))


class CudaEngine(_ThreadSafe):
    def __init__(self, machine: Machine, trt: Any, origin: EngineOrigin, size: int) -> None:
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
            if self._machine.memory.free_on(self._device) < _CONTEXT_BYTES:
                return None
            user_managed = runtime_config._strategy == self._trt.ExecutionContextAllocationStrategy.USER_MANAGED
            context = ExecutionContext(self, user_managed)
            self._machine.memory.held[id(context)] = self._device, _CONTEXT_BYTES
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
