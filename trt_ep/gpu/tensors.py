"""Tensors on a GPU, and the copies that no engine's own stream makes."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Iterator, Set
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import numpy as np

from trt_ep.errors import InvalidArgument
from trt_ep.gpu import staged_copy
from trt_ep.gpu.cuda import LEGACY_STREAM, Cuda, aligned
from trt_ep.gpu.device import Device
from trt_ep.gpu.pool import NO_CAPTURES, Pool
from trt_ep.spec.dtypes import Array
from trt_ep.spec.profiles import Shape

_MANY = 4

last_change = object()
"""Replaced whenever any tensor's version rises, so that a steady run need not read the version of each."""


class DeviceTensor:
    """A contiguous tensor in device memory, which `owner` keeps alive."""

    __slots__ = ("address", "consumers", "dtype", "host", "nbytes", "owner", "shape", "user", "version")

    def __init__(self, address: int, shape: Shape, dtype: np.dtype[Any], owner: Any, nbytes: int = 0) -> None:
        self.address = address
        self.shape = shape
        self.dtype = dtype
        self.nbytes = nbytes or math.prod(shape) * dtype.itemsize
        self.owner = owner
        self.host: Array | None = None  # A copy, if the step that made it knew that one would be needed.
        self.user: DeviceResources | None = None  # The last session that queued work for it on a user's stream.
        self.consumers: tuple[int, ...] = ()  # The streams of other libraries that it has been exported to.
        self.version = 0  # Rises when work on it may have been queued on a stream that a binding does not know of.

    def raise_version(self) -> None:
        """Tells the bindings that hold the tensor to work out again which streams they must follow."""
        global last_change
        self.version += 1
        last_change = object()

    def is_same(self, other: DeviceTensor) -> bool:
        """Whether both are the same memory, read in the same way."""
        return self.address == other.address and self.shape == other.shape and self.dtype == other.dtype

    def with_host_copy(self, host: Array) -> DeviceTensor:
        """A new tensor, since the caller's own must not keep a copy that can go stale."""
        twin = DeviceTensor(self.address, self.shape, self.dtype, self.owner)
        twin.host = host
        return twin


class DeviceResources:
    """One session's share of a device. Its methods need that device to be current."""

    def __init__(
        self, device: Device, user_stream: int | None = None, capture_lock: AbstractContextManager[Any] = NO_CAPTURES
    ) -> None:
        """`capture_lock` is held by whoever captures a CUDA graph, which a wait for the whole GPU would spoil."""
        self.cuda = Cuda(device)
        self.pool = Pool(self.cuda, capture_lock=capture_lock)
        self._capture_lock = capture_lock
        self._pinned = Pool(self.cuda, pinned=True)
        self.user_stream = user_stream
        self.managers: list[Any] = []  # Of the session's engines, which make room for each other.
        self.loading = (
            threading.RLock()
        )  # Held to load or evict an engine, so that none takes memory unseen by the others.
        self.transferring: set[object] = set()  # The runs that hold large host tensors here, and no slot for them.
        self.crowded_until = 0.0
        self._idle_streams: deque[int] = deque()
        self._queued_copies: deque[tuple[int, DeviceTensor, DeviceTensor]] = deque()  # With the event after each.
        self._closed = False

    def empty(self, shape: Shape, dtype: np.dtype[Any], stream: int | None = None) -> DeviceTensor:
        """A tensor from the pool, ready for work on `stream`, or on any if that is None."""
        tensor = DeviceTensor(0, shape, dtype, None)
        tensor.owner = buffer = self.pool.take(tensor.nbytes, stream)
        tensor.address = buffer.address
        return tensor

    def zeros(self, shape: Shape, dtype: np.dtype[Any]) -> DeviceTensor:
        """A tensor from the pool, cleared."""
        tensor = self.empty(shape, dtype)
        if tensor.nbytes:
            with self.stream() as stream:
                self.cuda.call("cudaMemsetAsync", tensor.address, 0, tensor.nbytes, stream)
        return tensor

    def empty_alike(self, count: int, shape: Shape, dtype: np.dtype[Any], stream: int) -> list[DeviceTensor]:
        """Many, such as a decoder's caches, share one block, so that it takes one allocation when they grow."""
        if count < _MANY:
            return [self.empty(shape, dtype, stream) for _ in range(count)]
        nbytes = math.prod(shape) * dtype.itemsize
        buffer = self.pool.take(count * aligned(nbytes), stream)
        addresses = range(buffer.address, buffer.address + count * aligned(nbytes), aligned(nbytes))
        return [DeviceTensor(address, shape, dtype, buffer, nbytes) for address in addresses]

    def to_host(self, tensor: Any) -> Any:
        """Anything but a device tensor comes back as it is."""
        if type(tensor) is not DeviceTensor:
            return tensor
        if tensor.host is not None:
            return tensor.host
        array = np.empty(tensor.shape, tensor.dtype)
        if tensor.nbytes >= staged_copy.LARGE_BYTES and not self._closed:
            with self.stream() as stream:
                staged_copy.download(self.cuda, self._pinned, array.reshape(-1).view(np.uint8), tensor.address, stream)
        else:
            self._copy(array.ctypes.data, tensor.address, tensor.nbytes, self.cuda.to_host)
        return array

    def clone(self, source: Array | DeviceTensor) -> DeviceTensor:
        """A copy on the GPU."""
        target = self.empty(source.shape, source.dtype)
        self.assign(target, source)
        return target

    def assign(self, target: DeviceTensor, source: Array | DeviceTensor) -> None:
        """Copies between tensors of one size. A host source is the caller's again on return."""
        if isinstance(source, DeviceTensor):
            self._copy(target.address, source.address, target.nbytes, self.cuda.within_device)
            if self.user_stream is not None:
                self._keep_until_copied(target, source)
            return
        dense = np.asarray(source, order="C")
        if target.nbytes >= staged_copy.LARGE_BYTES and not self._closed and not self._is_pinned(dense):
            with self.stream() as stream:
                staged_copy.upload(self.cuda, self._pinned, target.address, dense.reshape(-1).view(np.uint8), stream)
        else:
            self._copy(target.address, dense.ctypes.data, target.nbytes, self.cuda.to_device)

    def overwrite(self, target: DeviceTensor, result: Array | DeviceTensor, name: str) -> None:
        """Puts an output in the buffer that the caller gave for it."""
        check_fits(result.shape, target.shape, name)
        if not isinstance(result, DeviceTensor) or result.address != target.address:
            self.assign(target, result)

    def review(self) -> None:
        """Gives back the memory that traffic has not needed for a while."""
        if self._queued_copies:
            with self.cuda.current():
                self._forget_finished_copies()
        self.pool.review()
        self._pinned.review()

    def wait_for(self, stream: int | None) -> None:
        """Orders all later work of this session after what is now queued on `stream`."""
        if stream is not None and self.user_stream is not None:
            self.cuda.order(self.user_stream, stream)
        elif stream is not None:
            self.cuda.call("cudaStreamSynchronize", stream)

    def wait_for_consumers(self, streams: Set[int]) -> None:
        """Orders all later work of this session after what other libraries have queued on these streams.

        A consumer may have destroyed its own stream, and CUDA does not survive the use of such a handle.
        So the only safe wait for one is a wait for the whole GPU.
        """
        others = streams - {self.user_stream}
        if others == {LEGACY_STREAM}:
            self.wait_for(LEGACY_STREAM)
        elif others:
            self.synchronize_device()

    def synchronize_device(self) -> None:
        """Waits for every stream of the GPU."""
        with self._capture_lock:
            self.cuda.call("cudaDeviceSynchronize")

    def synchronize(self) -> None:
        """Waits for the user's stream. Without one, nothing is ever left queued."""
        if self.user_stream is not None:
            self.cuda.call("cudaStreamSynchronize", self.user_stream)

    @contextmanager
    def stream(self) -> Iterator[int]:
        """The user's stream if there is one. Otherwise a non-blocking stream, which is drained as the block ends."""
        if self.user_stream is not None:
            try:
                yield self.user_stream
            except BaseException:  # The memory of a copy that is still queued is about to go.
                self.cuda.clean_up("cudaStreamSynchronize", self.user_stream)
                raise
            return
        try:
            stream = self._idle_streams.pop()
        except IndexError:
            stream = self.cuda.new_stream()
        try:
            yield stream
            self.cuda.call("cudaStreamSynchronize", stream)
        except BaseException:
            self.cuda.clean_up("cudaStreamSynchronize", stream)
            raise
        finally:
            self._idle_streams.append(stream)
            if self._closed:
                self._destroy_streams()

    def close(self) -> None:
        """Tensors that the user still holds stay usable."""
        self._closed = True
        with self.cuda.current_to_free():
            if self.user_stream is not None:
                self.cuda.clean_up("cudaStreamSynchronize", self.user_stream)
                self.user_stream = None  # The user is now free to destroy it.
            while self._queued_copies:
                self.cuda.clean_up("cudaEventDestroy", self._queued_copies.pop()[0])
            self._destroy_streams()
        self.pool.close()
        self._pinned.close()

    def _is_pinned(self, array: Array) -> bool:
        """Such memory, as PyTorch's `pin_memory` gives, goes straight to the GPU."""
        found = self.cuda.call("cudaPointerGetAttributes", array.ctypes.data)
        return bool(found.type == self.cuda.api.cudaMemoryType.cudaMemoryTypeHost)

    def _copy(self, target: int, source: int, size: int, kind: Any) -> None:
        if not size:
            return
        with self.stream() as stream:
            self.cuda.call("cudaMemcpyAsync", target, source, size, kind, stream)
            if kind is not self.cuda.within_device:
                self.synchronize()  # Host memory is the caller's again on return.

    def _keep_until_copied(self, target: DeviceTensor, source: DeviceTensor) -> None:
        """A copy on the user's stream is only queued, and the caller may drop either tensor at once."""
        with self.stream() as stream:
            self._forget_finished_copies()
            self._queued_copies.append((self.cuda.mark(stream), target, source))

    def _forget_finished_copies(self) -> None:
        with suppress(IndexError):
            while True:
                copy = self._queued_copies.popleft()
                if self.cuda.api.cudaEventQuery(copy[0])[0]:
                    self.cuda.api.cudaGetLastError()  # Clears "not ready", which other code could take for a failure.
                    self._queued_copies.appendleft(copy)
                    return
                self.cuda.clean_up("cudaEventDestroy", copy[0])

    def _destroy_streams(self) -> None:
        try:
            while True:
                self.cuda.clean_up("cudaStreamDestroy", self._idle_streams.pop())
        except IndexError:
            pass


def check_fits(shape: Shape, buffer_shape: Shape, name: str) -> None:
    """For an output, and the buffer that the caller gave for it."""
    if shape != buffer_shape:
        raise InvalidArgument(f"The output {name!r} has shape {list(shape)}, but its buffer has {list(buffer_shape)}")
