"""CUDA and TensorRT calls that do nothing, so that only the caller's own time is left.

Unless told otherwise, they serve models whose every output has the shape of their first input.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import tensorrt_rtx as trt
from cuda.bindings import driver
from cuda.bindings import runtime as cudart

from trt_ep.gpu.device import PlanInfo, rtx_edition
from trt_ep.spec.partitioning import Network

OK = cudart.cudaError_t.cudaSuccess
DONE = (OK,)
ON_DEVICE = SimpleNamespace(type=cudart.cudaMemoryType.cudaMemoryTypeDevice, device=0)
ON_HOST = SimpleNamespace(type=cudart.cudaMemoryType.cudaMemoryTypeUnregistered, device=-2)
as_dims = lru_cache(trt.Dims)  # Making one from a tuple is Python's work, which the real getter does not do.
CONTEXT = driver.CUcontext(1)


class NullCudart:
    cudaMemcpyKind = cudart.cudaMemcpyKind
    cudaMemoryType = cudart.cudaMemoryType
    cudaStreamNonBlocking = cudart.cudaStreamNonBlocking
    cudaEventDisableTiming = cudart.cudaEventDisableTiming
    cudaHostAllocDefault = cudart.cudaHostAllocDefault

    def __init__(self) -> None:
        self._addresses = itertools.count(1 << 40, 1 << 28)
        self._pinned: list[Any] = []

    def nothing(self, a: Any = None, b: Any = None, c: Any = None, d: Any = None, e: Any = None) -> tuple[Any]:
        return DONE

    cudaSetDevice = cudaMemcpyAsync = cudaStreamSynchronize = cudaStreamDestroy = cudaFree = cudaFreeHost = nothing

    cudaEventRecord = cudaEventSynchronize = cudaEventDestroy = cudaStreamWaitEvent = nothing

    def cudaEventCreateWithFlags(self, flags: int) -> tuple[Any, Any]:
        return OK, cudart.cudaEvent_t(next(self._addresses))

    def cuCtxGetCurrent(self) -> tuple[Any, Any]:
        return OK, CONTEXT

    def cudaMalloc(self, size: int) -> tuple[Any, int]:
        return OK, next(self._addresses)

    def cudaHostAlloc(self, size: int, flags: int) -> tuple[Any, int]:
        self._pinned.append(np.zeros(size, np.uint8))
        return OK, self._pinned[-1].ctypes.data

    def cudaStreamCreateWithFlags(self, flags: int) -> tuple[Any, Any]:
        return OK, cudart.cudaStream_t(next(self._addresses))

    def cudaPointerGetAttributes(self, address: int) -> tuple[Any, Any]:
        return OK, ON_DEVICE if 1 << 40 <= address < 1 << 46 else ON_HOST


OutputShape = Callable[[str, dict[str, Any]], Any]  # From an output's name and the inputs' shapes.


def like_first_input(name: str, shapes: dict[str, Any]) -> Any:
    return shapes["input_0"]


class NullEngine:
    num_optimization_profiles = 1

    def __init__(self, network: Network, output_shape: OutputShape = like_first_input) -> None:
        self.output_shape = output_shape
        self.network = network
        self.ports = {port.name: port for port in (*network.inputs, *network.outputs)}
        self.aliases = {network.outputs[new].name: network.inputs[old].name for new, old in network.aliases}
        self.names = list(self.ports)
        self.num_io_tensors = len(self.names)

    def get_tensor_name(self, index: int) -> str:
        return self.names[index]

    def get_tensor_mode(self, name: str) -> Any:
        return trt.TensorIOMode.INPUT if name.startswith("input") else trt.TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name: str) -> Any:
        return getattr(trt.DataType, self.ports[name].dtype)

    def get_tensor_shape(self, name: str) -> Any:
        return trt.Dims(self.ports[name].shape)

    def get_tensor_location(self, name: str) -> Any:
        return trt.TensorLocation.DEVICE

    def get_tensor_format(self, name: str, profile: int) -> Any:
        return trt.TensorFormat.LINEAR

    def is_shape_inference_io(self, name: str) -> bool:
        return False

    def get_aliased_input_tensor(self, name: str) -> str | None:
        return self.aliases.get(name)

    def create_runtime_config(self) -> Any:
        return SimpleNamespace(set_execution_context_allocation_strategy=id, create_runtime_cache=lambda: None)

    def create_execution_context(self, config: Any = None) -> NullContext:
        return NullContext(self)


class NullContext:
    active_optimization_profile = 0

    def __init__(self, engine: NullEngine) -> None:
        self.engine = engine
        self._shapes = {name: port.shape for name, port in engine.ports.items()}
        self._addresses: dict[str, int] = {}
        self._allocators: dict[str, Any] = {}

    def accept(self, a: Any = None, b: Any = None) -> bool:
        return True

    set_optimization_profile_async = set_device_memory = accept

    def set_input_shape(self, name: str, shape: Any) -> bool:
        self._shapes[name] = shape
        return True

    def get_tensor_shape(self, name: str) -> Any:
        return as_dims(self._shapes[name] if name[0] == "i" else self.engine.output_shape(name, self._shapes))

    def set_tensor_address(self, name: str, address: int) -> bool:
        self._addresses[name] = address
        return True

    def get_tensor_address(self, name: str) -> int:
        return self._addresses.get(name, 0)

    def set_output_allocator(self, name: str, allocator: Any) -> bool:
        self._allocators[name] = allocator
        return True

    def infer_shapes(self) -> list[str]:
        return []

    def update_device_memory_size_for_shapes(self) -> int:
        return 256

    def execute_async_v3(self, stream: int) -> bool:
        for name, allocator in self._allocators.items():
            if name not in allocator.shapes:  # Only the first time, to charge the caller nothing for it.
                allocator.reallocate_output_async(name, 0, 4 * int(np.prod(self._shapes["input_0"])), 256, stream)
                allocator.notify_shape(name, self._shapes["input_0"])
        return True


class NullDevice:
    ordinal = 0
    name = "stand-in"
    is_hardware = True
    architecture = "sm89"
    edition = rtx_edition()

    def __init__(self, output_shape: OutputShape = like_first_input) -> None:
        self.output_shape = output_shape
        self.cudart = self.driver = NullCudart()

    def load_plugins(self, paths: Sequence[str]) -> None:
        pass

    def load_engine(self, plan: Any, plan_info: PlanInfo) -> NullEngine:
        return NullEngine(plan_info.network, self.output_shape)


class NullCudaLibrary:
    """In place of the libcudart that Polygraphy loads with ctypes."""

    def nothing(self, a: Any = None, b: Any = None, c: Any = None, d: Any = None, e: Any = None) -> int:
        return 0

    cudaMemcpyAsync = cudaMemcpy = cudaStreamSynchronize = cudaStreamDestroy = cudaFree = nothing

    def cudaMalloc(self, reference: Any, size: Any = 0) -> int:
        reference._obj.value = 1 << 40
        return 0

    cudaStreamCreate = cudaMalloc
