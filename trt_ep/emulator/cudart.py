"""Stands in for `cuda.bindings.runtime`, with its names, types and error tuples."""

from __future__ import annotations

import ctypes
import itertools
import threading
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, SupportsInt, TypeVar

from cuda.bindings import runtime as real

from trt_ep.emulator.cuda_calls import CallFailed, Error, cuda_call
from trt_ep.emulator.cuda_memory import MemoryCalls
from trt_ep.emulator.machine import UNKNOWN_ERROR, Machine
from trt_ep.emulator.streams import Capture, Mark, Stream, Work, native

_HostFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_Object = TypeVar("_Object")


@dataclass
class _Event:
    device: int
    mark: Mark | None = None


class CudaRuntime(MemoryCalls):
    """Stands in for the module `cuda.bindings.runtime`, on one emulated machine."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._handles = itertools.count(0x1000, 0x10)
        self._objects: dict[int, object] = {}  # These are the events, graphs and graph executables, by handle.

    def __getattr__(self, name: str) -> Any:
        """Returns the real module's enumerations, flags and handle types."""
        value = getattr(real, name)
        if callable(value) and not isinstance(value, type):
            raise AttributeError(f"The emulator does not implement {name}")
        return value

    # Devices and errors

    @cuda_call(1)
    def cudaGetDeviceCount(self) -> int:
        return self._machine.devices

    @cuda_call(1)
    def cudaGetDeviceProperties(self, device: int) -> object:
        self._check_ordinal(device)
        return SimpleNamespace(name=b"emulator", major=8, minor=9, totalGlobalMem=self._machine.memory.limit)

    @cuda_call(1)
    def cudaGetDevice(self) -> int:
        return self._machine.device

    @cuda_call()
    def cudaSetDevice(self, device: int) -> None:
        self._check_ordinal(device)
        self._machine.thread.device = device
        self._machine.initialized.add(device)

    def cudaGetLastError(self) -> tuple[object]:
        error = self._machine.enter("cudaGetLastError", UNKNOWN_ERROR, releases_gil=True)
        return (Error(error or vars(self._machine.thread).pop("last_error", 0)),)

    @cuda_call(unsafe=True)
    def cudaDeviceSynchronize(self) -> None:
        for stream in list(self._machine.streams.values()):
            if stream.device == self._machine.device:
                capture = stream.capture
                if capture:  # This breaks a capture, whichever thread it belongs to.
                    capture.valid = False
                    raise CallFailed(Error.cudaErrorStreamCaptureUnsupported)
                self._wait(stream.mark())

    # Streams and events

    @cuda_call(1)
    def cudaStreamCreate(self) -> object:
        return self._new_stream(blocking=True)

    @cuda_call(1)
    def cudaStreamCreateWithFlags(self, flags: int) -> object:
        return self._new_stream(blocking=not flags & real.cudaStreamNonBlocking)

    @cuda_call(unsafe=True)
    def cudaStreamSynchronize(self, stream: object) -> None:
        self._wait(self._stream(stream).mark())

    @cuda_call()
    def cudaStreamQuery(self, stream: object) -> None:
        self._poll(self._stream(stream).mark())

    @cuda_call(1)
    def cudaStreamGetId(self, hStream: object) -> int:
        return self._stream(hStream).id

    @cuda_call()
    def cudaStreamDestroy(self, stream: object) -> None:
        found = self._stream(stream)
        found.run_to(found.mark())  # A destroyed stream's work still runs, and no one could wait for it later.
        del self._machine.streams[native(stream)]

    @cuda_call()
    def cudaStreamWaitEvent(self, stream: object, event: object, flags: int) -> None:
        waiting = self._stream(stream)
        mark = self._object(event, _Event).mark
        if mark:
            waiting.wait_for(mark)

    @cuda_call()
    def cudaLaunchHostFunc(self, stream: object, fn: SupportsInt, userData: int) -> None:
        thread = self._machine.thread
        found = self._stream(stream)
        function = _HostFunction(int(fn))

        def perform() -> None:
            thread.in_host_function = True
            try:
                function(userData)
            finally:
                thread.in_host_function = False

        found.enqueue(Work("a host function", perform, on_queued=Stream.note_host_function))

    @cuda_call(1)
    def cudaEventCreate(self) -> object:
        return real.cudaEvent_t(self._register(_Event(self._machine.device)))

    @cuda_call(1)
    def cudaEventCreateWithFlags(self, flags: int) -> object:
        return real.cudaEvent_t(self._register(_Event(self._machine.device)))

    @cuda_call()
    def cudaEventRecord(self, event: object, stream: object) -> None:
        found = self._object(event, _Event)
        recording = self._stream(stream)
        if found.device != recording.device:
            raise CallFailed(Error.cudaErrorInvalidResourceHandle)
        found.mark = recording.mark()

    @cuda_call()
    def cudaEventSynchronize(self, event: object) -> None:
        mark = self._object(event, _Event).mark
        if mark:
            self._wait(mark)

    @cuda_call()
    def cudaEventQuery(self, event: object) -> None:
        mark = self._object(event, _Event).mark
        if mark:
            self._poll(mark)

    @cuda_call()
    def cudaEventDestroy(self, event: object) -> None:
        self._unregister(event, _Event)

    # Graphs

    @cuda_call()
    def cudaStreamBeginCapture(self, stream: object, mode: object) -> None:
        found = self._stream(stream)
        if found.legacy or found.capture:
            raise CallFailed(Error.cudaErrorStreamCaptureUnsupported if found.legacy else Error.cudaErrorIllegalState)
        if mode == real.cudaStreamCaptureMode.cudaStreamCaptureModeGlobal:
            self._machine.violations.append("a global capture forbids every other thread to allocate")
        found.capture = Capture(threading.get_ident())
        self._machine.thread.capture = found.capture

    @cuda_call(1)
    def cudaStreamIsCapturing(self, stream: object) -> object:
        capture = self._stream(stream).capture
        states = real.cudaStreamCaptureStatus
        if capture is None:
            return states.cudaStreamCaptureStatusNone
        return states.cudaStreamCaptureStatusActive if capture.valid else states.cudaStreamCaptureStatusInvalidated

    @cuda_call(1)
    def cudaStreamEndCapture(self, stream: object) -> object:
        capture = self._end_capture(stream)
        if not capture.valid:
            raise CallFailed(Error.cudaErrorStreamCaptureInvalidated)
        return real.cudaGraph_t(self._register(capture))

    @cuda_call(1)
    def cudaGraphInstantiate(self, graph: object, flags: int) -> object:
        return real.cudaGraphExec_t(self._register(list(self._object(graph, Capture).work)))

    @cuda_call()
    def cudaGraphLaunch(self, graphExec: object, stream: object) -> None:
        for work in self._object(graphExec, list):
            self._stream(stream).enqueue(work)

    @cuda_call()
    def cudaGraphDestroy(self, graph: object) -> None:
        self._unregister(graph, Capture)

    @cuda_call()
    def cudaGraphExecDestroy(self, graphExec: object) -> None:
        self._unregister(graphExec, list)

    def _check_ordinal(self, device: int) -> None:
        if not 0 <= device < self._machine.devices:
            raise CallFailed(Error.cudaErrorInvalidDevice)

    def _new_stream(self, blocking: bool) -> object:
        handle = next(self._handles)
        self._machine.streams[handle] = Stream(self._machine, self._machine.device, blocking)
        return real.cudaStream_t(handle)

    def _poll(self, mark: Mark) -> None:
        """Reports pending work as not ready, and then runs it, so that the next query finds it done."""
        if mark.is_pending():
            mark.stream.run_to(mark)
            raise CallFailed(Error.cudaErrorNotReady)

    def _register(self, thing: object) -> int:
        handle = next(self._handles)
        self._objects[handle] = thing
        return handle

    def _object(self, handle: object, kind: type[_Object]) -> _Object:
        found = self._objects.get(native(handle))
        if not isinstance(found, kind):
            self._machine.violations.append("used an event or a graph that does not exist")
            raise CallFailed(Error.cudaErrorInvalidResourceHandle)
        return found

    def _unregister(self, handle: object, kind: type) -> None:
        self._object(handle, kind)
        del self._objects[native(handle)]
