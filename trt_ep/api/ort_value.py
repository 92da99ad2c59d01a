"""ONNX Runtime's OrtValue, for host and device memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np
import numpy.typing as npt
import onnxruntime

from trt_ep.api.device_choice import DeviceArgument, device_for_tensors
from trt_ep.errors import InvalidArgument
from trt_ep.fallback.ort_model import unwrap, wrap
from trt_ep.gpu import dlpack
from trt_ep.gpu.cuda import LEGACY_STREAM
from trt_ep.gpu.device import Device
from trt_ep.gpu.imports import StreamWaits, import_tensor, is_on_host
from trt_ep.gpu.pool import UNKNOWN_STREAM, Buffer
from trt_ep.gpu.tensors import DeviceResources, DeviceTensor
from trt_ep.runtime.cuda_graph import capture_lock
from trt_ep.spec import dtypes
from trt_ep.spec.dtypes import Array

Tensor: TypeAlias = Array | DeviceTensor
ElementTypeArgument: TypeAlias = "npt.DTypeLike | int | None"
"""A NumPy type, or ONNX's number for one."""

_PER_THREAD_STREAM = 2


class OrtValue(onnxruntime.OrtValue):
    """A tensor on the host or a GPU. Make one with a class method, or get it from a session."""

    _gpu: DeviceResources | None = None
    _producer: object = None  # Another library's tensor, if this value shares its memory.
    # ONNX Runtime reads these two attributes of any value that it is given.
    _session = None
    _is_webgpu_buffer = False

    def __init__(self, value: Any, gpu: DeviceResources | None = None) -> None:
        self._value = value
        if gpu and type(value) is DeviceTensor:
            self._gpu = gpu
            if gpu.user_stream is not None:
                value.user = gpu

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: DeviceArgument = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """Returns a value that shares the array's memory on the host, or holds a copy on a GPU or an Emulator."""
        array = np.asarray(numpy_obj, numpy_obj.dtype.newbyteorder("="), order="C")
        if device_type == "cpu":
            return cls(array)
        value = cls.ortvalue_from_shape_and_type(array.shape, array.dtype, device_type, device_id)
        value.update_inplace(array)
        return value

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> OrtValue:
        """Reads the array's bytes as an ONNX type that NumPy lacks, such as bfloat16."""
        return cls.ortvalue_from_numpy(data.view(element_dtype(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: ElementTypeArgument,
        device_type: DeviceArgument = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: onnxruntime.OrtMemoryInfo | None = None,
    ) -> OrtValue:
        """Returns a new tensor. On a GPU it starts as zeros."""
        if memory_info is not None:
            device_type, device_id = place_of(memory_info)
        if device_type == "cpu":
            return cls(np.empty(shape, element_dtype(element_type)))
        return zeros_on(device_for_tensors(device_type, device_id), shape, element_type)

    @classmethod
    def ort_value_from_sparse_tensor(cls, sparse_tensor: onnxruntime.SparseTensor) -> onnxruntime.OrtValue:
        """Returns ONNX Runtime's own OrtValue, since only the fallback can read a sparse tensor."""
        return onnxruntime.OrtValue.ort_value_from_sparse_tensor(sparse_tensor)

    def as_sparse_tensor(self) -> NoReturn:
        raise InvalidArgument("This OrtValue holds no sparse tensor")

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        """Returns a value that shares the memory of another library's tensor."""
        if is_on_host(data):
            return cls(import_tensor(data, StreamWaits(None), "OrtValue"))
        _, device_id = data.__dlpack_device__()
        gpu = _sessionless_gpu(device_for_tensors("cuda", device_id))
        with gpu.cuda.current(), StreamWaits(gpu) as waits:
            value = cls(import_tensor(data, waits, "OrtValue"), gpu)
        value._producer = data
        return value

    def data_ptr(self) -> int:
        """Returns the address of the first element, on the value's own device."""
        if self._gpu:
            self._export(LEGACY_STREAM)  # A bare pointer names no stream, and most libraries work on this one.
        return self._address

    def device_name(self) -> str:
        """Returns "cpu" or "cuda". A value on the emulator says "cuda"."""
        return "cuda" if self._gpu else "cpu"

    def shape(self) -> list[int]:
        """Returns the size of each dimension."""
        return list(self._value.shape)

    def data_type(self) -> str:
        """Returns the type as ONNX writes it, such as `tensor(float)`."""
        if self.is_tensor():
            return self._element().name
        return f"seq({OrtValue(self._value[0]).data_type()})"

    def element_type(self) -> int:
        """Returns ONNX's number for the type of the elements."""
        return self._element().onnx

    def tensor_size_in_bytes(self) -> int:
        return int(self._value.nbytes)

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray | DeviceTensor)

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list)

    def numpy(self) -> Any:
        """Returns the array itself if it is on the host, and a copy if it is on a GPU."""
        if not self._gpu:
            return self._value
        with self._gpu.cuda.current():
            with StreamWaits(self._gpu) as waits:
                tensor = self._for_session(waits, "OrtValue")
            return self._gpu.to_host(tensor)

    def update_inplace(self, data: Any) -> None:
        """Overwrites the elements from an array or an OrtValue. Raises InvalidArgument if its shape or type differs."""
        shared = host_array(data)
        if shared is not None:
            data = shared
        source: Any = data._value if isinstance(data, OrtValue) else data
        if (source.shape, source.dtype) != (self._value.shape, self._value.dtype):
            raise InvalidArgument(
                f"Cannot update a {self._value.dtype} tensor of shape {self.shape()} "
                f"from a {source.dtype} one of shape {list(source.shape)}"
            )
        if not self._gpu:
            self._value[...] = data.numpy() if isinstance(data, OrtValue) else data
            return
        with self._gpu.cuda.current():
            with StreamWaits(self._gpu) as waits:
                target = self._for_session(waits, "OrtValue")
                source = data._for_session(waits, "data") if isinstance(data, OrtValue) else data
            self._gpu.assign(target, source)

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> Array:
        array = self.numpy()
        if copy is None:  # NumPy 1 refuses `copy=None`.
            return np.asarray(array, dtype)
        return np.array(array, dtype, copy=copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (dlpack.CUDA, self._gpu.cuda.ordinal) if self._gpu else (dlpack.CPU, 0)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("An OrtValue is exported only where it is, and without a copy")
        if not self.is_tensor() or self._element().dlpack_code is None or (self._gpu and stream == 0):
            raise BufferError("DLPack takes only numeric tensors, and has no CUDA stream 0")
        if self._gpu:
            writing_stream = self._export(_consumer_stream(stream))
            if writing_stream is not None and stream != -1:  # With -1 the consumer asks for no ordering.
                with self._gpu.cuda.current():
                    self._gpu.cuda.order(stream or LEGACY_STREAM, writing_stream)
        strides = None if self._gpu else self._value.strides
        view = dlpack.TensorView(self._address, self._value.shape, strides, self._value.dtype, self._value)
        return dlpack.export(view, self.__dlpack_device__(), max_version)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if not self._gpu:
            raise AttributeError("An OrtValue on the host has no __cuda_array_interface__")
        return {
            "version": 3,
            "data": (self._value.address if self._value.nbytes else 0, False),
            "shape": self._value.shape,
            "strides": None,
            "typestr": self._value.dtype.str,
            "stream": self._export(UNKNOWN_STREAM),
        }

    @property
    def _ortvalue(self) -> Any:
        """ONNX Runtime's C object for the same memory. Its own sessions and options take a value through this."""
        if not self._gpu:
            # The wrapper may hold a contiguous copy, which the C object does not keep alive.
            self._wrapped = wrap(self._value)
            return self._wrapped._ortvalue
        if not self._gpu.cuda.device.is_hardware:
            raise InvalidArgument("ONNX Runtime cannot read a tensor on the emulator. Give it numpy() instead.")
        return onnxruntime.capi._pybind_state.OrtValue.from_dlpack(self.__dlpack__(), False)

    @property
    def _address(self) -> int:
        return int(self._value.address if self._gpu else self._value.ctypes.data)

    def _export(self, consumer: int) -> int | None:
        """Records that another library may use the tensor on this stream. Returns a stream that may be writing it."""
        tensor = self._value
        if isinstance(tensor.owner, Buffer):
            tensor.owner.lend(consumer)
        if consumer not in tensor.consumers:
            tensor.consumers += (consumer,)
            tensor.raise_version()
        return tensor.user.user_stream if tensor.user else None

    def _for_session(self, waits: StreamWaits, name: str) -> Any:
        """Returns the tensor, which is ready for the work of the session on `waits.gpu` once `waits` ends."""
        tensor = self._value
        own_gpu = self._gpu
        if not own_gpu:
            return tensor
        gpu = waits.gpu
        if gpu is None or (gpu is not own_gpu and not _is_same_device(gpu, own_gpu)):
            devices = _describe_devices(own_gpu, gpu)
            raise InvalidArgument(f"The tensor given for {name!r} is on another device than the session: {devices}")
        # A session on a user's stream returns before its work is done, so the tensor remembers the last such session.
        user = gpu if gpu.user_stream is not None else None
        if tensor.user is not user:
            if tensor.user:
                gpu.wait_for(tensor.user.user_stream)
            tensor.user = user
            tensor.raise_version()
        if tensor.consumers:
            waits.after_consumers(tensor)
        if self._producer is not None:  # The other library may have written to it since, so it is imported again.
            return import_tensor(self._producer, waits, name)
        return tensor

    def _element(self) -> dtypes.ElementType:
        dtype = self._value.dtype
        return dtypes.BY_NAME[dtypes.STRING] if dtype.kind == "U" else dtypes.BY_NUMPY[dtype.name]


def zeros_on(device: Device, shape: Sequence[int], element_type: ElementTypeArgument) -> OrtValue:
    """Returns a new tensor on a GPU, which belongs to no session."""
    dtype = element_dtype(element_type)
    if dtype.kind in "OU":
        raise InvalidArgument("Strings cannot be kept on a GPU")
    gpu = _sessionless_gpu(device)
    with gpu.cuda.current():
        # The tensor may become a KV cache, where a NaN in the unused part would reach the results.
        return OrtValue(gpu.zeros(checked_shape(shape), dtype), gpu)


def place_of(memory_info: onnxruntime.OrtMemoryInfo) -> tuple[str, int]:
    """Returns the device type and number that an OrtMemoryInfo stands for."""
    return ("cuda", memory_info.device_id) if memory_info.name == "Cuda" else ("cpu", 0)


def host_array(value: Any) -> Array | None:
    """Returns the memory of a host tensor in ONNX Runtime's own OrtValue as an array, and None for anything else."""
    if isinstance(value, OrtValue) or not isinstance(value, onnxruntime.OrtValue):
        return None
    if not value.is_tensor() or value.device_name() != "cpu":
        return None
    if value.data_type() == dtypes.STRING or value.data_type() not in dtypes.BY_NAME:
        return unwrap(value)
    dtype = dtypes.BY_NAME[value.data_type()].dtype
    return dlpack.as_array(dlpack.TensorView(value.data_ptr(), tuple(value.shape()), None, dtype, value))


def copy_tensors(
    src: Sequence[onnxruntime.OrtValue], dst: Sequence[onnxruntime.OrtValue], stream: object = None
) -> None:
    """Copies each OrtValue into its counterpart, and returns when that is done."""
    if len(src) != len(dst):
        raise InvalidArgument(f"copy_tensors has {len(src)} sources for {len(dst)} destinations")
    for source, target in zip(src, dst, strict=True):
        shared = host_array(target)
        if shared is not None:
            target = OrtValue(shared)
        target.update_inplace(source)


def _is_same_device(first: DeviceResources, second: DeviceResources) -> bool:
    return first.cuda.api == second.cuda.api and first.cuda.ordinal == second.cuda.ordinal


def _describe_devices(tensor_gpu: DeviceResources, session_gpu: DeviceResources | None) -> str:
    if session_gpu is None:
        return "the session has no GPU"
    tensor_place = f"GPU {tensor_gpu.cuda.ordinal} ({tensor_gpu.cuda.device.name})"
    session_place = f"GPU {session_gpu.cuda.ordinal} ({session_gpu.cuda.device.name})"
    if tensor_place == session_place:
        return "each is on an Emulator of its own"
    places = f"it is on {tensor_place}, and the session on {session_place}"
    if tensor_gpu.cuda.device.is_hardware and not session_gpu.cuda.device.is_hardware:
        return f'{places}. Make the OrtValue with the session\'s `device` in place of "cuda"'
    return places


def _consumer_stream(stream: int | None) -> int:
    """Returns the stream to wait for, given the `stream` argument of `__dlpack__`."""
    if stream == -1:
        return UNKNOWN_STREAM
    if stream is None or stream == _PER_THREAD_STREAM:  # The legacy stream waits for each thread's default stream.
        return LEGACY_STREAM
    return stream


def element_dtype(element_type: ElementTypeArgument) -> np.dtype[Any]:
    """Returns the NumPy type. Raises InvalidArgument if trt_ep does not support it."""
    try:
        if element_type is not None:
            return dtypes.BY_ONNX[element_type].dtype if isinstance(element_type, int) else np.dtype(element_type)
    except (KeyError, TypeError):
        pass
    raise InvalidArgument(f"{element_type!r} is not an element type that trt_ep supports")


def checked_shape(shape: Sequence[int] | None) -> tuple[int, ...]:
    """Returns a caller's shape as a tuple. Raises InvalidArgument if it is missing or has a negative size."""
    if shape is None or any(size < 0 for size in shape):
        raise InvalidArgument(f"{shape!r} is not a shape")
    return tuple(map(int, shape))


def _sessionless_gpu(device: Device) -> DeviceResources:
    """Returns resources for tensors that belong to no session. They are closed, so they keep no memory or stream."""
    gpu = DeviceResources(device, capture_lock=capture_lock)
    gpu.close()
    return gpu
