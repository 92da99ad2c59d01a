"""A device, which is all that trt_ep needs of the hardware: a CUDA runtime and a way to load engines."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Protocol

from trt_ep.errors import DeviceError, OptionError
from trt_ep.gpu import edition as editions
from trt_ep.gpu.edition import Edition
from trt_ep.gpu.vendor_types import Bindings, ICudaEngine, ILogger, IRuntime
from trt_ep.spec.digest import Bytes
from trt_ep.spec.partitioning import BuildRecord, Network, ProfileMemory, Subgraph
from trt_ep.spec.profiles import Profile, Ties

log = logging.getLogger("trt_ep")


@dataclass(frozen=True)
class PlanInfo:
    """What is known of a plan before it is loaded.

    The runtime takes the engine's tensors, profiles, tied axes and memory needs from here, on every device. `record`
    and `subgraph` say what the plan was built from, and only a device that cannot execute a plan reads them.
    For another provider's plan, which is loaded once just to be asked, `network` and `profiles` are empty.
    """

    network: Network
    profiles: tuple[Profile, ...]
    record: BuildRecord | None
    subgraph: Callable[[], Subgraph]
    ties: Ties = ()
    memory: tuple[ProfileMemory, ...] = ()

    @property
    def allocates_at_run_time(self) -> bool:
        """Whether TensorRT may allocate memory inside an enqueue, for some profile."""
        if not self.memory:  # An older plan has no record of this, and can only do so if it has ranges.
            return self.network.is_dynamic
        return any(each.allocates_at_run_time for each in self.memory)


class Device(Protocol):
    """One GPU, real or emulated: all that the layers above know of the hardware."""

    cudart: Bindings
    driver: Bindings  # It is used only to save and restore a thread's CUDA context.
    ordinal: int
    name: str
    is_hardware: bool  # Whether other libraries can use its memory, and its answers are a GPU's.
    architecture: str | None  # It is a name such as "sm89", or None for a device that loads plans for any GPU.
    source: object  # A device that cannot execute a plan has here the model that a compiled file came from.

    @property
    def edition(self) -> Edition:
        """The TensorRT package that builds and loads this device's plans."""

    def load_plugins(self, paths: Sequence[str]) -> None:
        """Makes TensorRT's own plugins, and those in these libraries, known to the engines that load later."""

    def load_engine(self, plan: Bytes, plan_info: PlanInfo) -> ICudaEngine | None:
        """Returns the plan's engine, or None if TensorRT refuses the plan. The device must be current."""


class CudaDevice:
    """A real GPU. It uses the full edition if that loads, and else TensorRT-RTX."""

    is_hardware = True
    source: object = None

    def __init__(self, ordinal: int) -> None:
        from cuda.bindings import driver
        from cuda.bindings import runtime as cudart

        self.cudart: Bindings = cudart
        self.driver: Bindings = driver
        self.ordinal = ordinal
        self.name, self.architecture = identify(cudart, ordinal)
        self._runtime: IRuntime | None = None
        self._lock = threading.Lock()

    @cached_property
    def edition(self) -> Edition:
        if editions.is_installed(editions.FULL):
            try:
                return editions.load_edition(editions.FULL)
            except ImportError as error:
                log.warning("Using tensorrt_rtx, as the full edition does not load: %s", error)
        return rtx_edition()

    def load_plugins(self, paths: Sequence[str]) -> None:
        with self._lock:
            try:
                self.edition.load_plugins(_logger(self.edition), paths)
            except OSError as error:
                raise OptionError(f"A TensorRT plugin library does not load: {error}") from None

    def load_engine(self, plan: Bytes, plan_info: PlanInfo) -> ICudaEngine | None:
        with self._lock:
            if self._runtime is None:
                self._runtime = self.edition.trt.Runtime(_logger(self.edition))
        return self._runtime.deserialize_cuda_engine(plan)


@cache
def open_gpu(ordinal: int) -> CudaDevice:
    """Returns the process's one object for this GPU. Raises DeviceError if there is no such GPU."""
    return CudaDevice(ordinal)


def rtx_edition() -> Edition:
    """Returns TensorRT-RTX, which is loaded at first use. Raises DeviceError with advice if it does not load."""
    try:
        return editions.load_edition(editions.RTX)
    except ImportError as error:
        raise DeviceError(f"TensorRT does not load ({error}). Run: pip install tensorrt-rtx") from None


def identify(cudart: Bindings, ordinal: int) -> tuple[str, str | None]:
    """Returns a GPU's name and architecture. Raises a DeviceError that says why, if there is no such GPU."""
    status, count = cudart.cudaGetDeviceCount()
    if status:
        raise DeviceError(f"CUDA finds no GPU: {_CAUSES.get(int(status), 'it does not start')} ({status.name})")
    if not 0 <= ordinal < count:
        raise DeviceError(f"There is no GPU {ordinal}: CUDA finds {count}")
    status, properties = cudart.cudaGetDeviceProperties(ordinal)
    if status:
        raise DeviceError(f"GPU {ordinal} does not answer ({status.name})")
    return properties.name.rstrip(b"\0").decode(), f"sm{properties.major}{properties.minor}"


_CAUSES = {
    3: "it does not start, as happens in a process forked after CUDA was used",
    35: "the NVIDIA driver is missing, or older than this CUDA runtime needs",
    100: "the driver sees none, or CUDA_VISIBLE_DEVICES hides them all",
}


@cache
def _logger(edition: Edition) -> ILogger:
    """Returns the process's one logger, since TensorRT keeps the first that it is given."""
    from trt_ep.gpu.vendor_log import make_logger

    return make_logger(edition.trt)
