"""The profile manager: owns an engine's generations, and leases their slots.

A lease is the engine's lock. It lasts from binding until the stream is synchronized, and the
shared mode is simply a pool of one. `_lock` guards only the bookkeeping: no vendor call is made under it.
"""

from __future__ import annotations

import itertools
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Sequence
from functools import partial

from trt_ep import janitor
from trt_ep.errors import OutOfMemory
from trt_ep.runtime.engine import Engine
from trt_ep.runtime.run import Run
from trt_ep.runtime.slot import Slot
from trt_ep.shapes import Profile, Shapes, nearest

_MOST_CHOICES = 4096
_POLL_SECONDS = 0.05  # How soon a waiting run notices `RunOptions.terminate`.
_SHORTAGE_SECONDS = 30  # How long after running out of memory no context is added.
_ANY_THREAD = 0
_CLOSING = object()


class Lease:
    """A slot, and who may use it."""

    def __init__(self, generation: Generation, slot: Slot) -> None:
        self.generation = generation
        self.slot = slot
        self.holder: object = None
        self.thread = _ANY_THREAD
        self.lane: int = min(set(range(len(generation.leases) + 1)) - {lease.lane for lease in generation.leases})
        self.shortages_before = generation.shortages
        self.unwanted = False
        self.choose(0)

    def choose(self, choice: int) -> None:
        """With exclusive profiles the engine has a copy of each for every lane."""
        engine = self.generation.engine
        self.choice = choice
        self.profile = choice + self.lane * len(engine.profiles) * engine.has_lanes


class Generation:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.leases: list[Lease] = []
        self.choices: dict[Shapes, int] = {}
        self.shortages = 0
        self.short_until = 0.0


class ProfileManager:
    def __init__(self, output_names: Sequence[str], capacity: int, per_thread: bool) -> None:
        self._output_names = output_names
        self._capacity = capacity
        self._threads = threading.local() if per_thread else None
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._waiting: deque[Run] = deque()
        self._current: Generation | None = None
        self._generations: list[Generation] = []  # The current one, and those that are draining.
        self.runs = 0

    @property
    def engine(self) -> Engine | None:
        generation = self._current
        return generation.engine if generation else None

    @property
    def profiles(self) -> tuple[Profile, ...]:
        engine = self.engine
        return engine.profiles if engine else ()

    @property
    def contexts(self) -> int:
        with self._lock:
            return sum(lease.slot.context is not None for each in self._generations for lease in each.leases)

    def acquire(self, shapes: Shapes, run: Run) -> Lease | None:
        """Waits its turn for a slot. None if no profile holds the shapes. If this raises, call `abandon`."""
        thread = _ANY_THREAD if self._threads is None else self._thread_id(self._threads)
        with self._lock:
            lease = None
            while generation := self._current:
                choice = generation.choices.get(shapes)
                if choice is None and (choice := _choose(generation, shapes)) is None:
                    break
                if not self._waiting or self._waiting[0] is run:
                    for lease in generation.leases:
                        if lease.holder is None and lease.thread == thread and lease.choice == choice:
                            break
                    else:
                        lease = self._next_best(generation, thread, choice)
                    if lease:
                        lease.holder = run
                        break
                if run not in self._waiting:
                    self._waiting.append(run)
                self._changed.wait(_POLL_SECONDS)
                run.check_terminate()
            if self._waiting:
                self._stop_waiting(run)
            return lease

    def release(self, lease: Lease, ran: bool = True) -> None:
        with self._lock:
            self.runs += ran
            if lease.unwanted:
                lease.holder = _CLOSING
                janitor.defer(partial(self._dispose, lease))  # Freeing can stall, and the caller has its answer.
            else:
                lease.holder = None
            if self._waiting:
                self._changed.notify_all()

    def abandon(self, run: Run) -> None:
        """Destroys the slot that a failed run holds, if any: nothing is known of its state."""
        with self._lock:
            self._stop_waiting(run)
            held = [lease for each in self._generations for lease in each.leases if lease.holder is run]
        for lease in held:
            self._dispose(lease)

    def shed(self, lease: Lease) -> bool:
        """Destroys a slot that ran out of memory. True if its run can wait for another, or for the room it left."""
        generation = lease.generation
        with self._lock:
            crowded = len(generation.leases) > 1
            retry = crowded or generation.shortages != lease.shortages_before or generation is not self._current
            if crowded:
                generation.shortages += 1
                generation.short_until = time.monotonic() + _SHORTAGE_SECONDS
        self._dispose(lease)
        generation.engine.gpu.pool.trim()
        return retry

    def publish(self, engine: Engine | None) -> None:
        """Makes `engine` the one that new runs get. The one before is freed when its last run ends."""
        generation = Generation(engine) if engine else None
        if generation and self._current:
            self._open_first(generation)
        with self._lock:
            old, self._current = self._current, generation
            if generation:
                self._generations.append(generation)
            idle = self._give_up(old.leases if old else [])
            self._changed.notify_all()
        for lease in idle:
            self._dispose(lease)
        if old:
            self._close_if_drained(old)

    def fill(self) -> None:
        """Creates contexts ahead of traffic: the whole pool, or in per-thread mode one."""
        run = Run()
        try:
            while True:
                with self._lock:
                    generation = self._current
                    if not generation or len(generation.leases) >= (1 if self._threads else self._limit(generation)):
                        return
                    lease = self._add(generation)
                    lease.holder = run
                try:
                    lease.slot.open()
                except OutOfMemory:
                    if not self.shed(lease):
                        raise
                else:
                    self.release(lease, ran=False)
        except BaseException:
            self.abandon(run)
            raise

    def _open_first(self, generation: Generation) -> None:
        """A context can take seconds to create, which no run that the old generation serves should wait for."""
        lease = self._add(generation)
        try:
            lease.slot.open()
        except BaseException as error:
            generation.leases.clear()
            lease.slot.close()
            if not isinstance(error, OutOfMemory):  # There may be room once the old generation is gone.
                generation.engine.close()
                raise

    def _next_best(self, generation: Generation, thread: int, choice: int) -> Lease | None:
        idle = [lease for lease in generation.leases if lease.holder is None]
        ours = [lease for lease in idle if thread != _ANY_THREAD and lease.thread == thread]
        spare = [lease for lease in idle if thread != _ANY_THREAD and lease.thread == _ANY_THREAD]
        if ours or spare:
            lease = (ours or spare)[0]
            lease.thread = thread
        elif len(generation.leases) < self._limit(generation):
            lease = self._add(generation)
            lease.thread = thread
        elif idle:
            lease = idle[0]
        else:
            return None
        lease.choose(choice)
        return lease

    def _limit(self, generation: Generation) -> int:
        return 1 if time.monotonic() < generation.short_until else self._capacity

    def _add(self, generation: Generation) -> Lease:
        lease = Lease(generation, Slot(generation.engine, self._output_names))
        generation.leases.append(lease)
        return lease

    def _stop_waiting(self, run: Run) -> None:
        if run in self._waiting:
            self._waiting.remove(run)
            self._changed.notify_all()

    def _give_up(self, leases: Sequence[Lease]) -> list[Lease]:
        """Marks slots to be destroyed, and returns the idle ones, which the caller must dispose of."""
        idle = [lease for lease in leases if lease.holder is None]
        for lease in leases:
            lease.unwanted = True
        for lease in idle:
            lease.holder = _CLOSING
        return idle

    def _dispose(self, lease: Lease) -> None:
        generation = lease.generation
        with generation.engine.gpu.cuda.current_to_free():
            lease.slot.close()
        with self._lock:
            generation.leases.remove(lease)
            self._changed.notify_all()
        self._close_if_drained(generation)

    def _close_if_drained(self, generation: Generation) -> None:
        with self._lock:
            if generation is self._current or generation.leases or generation not in self._generations:
                return
            self._generations.remove(generation)
        with generation.engine.gpu.cuda.current_to_free():
            generation.engine.close()

    def _thread_id(self, threads: threading.local) -> int:
        try:
            mark: _ThreadMark = threads.mark
        except AttributeError:
            mark = threads.mark = _ThreadMark(self)
        return mark.id

    def reclaim(self, thread: int) -> None:
        with self._lock:
            idle = self._give_up([one for each in self._generations for one in each.leases if one.thread == thread])
        for lease in idle:
            self._dispose(lease)


class _ThreadMark:
    """Lives in a thread's local storage, and so dies with the thread."""

    _ids = itertools.count(_ANY_THREAD + 1)

    def __init__(self, manager: ProfileManager) -> None:
        self.id = next(self._ids)
        self._manager = weakref.ref(manager)
        self._pid = os.getpid()

    def __del__(self) -> None:
        if (manager := self._manager()) and self._pid == os.getpid():
            janitor.defer(partial(manager.reclaim, self.id))


def _choose(generation: Generation, shapes: Shapes) -> int | None:
    choice = nearest(generation.engine.profiles, shapes)
    if choice is not None:
        if len(generation.choices) >= _MOST_CHOICES:
            generation.choices.clear()
        generation.choices[shapes] = choice
    return choice
