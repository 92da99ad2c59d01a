"""Memory for outputs whose size TensorRT learns only as it runs."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from trt_ep.errors import DeviceError
from trt_ep.gpu.pool import Buffer, Pool
from trt_ep.gpu.tensors import DeviceTensor
from trt_ep.runtime.engine import Engine
from trt_ep.spec.profiles import Shape


class OutputAllocator:
    """One for each context, which keeps `callbacks` alive. So nothing here may refer to the context."""

    def __init__(self, engine: Engine, stream: int) -> None:
        self.names: set[str] = set()
        self.callbacks = _callbacks_class(engine.trt.IOutputAllocator)(engine.gpu.pool, stream)

    def tensor(self, name: str, dtype: np.dtype[Any]) -> DeviceTensor:
        """The output of the last enqueue. Its size comes from its shape: TensorRT may have asked for more."""
        self.raise_any_error()
        if name not in self.callbacks.shapes or name not in self.callbacks.blocks:
            raise DeviceError(f"TensorRT did not produce the output {name}")
        address, buffer = self.callbacks.blocks[name]
        return DeviceTensor(address, self.callbacks.shapes[name], dtype, buffer)

    def raise_any_error(self) -> None:
        """Raises what went wrong in a callback, which TensorRT would have swallowed."""
        if self.callbacks.errors:
            raise self.callbacks.errors.pop()

    def reset(self) -> list[Buffer]:
        """Returns all that the last enqueue allocated, for the caller to hold while it may be in use."""
        buffers: list[Buffer] = self.callbacks.buffers
        self.callbacks.reset()
        return buffers


@cache
def _callbacks_class(base: type) -> Any:
    class Callbacks(base):  # type: ignore[misc]
        def __init__(self, pool: Pool, stream: int) -> None:
            base.__init__(self)  # type: ignore[misc]
            self._pool, self._stream = pool, stream
            self.reset()

        def reset(self) -> None:
            self.buffers: list[Buffer] = []
            self.blocks: dict[str, tuple[int, Buffer]] = {}
            self.shapes: dict[str, Shape] = {}
            self.errors: list[BaseException] = []

        def reallocate_output_async(self, name: str, current: int, size: int, alignment: int, stream: int) -> int:
            try:
                buffer = self._pool.take(size + alignment, self._stream)
            except BaseException as error:  # TensorRT would print it and carry on.
                self.errors.append(error)
                return 0
            address = buffer.address + -buffer.address % max(alignment, 1)
            self.buffers.append(buffer)
            self.blocks[name] = address, buffer
            return address

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shapes[name] = shape[:]

    return Callbacks
