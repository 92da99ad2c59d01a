"""What an emulated engine shares with its contexts."""

from __future__ import annotations

import weakref
from types import ModuleType

from trt_ep.emulator.computation import Computation
from trt_ep.emulator.machine import Machine
from trt_ep.gpu.device import PlanInfo

_STREAMED_AT_ONCE = 16  # One part in this many of the streamed weights needs scratch memory, as a large layer would.


class LoadedPlan:
    """A plan on a device: its tensors, its computation and its weights' memory.

    It lives until the engine and all its contexts are gone, as a real context keeps its engine alive.
    """

    def __init__(self, machine: Machine, trt: ModuleType, plan_info: PlanInfo, size: int, streamable: int) -> None:
        """`size` counts the bytes that are always on the device, and `streamable` those that need not be."""
        self.machine = machine
        self.trt = trt
        self.plan_info = plan_info
        self.device = machine.device
        self.computation = Computation(plan_info, machine)
        network = plan_info.network
        self.ports = {port.name: port for port in (*network.inputs, *network.outputs)}
        self.aliases = {network.outputs[result].name: network.inputs[source].name for result, source in network.aliases}
        self.profile_count = len(plan_info.profiles) if network.is_dynamic else 1
        self.streamable = streamable
        self.budget = streamable  # This many of the streamable bytes are to stay on the device.
        self.context_profiles: dict[int, int | None] = {}  # Each living context has here its profile, by its id.
        self.configs: weakref.WeakSet[object] = weakref.WeakSet()
        self._size = size
        machine.memory.held[id(self)] = (self.device, size)

    def __del__(self) -> None:
        self.machine.memory.held.pop(id(self), None)
        if self.configs:
            self.machine.violations.append("an engine was destroyed before its runtime config")

    @property
    def streaming_scratch_size(self) -> int:
        """The scratch memory that each run needs for streamed weights."""
        return -(-(self.streamable - self.budget) // _STREAMED_AT_ONCE)

    def upload_weights(self, resident: int) -> bool:
        """Puts this many of the streamable bytes on the device. Returns False if there is no room."""
        memory = self.machine.memory
        with self.machine.lock:
            _, held = memory.held[id(self)]
            if memory.free_on(self.device) < self._size + resident - held:
                return False
            memory.held[id(self)] = (self.device, self._size + resident)
            return True
