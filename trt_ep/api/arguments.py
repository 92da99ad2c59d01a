"""Works out a session's options, device and providers from the arguments of InferenceSession."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnxruntime

from trt_ep.api.device_choice import check_device, choose_device, targets_for
from trt_ep.api.settings import Settings, merge_settings, options_from
from trt_ep.compat.ep_context import requested_output
from trt_ep.compat.gpu_providers import default_options
from trt_ep.compat.model_settings import fixed_sizes
from trt_ep.compat.option_weights import check_session_options
from trt_ep.compat.provider_options import TENSORRT_PROVIDERS
from trt_ep.compat.providers import (
    ProviderOptionsArgument,
    Providers,
    ProvidersArgument,
    cuda_device_id,
    fallbacks_on,
    pair_providers,
    usable_providers,
)
from trt_ep.compat.reported_options import reported_options
from trt_ep.compat.session_options import chosen_providers
from trt_ep.errors import DeviceError, OptionError, warn
from trt_ep.fallback.ort_model import CUDA, DATA_FOLDER, config_entry
from trt_ep.gpu.device import Device
from trt_ep.graph.io.model_file import ModelFile
from trt_ep.spec.options import Options
from trt_ep.store.compiled.reader import is_compiled

ReportedProviders = Mapping[str, Mapping[str, str]]
"""Each provider in use with its options, as `get_provider_options` reports them."""


@dataclass(frozen=True)
class SessionSetup:
    """Everything that a session is opened with."""

    options: Options
    device: Device | None
    providers: ReportedProviders


def resolve(
    file: ModelFile,
    session_options: onnxruntime.SessionOptions | None,
    providers: ProvidersArgument,
    provider_options: ProviderOptionsArgument,
    keywords: Settings,
) -> SessionSetup:
    """Checks a session's arguments and chooses its device. Raises OptionError or DeviceError."""
    if session_options is not None and not isinstance(session_options, onnxruntime.SessionOptions):
        raise OptionError(f"sess_options must be a SessionOptions, not {type(session_options).__name__}")
    check_session_options(file, session_options)

    requested = pair_providers(providers or chosen_providers(session_options), provider_options)
    usable = usable_providers(requested)
    first = next(iter(usable))
    tensorrt_options = next((usable[name] for name in usable if name in TENSORRT_PROVIDERS), {})
    settings = merge_settings(tensorrt_options, keywords)
    fallbacks = {name: given for name, given in usable.items() if name not in TENSORRT_PROVIDERS}
    fallback_device_id = cuda_device_id(fallbacks)
    options = options_from(settings, session_options)

    has_source = not is_compiled(file)
    data_folder = config_entry(session_options, DATA_FOLDER)
    if data_folder and (has_source or file.path is None):  # A compiled file's plans lie beside it.
        file.data_folder = Path(os.path.abspath(data_folder))
    output = requested_output(settings, session_options, file)
    if output and not has_source:
        raise OptionError(f"{file.label} is already a compiled file, so another cannot be made from it")

    device = None
    if first in TENSORRT_PROVIDERS:
        device, without_tensorrt = choose_device(settings.get("device"), settings.get("device_id"))
        if without_tensorrt:
            _report_no_tensorrt(without_tensorrt, file, options.strict, has_source)
    else:
        without_tensorrt = f"`providers` puts {first} first"
        if output or not has_source:
            raise OptionError(f"A compiled file needs TensorRT, and {without_tensorrt}")
        if CUDA in fallbacks:  # Tensors that are bound on the GPU still need a device.
            device, _ = choose_device(settings.get("device"), settings.get("device_id", fallback_device_id))
    tensorrt_device = None if without_tensorrt else device

    fallbacks = fallbacks_on(device, fallbacks, were_requested=bool(requested))
    reported = _reported_fallbacks(fallbacks, device)
    if tensorrt_device:
        in_effect = settings | {"device_id": tensorrt_device.ordinal}
        reported = {first: reported_options(first, tensorrt_options, in_effect), **reported}

    if "target" in settings and (output or tensorrt_device):
        options = dataclasses.replace(options, targets=targets_for(settings["target"], tensorrt_device))
    options = dataclasses.replace(
        options,
        fallback_providers=tuple(fallbacks.items()),
        without_tensorrt=without_tensorrt,
        fixed_sizes=fixed_sizes(file, session_options) if has_source else (),
        has_source=has_source,
        output=output,
    )
    return SessionSetup(options, device, reported)


def check_keywords(provider_options: Mapping[str, Any], keywords: Settings) -> None:
    """Raises what a session would raise for these. It does not start CUDA, after which the process could not fork."""
    options_from(merge_settings(provider_options, keywords), None)
    check_device(keywords.get("device"))


def _report_no_tensorrt(reason: str, file: ModelFile, strict: bool, has_source: bool) -> None:
    """Warns that the session runs without TensorRT, or raises DeviceError if it must not or cannot."""
    if strict:
        raise DeviceError(f"strict=True, and TensorRT cannot be used. {reason}.")
    if not has_source:
        raise DeviceError(f"{file.label} is a compiled file, which only TensorRT can run. {reason}.")
    warn(f"{reason}. The whole model runs on ONNX Runtime, without TensorRT.", RuntimeWarning)


def _reported_fallbacks(fallbacks: Providers, device: Device | None) -> dict[str, dict[str, str]]:
    reported = {}
    for name, given in fallbacks.items():
        reported[name] = default_options(name, device) | {key: str(value) for key, value in given.items()}
    return reported
