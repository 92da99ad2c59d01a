"""State that the CUDA and TensorRT stand-ins share, and the entry to each of their calls."""

from __future__ import annotations

import functools
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar, cast

from trt_ep.emulator.memory import Memory
from trt_ep.gpu.cuda import STICKY_ERRORS
from trt_ep.host.locks import process_lock

if TYPE_CHECKING:
    import onnx_ir as ir

VENDOR_FUNCTIONS: set[str] = set()
UNKNOWN_ERROR = 999

Function = TypeVar("Function", bound=Callable[..., Any])


class Machine:
    """An emulator's GPUs: their memory and streams, the failures to come, and the record of calls and violations."""

    def __init__(self, engine_latency: float, devices: int, exclusive_profiles: bool) -> None:
        self.engine_latency = engine_latency
        self.devices = devices
        self.exclusive_profiles = exclusive_profiles
        self.violations: list[str] = []
        self.calls: Counter[str] = Counter()
        self.lock = process_lock()
        self.memory = Memory(self.violations.append)
        self.streams: dict[int, Any] = {}  # `emulator.streams` keeps its Stream objects here, by handle.
        self.thread = threading.local()
        self.sticky_error = 0
        self.tamper: Callable[[ir.Model], None] | None = None  # Tests set this to change what engines compute.
        self.initialized: set[int] = set()  # These devices have a CUDA context, which is costly on a real one.
        self._failures: dict[str, deque[int | None]] = {}

    @property
    def device(self) -> int:
        """The calling thread's current device."""
        return getattr(self.thread, "device", 0)

    def fail_next(self, function: str, error: int | None) -> None:
        """Queues a failure for a vendor function. None stands for that function's usual error."""
        with self.lock:
            self._failures.setdefault(function, deque()).append(error)

    def enter(self, function: str, usual_error: int, releases_gil: bool) -> int:
        """Counts a call, and returns the error that it must fail with, or 0."""
        with self.lock:
            self.calls[function] += 1
            error = self.sticky_error
            if self._failures.get(function):
                error = int(self._failures[function].popleft() or usual_error)
                if error in STICKY_ERRORS:
                    self.sticky_error = error
        if releases_gil:
            time.sleep(0)
        return error

    def require_device(self, device: int, function: str) -> None:
        """Records a violation unless the calling thread has made this device current."""
        if getattr(self.thread, "device", None) != device:
            self.violations.append(f"{function}: this thread has not made device {device} current")


class TensorRtObject:
    """The base of each stand-in whose methods are marked with `tensorrt_call`."""

    _machine: Machine

    def _entered(self, function: str) -> AbstractContextManager[None]:
        """Returns the block that each call runs in. A class that is not thread-safe overrides this to check."""
        return nullcontext()


def tensorrt_call(failure: object = ..., releases_gil: bool = False) -> Callable[[Function], Function]:
    """Marks a TensorRT method. `failure` is what it returns, or raises, on failure; by default it cannot fail."""

    def decorate(method: Function) -> Function:
        name = method.__name__
        VENDOR_FUNCTIONS.add(name)

        @functools.wraps(method)
        def call(self: TensorRtObject, *arguments: object) -> object:
            with self._entered(name):
                error = self._machine.enter(name, UNKNOWN_ERROR, releases_gil)
                if not error or failure is ...:
                    return method(self, *arguments)
            if failure is RuntimeError:
                raise RuntimeError(f"{name} failed")
            return failure

        return cast(Function, call)

    return decorate
