"""Works out which providers a library gets under `trt_ep.patch`, and which it is told that it has."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from onnxruntime.capi import _pybind_state as unpatched

from trt_ep.api.arguments import ReportedProviders
from trt_ep.api.device_choice import names_one_gpu
from trt_ep.api.settings import Settings
from trt_ep.compat.gpu_providers import why_not_loaded
from trt_ep.compat.provider_options import BY_NAME, PROFILE_SETTINGS, TENSORRT_PROVIDERS, read_options
from trt_ep.compat.providers import ProviderOptionsArgument, Providers, ProvidersArgument, pair_providers
from trt_ep.errors import OptionError, warn
from trt_ep.fallback.ort_model import CPU, CUDA
from trt_ep.gpu.tensors import DeviceResources
from trt_ep.spec.options import Provider

_SHARED_WITH_CUDA = ("device_id", "user_compute_stream", "has_user_compute_stream", "enable_cuda_graph")


def without_unknown(requested: Providers) -> Providers:
    """Returns the providers that exist, and warns of the others. ONNX Runtime too opens a session without them."""
    known = {*unpatched.get_all_providers(), *TENSORRT_PROVIDERS}
    existing = {}
    for name, options in requested.items():
        if name not in known and why_not_loaded(name):
            warn(f"There is no provider {name!r}, and it is left out")
        else:
            existing[name] = options
    return existing


def for_trt_ep(
    requested: Providers, keywords: Settings, patch_options: Mapping[str, Any]
) -> tuple[list[Provider], Settings]:
    """Returns TensorRT followed by the fallback, and the settings that TensorRT takes from the CUDA provider.

    The patch's keywords and provider options replace those of the library's options that mean the same.
    """
    overridden = _overridden_settings(keywords, patch_options)
    name = next((name for name in requested if name in TENSORRT_PROVIDERS), TENSORRT_PROVIDERS[0])
    tensorrt_options = _without_settings(requested.get(name, {}), overridden) | dict(patch_options)

    cuda_options = requested.get(CUDA, {})
    # The CUDA provider reports a stream of 0 when it has none, and libraries give that back.
    shared = {
        key: cuda_options[key]
        for key in _SHARED_WITH_CUDA
        if str(cuda_options.get(key, 0)).lower() not in ("0", "false")
    }
    overridden_by_tensorrt = read_options(tensorrt_options)
    from_cuda = read_options(_without_settings(shared, overridden))
    from_cuda = {setting: value for setting, value in from_cuda.items() if setting not in overridden_by_tensorrt}

    fallbacks = {each: options for each, options in requested.items() if each not in TENSORRT_PROVIDERS}
    if not requested or CUDA in fallbacks:
        fallbacks[CUDA] = {key: value for key, value in cuda_options.items() if key != "device_id"}
        if why_not_loaded(CUDA):  # This needs no warning, since TensorRT gives the library the GPU that it asked for.
            del fallbacks[CUDA]
    return [(name, tensorrt_options), *fallbacks.items()], from_cuda


def for_onnxruntime(
    providers: ProvidersArgument, provider_options: ProviderOptionsArgument
) -> tuple[ProvidersArgument, ProviderOptionsArgument]:
    """Returns the arguments for ONNX Runtime's own session, without the providers that only the patch offers."""
    try:
        requested = pair_providers(providers, provider_options)
    except OptionError:  # ONNX Runtime will raise its own error.
        return providers, provider_options
    absent = {*TENSORRT_PROVIDERS, CUDA}.difference(unpatched.get_available_providers())
    if absent.isdisjoint(requested):
        return providers, provider_options
    present = [(name, dict(options)) for name, options in requested.items() if name not in absent]
    return present or [(CPU, {})], None


def as_reported(requested: Providers, actual: ReportedProviders, gpu: DeviceResources | None) -> ReportedProviders:
    """Returns the providers as ONNX Runtime would report them, since libraries place their tensors by the first."""
    if not requested:
        return actual
    reported = {}
    for name in dict.fromkeys([*requested, CPU]):
        if name == CUDA and gpu:
            options = {key: str(value) for key, value in requested[CUDA].items()}
            reported[name] = {**options, **actual.get(CUDA, {}), "device_id": str(gpu.cuda.ordinal)}
        elif name in actual:
            reported[name] = dict(actual[name])
    return reported


def _overridden_settings(keywords: Settings, patch_options: Mapping[str, Any]) -> set[str]:
    overridden = {*keywords, *(BY_NAME[option].setting for option in patch_options)}
    overridden.discard("")  # An option that changes nothing has no setting.
    if "profiles" in keywords:
        overridden.update(PROFILE_SETTINGS)
    if names_one_gpu(keywords.get("device")):
        overridden.add("device_id")
    return overridden


def _without_settings(options: Mapping[str, Any], settings: set[str]) -> dict[str, Any]:
    """Returns the provider options that make none of these settings. An unknown one stays, to be refused later."""
    return {
        name: value for name, value in options.items() if name not in BY_NAME or BY_NAME[name].setting not in settings
    }
