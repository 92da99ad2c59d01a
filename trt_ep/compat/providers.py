"""Reads the `providers` argument as ONNX Runtime does, and leaves out the providers that cannot work here."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import onnxruntime
from onnxruntime.capi import _pybind_state as unpatched

from trt_ep.compat.gpu_providers import why_no_cuda_fallback, why_not_loaded
from trt_ep.compat.provider_options import TENSORRT_PROVIDERS
from trt_ep.errors import OptionError, suggest, warn
from trt_ep.fallback.ort_model import CPU, CUDA
from trt_ep.gpu.device import Device
from trt_ep.spec.options import Provider

log = logging.getLogger("trt_ep")

ProvidersArgument = Sequence[str | Provider] | None
ProviderOptionsArgument = Sequence[Mapping[str, Any]] | None
Providers = dict[str, Mapping[str, Any]]
"""Each provider's options by its name, most preferred first."""


def get_available_providers() -> list[str]:
    """Returns TensorRT's names, and those of ONNX Runtime's providers whose libraries load."""
    return [name for name in _installed_providers() if name in TENSORRT_PROVIDERS or not why_not_loaded(name)]


def pair_providers(providers: ProvidersArgument, provider_options: ProviderOptionsArgument) -> Providers:
    """Pairs each provider with its options, from any form that ONNX Runtime takes. Raises OptionError for another."""
    if not providers:
        if provider_options:
            raise OptionError("provider_options needs `providers`, to say whose options they are")
        return {}
    if isinstance(providers, str) or not isinstance(providers, Sequence):
        raise OptionError(f"`providers` must be a list of names or of (name, options) pairs, not {providers!r}")
    entries: Sequence[object] = providers
    if provider_options:
        if isinstance(provider_options, Mapping) or len(provider_options) != len(providers):
            raise OptionError("`provider_options` must be a list with one dict for each of `providers`")
        entries = list(zip(providers, provider_options, strict=True))
    paired: Providers = {}
    for entry in entries:
        match entry:
            case str(name):
                paired.setdefault(name, {})
            case (str(name), Mapping() as options):
                paired.setdefault(name, options)
            case _:
                raise OptionError(f"{entry!r} in `providers` is neither a name nor a (name, options) pair")
    return paired


def usable_providers(requested: Providers) -> Providers:
    """Returns the requested providers that load, and the CPU's. With none requested, returns the default ones.

    Warns of each provider that is left out. Raises OptionError for a name that ONNX Runtime does not know.
    """
    installed = _installed_providers()
    if not requested:
        return {name: {} for name in (TENSORRT_PROVIDERS[0], CUDA, CPU) if name in installed}
    usable = {}
    for name, options in requested.items():
        reason = None if name in TENSORRT_PROVIDERS else why_not_loaded(name)
        if not reason:
            usable[name] = options
        elif name in installed:
            warn(f"The provider {name} does not load, and is left out: {reason}")
        elif name in onnxruntime.get_all_providers():
            warn(f"The provider {name} is not installed, and is left out")
        else:
            raise OptionError(f"Unknown Provider Type: {name}. {suggest(name, installed)}")
    usable.setdefault(CPU, {})
    return usable


def cuda_device_id(providers: Providers) -> int | None:
    """Returns the CUDA provider's `device_id`, or None if it has none. Raises OptionError if it is malformed."""
    options = providers.get(CUDA, {})
    if "device_id" not in options:
        return None
    if not str(options["device_id"]).strip().isdecimal():
        raise OptionError(f"The device_id of {CUDA} must be an integer from 0, not {options['device_id']!r}")
    return int(options["device_id"])


def fallbacks_on(device: Device | None, fallbacks: Providers, were_requested: bool) -> Providers:
    """Returns the fallback's providers, with CUDA's put on the session's GPU, or left out if it cannot run there."""
    without_cuda = {name: options for name, options in fallbacks.items() if name != CUDA}
    if CUDA not in fallbacks or device is None or not device.is_hardware:
        return without_cuda
    if cuda_device_id(fallbacks) not in (None, device.ordinal):
        raise OptionError(f"{CUDA} must have the device_id of the session's GPU, {device.ordinal}")
    reason = why_no_cuda_fallback(device)
    if reason:
        message = f"The provider {CUDA} does not load, and is left out: {reason}"
        if were_requested:
            warn(message)
        else:
            log.info("%s", message)
        return without_cuda
    # A CUDA graph would replay the addresses of its first run, and each run binds new ones.
    cuda_options = {**fallbacks[CUDA], "device_id": device.ordinal, "enable_cuda_graph": 0}
    return {**fallbacks, CUDA: cuda_options}


def _installed_providers() -> list[str]:
    return list(dict.fromkeys([*TENSORRT_PROVIDERS, *unpatched.get_available_providers()]))
