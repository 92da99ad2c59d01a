"""DLPack capsules, read and written with ctypes."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

import numpy as np

from trt_ep.spec import dtypes
from trt_ep.spec.profiles import Shape

CPU, CUDA, PINNED, MANAGED = 1, 2, 3, 13
_VERSION = (1, 0)
_READ_ONLY = 1


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


# These prototypes are made here, because every other library shares and may change those of `ctypes.pythonapi`.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class TensorView(NamedTuple):
    """A tensor in another object's memory, which is valid while `owner` lives."""

    address: int
    shape: Shape
    strides: Shape | None  # They count bytes, and None means C order.
    dtype: np.dtype[Any]
    owner: object
    read_only: bool = False


def borrow(producer: Any, stream: int | None) -> TensorView:
    """Returns a view of a producer's tensor. Raises BufferError if its type or its capsule is not supported.

    The producer makes `stream` wait for its work. The capsule stays unconsumed, so its destructor frees the tensor.
    """
    try:
        capsule = producer.__dlpack__(stream=stream, max_version=_VERSION)
    except TypeError:
        capsule = producer.__dlpack__(stream=stream)
    tensor, flags = _open(capsule)
    kinds = (entry for entry in dtypes.BY_NAME.values() if entry.dlpack_code == tensor.code and tensor.lanes == 1)
    dtype = next((entry.dtype for entry in kinds if entry.dtype.itemsize * 8 == tensor.bits), None)
    if dtype is None:
        raise BufferError(f"its type (DLPack code {tensor.code}, {tensor.bits} bits) is not supported")
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    strides = None
    if tensor.strides:
        strides = tuple(step * dtype.itemsize for step in tensor.strides[: tensor.ndim])
    address = (tensor.data or 0) + tensor.byte_offset
    return TensorView(address, shape, strides, dtype, (capsule, producer), bool(flags & _READ_ONLY))


def export(view: TensorView, device: tuple[int, int], max_version: tuple[int, int] | None) -> object:
    """Returns a capsule for the view. NumPy makes it, so its deleter is C code, safe on any thread and at exit."""
    array = as_array(view._replace(dtype=np.dtype(f"u{view.dtype.itemsize}")))
    try:
        capsule = array.__dlpack__(max_version=max_version)
    except TypeError:  # NumPy before 2.1 makes only unversioned capsules, which every consumer must take.
        capsule = array.__dlpack__()
    tensor, _ = _open(capsule)
    tensor.device_type, tensor.device_id = device
    if 0 in view.shape and device[0] != CPU:
        tensor.data = None  # An empty tensor would otherwise keep NumPy's host pointer.
    tensor.code = dtypes.BY_NUMPY[view.dtype.name].dlpack_code
    return capsule


def as_array(view: TensorView) -> dtypes.Array:
    """Returns the view as an array that keeps its owner alive. This reads nothing at the address."""
    if 0 in view.shape:
        return np.empty(view.shape, view.dtype)
    return np.asarray(_ArrayInterface(view)).view(view.dtype)


class _ArrayInterface:
    def __init__(self, view: TensorView) -> None:
        self.owner = view.owner
        self.__array_interface__ = {
            "version": 3,
            "data": (view.address, view.read_only),
            "shape": view.shape,
            "strides": view.strides,
            "typestr": f"<u{view.dtype.itemsize}",
        }


def _open(capsule: object) -> tuple[_DLTensor, int]:
    name = _capsule_name(capsule)
    if name == b"dltensor":
        return _DLTensor.from_address(_capsule_pointer(capsule, name)), 0
    if name == b"dltensor_versioned":
        versioned = _DLManagedTensorVersioned.from_address(_capsule_pointer(capsule, name))
        if versioned.major == _VERSION[0]:
            return versioned.tensor, versioned.flags
    raise BufferError("its DLPack capsule is already consumed, or of a later version")
