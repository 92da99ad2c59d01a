"""The seam between trt_ep and the hardware: a CUDA runtime and an engine loader."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Protocol

from trt_ep.errors import DeviceError, OptionError
from trt_ep.gpu import edition as editions
from trt_ep.gpu.edition import Edition
from trt_ep.host.locks import process_lock
from trt_ep.spec.digest import Bytes
from trt_ep.spec.partitioning import BuildRecord, Network, ProfileMemory, Subgraph
from trt_ep.spec.profiles import Profile, Ties

log = logging.getLogger("trt_ep")


@dataclass(frozen=True)
class EngineOrigin:
    """What a plan was built from. A GPU needs none of it."""

    network: Network
    profiles: tuple[Profile, ...]
    record: BuildRecord | None
    subgraph: Callable[[], Subgraph]
    ties: Ties = ()
    memory: tuple[ProfileMemory, ...] = ()

    @property
    def allocates_at_run_time(self) -> bool:
        """Whether some profile does. A plan from before this was recorded may, if it has ranges."""
        return any(each.allocates_at_run_time for each in self.memory) if self.memory else self.network.is_dynamic


class Device(Protocol):
    """One GPU, real or emulated: all that the layers above know of the hardware."""

    cudart: Any
    driver: Any  # Only to save and restore a thread's CUDA context.
    ordinal: int
    name: str
    is_hardware: bool  # Whether other libraries can use its memory, and its answers are a GPU's.
    architecture: str | None  # Such as "sm89". It is None for a device that loads plans for any.
    source: object  # The model that a compiled file came from, for a device that cannot run a plan. Otherwise None.

    @property
    def edition(self) -> Edition:
        """The TensorRT package that builds and loads this device's plans."""

    def load_plugins(self, paths: Sequence[str]) -> None:
        """Makes TensorRT's own plugins, and those in these libraries, known to the engines that load later."""

    def load_engine(self, plan: Bytes, origin: EngineOrigin) -> Any:
        """An ICudaEngine, or None if TensorRT refuses the plan. The device must be current."""


class CudaDevice:
    """A real GPU. It uses the full edition if that loads, and else TensorRT-RTX."""

    is_hardware = True
    source: object = None

    def __init__(self, ordinal: int) -> None:
        from cuda.bindings import driver
        from cuda.bindings import runtime as cudart

        self.cudart, self.driver = cudart, driver
        self.ordinal = ordinal
        self.name, self.architecture = identify(cudart, ordinal)
        self._runtime: Any = None
        self._lock = process_lock()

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

    def load_engine(self, plan: Bytes, origin: EngineOrigin) -> Any:
        with self._lock:
            if self._runtime is None:
                self._runtime = self.edition.trt.Runtime(_logger(self.edition))
        return self._runtime.deserialize_cuda_engine(plan)


@cache
def open_gpu(ordinal: int) -> CudaDevice:
    """The process's one object for this GPU. Raises DeviceError if there is no such GPU."""
    return CudaDevice(ordinal)


def rtx_edition() -> Edition:
    """TensorRT-RTX, loaded at first use. Raises DeviceError with advice if it does not load."""
    try:
        return editions.load_edition(editions.RTX)
    except editions.NoRoomToLoad as error:
        raise DeviceError(str(error)) from None
    except ImportError as error:
        raise DeviceError(f"TensorRT does not load ({error}). Run: pip install tensorrt-rtx") from None


def identify(cudart: Any, ordinal: int) -> tuple[str, str | None]:
    """A GPU's name and architecture, or an error that says why there is no such GPU."""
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
def _logger(edition: Edition) -> Any:
    """TensorRT keeps the first logger that it is given, so there is one for the life of the process."""
    from trt_ep.gpu.vendor_log import make_logger

    return make_logger(edition.trt)
