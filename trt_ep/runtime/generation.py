"""The profile manager's books: one engine, its slots, and who holds each. All under the manager's lock."""

from __future__ import annotations

import time
from collections.abc import Sequence

from trt_ep.runtime.engine import Engine
from trt_ep.runtime.slot import Slot
from trt_ep.spec.profiles import Shapes, nearest

ANY_THREAD = 0
CLOSING = object()  # The holder of a slot that is being destroyed.

_MOST_CHOICES = 4096
_SHORTAGE_SECONDS = 30  # How long after running out of memory no context is added.


class Lease:
    """A slot, and who may use it."""

    def __init__(self, generation: Generation, slot: Slot) -> None:
        self.generation = generation
        self.slot = slot
        self.holder: object = None
        self.thread = ANY_THREAD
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
    def __init__(self, engine: Engine, output_names: Sequence[str], capacity: int) -> None:
        self.engine = engine
        self.leases: list[Lease] = []
        self.choices: dict[Shapes, int] = {}
        self.shortages = 0
        self.short_until = 0.0
        self.freed = False
        self._output_names = output_names
        self._capacity = capacity

    @property
    def has_room(self) -> bool:
        return len(self.leases) < (1 if time.monotonic() < self.short_until else self._capacity)

    def note_shortage(self) -> None:
        self.shortages += 1
        self.short_until = time.monotonic() + _SHORTAGE_SECONDS

    def choose(self, shapes: Shapes) -> int | None:
        choice = nearest(self.engine.profiles, shapes)
        if choice is not None:
            if len(self.choices) >= _MOST_CHOICES:
                self.choices.clear()
            self.choices[shapes] = choice
        return choice

    def add(self) -> Lease:
        """Its context is created later, by its holder."""
        lease = Lease(self, Slot(self.engine, self._output_names))
        self.leases.append(lease)
        return lease

    def next_best(self, thread: int, choice: int) -> Lease | None:
        """For when no idle slot is both this thread's and on the right profile."""
        idle = [lease for lease in self.leases if lease.holder is None]
        ours = [lease for lease in idle if thread != ANY_THREAD and lease.thread == thread]
        spare = [lease for lease in idle if thread != ANY_THREAD and lease.thread == ANY_THREAD]
        if ours or spare or self.has_room:
            lease = (ours or spare or [self.add()])[0]
            lease.thread = thread
        elif idle:
            lease = idle[0]
        else:
            return None
        lease.choose(choice)
        return lease


def give_up(leases: Sequence[Lease]) -> list[Lease]:
    """Marks slots to be destroyed, and returns the idle ones, which the caller must dispose of."""
    idle = [lease for lease in leases if lease.holder is None]
    for lease in leases:
        lease.unwanted = True
    for lease in idle:
        lease.holder = CLOSING
    return idle
