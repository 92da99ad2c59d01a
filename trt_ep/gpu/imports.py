"""Imports a tensor of any library, and orders a session's work after the work that produces it."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any, Self

import numpy as np

from trt_ep.errors import InvalidArgument, TrtEpError
from trt_ep.gpu import dlpack
from trt_ep.gpu.cuda import LEGACY_STREAM
from trt_ep.gpu.dlpack import TensorView
from trt_ep.gpu.tensors import DeviceResources, DeviceTensor
from trt_ep.spec.dtypes import Array


class StreamWaits:
    """Orders a session's work after other libraries' streams. However many tensors name a stream, it waits once."""

    def __init__(self, gpu: DeviceResources | None) -> None:
        """The GPU must be current. The waits are made when the `with` block ends."""
        self.gpu = gpu
        self._streams: set[int | None] = set()
        self._consumers: set[int] = set()
        self._stream_lease: AbstractContextManager[int] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: Any) -> None:
        if self._stream_lease:
            self._stream_lease.__exit__(*failure)
        if self.gpu is None or failure[0] is not None:
            return
        for stream in self._streams:
            self.gpu.wait_for(stream)
        if self._consumers:
            self.gpu.wait_for_consumers(self._consumers)

    def after(self, *streams: int | None) -> None:
        """Adds streams that a producer names to those that will be waited for."""
        self._streams.update(streams)

    def after_consumers(self, tensor: DeviceTensor) -> None:
        """Adds the streams that a tensor has been exported to, which may no longer exist."""
        self._consumers.update(tensor.consumers)

    def stream(self, gpu: DeviceResources) -> int:
        """Returns the stream to pass to a DLPack producer, which makes that stream wait for its work."""
        if not self._stream_lease:
            lease = gpu.stream()
            self._stream = lease.__enter__()
            self._stream_lease = lease
        return self._stream


def is_foreign_tensor(value: object) -> bool:
    """Whether it has DLPack or `__cuda_array_interface__`."""
    return hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")


def is_on_host(value: object) -> bool:
    """Whether DLPack says that it is in host memory."""
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in (dlpack.CPU, dlpack.PINNED)


def import_tensor(value: Any, waits: StreamWaits, name: str, to_write: bool = False) -> Array | DeviceTensor:
    """Returns another library's tensor as one that shares its memory. Raises InvalidArgument if it cannot be used."""
    gpu = waits.gpu
    try:
        if is_on_host(value):
            return dlpack.as_array(dlpack.borrow(value, None))
        if gpu is None:
            raise BufferError("it is on a GPU, and this session has none")
        view = _borrow(value, gpu, waits)
    except TrtEpError:
        raise
    except (BufferError, RuntimeError, TypeError, ValueError, KeyError) as error:
        raise InvalidArgument(f"Cannot use the tensor given for {name!r}: {error}") from error
    if not _is_contiguous(view):
        raise InvalidArgument(f"The GPU tensor given for {name!r} is not contiguous. Make a contiguous copy of it.")
    if to_write and view.read_only:
        raise InvalidArgument(f"The tensor given for the output {name!r} is read-only")
    tensor = DeviceTensor(view.address, view.shape, view.dtype, view.owner)
    if not hasattr(value, "__dlpack__"):  # A DLPack producer has already said which GPU the tensor is on.
        check_location(tensor, gpu, name)
    return tensor


def check_location(tensor: DeviceTensor, gpu: DeviceResources, name: str) -> None:
    """Raises unless both ends of a tensor are on this GPU, which also catches most buffers that are too small."""
    kinds = gpu.cuda.api.cudaMemoryType
    if not tensor.nbytes:
        return
    for offset in (0, tensor.nbytes - 1):
        found = gpu.cuda.call("cudaPointerGetAttributes", tensor.address + offset)
        if found.type not in (kinds.cudaMemoryTypeDevice, kinds.cudaMemoryTypeManaged):
            problem = f"is too small for shape {list(tensor.shape)}" if offset else "is not device memory"
            raise InvalidArgument(f"The buffer given for {name!r} {problem}")
        if found.type == kinds.cudaMemoryTypeDevice and found.device != gpu.cuda.ordinal:
            raise InvalidArgument(
                f"The buffer given for {name!r} is on GPU {found.device}, and the session is on GPU {gpu.cuda.ordinal}"
            )


def _borrow(value: Any, gpu: DeviceResources, waits: StreamWaits) -> TensorView:
    if hasattr(value, "__dlpack__"):
        kind, ordinal = value.__dlpack_device__()
        if kind not in (dlpack.CUDA, dlpack.MANAGED):
            raise BufferError(f"it is on a device of DLPack type {int(kind)}, which is not CUDA")
        if ordinal != gpu.cuda.ordinal:
            raise BufferError(f"it is on GPU {ordinal}, and the session is on GPU {gpu.cuda.ordinal}")
        return dlpack.borrow(value, waits.stream(gpu))
    interface = value.__cuda_array_interface__
    if interface.get("mask") is not None or interface.get("stream") == 0:
        raise BufferError("its __cuda_array_interface__ has a mask, or the forbidden stream 0")
    # Before version 3 a producer could not name its stream, and most work on the default one.
    waits.after(interface.get("stream", LEGACY_STREAM))
    address, read_only = interface["data"]
    dtype = np.dtype(interface["typestr"])
    return TensorView(address or 0, tuple(interface["shape"]), interface.get("strides"), dtype, value, read_only)


def _is_contiguous(view: TensorView) -> bool:
    if view.strides is None or 0 in view.shape:
        return True
    expected = view.dtype.itemsize
    for size, stride in zip(view.shape[::-1], view.strides[::-1], strict=True):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True
