"""ONNX Runtime's SessionOptions. It remembers its providers, and refuses weights that no engine would get."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import onnxruntime
from onnxruntime.datasets import get_example

from trt_ep.compat.ep_devices import PLUGIN, EpDevice
from trt_ep.compat.model_settings import probe_session
from trt_ep.compat.provider_options import BY_NAME, TENSORRT_PROVIDERS
from trt_ep.errors import OptionError, WeightsInOptions
from trt_ep.fallback.ort_model import CPU
from trt_ep.spec.options import Provider
from trt_ep.spec.partitioning import Subgraph

_PLUGIN_NAMES = ("NvTensorRtRtx", "NvTensorRTRTX")  # ONNX Runtime's `add_provider` also takes these short forms.
_chosen: weakref.WeakKeyDictionary[onnxruntime.SessionOptions, list[Provider]] = weakref.WeakKeyDictionary()


def add_provider(
    original: Callable[..., None], options: onnxruntime.SessionOptions, name: str, given: Mapping[str, Any], /
) -> None:
    """Records the provider. ONNX Runtime's `original` method is not told of TensorRT, which it would try to load."""
    if name in _PLUGIN_NAMES:
        name = PLUGIN
    if name not in TENSORRT_PROVIDERS:
        original(options, name, given)
        name = name.removesuffix("ExecutionProvider") + "ExecutionProvider"
    _chosen.setdefault(options, []).append((name, dict(given)))


def add_provider_for_devices(
    original: Callable[..., None],
    options: onnxruntime.SessionOptions,
    devices: Sequence[EpDevice | onnxruntime.OrtEpDevice],
    given: Mapping[str, Any],
    /,
) -> None:
    """Records the provider that the devices belong to. As in `add_provider`, `original` is not told of TensorRT."""
    if not any(isinstance(device, EpDevice) for device in devices):
        original(options, devices, given)
        provider = devices[0].ep_name, {**devices[0].ep_options, **given}
    elif all(isinstance(device, EpDevice) for device in devices):
        provider = PLUGIN, {"device_id": devices[0].device.device_id, **given}  # A session has one GPU.
    else:
        raise OptionError("The devices given to add_provider_for_devices must all belong to one provider")
    _chosen.setdefault(options, []).append(provider)


def has_providers(original: Callable[..., bool], options: onnxruntime.SessionOptions, /) -> bool:
    """Whether any provider was chosen, counting those that ONNX Runtime was not told of."""
    return options in _chosen or original(options)


def chosen_providers(options: onnxruntime.SessionOptions | None) -> list[Provider]:
    """Returns the providers that were added to the options, in order. They may be trt_ep's class or ONNX Runtime's."""
    if not isinstance(options, onnxruntime.SessionOptions) or not options.has_providers():
        return []
    if options in _chosen:
        return list(_chosen[options])
    # ONNX Runtime's own class has no getter for them, but a session that is made with it has.
    session = probe_session(Subgraph(Path(get_example("sigmoid.onnx")).read_bytes()), options)
    return [
        (name, _plugin_options(options) if name == PLUGIN else session.get_provider_options().get(name, {}))
        for name in session.get_providers()
    ]


def _plugin_options(options: onnxruntime.SessionOptions) -> dict[str, str]:
    """Returns the options of NVIDIA's plug-in, which ONNX Runtime keeps as session entries."""
    found = {}
    for name in BY_NAME:
        with suppress(RuntimeError):  # ONNX Runtime raises for an entry that is not set.
            found[name] = options.get_session_config_entry(f"ep.{PLUGIN.lower()}.{name}")
    return found


class SessionOptions(onnxruntime.SessionOptions):
    """Options for the fallback. Profiling, providers and free-dimension overrides apply to the whole session."""

    def add_initializer(self, *arguments: object) -> NoReturn:
        raise WeightsInOptions("this call gives some")

    add_external_initializers = add_external_initializers_from_files_in_memory = add_initializer

    def add_provider(self, name: str, options: Mapping[str, Any], /) -> None:
        """Appends a provider, for sessions that are given no `providers`."""
        add_provider(_add_provider, self, name, options)

    def add_provider_for_devices(
        self, devices: Sequence[EpDevice | onnxruntime.OrtEpDevice], options: Mapping[str, Any], /
    ) -> None:
        """Appends the provider of these devices, which come from `get_ep_devices`."""
        add_provider_for_devices(_add_provider_for_devices, self, devices, options)

    def set_provider_selection_policy(self, policy: onnxruntime.OrtExecutionProviderDevicePolicy, /) -> None:
        """Chooses the CPU for PREFER_CPU, and the default providers for any other policy."""
        prefers_cpu = policy == onnxruntime.OrtExecutionProviderDevicePolicy.PREFER_CPU
        _chosen.setdefault(self, [(CPU, {})] if prefers_cpu else [])

    def has_providers(self) -> bool:
        """Whether a provider or a selection policy has been chosen."""
        return has_providers(onnxruntime.SessionOptions.has_providers, self)


# These are looked up now, before `patch` can wrap them. Calling the wrappers would record each provider twice.
_add_provider = onnxruntime.SessionOptions.add_provider
_add_provider_for_devices = onnxruntime.SessionOptions.add_provider_for_devices
