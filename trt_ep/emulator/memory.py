"""Device and pinned memory, as real host memory that is filled with NaN when it is new and when it is freed."""

from __future__ import annotations

import bisect
import ctypes
from collections import Counter, deque
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from trt_ep.gpu.memory import aligned_host_array

_POISON = 0xFF  # Bytes of this value read as NaN in a float, and as -1 in an integer.
_PINNED_LIMIT = 1 << 36
_QUARANTINED_BYTES = 1 << 22


class QueuePosition(Protocol):
    """A point in a stream's work."""

    def is_pending(self) -> bool:
        """Whether the stream has yet to reach it."""


class Access(NamedTuple):
    """A read or a write that queued work will make."""

    region: Region
    writes: bool
    work: str
    end: QueuePosition


class Block:
    """One allocation."""

    def __init__(self, size: int, device: int | None) -> None:
        self.bytes = aligned_host_array((size,), np.dtype(np.uint8))
        self.bytes.fill(_POISON)
        self.address: int = self.bytes.ctypes.data
        self.device = device  # This is None for pinned host memory.
        self.accesses: list[Access] = []


class Region(NamedTuple):
    """A range of bytes that some work reads or writes."""

    address: int
    size: int
    block: Block | None  # It is None for ordinary host memory. Holding it keeps a freed block's bytes readable.

    def read(self) -> bytes:
        """Returns a copy of the bytes as they are now."""
        if self.size < 2**31:  # `string_at` is faster, but takes its size as a C int.
            return ctypes.string_at(self.address, self.size)
        return bytes(self._bytes())

    def write(self, data: bytes) -> None:
        """Replaces all the bytes at once, outside any stream's order."""
        memoryview(self._bytes()).cast("B")[:] = data

    def overlaps(self, other: Region) -> bool:
        """Whether the two have a byte in common."""
        return self.address < other.address + other.size and other.address < self.address + self.size

    def _bytes(self) -> ctypes.Array[ctypes.c_char]:
        return (ctypes.c_char * self.size).from_address(self.address)


class Memory:
    """All of a machine's allocations. The caller holds the machine's lock."""

    def __init__(self, violation: Callable[[str], None]) -> None:
        self.limit = 1 << 36  # Each device has this many bytes.
        # Each engine and context has here its device and size, by its id. Their destructors take no lock.
        self.held: dict[int, tuple[int, int]] = {}
        # Each device has a pool for stream-ordered allocations. These are the bytes that it has mapped, and may keep.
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
        """Returns the bytes left on a device, or in pinned memory for None."""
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
        """Returns the address of a new block on a device, or in pinned memory for None. The caller checks for room."""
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
        if any(access.end.is_pending() for access in block.accesses):
            self._violation("freed memory that queued work uses")
        del self._blocks[address]
        self._addresses.remove(address)
        self._allocated[block.device] -= block.bytes.size
        block.bytes.fill(_POISON)
        if block.bytes.size <= _QUARANTINED_BYTES:  # A stale pointer should find poison, not a new block.
            self._quarantine.append(block)
        return True

    def find(self, address: int) -> Block | None:
        """Returns the allocated block that holds this address, if any."""
        at = bisect.bisect_right(self._addresses, address)
        block = self._blocks[self._addresses[at - 1]] if at else None
        return block if block and address < block.address + block.bytes.size else None

    def region(self, address: int, size: int, device: int | None, what: str) -> Region | None:
        """Returns a region on `device`, or on the host for None. Anything else is a violation, and gives None."""
        block = self.find(address)
        if (block.device if block else None) != device or not address:
            self._violation(f"{what} is not in {'host memory' if device is None else f'the memory of device {device}'}")
        elif block and address + size > block.address + block.bytes.size:
            self._violation(f"{what} runs past the end of its buffer")
        else:
            return Region(address, size, block)
        return None
