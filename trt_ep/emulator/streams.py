"""Streams whose work runs only when someone waits for it, and the check for races between them."""

from __future__ import annotations

import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from trt_ep.emulator.machine import UNKNOWN_ERROR, Machine
from trt_ep.emulator.memory import Access, QueuePosition, Region

log = logging.getLogger("trt_ep.emulator")

_stream_ids = itertools.count(1)


@dataclass
class Work:
    """One operation on a stream, with the memory that it touches and the time that it takes."""

    name: str
    perform: Callable[[], object]
    reads: Sequence[Region] = ()
    writes: Sequence[Region] = ()
    seconds: float = 0.0
    on_queued: Callable[[Mark], None] | None = None


class Mark(NamedTuple):
    """A point in a stream, with all that is ordered before it."""

    stream: Stream
    position: int
    after: dict[Stream, int]  # The point comes after these positions in other streams.
    due: float  # The stream cannot reach the point before this time.

    def is_pending(self) -> bool:
        """Whether the stream has yet to reach this point."""
        return self.stream.completed < self.position


@dataclass
class Capture:
    """The work that a stream records for a CUDA graph, in place of running it."""

    thread: int
    work: list[Work] = field(default_factory=list)
    valid: bool = True


class Stream:
    """An emulated CUDA stream: a queue of work, and what that work is ordered after."""

    def __init__(self, machine: Machine, device: int, blocking: bool, legacy: bool = False) -> None:
        self._machine = machine
        self.id = next(_stream_ids)
        self.device = device
        self.blocking = blocking
        self.legacy = legacy
        self.completed = 0
        self.capture: Capture | None = None
        self.error = 0
        self._end = Mark(self, 0, {}, 0.0)
        self._last_host_function = self._end
        self._queue: deque[tuple[Work, Mark]] = deque()
        self._running = threading.Lock()

    def mark(self) -> Mark:
        """Returns the point where the stream's work ends now."""
        with self._machine.lock:
            if self.blocking:  # The default stream and ordinary streams wait for each other.
                for other in list(self._machine.streams.values()):
                    if other.blocking and other.legacy != self.legacy and other.device == self.device:
                        self.wait_for(other._end)
            return self._end

    def follows(self, mark: QueuePosition) -> bool:
        """Whether work that is queued now is sure to run after the mark."""
        assert isinstance(mark, Mark)
        return mark.stream is self or not mark.is_pending() or self._end.after.get(mark.stream, 0) >= mark.position

    @staticmethod
    def note_host_function(mark: Mark) -> None:
        """Records that a host function ends at the mark. It is meant for `Work.on_queued`."""
        mark.stream._last_host_function = mark

    def has_host_function_queued(self) -> bool:
        """Whether a host function has yet to run. One may write any host memory, in the stream's order."""
        return self._last_host_function.is_pending()

    def enqueue(self, work: Work) -> None:
        """Queues the work and checks it for races, or records it during a capture."""
        with self._machine.lock:
            if self.capture:
                self.capture.work.append(work)
                return
            end = self.mark()
            mark = self._append(work, end.after, max(end.due, time.monotonic()) + work.seconds)
            for writes, regions in ((False, work.reads), (True, work.writes)):
                for region in regions:
                    self._check_races(Access(region, writes, work.name, mark))
            if work.on_queued:
                work.on_queued(mark)

    def wait_for(self, mark: Mark) -> None:
        """Orders all later work after the mark, without blocking the caller."""
        with self._machine.lock:
            if not self.follows(mark):
                after = dict(self._end.after)
                for stream, position in (*mark.after.items(), (mark.stream, mark.position)):
                    after[stream] = max(after.get(stream, 0), position)
                after = {stream: position for stream, position in after.items() if stream.completed < position}
                self._append(Work("wait", lambda: mark.stream.run_to(mark)), after, max(self._end.due, mark.due))

    def run_to(self, mark: Mark) -> None:
        """Performs the queued work up to the mark, on the calling thread."""
        while mark.is_pending():
            if (
                self._running.locked()
            ):  # Its holder may go on to wait for work that this thread must run, so this polls.
                time.sleep(0.0002)
                continue
            with self._running:
                if mark.is_pending():
                    self._run_one()

    def _run_one(self) -> None:
        while self._queue[0][1].position <= self.completed:
            self._queue.popleft()
        work, mark = self._queue[0]
        try:
            work.perform()
        except Exception as error:
            log.error("%s failed: %s", work.name, str(error))
            self.error = UNKNOWN_ERROR
        remaining = mark.due - time.monotonic()
        if remaining > 0:
            time.sleep(remaining)
        self.completed = mark.position
        self._queue.popleft()

    def _append(self, work: Work, after: dict[Stream, int], due: float) -> Mark:
        mark = Mark(self, self._end.position + 1, after, due)
        self._queue.append((work, mark))
        self._end = mark
        return mark

    def _check_races(self, access: Access) -> None:
        block = access.region.block
        if block:
            block.accesses = [other for other in block.accesses if other.end.is_pending()]
            for other in block.accesses:
                conflicts = (access.writes or other.writes) and other.region.overlaps(access.region)
                if conflicts and not self.follows(other.end):
                    self._machine.violations.append(f"{access.work} races with {other.work} on another stream")
            block.accesses.append(access)


def find_stream(machine: Machine, handle: object) -> Stream | None:
    """Returns the stream with this handle, if there is one. 0, 1 and 2 name the current device's default stream."""
    number = native(handle)
    if 0 <= number <= 2:
        number = -1 - machine.device  # Default streams are kept under negative numbers, which no handle has.
        with machine.lock:
            if number not in machine.streams:
                machine.streams[number] = Stream(machine, machine.device, blocking=True, legacy=True)
    return machine.streams.get(number)


def native(handle: object) -> int:
    """Returns a handle as an integer, whether it is one or an object of CUDA's bindings."""
    from cuda.bindings.utils import get_cuda_native_handle

    return handle if isinstance(handle, int) else int(get_cuda_native_handle(handle))
