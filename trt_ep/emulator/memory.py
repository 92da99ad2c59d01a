"""Device and pinned memory, as real host memory that is poisoned when new and when freed."""

from __future__ import annotations

import bisect
import ctypes
from collections import Counter, deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from trt_ep.gpu.memory import aligned_host_array

_POISON = 0xFF  # NaN as a float, and -1 as an integer.
_PINNED_LIMIT = 1 << 36
_QUARANTINED_BYTES = 1 << 22


class Block:
    def __init__(self, size: int, device: int | None) -> None:
        self.bytes = aligned_host_array((size,), np.dtype(np.uint8))
        self.bytes.fill(_POISON)
        self.address: int = self.bytes.ctypes.data
        self.device = device  # None for pinned host memory.
        self.accesses: list[Any] = []  # Of queued work.


class Region(NamedTuple):
    """A range of bytes that some work reads or writes."""

    address: int
    size: int
    block: Block | None  # None in ordinary host memory. Holding it keeps a freed block's bytes readable.

    def read(self) -> bytes:
        """A copy of the bytes as they are now."""
        return ctypes.string_at(self.address, self.size) if self.size < 2**31 else bytes(self._view())

    def write(self, data: bytes) -> None:
        """Replaces all the bytes at once, outside any stream's order."""
        memoryview(self._view()).cast("B")[:] = data

    def overlaps(self, other: Region) -> bool:
        """Whether the two have a byte in common."""
        return self.address < other.address + other.size and other.address < self.address + self.size

    def _view(self) -> Any:
        return (ctypes.c_char * self.size).from_address(self.address)


class Memory:
    """All of a machine's allocations. The caller holds the machine's lock."""

    def __init__(self, violation: Callable[[str], None]) -> None:
        self.limit = 1 << 36  # Of each device.
        # Device and size, by engines and contexts, whose destructors take no lock.
        self.held: dict[int, tuple[int, int]] = {}
        # CUDA's pool for stream-ordered allocations, by device: the bytes that it has mapped, and those that it keeps.
        self.pooled: Counter[int | None] = Counter()
        self.release_thresholds: Counter[int] = Counter()
        self.pool_growths = 0
        self._violation = violation
        self._addresses: list[int] = []
        self._blocks: dict[int, Block] = {}
        self._allocated: Counter[int | None] = Counter()
        self._quarantine: deque[Block] = deque(maxlen=16)

    @property
    def in_use(self) -> int:
        """The bytes taken on all devices and in pinned memory, engines and contexts included."""
        return self._allocated.total() + self.pooled.total() + sum(size for _, size in list(self.held.values()))

    def free_on(self, device: int | None) -> int:
        """The bytes left on a device, or in pinned memory for None."""
        held = sum(size for owner, size in list(self.held.values()) if owner == device)
        return (_PINNED_LIMIT if device is None else self.limit) - self._allocated[device] - self.pooled[device] - held

    def grow_pool(self, device: int, size: int) -> bool:
        """Has the device's pool map at least this many bytes. Returns False if the device has no room."""
        if size - self.pooled[device] > self.free_on(device):
            return False
        if size > self.pooled[device]:
            self.pooled[device] = size
            self.pool_growths += 1
        return True

    def shrink_pool(self, device: int, kept: int) -> None:
        """Has the device's pool give back all but this many bytes."""
        self.pooled[device] = min(self.pooled[device], kept)

    def allocate(self, size: int, device: int | None) -> int:
        """The address of a new block on a device, or in pinned memory for None. The caller checks for room."""
        block = Block(size, device)
        self._blocks[block.address] = block
        bisect.insort(self._addresses, block.address)
        self._allocated[device] += size
        return block.address

    def free(self, address: int, pinned: bool) -> bool:
        """Frees and poisons a block. Returns False, after a violation, if no such block is allocated."""
        block = self._blocks.get(address)
        if block is None or (block.device is None) != pinned:
            self._violation(f"freed {address:#x}, which is not allocated")
            return False
        if any(access.is_pending() for access in block.accesses):
            self._violation("freed memory that queued work uses")
        del self._blocks[address]
        self._addresses.remove(address)
        self._allocated[block.device] -= block.bytes.size
        block.bytes.fill(_POISON)
        if block.bytes.size <= _QUARANTINED_BYTES:  # A stale pointer should find poison, not a new block.
            self._quarantine.append(block)
        return True

    def find(self, address: int) -> Block | None:
        """The allocated block that holds this address, if any."""
        at = bisect.bisect_right(self._addresses, address)
        block = self._blocks[self._addresses[at - 1]] if at else None
        return block if block and address < block.address + block.bytes.size else None

    def region(self, address: int, size: int, device: int | None, what: str) -> Region | None:
        """Memory on `device`, or on the host for None. Returns None, after a violation, for anything else."""
        block = self.find(address)
        if (block.device if block else None) != device or not address:
            self._violation(f"{what} is not in {'host memory' if device is None else f'the memory of device {device}'}")
        elif block and address + size > block.address + block.bytes.size:
            self._violation(f"{what} runs past the end of its buffer")
        else:
            return Region(address, size, block)
        return None
