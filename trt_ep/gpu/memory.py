"""Device and pinned memory: allocated rarely, reused, and given back once runs no longer need it.

Owners trim their memory at regular intervals. A block is freed once it has been too large for a number of trims in
a row, which is called the patience. The patience doubles whenever freed memory turns out to be needed again, so that
a periodic large run soon stops costing an allocation.
"""

from __future__ import annotations

import ctypes
from functools import lru_cache
from typing import Any

import numpy as np

from trt_ep.errors import OutOfMemory
from trt_ep.gpu import async_pool
from trt_ep.gpu.cuda import ALIGNMENT, Cuda, aligned
from trt_ep.spec.dtypes import Array
from trt_ep.spec.profiles import Shape

WORTH_FREEING = 1 << 20
MAX_WASTE = 4  # A block may be this many times as large as what it is used for.
MAX_PATIENCE = 64


@lru_cache(1024)
def rounded(size: int) -> int:
    """Rounds a size up, so that a tensor which grows steadily is rarely allocated again.

    Returns a power of two up to 16 MiB, and above that one of four steps between two powers.
    """
    bits = (size - 1).bit_length()
    if size > 1 << 24:
        bits -= 3
    step = max(1 << bits, ALIGNMENT)
    return -(-max(size, 1) // step) * step


class Arena:
    """One block of memory with one owner. It is replaced when it is too small, so no queued work may use it then."""

    def __init__(self, cuda: Cuda, pinned: bool = False) -> None:
        self.address = 0
        self.size = 0
        self.memory: Array | None = None  # A pinned block's bytes are also here, until the block moves.
        self._cuda = cuda
        self._pinned = pinned
        self._peak_since_trim = 0
        self._trims_while_too_large = 0
        self._patience = 1
        self._trimmed_size = 0  # This is the size of the last block that a trim freed.

    def reserve(self, size: int) -> bool:
        """Makes the block at least this large. Returns whether it has moved."""
        if size > self._peak_since_trim:
            self._peak_since_trim = size
        if size <= self.size:
            return False
        if size * MAX_WASTE > self._trimmed_size > 0:
            self._patience = min(2 * self._patience, MAX_PATIENCE)
            self._trimmed_size = 0
        self.free()
        self.address, self.size = allocate(self._cuda, size, self._pinned)
        if self._pinned:
            self.memory = host_bytes(self.address, self.size)
        return True

    def count_trim(self, in_use: int) -> bool:
        """Counts one trim, and returns whether the owner should now free the block.

        `in_use` is the most that runs have used since the last trim without calling `reserve`.
        """
        needed = max(self._peak_since_trim, in_use)
        self._peak_since_trim = 0
        if self.size > max(WORTH_FREEING, MAX_WASTE * needed):
            self._trims_while_too_large += 1
        else:
            self._trims_while_too_large = 0
        if self._trims_while_too_large < self._patience:
            return False
        self._trimmed_size = self.size
        return True

    def free(self) -> None:
        """Frees the block. A later `reserve` allocates another."""
        address = self.address
        self.address = 0
        self.size = 0
        self._trims_while_too_large = 0
        if address:
            self._cuda.clean_up("cudaFreeHost" if self._pinned else "cudaFree", address)


def host_bytes(address: int, size: int) -> Array:
    """Returns host memory as an array of bytes, which does not keep that memory alive."""
    return np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), np.uint8)


def aligned_host_array(shape: Shape, dtype: np.dtype[Any]) -> Array:
    """Returns an array of zeros at an address that TensorRT accepts."""
    raw = np.zeros(aligned(int(np.prod(shape)) * dtype.itemsize) + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw.data, -raw.ctypes.data % ALIGNMENT)


def allocate(cuda: Cuda, size: int, pinned: bool) -> tuple[int, int]:
    """Allocates a block with room to grow, or else one that just fits. Returns its address and size."""

    def attempt(size: int) -> tuple[int, int]:
        if pinned:
            return cuda.call("cudaHostAlloc", size, cuda.api.cudaHostAllocDefault), size
        return cuda.call("cudaMalloc", size), size

    try:
        return attempt(rounded(size))
    except OutOfMemory:
        has_trimmed = not pinned and async_pool.trim(cuda)
        if rounded(size) == aligned(size) and not has_trimmed:
            raise
        return attempt(aligned(size))
