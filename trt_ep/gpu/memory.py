"""Device and pinned memory: allocated rarely, reused, and given back once traffic no longer needs it.

Each owner calls `review` now and then. Memory goes when it has been needless for as many reviews in a row as the
owner has patience. That doubles whenever the memory turns out to be needed again, so periodic use stops churning.
"""

from __future__ import annotations

import ctypes
from functools import lru_cache
from typing import Any

import numpy as np

from trt_ep.errors import OutOfMemory
from trt_ep.gpu.cuda import ALIGNMENT, Cuda, aligned
from trt_ep.spec.dtypes import Array
from trt_ep.spec.profiles import Shape

WORTH_FREEING = 1 << 20
MAX_WASTE = 4  # A block serves needs down to this share of its size.
MAX_PATIENCE = 64


@lru_cache(1024)
def rounded(size: int) -> int:
    """Up to a power of two or, from 16 MiB, to a quarter of one. So what grows steadily is rarely allocated again."""
    step = 1 << max((size - 1).bit_length() - (0 if size <= 1 << 24 else 3), 8)
    return -(-max(size, 1) // step) * step


class Arena:
    """One block with one owner, replaced when it is too small. The owner's work on it must be done by then."""

    def __init__(self, cuda: Cuda, pinned: bool = False) -> None:
        self._cuda = cuda
        self._pinned = pinned
        self.memory: Any = None  # Pinned memory as an array of bytes, valid until the block moves.
        self._needed = 0  # The most since the last review.
        self._needless_for = 0
        self._patience = 1
        self._given_back = 0
        self.address = 0
        self.size = 0

    def reserve(self, size: int) -> bool:
        """Whether the block moved."""
        if size > self._needed:
            self._needed = size
        if size <= self.size:
            return False
        if size * MAX_WASTE > self._given_back > 0:
            self._patience, self._given_back = min(2 * self._patience, MAX_PATIENCE), 0
        self.free()
        self.address, self.size = allocate(self._cuda, size, self._pinned)
        self.memory = host_bytes(self.address, self.size) if self._pinned else None
        return True

    def review(self, in_use: int) -> bool:
        """Whether the block is now due to be freed. `in_use` is what runs took without a call of `reserve`."""
        needless = self.size > max(WORTH_FREEING, MAX_WASTE * max(self._needed, in_use))
        self._needed, self._needless_for = 0, (self._needless_for + 1) * needless
        if self._needless_for < self._patience:
            return False
        self._given_back = self.size
        return True

    def free(self) -> None:
        """The arena can be used again."""
        address, self.address, self.size, self._needless_for = self.address, 0, 0, 0
        if address:
            self._cuda.clean_up("cudaFreeHost" if self._pinned else "cudaFree", address)


def host_bytes(address: int, size: int) -> Array:
    """Host memory as an array that owns nothing."""
    return np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), np.uint8)


def aligned_host_array(shape: Shape, dtype: np.dtype[Any]) -> Array:
    """Zeros at an address that TensorRT accepts."""
    raw = np.zeros(aligned(int(np.prod(shape)) * dtype.itemsize) + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw.data, -raw.ctypes.data % ALIGNMENT)


def allocate(cuda: Cuda, size: int, pinned: bool) -> tuple[int, int]:
    """The address and size of a block with room to grow, or else of one that just fits."""

    def attempt(size: int) -> tuple[int, int]:
        if pinned:
            return cuda.call("cudaHostAlloc", size, cuda.api.cudaHostAllocDefault), size
        return cuda.call("cudaMalloc", size), size

    try:
        return attempt(rounded(size))
    except OutOfMemory:
        has_trimmed = not pinned and cuda.async_pool.trim()
        if rounded(size) == aligned(size) and not has_trimmed:
            raise
        return attempt(aligned(size))
