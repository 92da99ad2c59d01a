"""A plan that has been loaded onto a GPU. Its tensors and profiles never change, so any thread may read them."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from trt_ep.errors import DeviceError, OutOfMemory
from trt_ep.gpu import async_pool, vendor_log
from trt_ep.gpu.device import PlanInfo
from trt_ep.gpu.inspection import aliases_of
from trt_ep.gpu.tensors import DeviceResources
from trt_ep.gpu.vendor_types import ICudaEngine, IExecutionContext, IRuntimeCache, IRuntimeConfig
from trt_ep.runtime import weight_streaming
from trt_ep.spec import dtypes
from trt_ep.spec.budget import Budget
from trt_ep.spec.digest import Bytes
from trt_ep.spec.options import Options
from trt_ep.spec.partitioning import Network, Port
from trt_ep.spec.profiles import Shape, exactly, opt_shapes

KERNEL_CHECKS = 3
"""After new shapes the kernel cache is saved this many times, since TensorRT-RTX compiles in the background."""

# TensorRT does not say why it gives no engine or context. With less than this to spare, memory is taken to be why.
_HEADROOM = 1 << 28
_LACK_OF_MEMORY = re.compile(r"out ?of ?memory|MemoryAllocation", re.I)
_MAX_CONTEXT_REFUSALS = 2  # After these no context is asked for again, since each try can compile for seconds.


class PlanRefused(DeviceError):
    """TensorRT does not load a plan, though there is room for it."""


class ContextRefused(DeviceError):
    """TensorRT makes no context, though there is room for one. TensorRT-RTX compiles kernels then, which can fail."""


@dataclass(frozen=True)
class EngineTensor:
    """An engine's input or output. TensorRT is asked for these facts once, and not in every run."""

    name: str
    dtype: np.dtype[Any]
    shape: Shape
    on_host: bool
    needs_shape: bool
    alias: int | None  # If an output writes over an input, each of the two has here the position of the other.


class Engine:
    """TensorRT's engine, with its runtime config and kernel cache. The device must be current for every method."""

    _engine: ICudaEngine
    _config: IRuntimeConfig

    def __init__(
        self,
        gpu: DeviceResources,
        plan: Bytes,
        plan_info: PlanInfo,
        options: Options,
        kernels: bytes,
        save_kernels: Callable[[bytes], None],
    ) -> None:
        """Loads the plan, with the `kernels` that `save_kernels` got earlier. Raises OutOfMemory or PlanRefused."""
        self.gpu = gpu
        self.trt = gpu.cuda.device.edition.trt
        self.profiles = plan_info.profiles[: len(plan_info.profiles) // options.engine.profile_copies]
        self.has_profiles = plan_info.network.is_dynamic
        self.ties = plan_info.ties
        self.memory = plan_info.memory[: len(self.profiles)]
        self.allocates_at_run_time = plan_info.allocates_at_run_time
        self.save_kernels = save_kernels

        # Its contexts update these three as they run.
        self.graph_problem: str | None = None  # This says why the engine cannot use CUDA graphs, if it cannot.
        self.has_data_dependent_outputs = False
        self.kernel_checks_due = 0

        self._lock = threading.RLock()  # TensorRT does not say that threads may share a kernel cache.
        self._kernels: IRuntimeCache | None = None
        self._saved_kernels = kernels
        self._has_made_context = False
        self._context_refusals: list[str] = []
        self._advice = weight_streaming.advice(options.weight_budget)
        self._engine = self._load(plan, plan_info)
        try:
            self.inputs, self.outputs = self._describe_tensors(plan_info.network)
            # With exclusive profiles the plan has several copies of each, and each set of copies is a lane.
            self.lanes = max(self._engine.num_optimization_profiles // len(self.profiles), 1)
            budget = options.weight_budget
            streams_weights = budget is not None and weight_streaming.set_budget(self._engine, budget, gpu.cuda)
            # An automatic budget goes by the memory that is free now. With more room, fewer weights would be streamed.
            self.is_over_budget = streams_weights and budget == Budget("automatic")
            if options.cuda_graph and streams_weights:
                self.graph_problem = "its weights are streamed"
            elif options.cuda_graph and gpu.user_stream is not None:
                self.graph_problem = "a capture on user_compute_stream would take in other work"
            self._configure(cuda_graph=options.cuda_graph and not self.graph_problem)
            if self.allocates_at_run_time:
                async_pool.keep_memory(gpu.cuda)
        except BaseException:
            self._destroy()
            raise

    def new_context(self) -> IExecutionContext:
        """Returns a new execution context. Raises OutOfMemory or ContextRefused if TensorRT gives none."""
        if len(self._context_refusals) < _MAX_CONTEXT_REFUSALS:
            with self._lock:
                context = self._engine.create_execution_context(self._config)
            reason = vendor_log.report()
            if context is not None:
                self._has_made_context = True
                return context
            lacks_memory = self._lacks_memory(reason, 0)
            if self._has_made_context:  # The kernels have compiled before, so only memory can be lacking.
                raise OutOfMemory(f"create_execution_context failed{reason}")
            if lacks_memory:
                raise OutOfMemory(f"create_execution_context failed{reason}{self._advice}")
            self._context_refusals.append(reason)
        raise ContextRefused(f"TensorRT cannot make a context for this engine on this GPU{self._context_refusals[-1]}")

    def serialize_kernels(self) -> bytes | None:
        """Returns the kernels that TensorRT-RTX has compiled, if they have changed. No context may be running."""
        with self._lock:
            if self._kernels is None:
                return None
            serialized = self._kernels.serialize()
            if serialized is None or bytes(serialized) == self._saved_kernels:
                return None
            self._saved_kernels = bytes(serialized)
            return self._saved_kernels

    def close(self) -> None:
        """Saves the kernels, and frees the engine. Every context must be gone."""
        try:
            kernels = self.serialize_kernels()
            if kernels:
                self.save_kernels(kernels)
        finally:
            with self._lock:
                self._destroy()
            vendor_log.report()
            async_pool.trim(self.gpu.cuda)

    def _load(self, plan: Bytes, plan_info: PlanInfo) -> ICudaEngine:
        async_pool.trim(self.gpu.cuda)  # The weights need the room more than the next run does.
        engine = self.gpu.cuda.device.load_engine(plan, plan_info)
        if engine is not None:
            return engine
        reason = vendor_log.report()
        if self._lacks_memory(reason, len(plan)):
            raise OutOfMemory(f"The GPU has no room for an engine of {len(plan):,} bytes{reason}{self._advice}")
        raise PlanRefused(f"TensorRT refuses the plan{reason}")

    def _destroy(self) -> None:
        """Drops TensorRT's objects in order: the config refers to the kernel cache, and both refer to the engine."""
        vars(self).pop("_config", None)
        self._kernels = None
        vars(self).pop("_engine", None)

    def _lacks_memory(self, reason: str, size: int) -> bool:
        return not self.gpu.cuda.has_free(size + _HEADROOM) or bool(_LACK_OF_MEMORY.search(reason))

    def _describe_tensors(self, network: Network) -> tuple[tuple[EngineTensor, ...], tuple[EngineTensor, ...]]:
        """Returns the inputs and the outputs. Raises PlanRefused if they are not what the parser reported."""
        # An engine that wrote over some other input would change the caller's tensor.
        aliases = aliases_of(self._engine, network.inputs, network.outputs)
        if hasattr(self._engine, "get_aliased_input_tensor") and set(aliases) != set(network.aliases):
            raise PlanRefused("An output of the engine shares memory in a way that the parser did not show")
        source_of = dict(network.aliases)
        result_of = {source: result for result, source in network.aliases}
        inputs = tuple(self._describe(port, True, result_of.get(at)) for at, port in enumerate(network.inputs))
        outputs = tuple(self._describe(port, False, source_of.get(at)) for at, port in enumerate(network.outputs))
        return inputs, outputs

    def _describe(self, port: Port, is_input: bool, alias: int | None) -> EngineTensor:
        name = port.name
        on_host = self._engine.get_tensor_location(name) == self.trt.TensorLocation.HOST
        # Runs are told apart by the values of shape tensors, so one that the parser did not mark would go unnoticed.
        is_unmarked = is_input and not port.is_shape_tensor and (on_host or self._engine.is_shape_inference_io(name))
        if is_unmarked or self._engine.get_tensor_dtype(name).name != port.dtype:
            raise PlanRefused(f"The engine's tensor {name} is not what the parser made of it")
        shape = self._engine.get_tensor_shape(name)[:]
        return EngineTensor(name, dtypes.BY_TENSORRT[port.dtype].dtype, shape, on_host, -1 in port.shape, alias)

    def _configure(self, cuda_graph: bool) -> None:
        config = self._engine.create_runtime_config()
        if config is None:
            self.gpu.cuda.check_alive()
            raise DeviceError(f"create_runtime_config failed{vendor_log.report()}")
        self._config = config
        del config  # A traceback would keep this variable, and with it the config, after the engine is gone.
        self._config.set_execution_context_allocation_strategy(self.trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        edition = self.gpu.cuda.device.edition
        captures_by_itself = edition.use_own_cuda_graphs(self._config, cuda_graph)
        self.needs_capturing = cuda_graph and not captures_by_itself
        shapes_are_fixed = all(profile == exactly(opt_shapes(profile)) for profile in self.profiles)
        edition.choose_specialization(self._config, shapes_are_fixed)
        self._kernels = edition.attach_kernel_cache(self._config, self._saved_kernels)
