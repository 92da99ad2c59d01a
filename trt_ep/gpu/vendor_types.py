"""The parts of CUDA's and TensorRT's Python API that the runtime uses, as protocols under the vendor's own names.

Neither library ships types. The emulator's classes are checked against these protocols too.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Protocol, SupportsInt, overload

from trt_ep.spec.digest import Bytes
from trt_ep.spec.profiles import Shape


class Enumerator(SupportsInt, Protocol):
    """A member of one of the vendor's enumerations, such as a `cudaError_t` or a `DataType`."""

    @property
    def name(self) -> str: ...


class Bindings(Protocol):
    """The module `cuda.bindings.runtime` or `cuda.bindings.driver`. Each function returns a status, then any values."""

    def __getattr__(self, name: str) -> Any: ...


class Dims(Protocol):
    """TensorRT's shape. `dims[:]` gives a tuple, several times faster than `tuple(dims)` does."""

    @overload
    def __getitem__(self, index: int, /) -> int: ...
    @overload
    def __getitem__(self, index: slice, /) -> Shape: ...


class IOutputAllocator(Protocol):
    """Gives TensorRT the memory for an output whose size depends on the data."""

    def reallocate_output_async(self, name: str, current: int, size: int, alignment: int, stream: int, /) -> int: ...
    def notify_shape(self, name: str, shape: Dims, /) -> None: ...


class IExecutionContext(Protocol):
    """Holds the shapes, addresses and activations of one inference at a time."""

    def set_optimization_profile_async(self, profile: int, stream: int, /) -> bool: ...
    def set_input_shape(self, name: str, shape: Shape, /) -> bool: ...
    def set_tensor_address(self, name: str, address: int, /) -> bool: ...
    def set_output_allocator(self, name: str, allocator: IOutputAllocator, /) -> bool: ...
    def infer_shapes(self) -> list[str]: ...
    def get_tensor_shape(self, name: str, /) -> Dims: ...
    def update_device_memory_size_for_shapes(self) -> int: ...
    def set_device_memory(self, address: int, size: int, /) -> None: ...
    def execute_async_v3(self, stream: int, /) -> bool: ...


class IRuntimeCache(Protocol):
    """The kernels that TensorRT-RTX has compiled for an engine."""

    def deserialize(self, blob: Bytes, /) -> bool: ...
    def serialize(self) -> memoryview | None: ...


class IRuntimeConfig(Protocol):
    """The settings with which an engine creates contexts. Only TensorRT-RTX has the strategies and the cache."""

    cuda_graph_strategy: Enumerator
    dynamic_shapes_kernel_specialization_strategy: Enumerator

    def set_execution_context_allocation_strategy(self, strategy: Enumerator, /) -> None: ...
    def create_runtime_cache(self) -> IRuntimeCache | None: ...
    def set_runtime_cache(self, cache: IRuntimeCache, /) -> bool: ...


class ICudaEngine(Protocol):
    """A plan that has been loaded onto a GPU."""

    num_io_tensors: int
    num_optimization_profiles: int
    refittable: bool
    streamable_weights_size: int
    weight_streaming_budget_v2: int

    def get_tensor_name(self, index: int, /) -> str: ...
    def get_tensor_mode(self, name: str, /) -> Enumerator: ...
    def get_tensor_dtype(self, name: str, /) -> Enumerator: ...
    def get_tensor_shape(self, name: str, /) -> Dims: ...
    def get_tensor_location(self, name: str, /) -> Enumerator: ...
    def is_shape_inference_io(self, name: str, /) -> bool: ...
    def get_aliased_input_tensor(self, name: str, /) -> str | None: ...
    def get_tensor_profile_shape(self, name: str, profile: int, /) -> Sequence[Dims]: ...
    def get_tensor_profile_values(self, profile: int, name: str, /) -> Sequence[Sequence[int]]: ...
    def get_weight_streaming_automatic_budget(self) -> int: ...
    def create_runtime_config(self) -> IRuntimeConfig | None: ...
    def create_execution_context(self, config: IRuntimeConfig, /) -> IExecutionContext | None: ...


class IRuntime(Protocol):
    """Loads plans."""

    def deserialize_cuda_engine(self, plan: Bytes, /) -> ICudaEngine | None: ...


class ILogger(Protocol):
    """Receives TensorRT's messages."""

    def log(self, severity: Enumerator, message: str, /) -> None: ...


class ITimingCache(Protocol):
    """The kernel timings that the full edition's builder has measured."""

    def serialize(self) -> memoryview: ...


class IOptimizationProfile(Protocol):
    """The least, usual and greatest shape of each input, for the builder."""

    def set_shape(self, name: str, low: list[int], opt: list[int], high: list[int], /) -> None: ...
    def get_shape(self, name: str, /) -> Sequence[Dims]: ...
    def set_shape_input(self, name: str, low: list[int], opt: list[int], high: list[int], /) -> None: ...
    def get_shape_input(self, name: str, /) -> Sequence[list[int]]: ...


class IBuilderConfig(Protocol):
    """The settings of one build."""

    builder_optimization_level: int
    max_aux_streams: int
    num_compute_capabilities: int
    hardware_compatibility_level: Enumerator
    progress_monitor: object

    def set_memory_pool_limit(self, pool: Enumerator, size: int, /) -> None: ...
    def set_flag(self, flag: Enumerator, /) -> None: ...
    def get_flag(self, flag: Enumerator, /) -> bool: ...
    def set_preview_feature(self, feature: Enumerator, is_on: bool, /) -> None: ...
    def get_tactic_sources(self) -> int: ...
    def set_tactic_sources(self, sources: int, /) -> bool: ...
    def set_compute_capability(self, capability: Enumerator, index: int, /) -> bool: ...
    def create_timing_cache(self, saved: bytes, /) -> ITimingCache: ...
    def set_timing_cache(self, cache: ITimingCache, ignores_mismatch: bool, /) -> bool: ...
    def add_optimization_profile(self, profile: IOptimizationProfile, /) -> int: ...


class DataType(Enumerator, Protocol):
    """TensorRT's element type."""

    itemsize: int


class ITensor(Protocol):
    """A tensor of a network that has been parsed."""

    name: str
    dtype: DataType
    shape: Dims
    is_shape_tensor: bool

    def set_dimension_name(self, axis: int, name: str, /) -> None: ...


class IAttention(Protocol):
    """An attention of a network, which spans several layers."""

    decomposable: bool
    key_value_lengths: ITensor


class ILayer(Protocol):
    """A layer of a network. An optional input or output that is absent comes as None."""

    name: str
    type: Enumerator
    num_inputs: int
    num_outputs: int
    attention: IAttention  # Only an IAttentionInputLayer has this.

    def get_input(self, index: int, /) -> ITensor: ...
    def get_output(self, index: int, /) -> ITensor: ...
    def set_input(self, index: int, tensor: ITensor, /) -> None: ...


class INetworkDefinition(Protocol):
    """A model as TensorRT's parser has read it. Iterating over it gives its layers."""

    num_inputs: int
    num_outputs: int

    def __iter__(self) -> Iterator[ILayer]: ...
    def get_input(self, index: int, /) -> ITensor: ...
    def get_output(self, index: int, /) -> ITensor: ...
    def add_constant(self, shape: Shape, weights: object, /) -> ILayer: ...


class ParserError(Protocol):
    """Why the parser has refused a node."""

    def node_name(self) -> str: ...
    def desc(self) -> str: ...


class OnnxParser(Protocol):
    """Reads an ONNX model into a network."""

    num_errors: int

    def load_model_proto(self, model: bytes, /) -> bool: ...
    def load_initializer(self, name: str, address: int, size: int, /) -> bool: ...
    def parse_model_proto(self) -> bool: ...
    def get_error(self, index: int, /) -> ParserError: ...
