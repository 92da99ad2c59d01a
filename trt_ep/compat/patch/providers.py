"""The providers that a library asks for under `trt_ep.patch`: what it gets, and what it is told."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from onnxruntime.capi import _pybind_state as unpatched

from trt_ep.api.arguments import pair_providers
from trt_ep.api.device_choice import names_one_gpu
from trt_ep.api.session_state import SessionState
from trt_ep.compat.gpu_providers import why_not_loaded
from trt_ep.compat.provider_options import BY_NAME, TENSORRT_PROVIDERS, read_options
from trt_ep.compat.session_options import chosen_providers
from trt_ep.errors import OptionError, warn
from trt_ep.fallback.ort_model import CPU, CUDA
from trt_ep.spec.options import Provider

_SHARED_WITH_CUDA = ("device_id", "user_compute_stream", "has_user_compute_stream", "enable_cuda_graph")
_PROFILE_SETTINGS = ("min_shapes", "opt_shapes", "max_shapes")

Reported = Mapping[str, Mapping[str, str]]


class Request:
    """A library's list of providers. As in ONNX Runtime, a name that does not exist is an error only later on."""

    def __init__(self, session_options: Any, providers: Any, provider_options: Any, is_first: bool) -> None:
        self._asked = pair_providers(providers or chosen_providers(session_options), provider_options)
        for name in self._asked.keys() - {*unpatched.get_all_providers(), *TENSORRT_PROVIDERS} if is_first else ():
            if why_not_loaded(name):
                warn(f"There is no provider {name!r}, and it is left out")
                del self._asked[name]

    def for_trt_ep(
        self, keywords: Mapping[str, Any], patch_options: Mapping[str, Any]
    ) -> tuple[list[Provider], dict[str, Any]]:
        """TensorRT and then the fallback, and the settings that TensorRT takes from the CUDA provider's options."""
        name = next((name for name in self._asked if name in TENSORRT_PROVIDERS), TENSORRT_PROVIDERS[0])
        decided = {*keywords, *(BY_NAME[option].setting for option in patch_options)}
        decided |= {*_PROFILE_SETTINGS} if "profiles" in keywords else set()
        decided |= {"device_id"} if names_one_gpu(keywords.get("device")) else set()

        def undecided(options: Mapping[str, Any]) -> dict[str, Any]:
            return {k: v for k, v in options.items() if k not in BY_NAME or BY_NAME[k].setting not in decided - {""}}

        given = undecided(self._asked.get(name, {})) | dict(patch_options)
        cuda = self._asked.get(CUDA, {})
        # The CUDA provider reports a stream of 0 when it has none, and libraries give that back.
        shared = {key: cuda[key] for key in _SHARED_WITH_CUDA if str(cuda.get(key, 0)).lower() not in ("0", "false")}
        own = read_options(given)
        derived = {key: value for key, value in read_options(undecided(shared)).items() if key not in own}
        fallbacks = {each: options for each, options in self._asked.items() if each not in TENSORRT_PROVIDERS}
        if not self._asked or CUDA in fallbacks:
            fallbacks[CUDA] = {key: value for key, value in cuda.items() if key != "device_id"}
            if why_not_loaded(CUDA):  # No cause for a warning: TensorRT gives the library the GPU that it asked for.
                del fallbacks[CUDA]
        return [(name, given), *fallbacks.items()], derived

    def reported(self, actual: Reported, core: SessionState) -> Reported:
        """The providers as ONNX Runtime would report them. Libraries place their tensors by the first."""
        if not self._asked:
            return actual
        reported = {}
        for name, given in {**self._asked, CPU: self._asked.get(CPU, {})}.items():
            if name == CUDA and core.gpu:
                options = {key: str(value) for key, value in given.items()} | dict(actual.get(CUDA, {}))
                reported[name] = options | {"device_id": str(core.gpu.cuda.ordinal)}
            elif name in actual:
                reported[name] = dict(actual[name])
        return reported


def for_onnxruntime(providers: Any, provider_options: Any) -> tuple[Any, Any]:
    """The arguments for a real session, less the providers that only the patch calls available."""
    try:
        asked = pair_providers(providers, provider_options)
    except OptionError:
        return providers, provider_options
    offered = {*TENSORRT_PROVIDERS, CUDA}.difference(unpatched.get_available_providers())
    if offered.isdisjoint(asked):
        return providers, provider_options
    return [(name, dict(given)) for name, given in asked.items() if name not in offered] or [CPU], None
