"""Stands in for `cuda.bindings.runtime`, with its names, types and error tuples."""

from __future__ import annotations

import ctypes
import itertools
import threading
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from cuda.bindings import runtime as real

from trt_ep.emulator.cuda_calls import Error, Failure, cuda_call
from trt_ep.emulator.cuda_memory import MemoryCalls
from trt_ep.emulator.machine import UNKNOWN_ERROR, Machine
from trt_ep.emulator.streams import Capture, Mark, Stream, Work, native

_HostFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@dataclass
class _Event:
    device: int
    mark: Mark | None = None


class CudaRuntime(MemoryCalls):
    """Stands in for the module `cuda.bindings.runtime`, on one emulated machine."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._handles = itertools.count(0x1000, 0x10)
        self._objects: dict[int, Any] = {}  # Events, graphs and their executables.

    def __getattr__(self, name: str) -> Any:
        """Enumerations, flags and handle types are the real ones."""
        value = getattr(real, name)
        if callable(value) and not isinstance(value, type):
            raise AttributeError(f"The emulator does not implement {name}")
        return value

    # Devices and errors

    @cuda_call(1)
    def cudaGetDeviceCount(self) -> int:
        return self._machine.devices

    @cuda_call(1)
    def cudaGetDeviceProperties(self, device: int) -> Any:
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

    def cudaGetLastError(self) -> tuple[Any]:
        error = self._machine.enter("cudaGetLastError", UNKNOWN_ERROR, releases_gil=True)
        return (Error(error or vars(self._machine.thread).pop("last_error", 0)),)

    @cuda_call(unsafe=True)
    def cudaDeviceSynchronize(self) -> None:
        for stream in list(self._machine.streams.values()):
            if stream.device == self._machine.device:
                if capture := stream.capture:  # Whichever thread it belongs to.
                    capture.valid = False
                    raise Failure(Error.cudaErrorStreamCaptureUnsupported)
                self._wait(stream.mark())

    # Streams and events

    @cuda_call(1)
    def cudaStreamCreate(self) -> Any:
        return self._new_stream(blocking=True)

    @cuda_call(1)
    def cudaStreamCreateWithFlags(self, flags: int) -> Any:
        return self._new_stream(blocking=not flags & real.cudaStreamNonBlocking)

    @cuda_call(unsafe=True)
    def cudaStreamSynchronize(self, stream: Any) -> None:
        self._wait(self._stream(stream).mark())

    @cuda_call()
    def cudaStreamQuery(self, stream: Any) -> None:
        self._poll(self._stream(stream).mark())

    @cuda_call(1)
    def cudaStreamGetId(self, hStream: Any) -> int:
        return self._stream(hStream).id

    @cuda_call()
    def cudaStreamDestroy(self, stream: Any) -> None:
        found = self._stream(stream)
        found.run_to(found.mark())  # Its work still happens, and later no one could ask for it.
        del self._machine.streams[native(stream)]

    @cuda_call()
    def cudaStreamWaitEvent(self, stream: Any, event: Any, flags: int) -> None:
        waiting = self._stream(stream)
        if mark := self._object(event, _Event).mark:
            waiting.wait_for(mark)

    @cuda_call()
    def cudaLaunchHostFunc(self, stream: Any, fn: Any, userData: int) -> None:
        thread, found, function = self._machine.thread, self._stream(stream), _HostFunction(int(fn))

        def perform() -> None:
            thread.in_host_function = True
            try:
                function(userData)
            finally:
                thread.in_host_function = False

        found.enqueue(Work("a host function", perform, on_queued=Stream.note_host_function))

    @cuda_call(1)
    def cudaEventCreate(self) -> Any:
        return real.cudaEvent_t(self._register(_Event(self._machine.device)))

    @cuda_call(1)
    def cudaEventCreateWithFlags(self, flags: int) -> Any:
        return real.cudaEvent_t(self._register(_Event(self._machine.device)))

    @cuda_call()
    def cudaEventRecord(self, event: Any, stream: Any) -> None:
        found, recording = self._object(event, _Event), self._stream(stream)
        if found.device != recording.device:
            raise Failure(Error.cudaErrorInvalidResourceHandle)
        found.mark = recording.mark()

    @cuda_call()
    def cudaEventSynchronize(self, event: Any) -> None:
        if mark := self._object(event, _Event).mark:
            self._wait(mark)

    @cuda_call()
    def cudaEventQuery(self, event: Any) -> None:
        if mark := self._object(event, _Event).mark:
            self._poll(mark)

    @cuda_call()
    def cudaEventDestroy(self, event: Any) -> None:
        self._unregister(event, _Event)

    # Graphs

    @cuda_call()
    def cudaStreamBeginCapture(self, stream: Any, mode: Any) -> None:
        found = self._stream(stream)
        if found.legacy or found.capture:
            raise Failure(Error.cudaErrorStreamCaptureUnsupported if found.legacy else Error.cudaErrorIllegalState)
        if mode == real.cudaStreamCaptureMode.cudaStreamCaptureModeGlobal:
            self._machine.violations.append("a global capture forbids every other thread to allocate")
        found.capture = self._machine.thread.capture = Capture(threading.get_ident())

    @cuda_call(1)
    def cudaStreamIsCapturing(self, stream: Any) -> Any:
        capture, states = self._stream(stream).capture, real.cudaStreamCaptureStatus
        if capture is None:
            return states.cudaStreamCaptureStatusNone
        return states.cudaStreamCaptureStatusActive if capture.valid else states.cudaStreamCaptureStatusInvalidated

    @cuda_call(1)
    def cudaStreamEndCapture(self, stream: Any) -> Any:
        capture = self._end_capture(stream)
        if not capture.valid:
            raise Failure(Error.cudaErrorStreamCaptureInvalidated)
        return real.cudaGraph_t(self._register(capture))

    @cuda_call(1)
    def cudaGraphInstantiate(self, graph: Any, flags: int) -> Any:
        return real.cudaGraphExec_t(self._register(list(self._object(graph, Capture).work)))

    @cuda_call()
    def cudaGraphLaunch(self, graphExec: Any, stream: Any) -> None:
        for work in self._object(graphExec, list):
            self._stream(stream).enqueue(work)

    @cuda_call()
    def cudaGraphDestroy(self, graph: Any) -> None:
        self._unregister(graph, Capture)

    @cuda_call()
    def cudaGraphExecDestroy(self, graphExec: Any) -> None:
        self._unregister(graphExec, list)

    def _check_ordinal(self, device: int) -> None:
        if not 0 <= device < self._machine.devices:
            raise Failure(Error.cudaErrorInvalidDevice)

    def _new_stream(self, blocking: bool) -> Any:
        handle = next(self._handles)
        self._machine.streams[handle] = Stream(self._machine, self._machine.device, blocking)
        return real.cudaStream_t(handle)

    def _poll(self, mark: Mark) -> None:
        """Work is never ready when first asked about, and is by the next time."""
        if mark.is_pending():
            mark.stream.run_to(mark)
            raise Failure(Error.cudaErrorNotReady)

    def _register(self, thing: object) -> int:
        handle = next(self._handles)
        self._objects[handle] = thing
        return handle

    def _object(self, handle: Any, kind: type) -> Any:
        if not isinstance(found := self._objects.get(native(handle)), kind):
            self._machine.violations.append("used an event or a graph that does not exist")
            raise Failure(Error.cudaErrorInvalidResourceHandle)
        return found

    def _unregister(self, handle: Any, kind: type) -> None:
        self._object(handle, kind)
        del self._objects[native(handle)]
