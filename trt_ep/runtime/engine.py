"""One generation of an engine: a deserialized plan, which never changes."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from trt_ep.errors import DeviceError, OutOfMemory
from trt_ep.gpu import vendor_log
from trt_ep.gpu.device import EngineOrigin
from trt_ep.gpu.inspection import aliases_of
from trt_ep.gpu.tensors import DeviceResources
from trt_ep.spec import dtypes
from trt_ep.spec.budget import Budget
from trt_ep.spec.digest import Bytes
from trt_ep.spec.options import Options
from trt_ep.spec.partitioning import Network, Port
from trt_ep.spec.profiles import Shape, exactly, opt_shapes

# TensorRT does not say why it gives no engine or context. With less than this to spare, memory is taken to be why.
_HEADROOM = 1 << 28
_RESIDENT_SHARE = 0.75  # Of the free memory. The rest is for activations, and for the weights that are in transit.
KERNEL_CHECKS = 3
"""How many times kernels are looked at after new shapes, since TensorRT-RTX compiles them in the background."""
_LACK_OF_MEMORY = re.compile(r"out ?of ?memory|MemoryAllocation", re.I)
_STREAM = ". If its weights do not fit, stream them with the provider option nv_weight_streaming_budget"
_STREAM_MORE = ". A lower nv_weight_streaming_budget keeps fewer of its weights on the GPU"


class PlanRefused(DeviceError):
    """TensorRT does not load a plan, though there is room for it."""


class ContextRefused(DeviceError):
    """TensorRT makes no context, though there is room for one. TensorRT-RTX compiles kernels then, which can fail."""


@dataclass(frozen=True)
class Tensor:
    """What runs need to know of an input or output, asked of TensorRT once."""

    name: str
    dtype: np.dtype[Any]
    shape: Shape
    on_host: bool
    needs_shape: bool
    alias: int | None  # The position of the output that writes over this input, or of the input that this output does.


class Engine:
    """The device must be current for every method."""

    def __init__(
        self,
        gpu: DeviceResources,
        plan: Bytes,
        origin: EngineOrigin,
        options: Options,
        kernels: bytes,
        save_kernels: Callable[[bytes], None],
    ) -> None:
        self.gpu = gpu
        self.profiles = origin.profiles[: len(origin.profiles) // options.engine.profile_copies]
        self.ties = origin.ties
        self.memory = origin.memory[: len(self.profiles)]
        self.allocates_at_run_time = origin.allocates_at_run_time
        self.trt = gpu.cuda.device.edition.trt
        self.graph_problem: str | None = None  # Why it cannot use CUDA graphs.
        self.has_data_dependent_outputs = False  # Only a context can tell.
        self.kernel_checks_due = 0
        self._saved_kernels = kernels
        self.save_kernels = save_kernels
        self._lock = threading.RLock()  # Nothing says that a kernel cache is safe to share.
        self._has_made_context = False
        self._refusals: list[str] = []
        self._advice = _STREAM_MORE if options.weight_budget else _STREAM
        self._config: Any = None
        self._kernels: Any = None
        gpu.cuda.async_pool.trim()  # The weights need the room more than the next run does.
        self._engine = gpu.cuda.device.load_engine(plan, origin)
        if self._engine is None:
            if self._lacks_memory(reason := vendor_log.report(), len(plan)):
                raise OutOfMemory(f"The GPU has no room for an engine of {len(plan):,} bytes{reason}{self._advice}")
            raise PlanRefused(f"TensorRT refuses the plan{reason}")
        try:
            sources = self._aliases(origin.network)
            results = {source: result for result, source in sources.items()}
            self.inputs = tuple(self._describe(p, True, results.get(at)) for at, p in enumerate(origin.network.inputs))
            self.outputs = tuple(
                self._describe(p, False, sources.get(at)) for at, p in enumerate(origin.network.outputs)
            )
            self.has_profiles = origin.network.is_dynamic
            self.lanes = max(self._engine.num_optimization_profiles // len(self.profiles), 1)
            streams_weights = options.weight_budget is not None and self._set_budget(options.weight_budget)
            # An automatic budget goes by the memory that is free now, and holds for the engine's life.
            self.is_cramped = streams_weights and options.weight_budget == Budget("automatic")
            if options.cuda_graph and streams_weights:
                self.graph_problem = "its weights are streamed"
            self._configure(options.cuda_graph and not streams_weights)
            if self.allocates_at_run_time:
                gpu.cuda.async_pool.keep_memory()
        except BaseException:
            self._kernels = self._config = self._engine = None
            raise

    def new_context(self) -> Any:
        """An IExecutionContext. A compilation that has failed twice is not tried again, since each can take seconds."""
        if len(self._refusals) < 2:
            with self._lock:
                context = self._engine.create_execution_context(self._config)
            reason = vendor_log.report()
            if context is not None:
                self._has_made_context = True
                return context
            if self._lacks_memory(reason, 0) or self._has_made_context:
                raise OutOfMemory(
                    f"create_execution_context failed{reason}{self._advice * (not self._has_made_context)}"
                )
            self._refusals.append(reason)
        raise ContextRefused(f"TensorRT cannot make a context for this engine on this GPU{self._refusals[-1]}")

    def serialize_kernels(self) -> bytes | None:
        """Returns the kernels that TensorRT-RTX has compiled, if they have changed. No context may be running."""
        with self._lock:
            serialized = self._kernels.serialize() if self._kernels is not None else None
            if serialized is None or bytes(serialized) == self._saved_kernels:
                return None
            self._saved_kernels = bytes(serialized)
            return self._saved_kernels

    def close(self) -> None:
        """Every context must be gone."""
        try:
            if kernels := self.serialize_kernels():
                self.save_kernels(kernels)
        finally:
            with self._lock:
                self._config = None  # It refers to the kernel cache, and both to the engine.
                self._kernels = None
                self._engine = None
            vendor_log.report()
            self.gpu.cuda.async_pool.trim()

    def _lacks_memory(self, reason: str, size: int) -> bool:
        return not self.gpu.cuda.has_free(size + _HEADROOM) or bool(_LACK_OF_MEMORY.search(reason))

    def _aliases(self, network: Network) -> dict[int, int]:
        """An input that the engine writes over must be one that the parser made so, or a caller's would change."""
        found = aliases_of(self._engine, network.inputs, network.outputs)
        if hasattr(self._engine, "get_aliased_input_tensor") and set(found) != set(network.aliases):
            raise PlanRefused("An output of the engine shares memory in a way that the parser did not show")
        return dict(network.aliases)

    def _set_budget(self, budget: Budget) -> bool:
        """Before any context exists, as TensorRT demands. Returns whether any weights are then streamed."""
        streamable: int = self._engine.streamable_weights_size
        if streamable <= 0:
            return False
        if budget.unit == "automatic":
            resident = min(self._automatic_budget(streamable), streamable)
        else:
            resident = int(
                min(budget.amount * streamable / 100 if budget.unit == "percent" else budget.amount, streamable)
            )
        self._engine.weight_streaming_budget_v2 = resident
        if self._engine.weight_streaming_budget_v2 != resident:  # The binding drops the setter's result.
            raise OutOfMemory(
                f"The GPU has no room for {resident:,} bytes of weights{vendor_log.report()}{_STREAM_MORE}"
            )
        return bool(resident < streamable)

    def _automatic_budget(self, streamable: int) -> int:
        """TensorRT's Python binding returns its own choice as an int32, which wraps for weights of 2 GiB or more."""
        if streamable < 2**31:
            chosen: int = self._engine.get_weight_streaming_automatic_budget()
            return chosen
        status, free, _ = self.gpu.cuda.api.cudaMemGetInfo()
        if status:
            raise self.gpu.cuda.error("cudaMemGetInfo", status)
        return max(int(free * _RESIDENT_SHARE) - _HEADROOM, 0)

    def _describe(self, port: Port, is_input: bool, alias: int | None) -> Tensor:
        on_host = self._engine.get_tensor_location(port.name) == self.trt.TensorLocation.HOST
        # Runs are told apart by the values of shape tensors, so one that the parser did not mark would go unnoticed.
        unmarked = is_input and not port.is_shape_tensor and (on_host or self._engine.is_shape_inference_io(port.name))
        if unmarked or self._engine.get_tensor_dtype(port.name).name != port.dtype:
            raise PlanRefused(f"The engine's tensor {port.name} is not what the parser made of it")
        shape = self._engine.get_tensor_shape(port.name)[:]
        return Tensor(port.name, dtypes.BY_TENSORRT[port.dtype].dtype, shape, on_host, -1 in port.shape, alias)

    def _configure(self, cuda_graph: bool) -> None:
        self._config = self._engine.create_runtime_config()
        if self._config is None:
            self.gpu.cuda.check_alive()
            raise DeviceError(f"create_runtime_config failed{vendor_log.report()}")
        self._config.set_execution_context_allocation_strategy(self.trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        if cuda_graph and self.gpu.user_stream is not None:
            cuda_graph, self.graph_problem = False, "a capture on user_compute_stream would take in other work"
        edition = self.gpu.cuda.device.edition
        self.needs_capturing = not edition.use_own_cuda_graphs(self._config, cuda_graph) and cuda_graph
        edition.choose_specialization(
            self._config, all(profile == exactly(opt_shapes(profile)) for profile in self.profiles)
        )
        self._kernels = edition.attach_kernel_cache(self._config, self._saved_kernels)
