"""What all the stand-ins for CUDA's runtime calls share: how they fail, and how they find a stream."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, cast

from cuda.bindings import runtime as real

from trt_ep.emulator.machine import UNKNOWN_ERROR, VENDOR_FUNCTIONS, Function, Machine
from trt_ep.emulator.streams import Capture, Mark, Stream, find_stream

Error = real.cudaError_t


class CallFailed(Exception):
    """Ends a call with the `cudaError_t` that it holds."""


def cuda_call(
    results: int = 0, usual_error: int = UNKNOWN_ERROR, unsafe: bool = False
) -> Callable[[Function], Function]:
    """Makes a method return the bindings' error tuple. `unsafe` marks what a thread must not do while it captures."""

    def decorate(method: Function) -> Function:
        name = method.__name__
        VENDOR_FUNCTIONS.add(name)

        @functools.wraps(method)
        def call(self: CudaCalls, *arguments: Any, **keywords: Any) -> tuple[Any, ...]:
            try:
                error = self._machine.enter(name, usual_error, releases_gil=True)
                if error:
                    if name == "cudaStreamEndCapture":  # Even one that fails ends the capture.
                        self._end_capture(*arguments)
                    raise CallFailed(error)
                if getattr(self._machine.thread, "in_host_function", False):
                    self._machine.violations.append(f"a host function called {name}")
                    raise CallFailed(Error.cudaErrorNotPermitted)
                capture = getattr(self._machine.thread, "capture", None)
                if unsafe and capture:
                    capture.valid = False
                    raise CallFailed(Error.cudaErrorStreamCaptureUnsupported)
                value = method(self, *arguments, **keywords)
            except CallFailed as failure:
                self._machine.thread.last_error = failure.args[0]
                return (Error(failure.args[0]), *[None] * results)
            if results == 0:
                return (Error.cudaSuccess,)
            if results == 1:
                return Error.cudaSuccess, value
            return Error.cudaSuccess, *value

        return cast(Function, call)

    return decorate


class CudaCalls:
    """The base of each group of calls."""

    _machine: Machine

    def _stream(self, handle: object) -> Stream:
        stream = find_stream(self._machine, handle)
        if stream:
            return stream
        self._machine.violations.append("used a stream that does not exist")
        raise CallFailed(Error.cudaErrorInvalidResourceHandle)

    def _end_capture(self, stream: object) -> Capture:
        found = self._stream(stream)
        capture = found.capture
        if capture is None or capture.thread != threading.get_ident():
            raise CallFailed(Error.cudaErrorStreamCaptureWrongThread if capture else Error.cudaErrorIllegalState)
        found.capture = None
        self._machine.thread.capture = None
        return capture

    def _wait(self, mark: Mark) -> None:
        mark.stream.run_to(mark)
        with self._machine.lock:
            memory = self._machine.memory
            memory.shrink_pool(mark.stream.device, memory.release_thresholds[mark.stream.device])
        error = mark.stream.error
        mark.stream.error = 0
        if error:
            raise CallFailed(error)
