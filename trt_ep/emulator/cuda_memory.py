"""Stands in for the calls of `cuda.bindings.runtime` that allocate, free, fill and copy."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any, SupportsInt

import numpy as np
from cuda.bindings import runtime as real

from trt_ep.emulator.cuda_calls import CallFailed, CudaCalls, Error, cuda_call
from trt_ep.emulator.memory import Region
from trt_ep.emulator.streams import Stream, Work, native

Kind = real.cudaMemcpyKind

# Each kind of copy says whether its source and its target are on the device. The default kind leaves that open.
_IS_ON_DEVICE = {
    Kind.cudaMemcpyHostToHost: (False, False),
    Kind.cudaMemcpyHostToDevice: (False, True),
    Kind.cudaMemcpyDeviceToHost: (True, False),
    Kind.cudaMemcpyDeviceToDevice: (True, True),
    Kind.cudaMemcpyDefault: (None, None),
}


class MemoryCalls(CudaCalls):
    """The part of `CudaRuntime` that stands in for CUDA's memory calls."""

    @cuda_call(2)
    def cudaMemGetInfo(self) -> tuple[int, int]:
        with self._machine.lock:
            return self._machine.memory.free_on(self._machine.device), self._machine.memory.limit

    @cuda_call(1, Error.cudaErrorMemoryAllocation, unsafe=True)
    def cudaMalloc(self, size: int) -> int:
        return self._allocate(size, self._machine.device)

    @cuda_call(1, Error.cudaErrorMemoryAllocation, unsafe=True)
    def cudaHostAlloc(self, size: int, flags: int) -> int:
        return self._allocate(size, None)

    @cuda_call(1, Error.cudaErrorMemoryAllocation, unsafe=True)
    def cudaMallocHost(self, size: int) -> int:
        return self._allocate(size, None)

    @cuda_call(unsafe=True)
    def cudaFree(self, devPtr: int) -> None:
        self._free(devPtr, pinned=False)

    @cuda_call(unsafe=True)
    def cudaFreeHost(self, ptr: int) -> None:
        self._free(ptr, pinned=True)

    @cuda_call(1)
    def cudaDeviceGetMemPool(self, device: int) -> object:
        return real.cudaMemPool_t(device + 1)

    @cuda_call(1)
    def cudaMemPoolGetAttribute(self, memPool: object, attr: object) -> int:
        return self._machine.memory.release_thresholds[_device_of(memPool, attr)]

    @cuda_call()
    def cudaMemPoolSetAttribute(self, memPool: object, attr: object, value: SupportsInt) -> None:
        self._machine.memory.release_thresholds[_device_of(memPool, attr)] = int(value)

    @cuda_call()
    def cudaMemPoolTrimTo(self, memPool: object, minBytesToKeep: int) -> None:
        with self._machine.lock:
            self._machine.memory.shrink_pool(native(memPool) - 1, minBytesToKeep)

    @cuda_call(1)
    def cudaPointerGetAttributes(self, ptr: int) -> SimpleNamespace:
        with self._machine.lock:
            block = self._machine.memory.find(int(ptr))
        kinds = real.cudaMemoryType
        if block is None:
            return SimpleNamespace(type=kinds.cudaMemoryTypeUnregistered, device=-2)
        kind = kinds.cudaMemoryTypeHost if block.device is None else kinds.cudaMemoryTypeDevice
        return SimpleNamespace(type=kind, device=block.device or 0)

    @cuda_call()
    def cudaMemcpyAsync(self, dst: Any, src: Any, count: int, kind: object, stream: object) -> None:
        self._copy(_address(dst), _address(src), count, kind, self._stream(stream))

    @cuda_call(unsafe=True)
    def cudaMemcpy(self, dst: Any, src: Any, count: int, kind: object) -> None:
        self._copy(_address(dst), _address(src), count, kind, self._stream(0))
        self._wait(self._stream(0).mark())

    @cuda_call()
    def cudaMemsetAsync(self, devPtr: int, value: int, count: int, stream: object) -> None:
        target = self._region(int(devPtr), count, True, "the target of a memset")
        self._stream(stream).enqueue(
            Work("a memset", lambda: target.write(bytes([value & 0xFF]) * count), (), [target])
        )

    def _allocate(self, size: int, device: int | None) -> int:
        with self._machine.lock:
            if self._machine.memory.free_on(device) < size:
                raise CallFailed(Error.cudaErrorMemoryAllocation)
            return self._machine.memory.allocate(size, device) if size else 0

    def _free(self, address: int, pinned: bool) -> None:
        with self._machine.lock:
            if address and not self._machine.memory.free(int(address), pinned):
                raise CallFailed(Error.cudaErrorInvalidValue)

    def _region(self, address: int, size: int, on_device: bool | None, what: str) -> Region:
        """Returns the memory at an address, which must be where `on_device` says. None allows either side."""
        with self._machine.lock:
            block = self._machine.memory.find(address)
            device = block.device if block else None
            if on_device is not None and on_device != (device is not None):
                device = self._machine.device if on_device else None
            region = self._machine.memory.region(address, size, device, what)
        if region is None:
            raise CallFailed(Error.cudaErrorInvalidValue)
        return region

    def _copy(self, target_address: int, source_address: int, size: int, kind: object, stream: Stream) -> None:
        if not size:
            return
        from_device, to_device = _IS_ON_DEVICE[kind]
        source = self._region(source_address, size, from_device, "the source of a copy")
        target = self._region(target_address, size, to_device, "the target of a copy")
        if source.overlaps(target):
            self._machine.violations.append("a copy overlaps itself")
        on_host = source.block is None or source.block.device is None
        written_by_stream = stream.has_host_function_queued() or (
            source.block is not None
            and any(a.writes and a.end.is_pending() and a.region.overlaps(source) for a in source.block.accesses)
        )
        # CUDA reads ordinary host memory as the copy is queued, and pinned memory only when the copy runs.
        as_queued = source.read() if on_host and not stream.capture else None

        def perform() -> None:
            data = as_queued if source.block is None and as_queued else source.read()
            if as_queued is not None and data != as_queued and not written_by_stream:
                self._machine.violations.append("pinned memory was changed while a copy from it was queued")
            target.write(data)

        stream.enqueue(Work("a copy", perform, [source], [target]))


def _device_of(pool: object, attribute: object) -> int:
    """Returns a pool's device, N for the handle N + 1. Fails for any attribute but the release threshold."""
    if attribute != real.cudaMemPoolAttr.cudaMemPoolAttrReleaseThreshold:
        raise CallFailed(Error.cudaErrorNotSupported)
    return native(pool) - 1


def _address(pointer: Any) -> int:
    """Returns a pointer as a number. Like the real bindings, it also takes anything with the buffer protocol."""
    return pointer if isinstance(pointer, int) else np.frombuffer(pointer, np.uint8).ctypes.data
