"""Stands in for `cuda.bindings.runtime`, with its names, types and error tuples."""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
from cuda.bindings import runtime as real

from trt_ep.emulator.machine import UNKNOWN_ERROR, VENDOR_FUNCTIONS, Function, Machine
from trt_ep.emulator.memory import Region
from trt_ep.emulator.streams import Capture, Mark, Stream, Work, find_stream, native

Error = real.cudaError_t
Kind = real.cudaMemcpyKind


class _Failure(Exception):
    pass


@dataclass
class _Event:
    device: int
    mark: Mark | None = None


def _call(results: int = 0, usual_error: int = UNKNOWN_ERROR, unsafe: bool = False) -> Callable[[Function], Function]:
    """`unsafe` marks what a thread must not do while it captures."""

    def decorate(method: Function) -> Function:
        name = method.__name__
        VENDOR_FUNCTIONS.add(name)

        @functools.wraps(method)
        def call(self: CudaRuntime, *arguments: Any, **keywords: Any) -> tuple[Any, ...]:
            try:
                if error := self._machine.enter(name, usual_error, releases_gil=True):
                    if name == "cudaStreamEndCapture":  # Even one that fails ends the capture.
                        self._end_capture(*arguments)
                    raise _Failure(error)
                if unsafe and (capture := getattr(self._machine.thread, "capture", None)):
                    capture.valid = False
                    raise _Failure(Error.cudaErrorStreamCaptureUnsupported)
                value = method(self, *arguments, **keywords)
            except _Failure as failure:
                self._machine.thread.last_error = failure.args[0]
                return (Error(failure.args[0]), *[None] * results)
            return (Error.cudaSuccess, *value) if results > 1 else (Error.cudaSuccess, value)[: results + 1]

        return cast(Function, call)

    return decorate


class CudaRuntime:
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

    @_call(1)
    def cudaGetDeviceCount(self) -> int:
        return self._machine.devices

    @_call(1)
    def cudaGetDeviceProperties(self, device: int) -> Any:
        self._check_ordinal(device)
        return SimpleNamespace(name=b"emulator", major=8, minor=9, totalGlobalMem=self._machine.memory.limit)

    @_call(1)
    def cudaGetDevice(self) -> int:
        return self._machine.device

    @_call()
    def cudaSetDevice(self, device: int) -> None:
        self._check_ordinal(device)
        self._machine.thread.device = device
        self._machine.initialized.add(device)

    def cudaGetLastError(self) -> tuple[Any]:
        error = self._machine.enter("cudaGetLastError", UNKNOWN_ERROR, releases_gil=True)
        return (Error(error or vars(self._machine.thread).pop("last_error", 0)),)

    @_call(unsafe=True)
    def cudaDeviceSynchronize(self) -> None:
        for stream in list(self._machine.streams.values()):
            if stream.device == self._machine.device:
                if capture := stream.capture:  # Whichever thread it belongs to.
                    capture.valid = False
                    raise _Failure(Error.cudaErrorStreamCaptureUnsupported)
                self._wait(stream.mark())

    # Memory

    @_call(2)
    def cudaMemGetInfo(self) -> tuple[int, int]:
        with self._machine.lock:
            return self._machine.memory.free_on(self._machine.device), self._machine.memory.limit

    @_call(1, Error.cudaErrorMemoryAllocation, unsafe=True)
    def cudaMalloc(self, size: int) -> int:
        return self._allocate(size, self._machine.device)

    @_call(1, Error.cudaErrorMemoryAllocation, unsafe=True)
    def cudaHostAlloc(self, size: int, flags: int) -> int:
        return self._allocate(size, None)

    @_call(1, Error.cudaErrorMemoryAllocation, unsafe=True)
    def cudaMallocHost(self, size: int) -> int:
        return self._allocate(size, None)

    @_call(unsafe=True)
    def cudaFree(self, devPtr: int) -> None:
        self._free(devPtr, pinned=False)

    @_call(unsafe=True)
    def cudaFreeHost(self, ptr: int) -> None:
        self._free(ptr, pinned=True)

    @_call(1)
    def cudaPointerGetAttributes(self, ptr: int) -> Any:
        with self._machine.lock:
            block = self._machine.memory.find(int(ptr))
        kinds = real.cudaMemoryType
        if block is None:
            return SimpleNamespace(type=kinds.cudaMemoryTypeUnregistered, device=-2)
        kind = kinds.cudaMemoryTypeHost if block.device is None else kinds.cudaMemoryTypeDevice
        return SimpleNamespace(type=kind, device=block.device or 0)

    @_call()
    def cudaMemcpyAsync(self, dst: Any, src: Any, count: int, kind: Any, stream: Any) -> None:
        self._copy(_address(dst), _address(src), count, kind, self._stream(stream))

    @_call(unsafe=True)
    def cudaMemcpy(self, dst: Any, src: Any, count: int, kind: Any) -> None:
        self._copy(_address(dst), _address(src), count, kind, self._stream(0))
        self._wait(self._stream(0).mark())

    @_call()
    def cudaMemsetAsync(self, devPtr: int, value: int, count: int, stream: Any) -> None:
        target = self._region(int(devPtr), count, True, "the target of a memset")
        self._stream(stream).enqueue(
            Work("a memset", lambda: target.write(bytes([value & 0xFF]) * count), (), [target])
        )

    # Streams and events

    @_call(1)
    def cudaStreamCreate(self) -> Any:
        return self._new_stream(blocking=True)

    @_call(1)
    def cudaStreamCreateWithFlags(self, flags: int) -> Any:
        return self._new_stream(blocking=not flags & real.cudaStreamNonBlocking)

    @_call(unsafe=True)
    def cudaStreamSynchronize(self, stream: Any) -> None:
        self._wait(self._stream(stream).mark())

    @_call()
    def cudaStreamQuery(self, stream: Any) -> None:
        self._poll(self._stream(stream).mark())

    @_call()
    def cudaStreamDestroy(self, stream: Any) -> None:
        found = self._stream(stream)
        found.run_to(found.mark())  # Its work still happens, and later no one could ask for it.
        del self._machine.streams[native(stream)]

    @_call()
    def cudaStreamWaitEvent(self, stream: Any, event: Any, flags: int) -> None:
        waiting = self._stream(stream)
        if mark := self._object(event, _Event).mark:
            waiting.wait_for(mark)

    @_call(1)
    def cudaEventCreate(self) -> Any:
        return real.cudaEvent_t(self._register(_Event(self._machine.device)))

    @_call(1)
    def cudaEventCreateWithFlags(self, flags: int) -> Any:
        return real.cudaEvent_t(self._register(_Event(self._machine.device)))

    @_call()
    def cudaEventRecord(self, event: Any, stream: Any) -> None:
        found, recording = self._object(event, _Event), self._stream(stream)
        if found.device != recording.device:
            raise _Failure(Error.cudaErrorInvalidResourceHandle)
        found.mark = recording.mark()

    @_call()
    def cudaEventSynchronize(self, event: Any) -> None:
        if mark := self._object(event, _Event).mark:
            self._wait(mark)

    @_call()
    def cudaEventQuery(self, event: Any) -> None:
        if mark := self._object(event, _Event).mark:
            self._poll(mark)

    @_call()
    def cudaEventDestroy(self, event: Any) -> None:
        self._unregister(event, _Event)

    # Graphs

    @_call()
    def cudaStreamBeginCapture(self, stream: Any, mode: Any) -> None:
        found = self._stream(stream)
        if found.legacy or found.capture:
            raise _Failure(Error.cudaErrorStreamCaptureUnsupported if found.legacy else Error.cudaErrorIllegalState)
        if mode == real.cudaStreamCaptureMode.cudaStreamCaptureModeGlobal:
            self._machine.violations.append("a global capture forbids every other thread to allocate")
        found.capture = self._machine.thread.capture = Capture(threading.get_ident())

    @_call(1)
    def cudaStreamEndCapture(self, stream: Any) -> Any:
        capture = self._end_capture(stream)
        if not capture.valid:
            raise _Failure(Error.cudaErrorStreamCaptureInvalidated)
        return real.cudaGraph_t(self._register(capture))

    @_call(1)
    def cudaGraphInstantiate(self, graph: Any, flags: int) -> Any:
        return real.cudaGraphExec_t(self._register(list(self._object(graph, Capture).work)))

    @_call()
    def cudaGraphLaunch(self, graphExec: Any, stream: Any) -> None:
        for work in self._object(graphExec, list):
            self._stream(stream).enqueue(work)

    @_call()
    def cudaGraphDestroy(self, graph: Any) -> None:
        self._unregister(graph, Capture)

    @_call()
    def cudaGraphExecDestroy(self, graphExec: Any) -> None:
        self._unregister(graphExec, list)

    def _check_ordinal(self, device: int) -> None:
        if not 0 <= device < self._machine.devices:
            raise _Failure(Error.cudaErrorInvalidDevice)

    def _allocate(self, size: int, device: int | None) -> int:
        with self._machine.lock:
            if self._machine.memory.free_on(device) < size:
                raise _Failure(Error.cudaErrorMemoryAllocation)
            return self._machine.memory.allocate(size, device) if size else 0

    def _free(self, address: int, pinned: bool) -> None:
        with self._machine.lock:
            if address and not self._machine.memory.free(int(address), pinned):
                raise _Failure(Error.cudaErrorInvalidValue)

    def _region(self, address: int, size: int, on_device: bool | None, what: str) -> Region:
        with self._machine.lock:
            block = self._machine.memory.find(address)
            device = block.device if block else None
            if on_device is not None and on_device != (device is not None):
                device = self._machine.device if on_device else None
            if region := self._machine.memory.region(address, size, device, what):
                return region
        raise _Failure(Error.cudaErrorInvalidValue)

    def _copy(self, target_address: int, source_address: int, size: int, kind: Any, stream: Stream) -> None:
        if not size:
            return
        from_device, to_device = (None, None) if kind == Kind.cudaMemcpyDefault else (kind >= 2, kind % 2 == 1)
        source = self._region(source_address, size, from_device, "the source of a copy")
        target = self._region(target_address, size, to_device, "the target of a copy")
        if source.overlaps(target):
            self._machine.violations.append("a copy overlaps itself")
        on_host = source.block is None or source.block.device is None
        as_queued = source.read() if on_host and not stream.capture else None

        def perform() -> None:
            data = as_queued if source.block is None and as_queued else source.read()
            if as_queued is not None and data != as_queued and not written_by_stream:
                self._machine.violations.append("pinned memory was changed while a copy from it was queued")
            target.write(data)

        written_by_stream = source.block and any(
            a.writes and a.is_pending() and a.region.overlaps(source) for a in source.block.accesses
        )
        stream.enqueue(Work("a copy", perform, [source], [target]))

    def _new_stream(self, blocking: bool) -> Any:
        handle = next(self._handles)
        self._machine.streams[handle] = Stream(self._machine, self._machine.device, blocking)
        return real.cudaStream_t(handle)

    def _stream(self, handle: Any) -> Stream:
        if stream := find_stream(self._machine, handle):
            return stream
        self._machine.violations.append("used a stream that does not exist")
        raise _Failure(Error.cudaErrorInvalidResourceHandle)

    def _end_capture(self, stream: Any) -> Capture:
        found = self._stream(stream)
        capture = found.capture
        if capture is None or capture.thread != threading.get_ident():
            raise _Failure(Error.cudaErrorStreamCaptureWrongThread if capture else Error.cudaErrorIllegalState)
        found.capture = self._machine.thread.capture = None
        return capture

    def _wait(self, mark: Mark) -> None:
        mark.stream.run_to(mark)
        error, mark.stream.error = mark.stream.error, 0
        if error:
            raise _Failure(error)

    def _poll(self, mark: Mark) -> None:
        """Work is never ready when first asked about, and is by the next time."""
        if mark.is_pending():
            mark.stream.run_to(mark)
            raise _Failure(Error.cudaErrorNotReady)

    def _register(self, thing: object) -> int:
        handle = next(self._handles)
        self._objects[handle] = thing
        return handle

    def _object(self, handle: Any, kind: type) -> Any:
        if not isinstance(found := self._objects.get(native(handle)), kind):
            self._machine.violations.append("used an event or a graph that does not exist")
            raise _Failure(Error.cudaErrorInvalidResourceHandle)
        return found

    def _unregister(self, handle: Any, kind: type) -> None:
        self._object(handle, kind)
        del self._objects[native(handle)]


def _address(pointer: Any) -> int:
    """The real bindings also take anything with the buffer protocol."""
    return pointer if isinstance(pointer, int) else np.frombuffer(pointer, np.uint8).ctypes.data
