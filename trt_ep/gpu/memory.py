"""Device and pinned memory, allocated rarely and reused."""

from __future__ import annotations

import bisect
import ctypes
import os
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from trt_ep.errors import OutOfMemory
from trt_ep.gpu.cuda import ALIGNMENT, LEGACY_STREAM, Cuda, aligned
from trt_ep.host import janitor
from trt_ep.spec.dtypes import Array
from trt_ep.spec.profiles import Shape


class Arena:
    """One block with one owner, replaced when it is too small. The owner's work on it must be done by then."""

    def __init__(self, cuda: Cuda, pinned: bool = False) -> None:
        self._cuda = cuda
        self._pinned = pinned
        self.address = 0
        self.size = 0

    def reserve(self, size: int) -> bool:
        """Whether the block moved."""
        if size <= self.size:
            return False
        size = aligned(max(size, self.size + self.size // 4))
        self.free()
        if self._pinned:
            self.address = self._cuda.call("cudaHostAlloc", size, self._cuda.api.cudaHostAllocDefault)
        else:
            self.address = self._cuda.call("cudaMalloc", size)
        self.size = size
        return True

    def view(self, offset: int, shape: Shape, dtype: np.dtype[Any]) -> Array:
        """Pinned memory as an array, valid until the block moves."""
        block = (ctypes.c_char * self.size).from_address(self.address)
        return np.ndarray(shape, dtype, memoryview(block), offset)

    def free(self) -> None:
        address, self.address, self.size = self.address, 0, 0
        if address:
            self._cuda.clean_up("cudaFreeHost" if self._pinned else "cudaFree", address)


class Buffer:
    """A block on loan from a pool, until the last reference to this object goes."""

    __slots__ = ("_give_back", "address", "exported", "size")

    def __init__(self, address: int, size: int, give_back: Callable[[int, int, bool], None]) -> None:
        self.address = address
        self.size = size
        self.exported = False  # Another library has used it, on streams that are not ours.
        self._give_back = give_back

    def __del__(self) -> None:
        self._give_back(self.address, self.size, self.exported)


class Pool:
    """Memory for tensors that outlive one step. It holds no more blocks than were ever in use at once."""

    def __init__(self, cuda: Cuda) -> None:
        self._cuda = cuda
        self._lock = threading.Lock()
        self._idle: list[tuple[int, int]] = []  # Sorted, so that equal runs get equal addresses.
        self._returned: deque[tuple[int, int]] = deque()
        self._closed = False

    def take(self, size: int) -> Buffer:
        size = aligned(size)
        with self._lock:
            while self._returned:
                bisect.insort(self._idle, self._returned.pop())
            if (at := bisect.bisect_left(self._idle, (size, 0))) < len(self._idle):
                size, address = self._idle.pop(at)
                return Buffer(address, size, self._give_back)
            outgrown = self._idle.pop() if self._idle else None
        if outgrown:
            self._cuda.clean_up("cudaFree", outgrown[1])
            size = max(size, aligned(outgrown[0] + outgrown[0] // 4))
        try:
            address = self._cuda.call("cudaMalloc", size)
        except OutOfMemory:
            self.trim()
            address = self._cuda.call("cudaMalloc", size)
        return Buffer(address, size, self._give_back)

    def trim(self) -> None:
        with self._lock:
            blocks, self._idle = self._idle, []
            while self._returned:
                blocks.append(self._returned.pop())
        if blocks:
            with self._cuda.current_to_free():
                for _, address in blocks:
                    self._cuda.clean_up("cudaFree", address)

    def close(self) -> None:
        """Blocks still on loan are freed as they come back."""
        self._closed = True
        self.trim()

    def _give_back(self, address: int, size: int, exported: bool) -> None:
        """Called by finalizers, so it only queues."""
        if self._cuda.pid != os.getpid():
            return
        if exported:
            janitor.defer(partial(self._free_exported, address))
            return
        self._returned.append((size, address))
        if self._closed:
            janitor.defer(self.trim)

    def _free_exported(self, address: int) -> None:
        """Never reused: a consumer may have dropped it with work still queued, most often on the default stream."""
        with self._cuda.current_to_free():
            self._cuda.clean_up("cudaStreamSynchronize", LEGACY_STREAM)
            self._cuda.clean_up("cudaFree", address)


def aligned_host_array(shape: Shape, dtype: np.dtype[Any]) -> Array:
    raw = np.zeros(aligned(int(np.prod(shape)) * dtype.itemsize) + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw.data, -raw.ctypes.data % ALIGNMENT)
