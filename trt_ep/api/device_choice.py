"""From the `device` argument to a device."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from functools import cache
from typing import Any

from trt_ep.errors import DeviceError, OptionError
from trt_ep.gpu.device import Device, open_gpu, rtx_edition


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
    """The device for an OrtValue. "cuda" means the emulator where TRT_EP_DEVICE makes sessions use that."""
    if device_type in ("cuda", "gpu"):
        return _open("emulator", device_id) if _default(None) == "emulator" else open_gpu(device_id)
    if isinstance(device_type, str):
        raise OptionError(f'The device type must be "cpu" or "cuda", not {device_type!r}')
    return _open(device_type, device_id)


def tensor_device_type(device: Any) -> Any:
    """The `device_type` of tensors that suit sessions with this `device` argument."""
    device = _default(device)
    return _process_emulator() if device == "emulator" else "cuda" if type(device) in (int, str) else device


def usable_devices(device: Any) -> list[Device]:
    """Each GPU that a session with this `device` argument could use TensorRT on."""
    found: list[Device] = []
    with suppress(DeviceError):
        if names_one_gpu(device):
            return [_open(_default(device), None)]
        while each := choose_device(device, len(found))[0]:
            found.append(each)
    return [each for each in found if _default(device) != "auto" or not unsupported_by_edition(each)]


def check_device(device: Any) -> None:
    """Raises for a `device` argument that is malformed, without starting CUDA."""
    if is_named(device) and _default(device) != "cuda" and not names_one_gpu(device):
        _open(_default(device), None)


def names_one_gpu(device: Any) -> bool:
    """Whether the `device` argument has a GPU's number, and so leaves `device_id` no choice."""
    return re.fullmatch(r"(cuda:)?[0-9]+", str(_default(device))) is not None


def is_named(device: Any) -> bool:
    """Whether the `device` argument demands a device, rather than taking one if there is any."""
    return bool(_default(device) != "auto")


def targets_for(target: str, device: Device | None) -> tuple[str, ...]:
    """What `nv_target_sm` asks for. A session must be able to load what it builds."""
    if device is None or device.architecture is None:
        if target not in (known := rtx_edition().known_targets):
            raise OptionError(f"nv_target_sm must be one of {', '.join(known)}, not {target!r}")
        return (target,)
    if target != device.architecture:
        raise OptionError(
            f"nv_target_sm is {target}, but the {device.name} is {device.architecture}. "
            f"To build for another GPU, run: trt-ep build --target {target}"
        )
    return ()


def get_device() -> str:
    """Says "GPU" if a session that names no device would get one, else "CPU"."""
    return "GPU" if _default(None) == "emulator" or _has_gpu() else "CPU"


def unsupported_by_edition(gpu: Device) -> str | None:
    """Why the installed TensorRT is not meant for this GPU, or None if it is."""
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
