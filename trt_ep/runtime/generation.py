"""The profile manager's books: one engine, its slots, and who holds each. All under the manager's lock."""

from __future__ import annotations

import time
from collections.abc import Sequence

from trt_ep.runtime.engine import Engine
from trt_ep.runtime.slot import ANY_THREAD, Slot

CLOSING = object()
"""The holder of a slot that is being destroyed."""

RELEASED = object()
"""The holder of an unwanted slot whose last run has ended, until someone comes to destroy it."""

SHORTAGE_SECONDS = 30
"""How long after running out of memory no context is added, and no input is uploaded ahead."""


class Generation:
    """An engine that never changes, with the slots that run it."""

    def __init__(self, engine: Engine, capacity: int) -> None:
        self.engine = engine
        self.slots: list[Slot] = []
        self.shortages = 0
        self.short_until = 0.0
        self.freed = False
        self.paused_by: object = None  # Whoever holds all the slots, and needs that none is added.
        self._capacity = capacity

    @property
    def has_room(self) -> bool:
        """Whether another slot may be added."""
        return self.paused_by is None and len(self.slots) < (
            1 if time.monotonic() < self.short_until else self._capacity
        )

    def note_shortage(self) -> None:
        """Holds the pool at one slot for a while."""
        self.shortages += 1
        self.short_until = time.monotonic() + SHORTAGE_SECONDS

    def add(self) -> Slot:
        """A new slot, whose context is created later, by its holder."""
        lane = min(set(range(len(self.slots) + 1)) - {slot.lane for slot in self.slots})
        self.slots.append(Slot(self, lane))
        return self.slots[-1]

    def next_best(self, thread: int) -> Slot | None:
        """For when no idle slot is this thread's."""
        if any(slot.is_under_review and slot.thread == thread for slot in self.slots):
            return None  # That is over sooner than a context is made.
        idle = [slot for slot in self.slots if slot.holder is None]
        spare = [slot for slot in idle if thread != ANY_THREAD and slot.thread == ANY_THREAD]
        if spare or self.has_room:
            slot = (spare or [self.add()])[0]
            slot.thread = thread
        elif idle:
            slot = idle[0]
        else:
            return None
        return slot


def give_up(slots: Sequence[Slot]) -> list[Slot]:
    """Marks slots to be destroyed, and returns the idle ones, which the caller must dispose of."""
    idle = [slot for slot in slots if slot.holder is None or slot.holder is RELEASED]
    for slot in slots:
        slot.unwanted = True
    for slot in idle:
        slot.holder = CLOSING
    return idle
