"""From the arguments of InferenceSession to options and a device."""

from __future__ import annotations

import dataclasses
import logging
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import onnxruntime
from onnxruntime.capi import _pybind_state as unpatched

from trt_ep.api.device_choice import check_device, choose_device, targets_for
from trt_ep.compat.context_options import requested_output
from trt_ep.compat.gpu_providers import default_options, why_no_cuda_fallback, why_not_loaded
from trt_ep.compat.model_settings import fixed_sizes
from trt_ep.compat.option_weights import check_session_options
from trt_ep.compat.provider_options import TENSORRT_PROVIDERS, read_environment, read_options
from trt_ep.compat.reported_options import reported_options
from trt_ep.compat.session_options import chosen_providers
from trt_ep.errors import DeviceError, OptionError, suggest, warn
from trt_ep.fallback.ort_model import CPU, CUDA
from trt_ep.gpu.cuda import LEGACY_STREAM
from trt_ep.gpu.device import Device
from trt_ep.graph.io.model_file import ModelFile
from trt_ep.spec.options import MAX_THREAD_CONTEXTS, BuildOptions, NewShapePolicy, Options, PlacementOptions, Provider
from trt_ep.store.cache.settings import cache_folder
from trt_ep.store.compiled.reader import is_compiled

log = logging.getLogger("trt_ep")

_MAX_CONTEXTS = 1024
_MAX_EXCLUSIVE_THREADS = 8  # Each needs a copy of every profile, and each copy costs a build's time.


@dataclass(frozen=True)
class Setup:
    options: Options
    device: Device | None
    providers: Mapping[str, Mapping[str, str]]  # As `get_provider_options` reports them.


def resolve(
    sess_options: Any, providers: Any, provider_options: Any, keywords: Mapping[str, Any], file: ModelFile
) -> Setup:
    """Checks a session's arguments, and chooses its device. `keywords` has only those that the caller gave."""
    check_session_options(file, _checked_session_options(sess_options))
    providers = providers or chosen_providers(sess_options)
    listed = _list_providers(providers, provider_options)
    tensorrt = next((entry for entry in listed if entry[0] in TENSORRT_PROVIDERS), None)
    settings = _merge(tensorrt[1] if tensorrt else {}, keywords)
    fallbacks = [entry for entry in listed if entry[0] not in TENSORRT_PROVIDERS]
    for number in (given.get("device_id", 0) for name, given in fallbacks if name == CUDA):
        if not str(number).strip().isdecimal():
            raise OptionError(f"The device_id of {CUDA} must be an integer from 0, not {number!r}")
    options = _options(settings, sess_options)
    has_source = not is_compiled(file)
    if (output := requested_output(settings, sess_options, file)) and not has_source:
        raise OptionError(f"{file.label} is already a compiled file, so another cannot be made from it")

    device, without_tensorrt = None, None
    if tensorrt is None or tensorrt is not listed[0]:
        without_tensorrt = f"`providers` puts {listed[0][0]} first"
        if output or not has_source:
            raise OptionError(f"A compiled file needs TensorRT, and {without_tensorrt}")
        if cuda := next((given for name, given in fallbacks if name == CUDA), None):
            settings.setdefault("device_id", int(cuda.get("device_id", 0)))
        if any(name == CUDA for name, _ in fallbacks):  # Tensors that are bound on the GPU still need a device.
            device, _ = choose_device(settings.get("device"), settings.get("device_id"))
    else:
        device, without_tensorrt = choose_device(settings.get("device"), settings.get("device_id"))
        if without_tensorrt and options.strict:
            raise DeviceError(f"strict=True, and TensorRT cannot be used. {without_tensorrt}.")
        if without_tensorrt and not has_source:
            raise DeviceError(f"{file.label} is a compiled file, which only TensorRT can run. {without_tensorrt}.")
        if without_tensorrt:
            message = f"{without_tensorrt}. The whole model runs on ONNX Runtime, without TensorRT."
            warn(message, RuntimeWarning)

    fallbacks = _on_device(fallbacks, device, asked_for=bool(providers))
    reported = {
        name: default_options(name, device) | {k: str(v) for k, v in given.items()} for name, given in fallbacks
    }
    if tensorrt and device and not without_tensorrt:
        reported = {tensorrt[0]: reported_options(*tensorrt, settings | {"device_id": device.ordinal}), **reported}
    if "target" in settings and (output or not without_tensorrt):
        options = dataclasses.replace(
            options, targets=targets_for(settings["target"], None if without_tensorrt else device)
        )
    return Setup(
        dataclasses.replace(
            options,
            fallback_providers=tuple(fallbacks),
            without_tensorrt=without_tensorrt,
            fixed_sizes=fixed_sizes(file, sess_options) if has_source else (),
            has_source=has_source,
            output=output,
        ),
        device,
        reported,
    )


def check_keywords(provider_options: Mapping[str, Any], keywords: Mapping[str, Any]) -> None:
    """Raises what a session would for these, short of starting CUDA, after which the process could not fork."""
    _options(_merge(provider_options, keywords), None)
    check_device(keywords.get("device"))


def get_available_providers() -> list[str]:
    """TensorRT's names, and those of ONNX Runtime's providers whose libraries load."""
    return [name for name in _installed_providers() if name in TENSORRT_PROVIDERS or not why_not_loaded(name)]


def _installed_providers() -> list[str]:
    return list(dict.fromkeys([*TENSORRT_PROVIDERS, *unpatched.get_available_providers()]))


def pair_providers(providers: Any, provider_options: Any) -> dict[str, Mapping[str, Any]]:
    """The options of each provider, in order, from any of the forms that ONNX Runtime takes."""
    if not providers:
        if provider_options:
            raise OptionError("provider_options needs `providers`, to say whose options they are")
        return {}
    if isinstance(providers, str) or not isinstance(providers, Sequence):
        raise OptionError(f"`providers` must be a list of names or of (name, options) pairs, not {providers!r}")
    if provider_options:
        if isinstance(provider_options, Mapping) or len(provider_options) != len(providers):
            raise OptionError("`provider_options` must be a list with one dict for each of `providers`")
        providers = list(zip(providers, provider_options, strict=True))
    listed: dict[str, Mapping[str, Any]] = {}
    for entry in providers:
        name, given = entry if isinstance(entry, tuple | list) and len(entry) == 2 else (entry, {})
        if not isinstance(name, str) or not isinstance(given, Mapping):
            raise OptionError(f"{entry!r} in `providers` is neither a name nor a (name, options) pair")
        listed.setdefault(name, given)
    return listed


def _list_providers(providers: Any, provider_options: Any) -> list[Provider]:
    installed, listed = _installed_providers(), {}
    if not (asked := pair_providers(providers, provider_options)):
        return [(name, {}) for name in (TENSORRT_PROVIDERS[0], CUDA, CPU) if name in installed]
    for name, given in asked.items():
        if name in TENSORRT_PROVIDERS or not (reason := why_not_loaded(name)):
            listed[name] = given
        elif name in installed:
            warn(f"The provider {name} does not load, and is left out: {reason}")
        elif name in onnxruntime.get_all_providers():
            warn(f"The provider {name} is not installed, and is left out")
        else:
            raise OptionError(f"Unknown Provider Type: {name}. {suggest(name, installed)}")
    listed.setdefault(CPU, {})
    return list(listed.items())


def _on_device(fallbacks: list[Provider], device: Device | None, asked_for: bool) -> list[Provider]:
    """The CUDA provider must be on the session's GPU, and can do nothing without a real one."""
    others = [entry for entry in fallbacks if entry[0] != CUDA]
    if device is None or not device.is_hardware or len(others) == len(fallbacks):
        return others
    if any(name == CUDA and int(given.get("device_id", device.ordinal)) != device.ordinal for name, given in fallbacks):
        raise OptionError(f"{CUDA} must have the device_id of the session's GPU, {device.ordinal}")
    if reason := why_no_cuda_fallback(device):
        message = f"The provider {CUDA} does not load, and is left out: {reason}"
        if asked_for:
            warn(message)
        else:
            log.info("%s", message)
        return others
    # A CUDA graph would replay the addresses of its first run, and each run binds new ones.
    forced = {"device_id": device.ordinal, "enable_cuda_graph": 0}
    return [(name, {**given, **forced} if name == CUDA else given) for name, given in fallbacks]


def _merge(provider_options: Mapping[str, Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """As in ONNX Runtime, the environment counts only when there are no provider options."""
    settings = read_options(provider_options) if provider_options else read_environment()
    for name, value in keywords.items():
        if provider_options and name in settings and _plain(settings[name]) != _plain(value):
            raise OptionError(f"{name}={value!r} contradicts a provider option, which makes it {settings[name]!r}")
    return settings | dict(keywords)


def _plain(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else list(value) if isinstance(value, tuple) else value


def _options(settings: Mapping[str, Any], session_options: Any) -> Options:
    def setting(name: str, default: Any, valid: Any, expected: str) -> Any:
        value = settings.get(name, default)
        if value is not default and not valid(value):
            raise OptionError(f"{name} must be {expected}, not {value!r}")
        return value

    def flag(name: str, default: bool) -> bool:
        return bool(setting(name, default, lambda value: value in (True, False), "True or False"))

    def given_fields(kind: type) -> dict[str, Any]:
        return {field.name: settings[field.name] for field in dataclasses.fields(kind) if field.name in settings}

    contexts = setting(
        "contexts", "shared", _is_contexts, f'"shared", "per_thread" or a number from 1 to {_MAX_CONTEXTS}'
    )
    exclusive = flag("exclusive_profiles", False)
    per_thread = _MAX_EXCLUSIVE_THREADS if exclusive else MAX_THREAD_CONTEXTS
    count = {"shared": 1, "per_thread": per_thread}.get(contexts, contexts)
    policies = get_args(NewShapePolicy)
    policy = setting("on_new_shape", "build", policies.__contains__, f"one of {', '.join(map(repr, policies))}")
    if flag("strict", False) and policy in ("background", "fallback"):
        raise OptionError(f"strict=True forbids the fallback, which on_new_shape={policy!r} needs")
    precision = setting("precision", None, ("fp16", "fp32").__contains__, '"fp16", or None for the model\'s own')
    profiles = setting("profiles", (), lambda value: _is_list_of(value, Mapping), "a list of dicts")
    excluded = setting("exclude_ops", (), lambda value: _is_list_of(value, str), "a list of operator types")
    folder = setting("cache_dir", None, lambda value: isinstance(value, str | os.PathLike), "a path")
    engine: dict[str, Any] = given_fields(BuildOptions) | {
        "precision": "fp16" if precision == "fp16" else None,
        "profile_copies": count if exclusive else 1,
        "weight_streaming": settings.get("weight_budget") is not None,
        "plugins": tuple(map(os.path.abspath, settings.get("plugins", ()))),
    }
    placement = PlacementOptions(
        setting("min_engine_nodes", None, lambda value: type(value) is int and value >= 1, "a number from 1 up"),
        tuple(sorted(set(excluded))),
        float(setting("build_timeout", PlacementOptions.build_timeout, _is_positive, "a number of seconds above 0")),
    )
    return Options(
        engine=BuildOptions(**engine),
        placement=placement,
        profiles=tuple(dict(profile) for profile in profiles),
        profiles_name_inner_tensors=settings.get("profiles_name_inner_tensors", False),
        targets=settings.get("targets", ()),
        on_progress=settings.get("on_progress"),
        contexts=count,
        per_thread=contexts == "per_thread",
        on_new_shape=policy,
        cache_dir=_cache_folder(folder) if flag("cache", True) else None,
        build=flag("build", True),
        weight_budget=settings.get("weight_budget"),
        strict=flag("strict", False),
        verify=setting(
            "verify",
            False,
            lambda value: value is True or (_is_positive(value) and value < math.inf),
            "True, False or a tolerance above 0",
        ),
        repro_folder=settings.get("repro_folder"),
        expects_int8=settings.get("expects_int8", False),
        cuda_graph=flag("cuda_graph", False),
        user_stream=(settings["user_stream"] or LEGACY_STREAM) if "user_stream" in settings else None,
        dump_subgraphs=settings.get("dump_subgraphs", False),
        verbose_builds=settings.get("verbose_builds", False),
        disabled_optimizers=tuple(
            setting("disabled_optimizers", (), lambda value: _is_list_of(value, str), "a list of names")
        ),
        session_options=session_options,
    )


def _cache_folder(given: Any) -> Path | None:
    try:
        return cache_folder(given)
    except ValueError as problem:
        log.warning("%s Until then, each session builds its engines again.", problem)
        return None


def _is_contexts(value: Any) -> bool:
    return value in ("shared", "per_thread") or (type(value) is int and 1 <= value <= _MAX_CONTEXTS)


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list | tuple | set | frozenset) and all(isinstance(item, kind) for item in value)


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and value > 0


def _checked_session_options(options: Any) -> Any:
    if options is None:
        return None
    if not isinstance(options, onnxruntime.SessionOptions):
        raise OptionError(f"sess_options must be a SessionOptions, not {type(options).__name__}")
    return options
