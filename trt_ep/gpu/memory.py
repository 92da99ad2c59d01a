"""Device and pinned memory: allocated rarely, reused, and given back once traffic no longer needs it.

Each owner calls `review` now and then. Memory goes when it has been needless for as many reviews in a row as the
owner has patience. That doubles whenever the memory turns out to be needed again, so periodic use stops churning.
"""

from __future__ import annotations

import ctypes
import os
from contextlib import suppress
from functools import lru_cache, partial
from heapq import heappop, heappush
from typing import Any

import numpy as np

from trt_ep.errors import DeviceError, DeviceLost, OutOfMemory
from trt_ep.gpu.cuda import ALIGNMENT, LEGACY_STREAM, Cuda, aligned
from trt_ep.host import janitor
from trt_ep.spec.dtypes import Array
from trt_ep.spec.profiles import Shape

UNKNOWN_STREAM = -1
"""For a consumer that did not say where it works."""

_WORTH_FREEING = 1 << 20
_MOST_WASTE = 4  # A block serves needs down to this share of its size.
_MOST_PATIENCE = 64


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
        if size * _MOST_WASTE > self._given_back > 0:
            self._patience, self._given_back = min(2 * self._patience, _MOST_PATIENCE), 0
        self.free()
        self.address, self.size = _allocate(self._cuda, size, self._pinned)
        self.memory = host_bytes(self.address, self.size) if self._pinned else None
        return True

    def review(self, in_use: int) -> bool:
        """Whether the block is now due to be freed. `in_use` is what runs took without a call of `reserve`."""
        needless = self.size > max(_WORTH_FREEING, _MOST_WASTE * max(self._needed, in_use))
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


_Block = tuple[int, int, int, tuple[int, ...]]  # Address, size, the review after which it came back, and consumers.


class Buffer:
    """A block on loan from a pool, until the last reference to this object goes."""

    __slots__ = ("_pool", "address", "consumers", "size")

    def __init__(self, address: int, size: int, pool: Pool) -> None:
        self.address = address
        self.size = size
        self.consumers: tuple[int, ...] = ()  # Other libraries' streams, which may still use it when it comes back.
        self._pool = pool

    def __del__(self) -> None:
        try:
            pool = self._pool
        except AttributeError:  # A Ctrl-C came before it was made.
            return
        block = (self.address, self.size, pool.reviews, self.consumers)
        if self.consumers or pool.closed:
            pool.give_back_slowly(block)
        else:
            heappush(pool.idle[self.size], block)
            if pool.closed:  # It closed meanwhile.
                pool.give_back_slowly(None)


class Pool:
    """Memory for tensors that outlive one step. It takes no lock: each heap operation is atomic under the GIL."""

    def __init__(self, cuda: Cuda, pinned: bool = False) -> None:
        self.idle: dict[int, list[_Block]] = {}  # By size. Heaps, so that equal runs get equal addresses.
        self.reviews = 0
        self.closed = False
        self._cuda = cuda
        self._pinned = pinned
        self._patience = 1
        self._given_back: set[int] = set()

    def take(self, size: int, stream: int | None = None) -> Buffer:
        """A block that is ready for work queued on `stream`, or on any if that is None."""
        try:
            address, size, _, consumers = heappop(self.idle[rounded(size)])
        except LookupError:
            address, size, _, consumers = self._find(size)
        buffer = Buffer(address, size, self)
        if consumers:
            self._follow(buffer, consumers, stream)
        return buffer

    def review(self) -> None:
        """Frees what has long been idle, unless that is too little to matter."""
        self.reviews += 1
        blocks = self._take_all()
        stale = {block for block in blocks if self.reviews - block[2] > self._patience}
        if sum(block[1] for block in stale) <= _WORTH_FREEING:
            stale.clear()
        for block in (block for block in blocks if block not in stale):
            heappush(self.idle[block[1]], block)
        self._given_back |= {block[1] for block in stale}
        self._free(list(stale))

    def trim(self) -> None:
        """Frees every idle block."""
        self._free(self._take_all())

    def close(self) -> None:
        """Blocks still on loan are freed as they come back."""
        self.closed = True
        self.trim()

    def give_back_slowly(self, block: _Block | None) -> None:
        """Called by finalizers, so it only queues."""
        if self._cuda.pid != os.getpid():
            return
        if block and UNKNOWN_STREAM in block[3]:  # Nothing can be ordered after that, but cudaFree waits for the GPU.
            janitor.defer(partial(self._free, [block]))
        elif block:
            heappush(self.idle[block[1]], block)
        if self.closed:
            janitor.defer(self.trim)

    def _find(self, size: int) -> _Block:
        """A somewhat larger block, or else a new one, which replaces one that it has just outgrown."""
        sizes = sorted(self.idle)
        for larger in (each for each in sizes if size <= each <= _MOST_WASTE * rounded(size)):
            with suppress(IndexError):
                return heappop(self.idle[larger])
        for smaller in (each for each in sizes if size > each >= rounded(size) // 2):
            with suppress(IndexError):
                self._free([heappop(self.idle[smaller])])
                break
        if rounded(size) in self._given_back:
            self._patience, self._given_back = min(2 * self._patience, _MOST_PATIENCE), set()
        try:
            address, size = _allocate(self._cuda, size, self._pinned)
        except OutOfMemory:
            self.trim()
            address, size = _allocate(self._cuda, size, self._pinned)
        self.idle.setdefault(size, [])
        return address, size, 0, ()

    def _take_all(self) -> list[_Block]:
        blocks = []
        for heap in list(self.idle.values()):
            with suppress(IndexError):
                while True:
                    blocks.append(heap.pop())
        return blocks

    def _follow(self, buffer: Buffer, consumers: tuple[int, ...], stream: int | None) -> None:
        buffer.consumers = (UNKNOWN_STREAM,)  # So that a failure here leaves the block to be freed, and not reused.
        for consumer in consumers:
            try:
                if stream is None:
                    self._cuda.call("cudaStreamSynchronize", consumer)
                else:
                    self._cuda.order(stream, consumer)
            except DeviceLost:
                raise
            except DeviceError as error:
                if "InvalidResourceHandle" not in str(error):  # That one means that its owner has destroyed the stream.
                    raise
        buffer.consumers = ()

    def _free(self, blocks: list[_Block]) -> None:
        if not blocks:
            return
        with self._cuda.current_to_free():
            for consumer in {stream for block in blocks for stream in block[3]}:
                self._cuda.clean_up("cudaStreamSynchronize", LEGACY_STREAM if consumer == UNKNOWN_STREAM else consumer)
            for block in blocks:
                self._cuda.clean_up("cudaFreeHost" if self._pinned else "cudaFree", block[0])


def host_bytes(address: int, size: int) -> Array:
    """Host memory as an array that owns nothing."""
    return np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), np.uint8)


def aligned_host_array(shape: Shape, dtype: np.dtype[Any]) -> Array:
    """Zeros at an address that TensorRT accepts."""
    raw = np.zeros(aligned(int(np.prod(shape)) * dtype.itemsize) + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw.data, -raw.ctypes.data % ALIGNMENT)


def _allocate(cuda: Cuda, size: int, pinned: bool) -> tuple[int, int]:
    """The address and size of a block with room to grow, or else of one that just fits."""

    def allocate(size: int) -> tuple[int, int]:
        if pinned:
            return cuda.call("cudaHostAlloc", size, cuda.api.cudaHostAllocDefault), size
        return cuda.call("cudaMalloc", size), size

    try:
        return allocate(rounded(size))
    except OutOfMemory:
        if rounded(size) == aligned(size):
            raise
        return allocate(aligned(size))
