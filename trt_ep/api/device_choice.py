"""From the `device` argument to a device."""

from __future__ import annotations

import os
import re
from functools import cache
from typing import Any

from trt_ep.errors import DeviceError, OptionError
from trt_ep.gpu.device import Device, open_gpu


def choose_device(device: Any, device_id: int | None) -> tuple[Device | None, str | None]:
    """The device, and the reason if TensorRT cannot be used on it. Only "auto" ever gives a reason."""
    device = _default(device)
    if device != "auto":
        return _open(device, device_id), None
    gpu = None
    try:
        gpu = open_gpu(device_id or 0)
        return gpu, unsupported_by_edition(gpu)
    except DeviceError as error:
        if gpu is None and device_id and _has_gpu():
            raise
        return gpu, str(error)


def device_for_tensors(device_type: Any, device_id: int) -> Device:
    """ONNX Runtime's "cuda" means the emulator where TRT_EP_DEVICE makes sessions use that."""
    if device_type in ("cuda", "gpu"):
        return _open("emulator", device_id) if _default(None) == "emulator" else open_gpu(device_id)
    if isinstance(device_type, str):
        raise OptionError(f'The device type must be "cpu" or "cuda", not {device_type!r}')
    return _open(device_type, device_id)


def get_device() -> str:
    """Says "GPU" if a session that names no device would get one, else "CPU"."""
    return "GPU" if _default(None) == "emulator" or _has_gpu() else "CPU"


def unsupported_by_edition(gpu: Device) -> str | None:
    if gpu.architecture and not gpu.edition.lists(gpu.architecture):
        return (
            f"{gpu.edition.label} does not list the {gpu.name} ({gpu.architecture}) as supported. "
            'Install the full edition with the extra "tensorrt"'
        )
    return None


def _default(device: Any) -> Any:
    return os.environ.get("TRT_EP_DEVICE", "").strip() or "auto" if device is None else device


def _has_gpu() -> bool:
    try:
        open_gpu(0)
    except DeviceError:
        return False
    return True


def _open(device: Any, device_id: int | None) -> Device:
    if type(device) in (int, str) and (match := re.fullmatch(r"cuda|(?:cuda:)?([0-9]{1,4})", str(device))):
        ordinal = int(match[1]) if match[1] else device_id or 0
        if device_id not in (None, ordinal):
            raise OptionError(f"device={device!r} contradicts the provider option device_id={device_id}")
        return open_gpu(ordinal)
    from trt_ep.emulator.facade import EmulatedDevice, Emulator

    if device == "emulator" or isinstance(device, Emulator):
        return EmulatedDevice(_process_emulator() if device == "emulator" else device, device_id or 0)
    raise OptionError(f'device must be "auto", "cuda:N", N, "emulator" or an Emulator, not {device!r}')


@cache
def _process_emulator() -> Any:
    """One for all who ask by name, so that they can share tensors."""
    from trt_ep.emulator import Emulator

    return Emulator()
