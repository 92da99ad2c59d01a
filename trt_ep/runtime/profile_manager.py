"""The profile manager owns the loaded engines of one partition, and leases their slots to runs.

A lease is the engine's lock. It lasts from binding until the stream is synchronized, and the shared mode is simply a
pool of one slot. `_lock` guards only the bookkeeping, and no vendor call is made under it.
"""

from __future__ import annotations

import itertools
import os
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

from trt_ep.errors import OutOfMemory
from trt_ep.host import finalizers
from trt_ep.runtime.engine import ContextRefused, Engine
from trt_ep.runtime.generation import RELEASED, Generation, mark_unwanted
from trt_ep.runtime.io_layout import ShapeEntry
from trt_ep.runtime.resources import Evictable, SessionResources
from trt_ep.runtime.run import Run
from trt_ep.runtime.slot import ANY_THREAD, Slot
from trt_ep.spec.options import Variant

_POLL_SECONDS = 0.05  # A waiting run notices `RunOptions.terminate` within this time.


class ProfileManager:
    """Holds the engine that new runs get, and each earlier one until its last run has ended."""

    def __init__(self, gpu: SessionResources, capacity: int, per_thread: bool, variant: Variant | None) -> None:
        """`variant` is the model's. If it is None, the engine cannot be loaded again and so is never evicted."""
        self.variant = variant
        self.runs = 0
        self._gpu = gpu
        self._capacity = capacity
        self._thread_local = threading.local() if per_thread else None
        self._lock = threading.RLock()
        self._waiting: dict[Run, SimpleQueue[None]] = {}  # Runs are in order of arrival, each with its wake-up queue.
        self._current: Generation | None = None
        self._generations: list[Generation] = []  # These are the current one and those that are draining.
        gpu.evictables.append(self)

    @property
    def engine(self) -> Engine | None:
        """The engine that new runs get, if one is loaded."""
        generation = self._current
        return generation.engine if generation else None

    @property
    def contexts(self) -> int:
        """How many contexts exist now, including those of draining engines."""
        return sum(len(slot.contexts) for slot in self._slots())

    # Leases

    def acquire(self, entry: ShapeEntry, run: Run) -> Slot | None:
        """Waits for a slot, in order of arrival, and leases it to the run.

        Returns None if no engine is loaded or no profile holds the shapes. If this raises, call `abandon`.
        """
        thread = ANY_THREAD if self._thread_local is None else self._thread_id(self._thread_local)
        while True:
            with self._lock:
                generation = self._current
                if generation and entry.engine is not generation.engine:
                    engine = generation.engine
                    entry.profile = entry.layout.choose_profile(engine.profiles, engine.ties, entry.shapes)
                    entry.engine = engine
                if not generation or entry.profile is None:
                    self._stop_waiting(run)
                    return None
                slot = None
                if not self._waiting or next(iter(self._waiting)) is run:
                    for slot in generation.slots:
                        if slot.holder is None and slot.thread == thread:
                            break
                    else:
                        slot = generation.find_other_slot(thread)
                if slot:
                    slot.holder = run
                    slot.profile = entry.profile
                    if self._waiting:
                        self._stop_waiting(run)
                    return slot
                wake_ups = self._waiting.setdefault(run, SimpleQueue())
            with suppress(Empty):
                wake_ups.get(timeout=_POLL_SECONDS)
            run.check_terminate()

    def release(self, slot: Slot, ran: bool = True) -> None:
        """Ends a lease. `ran` says whether it counts as a run."""
        with self._lock:
            self.runs += ran
            slot.is_being_trimmed = False
            if slot.is_unwanted:
                # Freeing memory can stall, and the caller should not wait for that once it has its answer.
                finalizers.defer(partial(self._discard, [slot]))
                slot.holder = RELEASED
            else:
                slot.holder = None
            if self._waiting:
                self._wake_first()

    def abandon(self, run: Run) -> None:
        """Ends a failed run's wait, and destroys any slot that it holds, since that slot's state is unknown."""
        with self._lock:
            self._stop_waiting(run)
            held = [slot for slot in self._slots() if slot.holder is run]
        for slot in held:
            self._destroy(slot)

    def for_each_slot(self, action: Callable[[Slot], None], fill: bool = False) -> None:
        """Leases each idle slot in turn, and calls `action` with it.

        `fill` also adds slots, up to the pool's capacity. In per-thread mode it adds only the first.
        """
        run = Run()
        visited: set[Slot] = set()
        try:
            while slot := self._lease_unvisited(run, visited, fill):
                visited.add(slot)
                try:
                    action(slot)
                except OutOfMemory as error:
                    traceback.clear_frames(error.__traceback__)
                    if slot.contexts and self._slots() == [slot]:
                        # Not every profile's context fits at once, but runs can still use them in turn.
                        self.abandon(run)
                        return
                    if not self.evict_slot(slot):
                        self._gpu.shortage.end()
                        raise
                except ContextRefused:  # The first run will meet this error too, and the fallback then answers it.
                    self.abandon(run)
                    return
                else:
                    self.release(slot, ran=False)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)
            self.abandon(run)
            raise

    def save_kernels(self) -> bool:
        """Keeps the kernels that TensorRT-RTX has compiled. Returns False, and does nothing, if a run is under way.

        TensorRT-RTX before 1.8 does not allow its kernel cache to be read beside a running context, so this holds
        every slot meanwhile.
        """
        run = Run()
        try:
            with self._lock:
                generation = self._current
                if generation is None or any(slot.holder is not None for slot in generation.slots):
                    return False
                generation.paused_by = run
                slots = list(generation.slots)
                for slot in slots:
                    slot.holder = run
            for slot in slots:
                slot.finish()
            kernels = generation.engine.serialize_kernels()
        finally:
            self._resume(run)
        if kernels:
            generation.engine.save_kernels(kernels)
        return True

    # Loading and freeing

    def publish(self, engine: Engine | None) -> None:
        """Makes `engine` the one that new runs get. The one before is freed when its last run ends."""
        generation = Generation(engine, self._capacity, self._gpu.shortage) if engine else None
        if generation and self._current:
            _open_first_slot(generation)
        with self._lock:
            old = self._current
            self._current = generation
            if generation:
                self._generations.append(generation)
            idle = mark_unwanted(old.slots) if old else []
            self._wake_first()
        for slot in idle:
            self._destroy(slot)
        if old:
            self._free_if_drained(old)

    def drain(self) -> None:
        """Frees the engine, and returns once the runs that use it have ended."""
        self.publish(None)
        self.free_surplus()
        self._gpu.pool.trim()

    def close(self) -> None:
        """Frees the engine for good. No run may be under way."""
        self.publish(None)
        self._gpu.evictables.remove(self)

    def evict_slot(self, slot: Slot) -> bool:
        """Destroys a leased slot that ran out of memory, and frees more if that cannot be enough.

        Returns whether the run may find more room at another try.
        """
        had_other_contexts = any(profile != slot.profile for profile in slot.contexts)
        if slot.has_had_siblings:
            self._gpu.shortage.begin()
        self._destroy(slot)
        self._gpu.free_idle_memory()
        if slot.has_had_siblings or had_other_contexts or slot.engine is not self.engine:
            return True
        return self._gpu.make_room(self.variant)

    def free_surplus(self) -> bool:
        """Frees every slot but one, and every earlier engine, as their runs end. Returns False if there were none."""
        with self._lock:
            kept = self._current.slots[:1] if self._current else []
            surplus = [slot for slot in self._slots() if slot not in kept]
            if self._current and surplus:
                self._gpu.shortage.begin()
            idle = mark_unwanted(surplus)
            earlier = [each for each in self._generations if each is not self._current]
        for slot in idle:
            self._destroy(slot)
        while set(surplus).intersection(self._slots()) or not all(each.is_freed for each in earlier):
            # Released slots are not left to the finalizer queue, because its thread may be waiting for this one.
            self._discard(surplus)
            time.sleep(0.001)
        return bool(surplus or earlier)

    def other_variants(self) -> list[Evictable]:
        """Returns the holders of loaded engines of the model's other variants, which repeat the same weights."""
        return self._gpu.other_variants(self.variant)

    def evict_other_variants(self) -> bool:
        """Frees the engines of the model's other variants. Returns False if there were none."""
        return self._gpu.evict_other_variants(self.variant)

    def _lease_unvisited(self, run: Run, visited: set[Slot], fill: bool) -> Slot | None:
        with self._lock:
            generation = self._current
            if not generation:
                return None
            slot = next((each for each in generation.slots if each.holder is None and each not in visited), None)
            may_add = fill and generation.has_room and not (self._thread_local and generation.slots)
            if not slot and may_add:
                slot = generation.add_slot()
            if slot:
                slot.holder = run
                slot.is_being_trimmed = not fill
            return slot

    def _resume(self, run: Run) -> None:
        with self._lock:
            for generation in self._generations:
                if generation.paused_by is run:
                    generation.paused_by = None
            held = [slot for slot in self._slots() if slot.holder is run]
            self._wake_first()
        for slot in held:
            self.release(slot, ran=False)

    def _stop_waiting(self, run: Run) -> None:
        if self._waiting.pop(run, None):
            self._wake_first()

    def _wake_first(self) -> None:
        if self._waiting:
            next(iter(self._waiting.values())).put(None)

    def _slots(self) -> list[Slot]:
        with self._lock:
            return [slot for generation in self._generations for slot in generation.slots]

    def _discard(self, slots: list[Slot]) -> None:
        """Destroys the idle ones among these slots. Each of the others is destroyed when its run releases it."""
        with self._lock:
            idle = mark_unwanted(slots)
        for slot in idle:
            self._destroy(slot)

    def _destroy(self, slot: Slot) -> None:
        with self._gpu.cuda.current_to_free():
            slot.close()
        with self._lock:
            generation = next(each for each in self._generations if each.engine is slot.engine)
            generation.slots.remove(slot)
            self._wake_first()
        self._free_if_drained(generation)

    def _free_if_drained(self, generation: Generation) -> None:
        with self._lock:
            if generation is self._current or generation.slots or generation not in self._generations:
                return
            self._generations.remove(generation)
        try:
            with self._gpu.cuda.current_to_free():
                generation.engine.close()
        finally:
            generation.is_freed = True

    def _thread_id(self, thread_local: threading.local) -> int:
        try:
            token: _ThreadToken = thread_local.token
        except AttributeError:
            token = _ThreadToken(on_thread_end=weakref.WeakMethod(self._discard_slots_of))
            thread_local.token = token
        return token.id

    def _discard_slots_of(self, thread: int) -> None:
        self._discard([slot for slot in self._slots() if slot.thread == thread])


def _open_first_slot(generation: Generation) -> None:
    """Creates a new engine's contexts before it is published, since that can take seconds and runs should not wait."""
    slot = generation.add_slot()
    try:
        for profile in range(len(generation.engine.profiles)):
            slot.profile = profile
            slot.open()
    except BaseException as error:
        generation.slots.clear()
        slot.close()
        if not isinstance(error, OutOfMemory):  # There may be room once the old generation is gone.
            generation.engine.close()
            raise


class _ThreadToken:
    """Gives a thread an id that is never reused. It is kept in thread-local storage, and so dies with the thread."""

    _ids = itertools.count(ANY_THREAD + 1)

    def __init__(self, on_thread_end: weakref.WeakMethod[Callable[[int], None]]) -> None:
        self.id = next(self._ids)
        self._on_thread_end = on_thread_end
        self._pid = os.getpid()

    def __del__(self) -> None:
        callback = self._on_thread_end()
        if callback and self._pid == os.getpid():  # A fork ends the other threads, but its child may free nothing.
            finalizers.defer(partial(callback, self.id))
