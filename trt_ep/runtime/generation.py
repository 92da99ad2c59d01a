"""One loaded engine, its slots, and who holds each. The profile manager's lock guards all of it."""

from __future__ import annotations

from collections.abc import Sequence

from trt_ep.runtime.engine import Engine
from trt_ep.runtime.resources import Shortage
from trt_ep.runtime.run import Run
from trt_ep.runtime.slot import ANY_THREAD, Slot

CLOSING = object()
"""The holder of a slot that is being destroyed."""

RELEASED = object()
"""The holder of an unwanted slot whose last run has ended, until some thread comes to destroy it."""


class Generation:
    """An engine with the slots that run it. A rebuild makes a new generation, and never changes an old one's engine."""

    def __init__(self, engine: Engine, capacity: int, shortage: Shortage) -> None:
        self.engine = engine
        self.slots: list[Slot] = []
        self.is_freed = False
        self.paused_by: Run | None = None  # This run holds all the slots, and no slot may be added meanwhile.
        self._capacity = capacity
        self._shortage = shortage

    @property
    def has_room(self) -> bool:
        """Whether another slot may be added."""
        capacity = 1 if self._shortage.is_active else self._capacity
        return self.paused_by is None and len(self.slots) < capacity

    def add_slot(self) -> Slot:
        """Adds a slot and returns it. Its holder creates its contexts later, outside the lock."""
        used_lanes = {slot.lane for slot in self.slots}
        added = Slot(self.engine, lane=min(set(range(len(self.slots) + 1)) - used_lanes))
        self.slots.append(added)
        if len(self.slots) > 1:
            for slot in self.slots:
                slot.has_had_siblings = True
        return added

    def find_other_slot(self, thread: int) -> Slot | None:
        """Returns a slot for a thread that has no idle one of its own, or None if the thread must wait."""
        if any(slot.is_being_trimmed and slot.thread == thread for slot in self.slots):
            return None  # The thread waits for its own slot, because trimming it is faster than creating a context.
        idle = [slot for slot in self.slots if slot.holder is None]
        unassigned = [slot for slot in idle if slot.thread == ANY_THREAD]
        if unassigned:
            slot = unassigned[0]
        elif self.has_room:
            slot = self.add_slot()
        else:  # The thread borrows another thread's slot, if one is idle.
            return idle[0] if idle else None
        slot.thread = thread
        return slot


def mark_unwanted(slots: Sequence[Slot]) -> list[Slot]:
    """Marks slots to be destroyed when their runs end. Returns the idle ones, which the caller must destroy."""
    idle = [slot for slot in slots if slot.holder is None or slot.holder is RELEASED]
    for slot in slots:
        slot.is_unwanted = True
    for slot in idle:
        slot.holder = CLOSING
    return idle
