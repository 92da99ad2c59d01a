"""Checked calls into the CUDA runtime."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from trt_ep.errors import DeviceError, DeviceLost, OutOfMemory
from trt_ep.gpu.device import Device
from trt_ep.gpu.vendor_types import Enumerator

log = logging.getLogger("trt_ep")

ALIGNMENT = 256  # TensorRT needs every address to be a multiple of this.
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
        self.async_pool: object = (
            None  # `gpu.async_pool` keeps the pool's handle here, once it has raised its threshold.
        )
        self._driver = device.driver
        self._own_context: int | None = None
        self._native = get_cuda_native_handle

    def call(self, function: str, *arguments: object) -> Any:
        """Calls a `cudart` function, and returns its result without the status. Raises DeviceError if it fails."""
        returned = getattr(self.api, function)(*arguments)
        if returned[0]:
            raise self.error(function, returned[0])
        return returned[-1]

    def clean_up(self, function: str, *arguments: object) -> None:
        """Calls a function that frees or synchronizes. It logs a failure, so as not to hide an earlier error."""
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

        It saves the context and not the device, because CUDA reports GPU 0 for a thread that has no context.
        Going back to that with cudaSetDevice(0) would create a context there, which takes hundreds of megabytes.
        """
        previous = self._current_context()
        if status := self.api.cudaSetDevice(self.ordinal)[0]:
            raise self.error("cudaSetDevice", status)
        if self._own_context is None:
            self._own_context = self._current_context()
        if previous == self._own_context:
            return None
        if not previous and not self.ordinal:  # A thread with no context already counts as being on GPU 0.
            return None
        return previous

    def leave(self, previous: int | None) -> None:
        """Undoes `enter`, given what that returned."""
        if previous is None:
            return
        for _ in range(2):  # CUDA may report an earlier call's error in place of doing this one.
            (status,) = self._driver.cuCtxSetCurrent(previous)
            if not status:
                return
        log.warning("The thread's CUDA context could not be put back")

    @contextmanager
    def current(self) -> Iterator[None]:
        """Makes this GPU the thread's current one during the block."""
        previous = self.enter()
        try:
            yield
        finally:
            self.leave(previous)

    @contextmanager
    def current_to_free(self) -> Iterator[None]:
        """Does as `current` does, but runs the block even when the GPU no longer answers."""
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
        """Raises DeviceLost if the GPU is lost, which TensorRT reports as it does any other failure."""
        self.call("cudaFree", 0)

    def has_free(self, size: int) -> bool:
        """Whether that much memory is free. Like `check_alive`, it raises if the GPU is lost."""
        self.check_alive()
        status, free, _ = self.api.cudaMemGetInfo()
        return bool(status) or free >= size

    def new_stream(self) -> int:
        """Returns a stream that does not wait for the default one. The caller destroys it."""
        return int(self._native(self.call("cudaStreamCreateWithFlags", self.api.cudaStreamNonBlocking)))

    def new_event(self) -> int:
        """Returns an event for ordering, not timing. The caller destroys it."""
        return int(self._native(self.call("cudaEventCreateWithFlags", self.api.cudaEventDisableTiming)))

    def mark(self, stream: int) -> int:
        """Returns a new event that follows what is now queued on the stream. The caller destroys it."""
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

    def error(self, function: str, status: Enumerator) -> DeviceError:
        """Returns the error for a failed call's status. A run calls CUDA directly for speed, and raises this."""
        self.api.cudaGetLastError()  # This clears the error, unless it is sticky.
        message = f"{function} failed on GPU {self.ordinal}: {status.name}"
        if int(status) in STICKY_ERRORS:
            return DeviceLost(f"{message}. CUDA cannot recover from this error: restart the process.")
        if int(status) == _OUT_OF_MEMORY:
            return OutOfMemory(message)
        return DeviceError(message)


def aligned(size: int) -> int:
    """Rounds a size up to ALIGNMENT. It never returns 0, since even an empty tensor needs an address of its own."""
    return -(-max(size, 1) // ALIGNMENT) * ALIGNMENT
