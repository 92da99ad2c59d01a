"""The profile manager: owns an engine's generations, and leases their slots.

A lease is the engine's lock. It lasts from binding until the stream is synchronized, and the
shared mode is simply a pool of one. `_lock` guards only the bookkeeping: no vendor call is made under it.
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
from trt_ep.gpu.tensors import DeviceResources
from trt_ep.host import finalizers
from trt_ep.runtime.engine import ContextRefused, Engine
from trt_ep.runtime.generation import RELEASED, Generation, give_up
from trt_ep.runtime.io_layout import ShapeEntry
from trt_ep.runtime.run import Run
from trt_ep.runtime.slot import ANY_THREAD, Slot
from trt_ep.spec.options import Variant

_POLL_SECONDS = 0.05  # How soon a waiting run notices `RunOptions.terminate`.


class ProfileManager:
    """One for each engine."""

    def __init__(self, gpu: DeviceResources, capacity: int, per_thread: bool, variant: Variant | None) -> None:
        self.variant = variant  # Of the model. With none, its engine cannot be loaded again.
        self._gpu = gpu
        self._capacity = capacity
        self._threads = threading.local() if per_thread else None
        self._lock = threading.RLock()
        self._waiting: dict[Run, SimpleQueue[None]] = {}  # In order of arrival.
        self._current: Generation | None = None
        self._generations: list[Generation] = []  # The current one, and those that are draining.
        self.runs = 0
        gpu.managers.append(self)

    @property
    def engine(self) -> Engine | None:
        """The one that new runs get, if any is loaded."""
        generation = self._current
        return generation.engine if generation else None

    @property
    def contexts(self) -> int:
        """How many exist now, those of draining engines included."""
        with self._lock:
            return sum(len(slot.contexts) for slot in self._slots())

    def acquire(self, usage: ShapeEntry, run: Run) -> Slot | None:
        """Waits its turn for a slot. None if no profile holds the shapes. If this raises, call `abandon`."""
        thread = ANY_THREAD if self._threads is None else self._thread_id(self._threads)
        while True:
            with self._lock:
                generation, slot = self._current, None
                if generation and usage.generation is not generation:
                    usage.choice = usage.view.choose(generation.engine.profiles, generation.engine.ties, usage.shapes)
                    usage.generation = generation
                if not generation or usage.choice is None:
                    self._stop_waiting(run)
                    return None
                if not self._waiting or next(iter(self._waiting)) is run:
                    for slot in generation.slots:
                        if slot.holder is None and slot.thread == thread:
                            break
                    else:
                        slot = generation.next_best(thread)
                if slot:
                    slot.holder, slot.choice = run, usage.choice
                    if self._waiting:
                        self._stop_waiting(run)
                    return slot
                bell = self._waiting.setdefault(run, SimpleQueue())
            with suppress(Empty):  # Not a Condition, which a Ctrl-C can leave with its lock in the wrong state.
                bell.get(timeout=_POLL_SECONDS)
            run.check_terminate()

    def release(self, slot: Slot, ran: bool = True) -> None:
        """Ends a lease. `ran` says whether it counts as a run."""
        with self._lock:
            self.runs += ran
            if slot.unwanted:
                finalizers.defer(
                    partial(self._dispose_idle, [slot])
                )  # Freeing can stall, and the caller has its answer.
            slot.holder, slot.is_under_review = RELEASED if slot.unwanted else None, False
            if self._waiting:
                self._wake_first()

    def abandon(self, run: Run) -> None:
        """Destroys the slot that a failed run holds, if any: nothing is known of its state."""
        with self._lock:
            self._stop_waiting(run)
            held = [slot for slot in self._slots() if slot.holder is run]
        for slot in held:
            self._dispose(slot)

    def shed(self, slot: Slot) -> bool:
        """Destroys a slot that ran out of memory. True if its run can wait for another, or room has been made."""
        generation, peers = slot.generation, list(self._gpu.managers)
        had_others = any(choice != slot.choice for choice in slot.contexts)
        with self._lock:
            if crowded := len(generation.slots) > 1:
                generation.note_shortage()
        self._dispose(slot)
        self._gpu.pool.trim()
        self._gpu.cuda.async_pool.trim()
        if crowded or had_others or generation.shortages != slot.shortages_before or generation is not self._current:
            return True
        if sum(peer._make_room() for peer in peers) or self.evict_rivals():
            return True
        for peer in peers:  # The run is too large by itself, so other runs need not be held back.
            if peer._current:
                peer._current.short_until = 0
        return False

    def _make_room(self) -> bool:
        """Frees every slot but one, and every old generation, as their runs end. False if there were none."""
        with self._lock:
            kept = self._current.slots[:1] if self._current else []
            surplus = [slot for slot in self._slots() if slot not in kept]
            if self._current and surplus:
                self._current.note_shortage()
            idle, old = give_up(surplus), [each for each in self._generations if each is not self._current]
        for slot in idle:
            self._dispose(slot)
        while any(slot in slot.generation.slots for slot in surplus) or not all(each.freed for each in old):
            self._dispose_idle(surplus)  # The clean-up thread may be waiting for this one.
            time.sleep(0.001)
        return bool(surplus or old)

    def publish(self, engine: Engine | None) -> None:
        """Makes `engine` the one that new runs get. The one before is freed when its last run ends."""
        generation = Generation(engine, self._capacity) if engine else None
        if generation and self._current:
            self._open_first(generation)
        with self._lock:
            old, self._current = self._current, generation
            if generation:
                self._generations.append(generation)
            idle = give_up(old.slots if old else [])
            self._wake_first()
        for slot in idle:
            self._dispose(slot)
        if old:
            self._close_if_drained(old)

    def drain(self) -> None:
        """Frees the engine, and returns once the runs that use it have ended."""
        self.publish(None)
        self._make_room()
        self._gpu.pool.trim()

    def evict_rivals(self) -> bool:
        """Frees the engines of the session's other variants, which repeat the weights. False if there were none."""
        with self._gpu.loading:
            rivals = self.rivals()
            for rival in rivals:
                rival.drain()
        return bool(rivals)

    def rivals(self) -> list[ProfileManager]:
        """Those that `evict_rivals` would drain."""
        return [peer for peer in list(self._gpu.managers) if peer.engine and peer.variant not in (None, self.variant)]

    def for_each_slot(self, action: Callable[[Slot], None], fill: bool = False) -> None:
        """Leases each idle slot in turn. `fill` also adds slots: the whole pool, or in per-thread mode one."""
        run, done = Run(), set()
        try:
            while True:
                with self._lock:
                    if not (generation := self._current):
                        return None
                    slot = next((s for s in generation.slots if s.holder is None and s not in done), None)
                    if not slot and fill and generation.has_room and not (self._threads and generation.slots):
                        slot = generation.add()
                    if not slot:
                        return None
                    slot.holder, slot.is_under_review = run, not fill
                done.add(slot)
                try:
                    action(slot)
                except OutOfMemory as error:
                    traceback.clear_frames(error.__traceback__)
                    if len(generation.slots) == 1 and slot.contexts:  # Runs can take turns with what memory there is.
                        return self.abandon(run)
                    if not self.shed(slot):
                        raise
                except ContextRefused:  # The first run reports it, and the fallback answers.
                    return self.abandon(run)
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

    def _resume(self, run: Run) -> None:
        with self._lock:
            for generation in self._generations:
                if generation.paused_by is run:
                    generation.paused_by = None
            held = [slot for slot in self._slots() if slot.holder is run]
            self._wake_first()
        for slot in held:
            self.release(slot, ran=False)

    def _open_first(self, generation: Generation) -> None:
        """A context can take seconds to create, which no run that the old generation serves should wait for."""
        slot = generation.add()
        try:
            for choice in range(len(generation.engine.profiles)):
                slot.choice = choice
                slot.open()
        except BaseException as error:
            generation.slots.clear()
            slot.close()
            if not isinstance(error, OutOfMemory):  # There may be room once the old generation is gone.
                generation.engine.close()
                raise

    def _stop_waiting(self, run: Run) -> None:
        if self._waiting.pop(run, None):
            self._wake_first()

    def _wake_first(self) -> None:
        if self._waiting:
            next(iter(self._waiting.values())).put(None)

    def _slots(self) -> list[Slot]:
        return [slot for generation in self._generations for slot in generation.slots]

    def _dispose(self, slot: Slot) -> None:
        generation = slot.generation
        with self._gpu.cuda.current_to_free():
            slot.close()
        with self._lock:
            if slot in generation.slots:  # After a Ctrl-C, two may come to dispose of it.
                generation.slots.remove(slot)
            self._wake_first()
        self._close_if_drained(generation)

    def _dispose_idle(self, slots: list[Slot]) -> None:
        """Those that a run holds go when it releases them."""
        with self._lock:
            idle = give_up(slots)
        for slot in idle:
            self._dispose(slot)

    def _close_if_drained(self, generation: Generation) -> None:
        with self._lock:
            if generation is self._current or generation.slots or generation not in self._generations:
                return
            self._generations.remove(generation)
        try:
            with self._gpu.cuda.current_to_free():
                generation.engine.close()
        finally:
            generation.freed = True

    def _thread_id(self, threads: threading.local) -> int:
        try:
            mark: _ThreadMark = threads.mark
        except AttributeError:
            mark = threads.mark = _ThreadMark(self)
        return mark.id

    def reclaim(self, thread: int) -> None:
        """Destroys the slots of a thread that has ended."""
        with self._lock:
            idle = give_up([slot for slot in self._slots() if slot.thread == thread])
        for slot in idle:
            self._dispose(slot)


class _ThreadMark:
    """Lives in a thread's local storage, and so dies with the thread."""

    _ids = itertools.count(ANY_THREAD + 1)

    def __init__(self, manager: ProfileManager) -> None:
        self.id = next(self._ids)
        self._manager = weakref.ref(manager)
        self._pid = os.getpid()

    def __del__(self) -> None:
        if (manager := self._manager()) and self._pid == os.getpid():
            finalizers.defer(partial(manager.reclaim, self.id))
