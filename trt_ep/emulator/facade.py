"""The Emulator that programs use, and the device through which a session reaches it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from trt_ep.emulator.cudart import CudaRuntime
from trt_ep.emulator.driver import CudaDriver
from trt_ep.emulator.engine import Runtime
from trt_ep.emulator.machine import VENDOR_FUNCTIONS, Machine
from trt_ep.errors import OptionError, suggest
from trt_ep.gpu.device import PlanInfo, identify, rtx_edition
from trt_ep.gpu.edition import Edition
from trt_ep.gpu.vendor_types import ICudaEngine
from trt_ep.graph.io.model_file import ModelFile
from trt_ep.host import finalizers
from trt_ep.spec.digest import Bytes

if TYPE_CHECKING:
    from trt_ep.emulator.foreign_plans import SourceTensors


class Emulator:
    """An emulated machine with one or more GPUs, to pass as a session's `device`.

    Args:
        engine_latency: Seconds that each enqueue takes on its stream.
        devices: How many GPUs there are. The provider option `device_id` picks one.
        exclusive_profiles: Refuse two contexts on one profile, as TensorRT did before version 10.
        memory_bytes: The size of each GPU. Engines, contexts and device allocations count, and pinned memory does not.
        source: The model that a compiled file came from, without which the emulator cannot compute that file.
    """

    def __init__(
        self,
        engine_latency: float = 0.0,
        devices: int = 1,
        exclusive_profiles: bool = False,
        memory_bytes: int | None = None,
        source: Any = None,
    ) -> None:
        if not all(0 <= number < math.inf for number in (engine_latency, devices - 1, memory_bytes or 0)):
            raise OptionError("An Emulator needs finite numbers: engine_latency >= 0, devices >= 1, memory_bytes >= 0")
        self._source = None if source is None else ModelFile(source)
        self._settings = (engine_latency, devices, exclusive_profiles, memory_bytes)
        self._machine = Machine(engine_latency, devices, exclusive_profiles)
        if memory_bytes is not None:
            self._machine.memory.limit = int(memory_bytes)
        self.cudart = CudaRuntime(self._machine)
        """Stands in for `cuda.bindings.runtime`."""
        self.violations: list[str] = self._machine.violations
        """Each use of the API whose result on a GPU would be undefined."""
        self.calls: Counter[str] = self._machine.calls

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles only the settings, so that another process, such as a replica of Ray's, gets a fresh emulator."""
        source = self._source and (self._source.path or bytes(self._source.data))
        return Emulator, (*self._settings, source)

    @property
    def allocated_bytes(self) -> int:
        """Device and pinned memory in use, engines and contexts included, once queued clean-up is done."""
        finalizers.flush()
        return self._machine.memory.in_use

    def fail_next(self, function_name: str, error: int | None = None) -> None:
        """Makes the next call of a vendor function fail as the real one does.

        `error` is a `cudaError_t`. A sticky one, such as 700, fails every later call too.
        """
        if function_name not in VENDOR_FUNCTIONS:
            raise OptionError(
                f"The emulator has no function {function_name!r}. {suggest(function_name, VENDOR_FUNCTIONS)}"
            )
        self._machine.fail_next(function_name, error)


class EmulatedDevice:
    """One of an Emulator's GPUs, as a `Device`."""

    is_hardware = False
    architecture: str | None = None

    def __init__(self, emulator: Emulator, ordinal: int) -> None:
        self.cudart: Any = emulator.cudart
        self.driver: Any = CudaDriver(emulator._machine)
        self.ordinal = ordinal
        self.source: object = emulator._source
        self.name, _ = identify(self.cudart, ordinal)
        self._emulator = emulator  # An OrtValue on "cuda" finds it by a weak reference, for as long as it is in use.
        self._machine = emulator._machine
        self._source_tensors: SourceTensors | None = None

    @property
    def edition(self) -> Edition:
        return rtx_edition()

    def load_plugins(self, paths: Sequence[str]) -> None:
        """Does nothing: only the builder needs plugins, since their kernels cannot run here."""

    def load_engine(self, plan: Bytes, plan_info: PlanInfo) -> ICudaEngine | None:
        if not plan_info.network.outputs:
            plan_info = self._with_tensors(plan_info)
        return Runtime(self._machine, self.edition.trt, plan_info).deserialize_cuda_engine(plan)

    def _with_tensors(self, plan_info: PlanInfo) -> PlanInfo:
        """Returns what is known of another provider's plan with the tensors and profiles that a GPU would report."""
        from trt_ep.emulator.foreign_plans import SourceTensors  # It imports onnx, which most sessions never need.

        graph = plan_info.subgraph().model  # This raises, with advice, if the emulator has no source or the wrong one.
        assert isinstance(self.source, ModelFile)
        if self._source_tensors is None:
            self._source_tensors = SourceTensors(self.source)
        return self._source_tensors.complete(plan_info, graph)
