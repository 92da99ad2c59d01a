"""State that the CUDA and TensorRT stand-ins share, and the entry to each of their calls."""

from __future__ import annotations

import functools
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from typing import Any, TypeVar, cast

from trt_ep.emulator.memory import Memory
from trt_ep.gpu.cuda import STICKY_ERRORS
from trt_ep.host.locks import process_lock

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
        self.streams: dict[int, Any] = {}
        self.thread = threading.local()
        self.sticky_error = 0
        self.tamper: Callable[[Any], None] | None = None  # Changes each engine's onnx_ir model before it runs.
        self.initialized: set[int] = set()  # Devices with a context, which costs a real one much memory.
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
                self.sticky_error = error if error in STICKY_ERRORS else self.sticky_error
        if releases_gil:
            time.sleep(0)
        return error

    def require_device(self, device: int, function: str) -> None:
        """Records a violation unless the calling thread has made this device current."""
        if getattr(self.thread, "device", None) != device:
            self.violations.append(f"{function}: this thread has not made device {device} current")


def tensorrt_call(failure: Any = ..., releases_gil: bool = False) -> Callable[[Function], Function]:
    """Marks a TensorRT method. `failure` is what it returns, or raises, on failure; by default it cannot fail."""

    def decorate(method: Function) -> Function:
        name = method.__name__
        VENDOR_FUNCTIONS.add(name)

        @functools.wraps(method)
        def call(self: Any, *arguments: Any) -> Any:
            with self._entered(name):
                if not self._machine.enter(name, UNKNOWN_ERROR, releases_gil) or failure is ...:
                    return method(self, *arguments)
            if failure is RuntimeError:
                raise RuntimeError(f"{name} failed")
            return failure

        return cast(Function, call)

    return decorate
