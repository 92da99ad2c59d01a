"""Stands in for `cuda.bindings.driver`. Device N's one context has the handle N + 1."""

from __future__ import annotations

from cuda.bindings import driver as real

from trt_ep.emulator.machine import UNKNOWN_ERROR, VENDOR_FUNCTIONS, Machine
from trt_ep.emulator.streams import native

VENDOR_FUNCTIONS.update(("cuCtxGetCurrent", "cuCtxSetCurrent"))


class CudaDriver:
    """Stands in for the driver's calls that get and set a thread's CUDA context."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def cuCtxGetCurrent(self) -> tuple[object, object]:
        status = self._enter("cuCtxGetCurrent")
        if status:
            return status, None
        return status, real.CUcontext(getattr(self._machine.thread, "device", -1) + 1)

    def cuCtxSetCurrent(self, ctx: object) -> tuple[object]:
        status = self._enter("cuCtxSetCurrent")
        if not status:
            vars(self._machine.thread).pop("device", None)
            if native(ctx):
                self._machine.thread.device = native(ctx) - 1
        return (status,)

    def _enter(self, function: str) -> object:
        return real.CUresult(self._machine.enter(function, UNKNOWN_ERROR, releases_gil=True))
