"""ONNX Runtime's SessionOptions, with the providers that are chosen through it, less what would be silently lost."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import onnxruntime
from onnxruntime.datasets import get_example

from trt_ep.compat.ep_devices import PLUGIN, EpDevice
from trt_ep.compat.model_settings import probe
from trt_ep.compat.provider_options import BY_NAME, TENSORRT_PROVIDERS
from trt_ep.errors import OptionError, WeightsInOptions
from trt_ep.fallback.ort_model import CPU
from trt_ep.spec.options import Provider
from trt_ep.spec.partitioning import Subgraph

_PLUGIN_NAMES = ("NvTensorRtRtx", "NvTensorRTRTX")  # Short forms that `add_provider` takes.
_chosen: weakref.WeakKeyDictionary[Any, list[Provider]] = weakref.WeakKeyDictionary()


def add_provider(original: Callable[..., None], options: Any, name: str, given: Mapping[str, Any], /) -> None:
    """Notes the choice. ONNX Runtime's `original` method is not told of TensorRT, which it would try to load."""
    name = PLUGIN if name in _PLUGIN_NAMES else name
    if name not in TENSORRT_PROVIDERS:
        original(options, name, given)
        name = name.removesuffix("ExecutionProvider") + "ExecutionProvider"
    _chosen.setdefault(options, []).append((name, dict(given)))


def add_provider_for_devices(
    original: Callable[..., None], options: Any, devices: Sequence[Any], given: Mapping[str, Any], /
) -> None:
    """Notes the provider that the devices belong to. As in `add_provider`, `original` is not told of TensorRT."""
    if not any(isinstance(device, EpDevice) for device in devices):
        original(options, devices, given)
        provider = devices[0].ep_name, {**devices[0].ep_options, **given}
    elif all(isinstance(device, EpDevice) for device in devices):
        provider = PLUGIN, {"device_id": devices[0].device.device_id, **given}  # A session has one GPU.
    else:
        raise OptionError("The devices given to add_provider_for_devices must all belong to one provider")
    _chosen.setdefault(options, []).append(provider)


def has_providers(original: Callable[..., bool], options: Any, /) -> bool:
    """Whether any provider was chosen, counting those that ONNX Runtime was not told of."""
    return options in _chosen or original(options)


def chosen_providers(options: Any) -> list[Provider]:
    """The providers that were added to SessionOptions of either class, in order."""
    if not isinstance(options, onnxruntime.SessionOptions) or not options.has_providers():
        return []
    if options in _chosen:
        return list(_chosen[options])
    # ONNX Runtime's own class has no getter for them, but a session that is made with it has.
    session = probe(Subgraph(Path(get_example("sigmoid.onnx")).read_bytes()), options)
    return [
        (name, _plugin_options(options) if name == PLUGIN else session.get_provider_options().get(name, {}))
        for name in session.get_providers()
    ]


def _plugin_options(options: Any) -> dict[str, str]:
    """ONNX Runtime keeps a plug-in's options as session entries."""
    found = {}
    for name in BY_NAME:
        with suppress(RuntimeError):  # ONNX Runtime raises for an entry that is not set.
            found[name] = options.get_session_config_entry(f"ep.{PLUGIN.lower()}.{name}")
    return found


class SessionOptions(onnxruntime.SessionOptions):
    """Options for the fallback. Profiling, providers and free-dimension overrides apply to the whole session."""

    def add_initializer(self, *arguments: Any) -> NoReturn:
        raise WeightsInOptions("this call gives some")

    add_external_initializers = add_external_initializers_from_files_in_memory = add_initializer

    def add_provider(self, name: str, options: Mapping[str, Any], /) -> None:
        """Appends a provider, for sessions that are given no `providers`."""
        add_provider(_add_provider, self, name, options)

    def add_provider_for_devices(self, devices: Sequence[Any], options: Mapping[str, Any], /) -> None:
        """Appends the provider of these devices, which come from `get_ep_devices`."""
        add_provider_for_devices(_add_provider_for_devices, self, devices, options)

    def set_provider_selection_policy(self, policy: Any, /) -> None:
        """Every policy but PREFER_CPU means the default providers."""
        prefers_cpu = policy == onnxruntime.OrtExecutionProviderDevicePolicy.PREFER_CPU
        _chosen.setdefault(self, [(CPU, {})] if prefers_cpu else [])

    def has_providers(self) -> bool:
        """Whether a provider or a selection policy has been chosen."""
        return has_providers(onnxruntime.SessionOptions.has_providers, self)


# Taken now, since `patch` wraps them, and a choice must be noted once.
_add_provider = onnxruntime.SessionOptions.add_provider
_add_provider_for_devices = onnxruntime.SessionOptions.add_provider_for_devices
