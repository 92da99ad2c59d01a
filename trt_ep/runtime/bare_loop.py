"""The least that a careful Python program can do to run an engine: a yardstick for benchmarks."""

from __future__ import annotations

import threading
from collections.abc import Mapping

import numpy as np

from trt_ep.gpu.memory import Arena
from trt_ep.runtime.engine import Engine
from trt_ep.spec.dtypes import Array


class BareLoop:
    """Runs one set of shapes, on an engine with no shape tensors. The device must be current on each thread."""

    def __init__(self, engine: Engine, profile: int, feed: Mapping[str, Array], outputs: list[Array]) -> None:
        """`feed` and `outputs` are samples, in the engine's order."""
        cuda = engine.gpu.cuda
        self._cuda = cuda
        self.current = cuda.current
        self._lock = threading.Lock()
        self._stream = cuda.new_stream()
        context = engine.new_context()
        self._context = context
        self._arenas: list[Arena] = []
        accepted = [not engine.has_profiles or context.set_optimization_profile_async(profile, self._stream)]
        cuda.call("cudaStreamSynchronize", self._stream)
        self._inputs = [(name, x.dtype, x.shape, self._allocate(x.nbytes), x.nbytes) for name, x in feed.items()]
        self._outputs = [(y.dtype, y.shape, self._allocate(y.nbytes), y.nbytes) for y in outputs]
        for tensor, (_, _, shape, address, _) in zip(engine.inputs, self._inputs, strict=True):
            accepted += [context.set_input_shape(tensor.name, shape), context.set_tensor_address(tensor.name, address)]
        for tensor, (_, _, address, _) in zip(engine.outputs, self._outputs, strict=True):
            accepted.append(context.set_tensor_address(tensor.name, address))
        if not all(accepted) or context.infer_shapes():
            raise RuntimeError("TensorRT refuses the bare loop's shapes or addresses")
        size = context.update_device_memory_size_for_shapes()
        context.set_device_memory(self._allocate(size), size)

    def run(self, feed: Mapping[str, Array]) -> list[Array]:
        """Returns the outputs of one inference, with only the vendor's calls and the checks that any program needs."""
        cuda = self._cuda
        api = cuda.api
        stream = self._stream
        results = []
        with self._lock:
            for name, dtype, shape, address, size in self._inputs:
                value = feed[name]
                if value.dtype != dtype or value.shape != shape or not value.flags.c_contiguous:
                    raise ValueError(name)
                if api.cudaMemcpyAsync(address, value.ctypes.data, size, cuda.to_device, stream)[0]:
                    raise RuntimeError("cudaMemcpyAsync failed")
            if not self._context.execute_async_v3(stream):
                raise RuntimeError("execute_async_v3 failed")
            for dtype, shape, address, size in self._outputs:
                results.append(np.empty(shape, dtype))
                if api.cudaMemcpyAsync(results[-1].ctypes.data, address, size, cuda.to_host, stream)[0]:
                    raise RuntimeError("cudaMemcpyAsync failed")
            if api.cudaStreamSynchronize(stream)[0]:
                raise RuntimeError("cudaStreamSynchronize failed")
        return results

    def close(self) -> None:
        """Frees its context, stream and memory."""
        self._cuda.clean_up("cudaStreamSynchronize", self._stream)
        del self._context
        for arena in self._arenas:
            arena.free()
        self._cuda.clean_up("cudaStreamDestroy", self._stream)

    def _allocate(self, size: int) -> int:
        self._arenas.append(Arena(self._cuda))
        self._arenas[-1].reserve(max(size, 1))
        return self._arenas[-1].address
