"""Chooses a device from a session's `device` argument."""

from __future__ import annotations

import itertools
import os
import re
import weakref
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, TypeAlias

from trt_ep.compat.ep_devices import EpDevice, list_ep_devices
from trt_ep.errors import DeviceError, OptionError
from trt_ep.gpu.device import Device, open_gpu, rtx_edition

if TYPE_CHECKING:
    import onnxruntime

    from trt_ep.emulator import Emulator

DeviceArgument: TypeAlias = "str | int | Emulator | None"
"""One of "auto", "cuda", "cuda:N", N, "emulator" and an Emulator. None means TRT_EP_DEVICE, or else "auto"."""

_last_emulator: weakref.ref[Emulator] | None = None


def choose_device(device: DeviceArgument, device_id: int | None) -> tuple[Device | None, str | None]:
    """Opens the device. Returns it, with the reason if TensorRT cannot be used on it.

    Only "auto" gives a reason, or None for the device. Any other argument raises DeviceError instead.
    """
    device = _with_default(device)
    if device != "auto":
        return _open(device, device_id), None
    gpu = None
    try:
        gpu = open_gpu(device_id or 0)
        return gpu, unsupported_by_edition(gpu)
    except DeviceError as error:
        if gpu is None and device_id and _has_gpu():  # The machine has GPUs, so `device_id` is a mistake.
            raise
        return gpu, str(error)


def device_for_tensors(device_type: DeviceArgument, device_id: int) -> Device:
    """Opens the device for an OrtValue.

    "cuda" means the emulator if TRT_EP_DEVICE makes sessions use that. On a machine with no GPU, it means the emulator
    that the program last asked for.
    """
    if device_type not in ("cuda", "gpu"):
        if isinstance(device_type, str) and device_type != "emulator":
            raise OptionError(f'The device type must be "cpu", "cuda" or "emulator", not {device_type!r}')
        return _open(device_type, device_id)
    if _with_default(None) == "emulator":
        return _open("emulator", device_id)
    try:
        return open_gpu(device_id)
    except DeviceError as error:
        if _has_gpu():
            raise
        emulator = _last_emulator() if _last_emulator else None
        if emulator is None:
            raise DeviceError(f'{error}. For a tensor on the emulator, give "emulator" as its device type.') from None
    return _open(emulator, device_id)


def tensor_device_type(device: DeviceArgument) -> DeviceArgument:
    """Returns the `device_type` of the OrtValues that suit a session with this `device` argument."""
    device = _with_default(device)
    if device == "emulator":
        return _process_emulator()
    if type(device) in (int, str):
        return "cuda"
    return device


def usable_devices(device: DeviceArgument) -> list[Device]:
    """Returns each GPU that a session with this `device` argument could use TensorRT on."""
    usable = []
    with suppress(DeviceError):  # The first number past the last GPU raises it.
        if names_one_gpu(device):
            return [_open(_with_default(device), None)]
        for device_id in itertools.count():
            gpu, unsupported_reason = choose_device(device, device_id)
            if gpu is None:
                break
            if not unsupported_reason:
                usable.append(gpu)
    return usable


def check_device(device: DeviceArgument) -> None:
    """Raises OptionError if the `device` argument is malformed. It does not start CUDA."""
    device = _with_default(device)
    if device not in ("auto", "cuda") and not names_one_gpu(device):
        _open(device, None)


def names_one_gpu(device: DeviceArgument) -> bool:
    """Whether the `device` argument has a GPU's number, and so leaves `device_id` no choice."""
    return re.fullmatch(r"(cuda:)?[0-9]+", str(_with_default(device))) is not None


def demands_device(device: DeviceArgument) -> bool:
    """Whether the `device` argument demands a device, rather than taking one if there is any."""
    return _with_default(device) != "auto"


def targets_for(target: str, device: Device | None) -> tuple[str, ...]:
    """Returns the architectures to build for under `nv_target_sm`, or none to build for the device itself.

    Raises OptionError if the session's GPU could not load what it built.
    """
    if device is None or device.architecture is None:
        known = rtx_edition().known_targets
        if target not in known:
            raise OptionError(f"nv_target_sm must be one of {', '.join(known)}, not {target!r}")
        return (target,)
    if target != device.architecture:
        raise OptionError(
            f"nv_target_sm is {target}, but the {device.name} is {device.architecture}. "
            f"To build for another GPU, run: trt-ep build --target {target}"
        )
    return ()


def get_device() -> str:
    """Returns "GPU" if a session that names no device would get one, and else "CPU"."""
    return "GPU" if _with_default(None) == "emulator" or _has_gpu() else "CPU"


def get_ep_devices() -> list[EpDevice | onnxruntime.OrtEpDevice]:
    """Returns ONNX Runtime's devices, and then one for each GPU that TensorRT can use."""
    return list_ep_devices(usable_devices(None))


def unsupported_by_edition(gpu: Device) -> str | None:
    """Returns why the installed TensorRT is not meant for this GPU, or None if it is."""
    if gpu.architecture and not gpu.edition.lists(gpu.architecture):
        return (
            f"{gpu.edition.label} does not list the {gpu.name} ({gpu.architecture}) as supported. "
            'Install the full edition with the extra "tensorrt"'
        )
    return None


def _with_default(device: DeviceArgument) -> str | int | Emulator:
    if device is not None:
        return device
    return os.environ.get("TRT_EP_DEVICE", "").strip() or "auto"


def _has_gpu() -> bool:
    try:
        open_gpu(0)
    except DeviceError:
        return False
    return True


def _open(device: DeviceArgument, device_id: int | None) -> Device:
    global _last_emulator
    if type(device) in (int, str):
        if device == "cuda":
            return open_gpu(device_id or 0)
        match = re.fullmatch(r"(?:cuda:)?([0-9]{1,4})", str(device))
        if match:
            ordinal = int(match[1])
            if device_id not in (None, ordinal):
                raise OptionError(f"device={device!r} contradicts the provider option device_id={device_id}")
            return open_gpu(ordinal)
    from trt_ep.emulator.facade import EmulatedDevice, Emulator  # A session on a GPU never loads the emulator.

    if device == "emulator":
        device = _process_emulator()
    if isinstance(device, Emulator):
        _last_emulator = weakref.ref(device)
        return EmulatedDevice(device, device_id or 0)
    raise OptionError(f'device must be "auto", "cuda:N", N, "emulator" or an Emulator, not {device!r}')


@cache
def _process_emulator() -> Emulator:
    """Returns the one emulator that `device="emulator"` means, so that such sessions can share tensors."""
    from trt_ep.emulator import Emulator

    return Emulator()
