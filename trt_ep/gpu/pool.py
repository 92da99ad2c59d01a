"""A pool of blocks for tensors that outlive a step, and for those that are exported to other libraries.

A library that was given a block, its consumer, may still have work queued on it when the block comes back. But the
consumer may destroy its stream at any time, and CUDA does not survive the use of such a handle. So the block is reused
only after the consumer has named that stream again, which shows that it exists, and is freed if that never happens.
"""

from __future__ import annotations

import os
from collections import deque
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from heapq import heappop, heappush

from trt_ep.errors import OutOfMemory
from trt_ep.gpu.cuda import LEGACY_STREAM, Cuda
from trt_ep.gpu.memory import MAX_PATIENCE, MAX_WASTE, WORTH_FREEING, allocate, rounded
from trt_ep.host import finalizers

UNKNOWN_STREAM = -1
"""Stands for the stream of a consumer that did not name one."""

NO_CAPTURES = nullcontext()
"""The capture lock of a caller that captures no CUDA graphs."""

_MAX_AWAITED_STREAMS = 8


@dataclass(frozen=True)
class _ConsumerStream:
    """A consumer's own stream. It is known by its id, because CUDA reuses the handle of a destroyed stream."""

    id: int


@dataclass(frozen=True)
class _ConsumerEvent:
    """An event that follows a consumer's use of a block, and so takes the place of its stream."""

    handle: int


# These may still use a block. A plain number is LEGACY_STREAM or UNKNOWN_STREAM.
_Consumers = tuple[int | _ConsumerStream | _ConsumerEvent, ...]
# An idle block is its address, its size, the pool's count of trims when it came back, and its consumers.
# It is a plain tuple, because each run makes one for each output.
_IdleBlock = tuple[int, int, int, _Consumers]


class Buffer:
    """A block on loan from a pool, until the last reference to this object goes."""

    __slots__ = ("_pool", "address", "consumers", "size")

    def __init__(self, address: int, size: int, pool: Pool) -> None:
        self.address = address
        self.size = size
        self.consumers: _Consumers = ()
        self._pool = pool

    def lend(self, stream: int) -> None:
        """Records that another library is given the block, to use on this stream."""
        consumer: int | _ConsumerStream = stream
        if stream not in (UNKNOWN_STREAM, LEGACY_STREAM):
            consumer = self._pool.note_live_stream(stream)
        if consumer not in self.consumers:
            self.consumers += (consumer,)

    def __del__(self) -> None:
        pool = self._pool
        block = (self.address, self.size, pool.trims, self.consumers)
        if self.consumers or pool.closed:
            pool.give_back(block)
        else:  # This is the usual case of `give_back`, without the cost of a call.
            heappush(pool.idle[self.size], block)
            if pool.closed:  # Another thread has closed the pool meanwhile, and may have missed this block.
                pool.trim_later()


class Pool:
    """Memory for tensors that outlive one step. It has no lock, since each heap operation is atomic under the GIL."""

    def __init__(
        self, cuda: Cuda, pinned: bool = False, capture_lock: AbstractContextManager[object] = NO_CAPTURES
    ) -> None:
        self.idle: dict[int, list[_IdleBlock]] = {}  # Each size has a heap, so that equal runs get equal addresses.
        self.trims = 0
        self.closed = False
        self._cuda = cuda
        self._pinned = pinned
        self._capture_lock = capture_lock
        self._patience = 1  # `gpu.memory` explains the patience.
        self._trimmed_sizes: set[int] = set()
        self._awaiting_streams: deque[_IdleBlock] = deque()

    @property
    def has_idle(self) -> bool:
        """Whether `trim` would free anything."""
        return bool(self._awaiting_streams) or any(list(self.idle.values()))

    def take(self, size: int, stream: int | None = None) -> Buffer:
        """Returns a block that is ready for work queued on `stream`, or on any stream if that is None."""
        try:
            address, size, _, consumers = heappop(self.idle[rounded(size)])
        except LookupError:
            address, size, _, consumers = self._find_or_allocate(size)
        buffer = Buffer(address, size, self)
        if consumers:
            self._order_after(consumers, buffer, stream)
        return buffer

    def note_live_stream(self, stream: int) -> _ConsumerStream:
        """Makes the blocks that await a stream reusable, now that a consumer has named it. Returns its id."""
        with self._cuda.current():
            consumer = _ConsumerStream(int(self._cuda.call("cudaStreamGetId", stream)))
            for _ in range(len(self._awaiting_streams)):
                with suppress(IndexError):
                    address, size, trims, consumers = self._awaiting_streams.popleft()
                    try:
                        if consumer in consumers:
                            event = _ConsumerEvent(self._cuda.mark(stream))
                            consumers = (event, *(each for each in consumers if each != consumer))
                    finally:
                        self.give_back((address, size, trims, consumers))
        with suppress(IndexError):  # A program that makes a stream for each request never names one again.
            while self._count_awaited_streams() > _MAX_AWAITED_STREAMS:
                finalizers.defer(partial(self._free, [self._awaiting_streams.popleft()]))
        return consumer

    def trim_stale(self) -> None:
        """Frees the blocks that have long been idle, unless they are too small to matter."""
        self.trims += 1
        blocks = self._take_all()
        stale = {(at, size, trims, users) for at, size, trims, users in blocks if self.trims - trims > self._patience}
        sizes = [size for _, size, _, _ in stale]
        if sum(sizes) > WORTH_FREEING:
            self._trimmed_sizes.update(sizes)
        else:
            stale.clear()
        for block in blocks:
            if block not in stale:
                self.give_back(block)
        self._free(list(stale))

    def trim(self) -> None:
        """Frees every idle block."""
        self._free(self._take_all())

    def trim_later(self) -> None:
        """Has the finalizer queue free every idle block. A forked child frees nothing of its parent's."""
        if self._cuda.pid == os.getpid():
            finalizers.defer(self.trim)

    def close(self) -> None:
        """Frees the idle blocks now, and those that are still on loan as they come back."""
        self.closed = True
        self.trim()

    def give_back(self, block: _IdleBlock) -> None:
        """Takes a block back. Finalizers call this, so it makes no CUDA call and never waits."""
        if self._cuda.pid != os.getpid():
            return
        _, size, _, consumers = block
        if UNKNOWN_STREAM in consumers:  # No work can be ordered after an unknown stream, so the block is not reused.
            finalizers.defer(partial(self._free, [block]))
        elif _streams(consumers):
            self._awaiting_streams.append(block)
        else:
            heappush(self.idle[size], block)
        if self.closed:
            self.trim_later()

    def _count_awaited_streams(self) -> int:
        return len({_streams(consumers)[0] for _, _, _, consumers in self._awaiting_streams.copy()})

    def _find_or_allocate(self, size: int) -> _IdleBlock:
        """Returns a somewhat larger idle block, or else a new one."""
        sizes = sorted(self.idle)
        for larger in (each for each in sizes if size <= each <= MAX_WASTE * rounded(size)):
            with suppress(IndexError):
                return heappop(self.idle[larger])
        # A tensor that grows has no more use for the block that it has just outgrown, so that one is freed.
        for smaller in (each for each in sizes if size > each >= rounded(size) // 2):
            with suppress(IndexError):
                self._free([heappop(self.idle[smaller])])
                break
        if rounded(size) in self._trimmed_sizes:
            self._patience = min(2 * self._patience, MAX_PATIENCE)
            self._trimmed_sizes = set()
        try:
            address, size = allocate(self._cuda, size, self._pinned)
        except OutOfMemory:
            self.trim()
            address, size = allocate(self._cuda, size, self._pinned)
        self.idle.setdefault(size, [])
        return address, size, 0, ()

    def _take_all(self) -> list[_IdleBlock]:
        blocks = []
        for heap in (*list(self.idle.values()), self._awaiting_streams):
            with suppress(IndexError):
                while True:
                    blocks.append(heap.pop())
        return blocks

    def _order_after(self, consumers: _Consumers, buffer: Buffer, stream: int | None) -> None:
        """Makes `stream`, or the host if that is None, wait for the consumers' events and for the default stream."""
        buffer.consumers = (UNKNOWN_STREAM, *consumers)  # If a call below fails, the block is freed and not reused.
        if LEGACY_STREAM in consumers:
            if stream is None:
                self._cuda.call("cudaStreamSynchronize", LEGACY_STREAM)
            else:
                self._cuda.order(stream, LEGACY_STREAM)
        for event in _events(consumers):
            if stream is None:
                self._cuda.call("cudaEventSynchronize", event)
            else:
                self._cuda.call("cudaStreamWaitEvent", stream, event, 0)
        buffer.consumers = ()
        for event in _events(consumers):
            self._cuda.clean_up("cudaEventDestroy", event)

    def _free(self, blocks: list[_IdleBlock]) -> None:
        if not blocks:
            return
        consumers = tuple(each for _, _, _, of_block in blocks for each in of_block)
        with self._cuda.current_to_free():
            # CUDA does not promise that cudaFree waits for the work that still uses a block.
            if UNKNOWN_STREAM in consumers or _streams(consumers):
                with self._capture_lock:
                    self._cuda.clean_up("cudaDeviceSynchronize")
            elif LEGACY_STREAM in consumers:
                self._cuda.clean_up("cudaStreamSynchronize", LEGACY_STREAM)
            for event in _events(consumers):
                self._cuda.clean_up("cudaEventSynchronize", event)
                self._cuda.clean_up("cudaEventDestroy", event)
            for address, _, _, _ in blocks:
                self._cuda.clean_up("cudaFreeHost" if self._pinned else "cudaFree", address)


def _events(consumers: _Consumers) -> list[int]:
    return [each.handle for each in consumers if isinstance(each, _ConsumerEvent)]


def _streams(consumers: _Consumers) -> list[_ConsumerStream]:
    return [each for each in consumers if isinstance(each, _ConsumerStream)]
