"""Blocks for tensors that outlive a step, and their way back from the other libraries that were given them.

A consumer may destroy its stream at any time, and CUDA does not survive the use of such a handle. So a block that comes
back waits until its consumer names that stream again, and is freed if that never happens.
"""

from __future__ import annotations

import os
from collections import deque
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from heapq import heappop, heappush
from typing import Any

from trt_ep.errors import OutOfMemory
from trt_ep.gpu.cuda import LEGACY_STREAM, Cuda
from trt_ep.gpu.memory import MAX_PATIENCE, MAX_WASTE, WORTH_FREEING, allocate, rounded
from trt_ep.host import finalizers

UNKNOWN_STREAM = -1
"""For a consumer that did not say where it works."""

NO_CAPTURES = nullcontext()
"""The capture lock of a caller that captures no CUDA graphs."""

_MAX_AWAITED_STREAMS = 8


@dataclass(frozen=True)
class _Stream:
    """A consumer's own stream, by its id: CUDA gives the handle of one that is destroyed to the next."""

    id: int


@dataclass(frozen=True)
class _Event:
    """In place of a consumer's stream, an event that follows its use of the block."""

    handle: int


_Users = tuple[int | _Stream | _Event, ...]  # A number is LEGACY_STREAM or UNKNOWN_STREAM.
_Block = tuple[int, int, int, _Users]  # Address, size, the review after which it came back, and who may still use it.


class Buffer:
    """A block on loan from a pool, until the last reference to this object goes."""

    __slots__ = ("_pool", "address", "consumers", "size")

    def __init__(self, address: int, size: int, pool: Pool) -> None:
        self.address = address
        self.size = size
        self.consumers: _Users = ()  # Other libraries' streams, which may still use it when it comes back.
        self._pool = pool

    def lend(self, stream: int) -> None:
        """Notes that another library is given the block, to use on this stream."""
        consumer = stream if stream in (UNKNOWN_STREAM, LEGACY_STREAM) else self._pool.meet(stream)
        if consumer not in self.consumers:
            self.consumers += (consumer,)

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
    """Memory for tensors that outlive one step. It has no lock: each heap operation is atomic under the GIL."""

    def __init__(
        self, cuda: Cuda, pinned: bool = False, capture_lock: AbstractContextManager[Any] = NO_CAPTURES
    ) -> None:
        self.idle: dict[int, list[_Block]] = {}  # By size. Heaps, so that equal runs get equal addresses.
        self.reviews = 0
        self.closed = False
        self._cuda = cuda
        self._pinned = pinned
        self._capture_lock = capture_lock
        self._patience = 1
        self._given_back: set[int] = set()
        self._awaiting: deque[_Block] = deque()

    @property
    def has_idle(self) -> bool:
        """Whether `trim` would free anything."""
        return bool(self._awaiting) or any(list(self.idle.values()))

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

    def meet(self, stream: int) -> _Stream:
        """For a stream that has just been named, and so exists. The blocks that await it can then be reused."""
        with self._cuda.current():
            consumer = _Stream(int(self._cuda.call("cudaStreamGetId", stream)))
            for _ in range(len(self._awaiting)):
                with suppress(IndexError):
                    address, size, review, after = self._awaiting.popleft()
                    try:
                        if consumer in after:
                            after = (_Event(self._cuda.mark(stream)), *(each for each in after if each != consumer))
                    finally:
                        self.give_back_slowly((address, size, review, after))
        with suppress(IndexError):  # A program that makes a stream for each request never names one again.
            while len({_awaited(block[3])[0] for block in self._awaiting.copy()}) > _MAX_AWAITED_STREAMS:
                finalizers.defer(partial(self._free, [self._awaiting.popleft()]))
        return consumer

    def review(self) -> None:
        """Frees what has long been idle, unless that is too little to matter."""
        self.reviews += 1
        blocks = self._take_all()
        stale = {block for block in blocks if self.reviews - block[2] > self._patience}
        if sum(block[1] for block in stale) <= WORTH_FREEING:
            stale.clear()
        for block in (block for block in blocks if block not in stale):
            self.give_back_slowly(block)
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
        if block and UNKNOWN_STREAM in block[3]:  # Nothing can be ordered after that, so the block is not reused.
            finalizers.defer(partial(self._free, [block]))
        elif block and _awaited(block[3]):
            self._awaiting.append(block)
        elif block:
            heappush(self.idle[block[1]], block)
        if self.closed:
            finalizers.defer(self.trim)

    def _find(self, size: int) -> _Block:
        """A somewhat larger block, or else a new one, which replaces one that it has just outgrown."""
        sizes = sorted(self.idle)
        for larger in (each for each in sizes if size <= each <= MAX_WASTE * rounded(size)):
            with suppress(IndexError):
                return heappop(self.idle[larger])
        for smaller in (each for each in sizes if size > each >= rounded(size) // 2):
            with suppress(IndexError):
                self._free([heappop(self.idle[smaller])])
                break
        if rounded(size) in self._given_back:
            self._patience, self._given_back = min(2 * self._patience, MAX_PATIENCE), set()
        try:
            address, size = allocate(self._cuda, size, self._pinned)
        except OutOfMemory:
            self.trim()
            address, size = allocate(self._cuda, size, self._pinned)
        self.idle.setdefault(size, [])
        return address, size, 0, ()

    def _take_all(self) -> list[_Block]:
        blocks = []
        for heap in (*list(self.idle.values()), self._awaiting):
            with suppress(IndexError):
                while True:
                    blocks.append(heap.pop())
        return blocks

    def _follow(self, buffer: Buffer, after: _Users, stream: int | None) -> None:
        """`after` has events, and perhaps the default stream."""
        buffer.consumers = (UNKNOWN_STREAM, *after)  # So that a failure here leaves the block to be freed.
        if LEGACY_STREAM in after and stream is None:
            self._cuda.call("cudaStreamSynchronize", LEGACY_STREAM)
        elif LEGACY_STREAM in after and stream is not None:
            self._cuda.order(stream, LEGACY_STREAM)
        for event in _events(after):
            if stream is None:
                self._cuda.call("cudaEventSynchronize", event)
            else:
                self._cuda.call("cudaStreamWaitEvent", stream, event, 0)
        buffer.consumers = ()
        for event in _events(after):
            self._cuda.clean_up("cudaEventDestroy", event)

    def _free(self, blocks: list[_Block]) -> None:
        if not blocks:
            return
        with self._cuda.current_to_free():
            after = tuple(each for block in blocks for each in block[3])
            if UNKNOWN_STREAM in after or _awaited(after):  # CUDA does not promise that cudaFree waits for them.
                with self._capture_lock:
                    self._cuda.clean_up("cudaDeviceSynchronize")
            elif LEGACY_STREAM in after:
                self._cuda.clean_up("cudaStreamSynchronize", LEGACY_STREAM)
            for event in _events(after):
                self._cuda.clean_up("cudaEventSynchronize", event)
                self._cuda.clean_up("cudaEventDestroy", event)
            for block in blocks:
                self._cuda.clean_up("cudaFreeHost" if self._pinned else "cudaFree", block[0])


def _events(after: _Users) -> list[int]:
    return [each.handle for each in after if isinstance(each, _Event)]


def _awaited(after: _Users) -> list[_Stream]:
    return [each for each in after if isinstance(each, _Stream)]
