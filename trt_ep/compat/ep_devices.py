"""ONNX Runtime's device API, through which programs for NVIDIA's plug-in provider pick TensorRT."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NoReturn

import onnxruntime
from onnxruntime.capi import _pybind_state as unpatched

from trt_ep.errors import InvalidArgument, OptionError
from trt_ep.gpu.device import Device

PLUGIN = "NvTensorRTRTXExecutionProvider"
_LIBRARY = "onnxruntime_providers_nv_tensorrt_rtx"
_NVIDIA = 0x10DE

_registered: list[str] = []
# Each GPU is listed under each of these provider names. trt_ep needs no library, so the plug-in's own name is there
# until a program registers or unregisters one.
_listed = [PLUGIN]


@dataclass(frozen=True)
class HardwareDevice:
    """A GPU, with the attributes of ONNX Runtime's OrtHardwareDevice."""

    device_id: int
    metadata: dict[str, str] = field(compare=False)
    type: onnxruntime.OrtHardwareDeviceType = onnxruntime.OrtHardwareDeviceType.GPU
    vendor: str = "NVIDIA"
    vendor_id: int = _NVIDIA


@dataclass(frozen=True)
class EpDevice:
    """TensorRT on one GPU. It imitates ONNX Runtime's OrtEpDevice, which Python code cannot create."""

    ep_name: str
    device: HardwareDevice
    ep_vendor: str = "NVIDIA"
    ep_metadata: dict[str, str] = field(default_factory=dict, compare=False)
    ep_options: dict[str, str] = field(default_factory=dict, compare=False)

    def memory_info(self, memory_type: onnxruntime.OrtDeviceMemoryType) -> onnxruntime.OrtMemoryInfo:
        """Returns the OrtMemoryInfo of this GPU, or that of the host for HOST_ACCESSIBLE."""
        on_host = memory_type == onnxruntime.OrtDeviceMemoryType.HOST_ACCESSIBLE
        return memory_info(None if on_host else self.device.device_id)

    def create_sync_stream(self) -> NoReturn:
        raise InvalidArgument("trt_ep makes no OrtSyncStream. Pass a CUDA stream as the option user_compute_stream.")


def ep_device(device: Device, ep_name: str) -> EpDevice:
    """Describes a GPU as a device of the named provider."""
    return EpDevice(ep_name, HardwareDevice(device.ordinal, {"Description": device.name}))


def memory_info(ordinal: int | None) -> onnxruntime.OrtMemoryInfo:
    """Returns an OrtMemoryInfo for the GPU with this number, or for the host if it is None."""
    name = "Cpu" if ordinal is None else "Cuda"
    allocator = onnxruntime.OrtAllocatorType.ORT_DEVICE_ALLOCATOR
    return onnxruntime.OrtMemoryInfo(name, allocator, ordinal or 0, onnxruntime.OrtMemType.DEFAULT)


def list_ep_devices(gpus: Sequence[Device]) -> list[EpDevice | onnxruntime.OrtEpDevice]:
    """Returns ONNX Runtime's own devices, followed by TensorRT on each of these GPUs."""
    others = [each for each in unpatched.get_ep_devices() if each.ep_name not in (PLUGIN, *_listed)]
    return [*others, *(ep_device(gpu, name) for gpu in gpus for name in _listed)]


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
