"""Tensors on a GPU, and a session's means to allocate and copy them outside an engine's run."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Set
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, final

import numpy as np

from trt_ep.errors import InvalidArgument
from trt_ep.gpu import staged_copy
from trt_ep.gpu.cuda import LEGACY_STREAM, Cuda, aligned
from trt_ep.gpu.device import Device
from trt_ep.gpu.pool import NO_CAPTURES, Pool
from trt_ep.gpu.vendor_types import Enumerator
from trt_ep.spec.dtypes import Array
from trt_ep.spec.profiles import Shape

_MIN_TENSORS_IN_ONE_BLOCK = 4

last_change = object()
"""Replaced whenever any tensor's version rises, so that a steady run need not read the version of each."""


@final
class DeviceTensor:
    """A contiguous tensor in device memory, which `owner` keeps alive."""

    __slots__ = ("address", "consumers", "dtype", "host", "nbytes", "owner", "shape", "user", "version")

    def __init__(self, address: int, shape: Shape, dtype: np.dtype[Any], owner: object, nbytes: int = 0) -> None:
        self.address = address
        self.shape = shape
        self.dtype = dtype
        self.nbytes = nbytes or math.prod(shape) * dtype.itemsize
        self.owner = owner
        self.host: Array | None = None  # The step that made the tensor leaves a copy here if the host needs one.
        self.user: DeviceResources | None = None  # This session was the last to use it on a user's stream.
        self.consumers: tuple[int, ...] = ()  # It has been exported to these streams of other libraries.
        self.version = 0  # This rises when a stream that a binding does not know of may have begun to use it.

    def raise_version(self) -> None:
        """Tells the bindings that hold the tensor to work out again which streams they must follow."""
        global last_change
        self.version += 1
        last_change = object()

    def is_same(self, other: DeviceTensor) -> bool:
        """Whether both are the same memory, read in the same way."""
        return self.address == other.address and self.shape == other.shape and self.dtype == other.dtype

    def with_host_copy(self, host: Array) -> DeviceTensor:
        """Returns a new tensor for the same memory, since the caller's own must not keep a copy that can go stale."""
        tensor = DeviceTensor(self.address, self.shape, self.dtype, self.owner)
        tensor.host = host
        return tensor


AnyTensor = Array | DeviceTensor
"""A tensor on the host or on a GPU."""


class DeviceResources:
    """The memory pools and copy streams of one session on one device. Its methods need that device to be current."""

    def __init__(
        self, device: Device, user_stream: int | None = None, capture_lock: AbstractContextManager[object] = NO_CAPTURES
    ) -> None:
        """`capture_lock` is held during the capture of a CUDA graph, which a wait for the whole GPU would break."""
        self.cuda = Cuda(device)
        self.pool = Pool(self.cuda, capture_lock=capture_lock)
        self._capture_lock = capture_lock
        self._pinned = Pool(self.cuda, pinned=True)
        self.user_stream = user_stream
        self._idle_streams: deque[int] = deque()
        # Each copy that is queued on the user's stream has here the event that follows it, and its two tensors.
        self._queued_copies: deque[tuple[int, DeviceTensor, DeviceTensor]] = deque()
        self._closed = False

    def empty(self, shape: Shape, dtype: np.dtype[Any], stream: int | None = None) -> DeviceTensor:
        """Returns a tensor from the pool, ready for work on `stream`, or on any if that is None."""
        tensor = DeviceTensor(0, shape, dtype, None)
        buffer = self.pool.take(tensor.nbytes, stream)
        tensor.owner = buffer
        tensor.address = buffer.address
        return tensor

    def zeros(self, shape: Shape, dtype: np.dtype[Any]) -> DeviceTensor:
        """Returns a tensor of zeros from the pool."""
        tensor = self.empty(shape, dtype)
        if tensor.nbytes:
            with self.stream() as stream:
                self.cuda.call("cudaMemsetAsync", tensor.address, 0, tensor.nbytes, stream)
        return tensor

    def empty_alike(self, count: int, shape: Shape, dtype: np.dtype[Any], stream: int) -> list[DeviceTensor]:
        """Returns equal tensors. Many, such as a decoder's KV caches, share a block and so grow in one allocation."""
        if count < _MIN_TENSORS_IN_ONE_BLOCK:
            return [self.empty(shape, dtype, stream) for _ in range(count)]
        nbytes = math.prod(shape) * dtype.itemsize
        buffer = self.pool.take(count * aligned(nbytes), stream)
        addresses = range(buffer.address, buffer.address + count * aligned(nbytes), aligned(nbytes))
        return [DeviceTensor(address, shape, dtype, buffer, nbytes) for address in addresses]

    def to_host(self, tensor: Any) -> Any:
        """Returns a device tensor as an array, and any other value, such as a sequence or a map, as it is."""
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

    def clone(self, source: AnyTensor) -> DeviceTensor:
        """Returns a copy on the GPU."""
        target = self.empty(source.shape, source.dtype)
        self.assign(target, source)
        return target

    def assign(self, target: DeviceTensor, source: AnyTensor) -> None:
        """Copies between tensors of one size. The caller may change a host source as soon as this returns."""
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

    def overwrite(self, target: DeviceTensor, result: AnyTensor, name: str) -> None:
        """Puts an output in the buffer that the caller gave for it."""
        check_fits(result.shape, target.shape, name)
        if not isinstance(result, DeviceTensor) or result.address != target.address:
            self.assign(target, result)

    def trim(self) -> None:
        """Gives back the memory that runs have not needed for a while."""
        if self._queued_copies:
            with self.cuda.current():
                self._forget_finished_copies()
        self.pool.trim_stale()
        self._pinned.trim_stale()

    def wait_for(self, stream: int | None) -> None:
        """Orders all later work of this session after what is now queued on `stream`."""
        if stream is None:
            return
        if self.user_stream is not None:
            self.cuda.order(self.user_stream, stream)
        else:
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
        """Lends the user's stream, or if there is none one from `own_stream`."""
        if self.user_stream is None:
            with self.own_stream() as stream:
                yield stream
            return
        try:
            yield self.user_stream
        except BaseException:  # The memory of a copy that is still queued is about to go.
            self.cuda.clean_up("cudaStreamSynchronize", self.user_stream)
            raise

    @contextmanager
    def own_stream(self) -> Iterator[int]:
        """Lends a non-blocking stream, which is synchronized when the block ends."""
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
        """Frees the streams and the idle memory. Tensors that the user still holds stay usable."""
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
        """Whether the array is in pinned memory, as after PyTorch's `pin_memory`, and so needs no staged copy."""
        found = self.cuda.call("cudaPointerGetAttributes", array.ctypes.data)
        return bool(found.type == self.cuda.api.cudaMemoryType.cudaMemoryTypeHost)

    def _copy(self, target: int, source: int, size: int, kind: Enumerator) -> None:
        if not size:
            return
        with self.stream() as stream:
            self.cuda.call("cudaMemcpyAsync", target, source, size, kind, stream)
            if kind is not self.cuda.within_device:
                self.synchronize()  # The caller may read or change the host memory as soon as this returns.

    def _keep_until_copied(self, target: DeviceTensor, source: DeviceTensor) -> None:
        """Keeps both tensors alive, since a copy on the user's stream is only queued and the caller may drop them."""
        with self.stream() as stream:
            self._forget_finished_copies()
            self._queued_copies.append((self.cuda.mark(stream), target, source))

    def _forget_finished_copies(self) -> None:
        with suppress(IndexError):
            while True:
                copy = self._queued_copies.popleft()
                event = copy[0]
                (status,) = self.cuda.api.cudaEventQuery(event)
                if status:
                    self.cuda.api.cudaGetLastError()  # This clears "not ready", which others could take for a failure.
                    self._queued_copies.appendleft(copy)
                    return
                self.cuda.clean_up("cudaEventDestroy", event)

    def _destroy_streams(self) -> None:
        with suppress(IndexError):
            while True:
                self.cuda.clean_up("cudaStreamDestroy", self._idle_streams.pop())


def check_fits(shape: Shape, buffer_shape: Shape, name: str) -> None:
    """Raises InvalidArgument unless an output has the shape of the buffer that the caller gave for it."""
    if shape != buffer_shape:
        raise InvalidArgument(f"The output {name!r} has shape {list(shape)}, but its buffer has {list(buffer_shape)}")
