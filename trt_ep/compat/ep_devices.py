"""ONNX Runtime's device API, through which programs for NVIDIA's plug-in provider pick TensorRT."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any, NoReturn

import onnxruntime
from onnxruntime.capi import _pybind_state as unpatched

from trt_ep.api.device_choice import usable_devices
from trt_ep.errors import InvalidArgument, OptionError
from trt_ep.gpu.device import Device

PLUGIN = "NvTensorRTRTXExecutionProvider"
_LIBRARY = "onnxruntime_providers_nv_tensorrt_rtx"
_NVIDIA = 0x10DE

# The names that the devices go by. trt_ep needs no library, so they are listed before a program registers one.
_registered: list[str] = []
_listed = [PLUGIN]


@dataclass(frozen=True)
class HardwareDevice:
    """As ONNX Runtime's OrtHardwareDevice."""

    device_id: int
    metadata: dict[str, str] = field(compare=False)
    type: Any = onnxruntime.OrtHardwareDeviceType.GPU
    vendor: str = "NVIDIA"
    vendor_id: int = _NVIDIA


@dataclass(frozen=True)
class EpDevice:
    """TensorRT on one GPU, as ONNX Runtime's OrtEpDevice, which Python cannot make."""

    ep_name: str
    device: HardwareDevice
    ep_vendor: str = "NVIDIA"
    ep_metadata: dict[str, str] = field(default_factory=dict, compare=False)
    ep_options: dict[str, str] = field(default_factory=dict, compare=False)

    def memory_info(self, memory_type: Any) -> Any:
        """The OrtMemoryInfo of this GPU, or of the host for HOST_ACCESSIBLE."""
        on_host = memory_type == onnxruntime.OrtDeviceMemoryType.HOST_ACCESSIBLE
        return memory_info(None if on_host else self.device.device_id)

    def create_sync_stream(self) -> NoReturn:
        raise InvalidArgument("trt_ep makes no OrtSyncStream. Pass a CUDA stream as the option user_compute_stream.")


def ep_device(device: Device, ep_name: str) -> EpDevice:
    """The entry for one GPU."""
    return EpDevice(ep_name, HardwareDevice(device.ordinal, {"Description": device.name}))


def memory_info(ordinal: int | None) -> Any:
    """An OrtMemoryInfo for a GPU, or for the host."""
    allocator, kind = onnxruntime.OrtAllocatorType.ORT_DEVICE_ALLOCATOR, onnxruntime.OrtMemType.DEFAULT
    return onnxruntime.OrtMemoryInfo("Cpu" if ordinal is None else "Cuda", allocator, ordinal or 0, kind)


def get_ep_devices() -> list[Any]:
    """ONNX Runtime's devices, and then one for each GPU that TensorRT can use."""
    return list_ep_devices(None)


def list_ep_devices(device: Any) -> list[Any]:
    """As `get_ep_devices`, for sessions with this `device` argument."""
    theirs = [each for each in unpatched.get_ep_devices() if each.ep_name not in (PLUGIN, *_listed)]
    return [*theirs, *(ep_device(each, name) for each in usable_devices(device) for name in _listed)]


def register_execution_provider_library(registration_name: str, library_path: str | os.PathLike[str], /) -> None:
    """Registers a provider's library. NVIDIA's plug-in is not loaded, and need not exist: trt_ep takes its place."""
    if registration_name != PLUGIN and _LIBRARY not in os.path.basename(library_path):
        unpatched.register_execution_provider_library(registration_name, library_path)
    elif registration_name in _registered:
        raise OptionError(f"A library is already registered under {registration_name}")
    else:
        _registered.append(registration_name)
        _listed[:] = _registered


def unregister_execution_provider_library(registration_name: str, /) -> None:
    """Takes the library's devices off the list."""
    if registration_name in _registered:
        _registered.remove(registration_name)
        _listed[:] = _registered
    else:
        unpatched.unregister_execution_provider_library(registration_name)
