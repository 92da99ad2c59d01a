"""Stands in for `cuda.bindings.driver`. Device N's one context has the handle N + 1."""

from __future__ import annotations

from typing import Any

from cuda.bindings import driver as real

from trt_ep.emulator.machine import UNKNOWN_ERROR, VENDOR_FUNCTIONS, Machine
from trt_ep.emulator.streams import native

VENDOR_FUNCTIONS.update(("cuCtxGetCurrent", "cuCtxSetCurrent"))


class CudaDriver:
    """Stands in for the driver's calls that get and set a thread's CUDA context."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def cuCtxGetCurrent(self) -> tuple[Any, Any]:
        status = self._enter("cuCtxGetCurrent")
        return status, None if status else real.CUcontext(getattr(self._machine.thread, "device", -1) + 1)

    def cuCtxSetCurrent(self, ctx: Any) -> tuple[Any]:
        if not (status := self._enter("cuCtxSetCurrent")):
            vars(self._machine.thread).pop("device", None)
            if native(ctx):
                self._machine.thread.device = native(ctx) - 1
        return (status,)

    def _enter(self, function: str) -> Any:
        return real.CUresult(self._machine.enter(function, UNKNOWN_ERROR, releases_gil=True))
