"""What the engines of one session share, so that they can make room for each other when the GPU's memory is short."""

from __future__ import annotations

import threading
import time
from typing import Protocol

from trt_ep.gpu import async_pool
from trt_ep.gpu.device import Device
from trt_ep.gpu.tensors import DeviceResources
from trt_ep.runtime.cuda_graph import capture_lock
from trt_ep.runtime.engine import Engine
from trt_ep.runtime.run import Run
from trt_ep.spec.options import Variant

_SHORTAGE_SECONDS = 30


class Shortage:
    """Says whether memory is short, which it is for a while after a run has found too little.

    Meanwhile no engine gets a second slot, and large tensors are on the GPU only while their run holds a slot.
    """

    def __init__(self) -> None:
        self._until = 0.0

    @property
    def is_active(self) -> bool:
        """Whether memory is short now."""
        return time.monotonic() < self._until

    def begin(self) -> None:
        """Records that a run has lacked memory which other runs held."""
        self._until = time.monotonic() + _SHORTAGE_SECONDS

    def end(self) -> None:
        """Records that the run was too large by itself, so that holding back the others does not help."""
        self._until = 0.0


class Evictable(Protocol):
    """The holder of one partition's engine, which can be asked for its memory. ProfileManager is one."""

    variant: Variant | None

    @property
    def engine(self) -> Engine | None:
        """The engine that new runs get, if one is loaded."""

    def free_surplus(self) -> bool:
        """Frees all but the present engine and one slot. Returns False if there was nothing else."""

    def drain(self) -> None:
        """Frees the engine too."""


class SessionResources(DeviceResources):
    """A session's memory pools and streams, with the engines and runs that compete for the memory."""

    def __init__(self, device: Device, user_stream: int | None) -> None:
        super().__init__(device, user_stream, capture_lock)
        self.shortage = Shortage()
        # This is held to load or evict an engine, so that no engine takes the room that was made for another.
        self.loading = threading.RLock()
        self.evictables: list[Evictable] = []
        self.transferring: set[Run] = set()  # These runs have large tensors on the GPU while they hold no slot.

    def free_idle_memory(self) -> None:
        """Frees what the session's pool and CUDA's own keep for later runs."""
        self.pool.trim()
        async_pool.trim(self.cuda)

    def make_room(self, variant: Variant | None) -> bool:
        """Frees every engine's surplus, or if there is none the engines of other variants. Returns whether it did."""
        freed = [each.free_surplus() for each in list(self.evictables)]
        return any(freed) or self.evict_other_variants(variant)

    def other_variants(self, variant: Variant | None) -> list[Evictable]:
        """Returns the holders of loaded engines of the model's other variants, which repeat the same weights."""
        return [each for each in list(self.evictables) if each.engine and each.variant not in (None, variant)]

    def evict_other_variants(self, variant: Variant | None) -> bool:
        """Frees the engines of the model's other variants. Returns False if there were none."""
        with self.loading:
            others = self.other_variants(variant)
            for each in others:
                each.drain()
        return bool(others)

    def wait_for_transfers(self, run: Run) -> None:
        """Waits until other runs' large tensors have left the GPU, and frees their memory.

        `run` has lacked memory, and must have dropped its own uploads.
        """
        self.shortage.begin()
        self.transferring.discard(run)
        others = self.transferring.copy()
        while not others.isdisjoint(self.transferring):
            run.check_terminate()
            time.sleep(0.001)
        with self.loading:  # Another run that has waited may have taken the idle blocks, and not yet freed them.
            self.pool.trim()
