"""Checked calls into the CUDA runtime."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from trt_ep.errors import DeviceError, DeviceLost, OutOfMemory
from trt_ep.gpu.async_pool import AsyncPool
from trt_ep.gpu.device import Device

log = logging.getLogger("trt_ep")

ALIGNMENT = 256  # What TensorRT asks of every address.
LEGACY_STREAM = 1
_OUT_OF_MEMORY = 2
# CUDA's documentation says of each of these that the process must be restarted.
STICKY_ERRORS = frozenset({226, 700, 702, 710, *range(714, 720), 721, 810, 911, 918})


class Cuda:
    """One device's CUDA runtime, with each failure raised as a DeviceError."""

    def __init__(self, device: Device) -> None:
        from cuda.bindings.utils import get_cuda_native_handle

        self.device = device
        self.ordinal = device.ordinal
        self.pid = os.getpid()  # A forked child must not free what its parent allocated.
        self.api = device.cudart
        self.to_device = self.api.cudaMemcpyKind.cudaMemcpyHostToDevice
        self.to_host = self.api.cudaMemcpyKind.cudaMemcpyDeviceToHost
        self.within_device = self.api.cudaMemcpyKind.cudaMemcpyDeviceToDevice
        self.async_pool = AsyncPool(self)
        self._driver = device.driver
        self._own_context: int | None = None
        self._native = get_cuda_native_handle

    def call(self, function: str, *arguments: Any) -> Any:
        """Calls a `cudart` function, and returns its result without the status."""
        returned = getattr(self.api, function)(*arguments)
        if returned[0]:
            raise self.error(function, returned[0])
        return returned[-1]

    def clean_up(self, function: str, *arguments: Any) -> None:
        """For calls that free or drain, which must not raise over the error that may have led to them."""
        for attempt in range(2):  # CUDA may report an earlier call's error in place of doing this one.
            try:
                self.call(function, *arguments)
            except DeviceLost:
                return
            except DeviceError as error:
                log.log(logging.WARNING if attempt else logging.DEBUG, "%s", error)
            else:
                return

    def enter(self) -> int | None:
        """Makes this GPU current, and returns the CUDA context that `leave` must put back, if any.

        A context, not a device: a thread that has none is said to be on GPU 0, and
        cudaSetDevice(0) would create one there, which takes hundreds of megabytes.
        """
        previous = self._current_context()
        if status := self.api.cudaSetDevice(self.ordinal)[0]:
            raise self.error("cudaSetDevice", status)
        if self._own_context is None:
            self._own_context = self._current_context()
        return None if previous == self._own_context or not (previous or self.ordinal) else previous

    def leave(self, previous: int | None) -> None:
        """Undoes `enter`, given what that returned."""
        # A second try, as in `clean_up`.
        if previous is not None and all(self._driver.cuCtxSetCurrent(previous)[0] for _ in range(2)):
            log.warning("The thread's CUDA context could not be put back")

    @contextmanager
    def current(self) -> Iterator[None]:
        """A block in which this GPU is the thread's current one."""
        previous = self.enter()
        try:
            yield
        finally:
            self.leave(previous)

    @contextmanager
    def current_to_free(self) -> Iterator[None]:
        """As `current`, but the block runs even when the GPU no longer answers."""
        with ExitStack() as stack:
            for _ in range(2):
                with suppress(DeviceError):
                    stack.enter_context(self.current())
                    break
            yield

    def _current_context(self) -> int:
        status, context = self._driver.cuCtxGetCurrent()
        if status:
            raise self.error("cuCtxGetCurrent", status)
        return self._native(context)  # type: ignore[no-any-return]

    def check_alive(self) -> None:
        """TensorRT reports a lost GPU as it does any other failure. This raises if that was the cause."""
        self.call("cudaFree", 0)

    def has_free(self, size: int) -> bool:
        """Whether that much memory is free. Like `check_alive`, it raises if the GPU is lost."""
        self.check_alive()
        status, free, _ = self.api.cudaMemGetInfo()
        return bool(status) or free >= size

    def new_stream(self) -> int:
        """A stream that does not wait for the default one. The caller destroys it."""
        return int(self._native(self.call("cudaStreamCreateWithFlags", self.api.cudaStreamNonBlocking)))

    def new_event(self) -> int:
        """An event for ordering, not timing. The caller destroys it."""
        return int(self._native(self.call("cudaEventCreateWithFlags", self.api.cudaEventDisableTiming)))

    def mark(self, stream: int) -> int:
        """A new event that follows what is now queued on the stream. The caller destroys it."""
        event = self.new_event()
        try:
            self.call("cudaEventRecord", event, stream)
        except BaseException:
            self.clean_up("cudaEventDestroy", event)
            raise
        return event

    def order(self, later: int, earlier: int) -> None:
        """Makes future work on one stream wait for what is now queued on another."""
        if later != earlier:
            event = self.mark(earlier)
            try:
                self.call("cudaStreamWaitEvent", later, event, 0)
            finally:
                self.clean_up("cudaEventDestroy", event)

    def error(self, function: str, status: Any) -> DeviceError:
        """What to raise for a call's status. The calls of every run are made directly, and checked with this."""
        self.api.cudaGetLastError()  # Clears it, if it can be cleared.
        message = f"{function} failed on GPU {self.ordinal}: {status.name}"
        if int(status) in STICKY_ERRORS:
            return DeviceLost(f"{message}. CUDA cannot recover from this error: restart the process.")
        return OutOfMemory(message) if int(status) == _OUT_OF_MEMORY else DeviceError(message)


def aligned(size: int) -> int:
    """Never zero: even an empty tensor needs an address of its own."""
    return -(-max(size, 1) // ALIGNMENT) * ALIGNMENT
