"""Stands in for TensorRT's runtime, engine, runtime config and kernel cache."""

from __future__ import annotations

import weakref
from types import ModuleType
from typing import Any

from trt_ep.emulator.context import ExecutionContext
from trt_ep.emulator.machine import Machine, TensorRtObject, tensorrt_call
from trt_ep.emulator.plan import LoadedPlan
from trt_ep.gpu.device import PlanInfo
from trt_ep.gpu.vendor_types import Dims, Enumerator, IRuntimeCache, IRuntimeConfig
from trt_ep.spec.digest import Bytes, digest

_PLAN_MAGICS = (b"ftrt", b"vtrt")
_PLAN_SIZE_FIELD = slice(16, 24)
_KERNELS = b"kernels of the emulator"
_CONTEXT_BYTES = 4096


class Runtime(TensorRtObject):
    """Stands in for IRuntime. It loads only a whole plan that matches the builder's record."""

    def __init__(self, machine: Machine, trt: ModuleType, plan_info: PlanInfo) -> None:
        self._machine = machine
        self._trt = trt
        self._plan_info = plan_info

    @tensorrt_call(failure=None, releases_gil=True)
    def deserialize_cuda_engine(self, serialized_engine: Bytes) -> CudaEngine | None:
        plan = memoryview(serialized_engine)
        self._machine.require_device(self._machine.device, "deserialize_cuda_engine")
        is_whole = bytes(plan[:4]) in _PLAN_MAGICS and int.from_bytes(plan[_PLAN_SIZE_FIELD], "little") == len(plan)
        record = self._plan_info.record
        streamable = min(record.streamable_bytes, len(plan)) if record else 0  # These weights start on the host.
        if not is_whole or self._machine.memory.free_on(self._machine.device) < len(plan) - streamable:
            return None
        if record and record.plan != digest(plan):
            self._machine.violations.append("a plan is not the one that TensorRT built for its partition")
            return None
        if record and (record.profiles, record.ties) != (self._plan_info.profiles, self._plan_info.ties):
            self._machine.violations.append("a plan was built for other ranges than those that it is used for")
            return None
        return CudaEngine(self._machine, self._trt, self._plan_info, len(plan) - streamable, streamable)


class CudaEngine(TensorRtObject):
    """Stands in for ICudaEngine, and holds as much device memory as its plan's resident part."""

    _context_type = ExecutionContext

    def __init__(self, machine: Machine, trt: ModuleType, plan_info: PlanInfo, size: int, streamable: int) -> None:
        self._machine = machine
        self._trt = trt
        self._plan = LoadedPlan(machine, trt, plan_info, size, streamable)
        self._ports = self._plan.ports
        self.num_optimization_profiles = self._plan.profile_count
        self.num_io_tensors = len(self._ports)
        self.refittable = False
        self.streamable_weights_size = streamable

    @property
    def weight_streaming_budget_v2(self) -> int:
        return self._plan.budget

    @weight_streaming_budget_v2.setter
    def weight_streaming_budget_v2(self, budget: int) -> None:
        """As in the real bindings, a budget that is refused raises nothing, and leaves the old one."""
        plan = self._plan
        self._machine.require_device(plan.device, "weight_streaming_budget_v2")
        resident = min(budget, plan.streamable)
        if plan.context_profiles:
            self._machine.violations.append("a weight streaming budget was set while the engine had contexts")
        elif plan.streamable and budget >= 0 and plan.upload_weights(resident):
            plan.budget = resident

    @tensorrt_call()
    def get_weight_streaming_automatic_budget(self) -> int:
        budget = min(self._plan.streamable, self._machine.memory.free_on(self._plan.device) // 2)
        return (budget + 2**31) % 2**32 - 2**31  # The real binding returns an int32.

    @tensorrt_call()
    def get_tensor_name(self, index: int) -> str:
        return list(self._ports)[index]

    @tensorrt_call()
    def get_tensor_mode(self, name: str) -> Any:
        modes = self._trt.TensorIOMode
        return modes.INPUT if self._ports[name] in self._plan.plan_info.network.inputs else modes.OUTPUT

    @tensorrt_call()
    def get_tensor_profile_shape(self, name: str, profile: int) -> list[Dims]:
        return [self._trt.Dims(sizes) for sizes in self._min_opt_max(name, profile)]

    @tensorrt_call()
    def get_tensor_profile_values(self, profile: int, name: str) -> list[list[int]]:
        return self._min_opt_max(name, profile)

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
        return self._plan.aliases.get(name)

    @tensorrt_call(failure=None, releases_gil=True)
    def create_runtime_config(self) -> RuntimeConfig:
        config = RuntimeConfig(self._machine, self._trt)
        self._plan.configs.add(config)
        return config

    @tensorrt_call(failure=None, releases_gil=True)
    def create_execution_context(self, runtime_config: IRuntimeConfig) -> ExecutionContext | None:
        assert isinstance(runtime_config, RuntimeConfig)
        plan = self._plan
        self._machine.require_device(plan.device, "create_execution_context")
        with self._machine.lock:
            if not plan.upload_weights(plan.budget) or self._machine.memory.free_on(plan.device) < _CONTEXT_BYTES:
                return None
            user_managed = runtime_config._strategy == self._trt.ExecutionContextAllocationStrategy.USER_MANAGED
            context = self._context_type(plan, user_managed)
            self._machine.memory.held[id(context)] = (plan.device, _CONTEXT_BYTES)
            runtime_config._add_context(context)
        return context

    def _min_opt_max(self, name: str, profile: int) -> list[list[int]]:
        plan_info = self._plan.plan_info
        spans = plan_info.profiles[profile][plan_info.network.inputs.index(self._ports[name])]
        return [list(sizes) for sizes in zip(*spans, strict=True)]


class RuntimeConfig(TensorRtObject):
    """Stands in for IRuntimeConfig. As in the real bindings, its contexts keep neither it nor its cache alive."""

    def __init__(self, machine: Machine, trt: ModuleType) -> None:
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
    def set_execution_context_allocation_strategy(self, strategy: Enumerator) -> None:
        self._strategy = strategy

    @tensorrt_call(failure=None)
    def create_runtime_cache(self) -> RuntimeCache:
        return RuntimeCache(self._machine)

    @tensorrt_call(failure=False)
    def set_runtime_cache(self, cache: IRuntimeCache) -> bool:
        assert isinstance(cache, RuntimeCache)
        self._cache = weakref.ref(cache)
        return True

    def _add_context(self, context: ExecutionContext) -> None:
        self._contexts.add(context)
        if self._cache is None:
            return
        cache = self._cache()
        if cache is None:
            self._machine.violations.append("a context was made with a runtime cache that is destroyed")
        else:
            cache._contexts.add(context)
            cache._contents = _KERNELS


class RuntimeCache(TensorRtObject):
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
