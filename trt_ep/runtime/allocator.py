"""Memory for outputs whose size TensorRT learns only as it runs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from trt_ep.errors import DeviceError
from trt_ep.gpu.pool import Buffer, Pool
from trt_ep.gpu.tensors import DeviceTensor
from trt_ep.gpu.vendor_types import Dims, IOutputAllocator
from trt_ep.runtime.engine import Engine
from trt_ep.spec.profiles import Shape


@dataclass
class _Allocations:
    """What TensorRT's callbacks have recorded during one enqueue."""

    buffers: list[Buffer] = field(default_factory=list)
    blocks: dict[str, tuple[int, Buffer]] = field(default_factory=dict)  # Each output has its address and its buffer.
    shapes: dict[str, Shape] = field(default_factory=dict)
    errors: list[BaseException] = field(default_factory=list)


class OutputAllocator:
    """Allocates one context's outputs. The context keeps `callbacks` alive, so nothing here may refer to it."""

    def __init__(self, engine: Engine, stream: int) -> None:
        self.names: set[str] = set()
        self._last = _Allocations()
        self.callbacks = _callbacks_class(engine.trt.IOutputAllocator)(engine.gpu.pool, stream, self._last)

    def tensor(self, name: str, dtype: np.dtype[Any]) -> DeviceTensor:
        """Returns an output of the last enqueue. Its size comes from its shape, as TensorRT may have asked for more."""
        self.raise_any_error()
        if name not in self._last.shapes or name not in self._last.blocks:
            raise DeviceError(f"TensorRT did not produce the output {name}")
        address, buffer = self._last.blocks[name]
        return DeviceTensor(address, self._last.shapes[name], dtype, buffer)

    def raise_any_error(self) -> None:
        """Raises what went wrong in a callback, which TensorRT would have swallowed."""
        if self._last.errors:
            raise self._last.errors.pop()

    def reset(self) -> list[Buffer]:
        """Forgets the last enqueue. Returns its buffers, for the caller to hold while queued work may use them."""
        buffers = self._last.buffers
        self._last.buffers = []
        self._last.blocks.clear()
        self._last.shapes.clear()
        self._last.errors.clear()
        return buffers


@cache
def _callbacks_class(base: type) -> Callable[[Pool, int, _Allocations], IOutputAllocator]:
    """Returns a subclass of the IOutputAllocator of whichever edition of TensorRT is in use."""

    class Callbacks(base):  # type: ignore[misc]
        def __init__(self, pool: Pool, stream: int, allocations: _Allocations) -> None:
            base.__init__(self)  # type: ignore[misc]
            self._pool = pool
            self._stream = stream
            self._allocations = allocations

        def reallocate_output_async(self, name: str, current: int, size: int, alignment: int, stream: int) -> int:
            try:
                buffer = self._pool.take(size + alignment, self._stream)
            except BaseException as error:  # TensorRT would print it and carry on.
                self._allocations.errors.append(error)
                return 0
            address = buffer.address + -buffer.address % max(alignment, 1)
            self._allocations.buffers.append(buffer)
            self._allocations.blocks[name] = (address, buffer)
            return address

        def notify_shape(self, name: str, shape: Dims) -> None:
            self._allocations.shapes[name] = shape[:]

    return Callbacks
