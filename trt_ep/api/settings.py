"""Merges a session's keywords, provider options and environment into settings, and checks those into Options."""

from __future__ import annotations

import dataclasses
import logging
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, get_args

import onnxruntime

from trt_ep.compat.provider_options import read_environment, read_options
from trt_ep.errors import OptionError
from trt_ep.gpu.cuda import LEGACY_STREAM
from trt_ep.spec.options import MAX_THREAD_CONTEXTS, BuildOptions, NewShapePolicy, Options, PlacementOptions
from trt_ep.store.cache.settings import cache_folder

log = logging.getLogger("trt_ep")

Settings = Mapping[str, Any]
"""Unchecked values, by the name of a keyword or of the setting that a provider option makes."""

_MAX_CONTEXTS = 1024
_MAX_EXCLUSIVE_THREADS = 8  # Each thread needs a copy of every profile, and each copy costs a build's time.
_POLICIES = get_args(NewShapePolicy)


def _is_flag(value: object) -> bool:
    return value in (True, False)


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and value > 0


def _is_count(value: object, most: float = math.inf) -> bool:
    return type(value) is int and 1 <= value <= most


def _is_list_of(value: object, kind: type) -> bool:
    return isinstance(value, list | tuple | set | frozenset) and all(isinstance(item, kind) for item in value)


# Each keyword has a test of its value, and the words that end the message "NAME must be ...".
_CHECKS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "contexts": (
        lambda value: value in ("shared", "per_thread") or _is_count(value, _MAX_CONTEXTS),
        f'"shared", "per_thread" or a number from 1 to {_MAX_CONTEXTS}',
    ),
    "exclusive_profiles": (_is_flag, "True or False"),
    "profiles": (lambda value: _is_list_of(value, Mapping), "a list of dicts"),
    "on_new_shape": (lambda value: value in _POLICIES, f"one of {', '.join(map(repr, _POLICIES))}"),
    "cache": (_is_flag, "True or False"),
    "cache_dir": (lambda value: isinstance(value, str | os.PathLike), "a path"),
    "build": (_is_flag, "True or False"),
    "build_timeout": (_is_positive, "a number of seconds above 0"),
    "precision": (lambda value: value in ("fp16", "fp32"), '"fp16", or None for the model\'s own'),
    "cuda_graph": (_is_flag, "True or False"),
    "min_engine_nodes": (_is_count, "a number from 1 up"),
    "exclude_ops": (lambda value: _is_list_of(value, str), "a list of operator types"),
    "keep_fp32": (lambda value: _is_list_of(value, str), "a list of node names, patterns or operator types"),
    "strict": (_is_flag, "True or False"),
    "verify": (
        lambda value: isinstance(value, bool) or (_is_positive(value) and value < math.inf),
        "True, False or a tolerance above 0",
    ),
    "disabled_optimizers": (lambda value: _is_list_of(value, str), "a list of names"),
}


def merge_settings(provider_options: Mapping[str, Any], keywords: Settings) -> dict[str, Any]:
    """Returns the settings of all three sources. Raises OptionError if a keyword contradicts a provider option.

    As in ONNX Runtime, the environment counts only when there are no provider options.
    """
    if not provider_options:
        return read_environment() | dict(keywords)
    settings = read_options(provider_options)
    for name, value in keywords.items():
        if name in settings and _comparable(settings[name]) != _comparable(value):
            raise OptionError(f"{name}={value!r} contradicts a provider option, which makes it {settings[name]!r}")
    return settings | dict(keywords)


def options_from(settings: Settings, session_options: onnxruntime.SessionOptions | None) -> Options:
    """Returns the options that the settings stand for. Raises OptionError for a value that is not allowed."""
    for name, (is_valid, expected) in _CHECKS.items():
        value = settings.get(name)
        if value is not None and not is_valid(value):
            raise OptionError(f"{name} must be {expected}, not {value!r}")
    policy = settings.get("on_new_shape", "build")
    if settings.get("strict") and policy in ("background", "fallback"):
        raise OptionError(f"strict=True forbids the fallback, which on_new_shape={policy!r} needs")

    user_stream = settings.get("user_stream")
    if user_stream == 0:
        user_stream = LEGACY_STREAM
    return Options(
        engine=_build_options(settings),
        placement=_placement_options(settings),
        profiles=tuple(dict(profile) for profile in settings.get("profiles", ())),
        profiles_name_inner_tensors=settings.get("profiles_name_inner_tensors", False),
        may_run_as_written=settings.get("may_run_as_written", True),
        targets=settings.get("targets", ()),
        contexts=_context_count(settings),
        per_thread=settings.get("contexts") == "per_thread",
        on_new_shape=policy,
        cache_dir=_cache_folder(settings),
        build=bool(settings.get("build", True)),
        weight_budget=settings.get("weight_budget"),
        strict=bool(settings.get("strict", False)),
        verify=settings.get("verify", True),
        verify_is_default="verify" not in settings,
        repro_folder=settings.get("repro_folder"),
        expects_int8=settings.get("expects_int8", False),
        cuda_graph=bool(settings.get("cuda_graph", False)),
        user_stream=user_stream,
        dump_subgraphs=settings.get("dump_subgraphs", False),
        verbose_builds=settings.get("verbose_builds", False),
        disabled_optimizers=tuple(settings.get("disabled_optimizers", ())),
        session_options=session_options,
    )


def _comparable(value: object) -> object:
    """Returns a path as text and a tuple as a list, so that two spellings of one value are equal."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, tuple):
        return list(value)
    return value


def _context_count(settings: Settings) -> int:
    """Returns the most contexts that an engine may have."""
    contexts = settings.get("contexts", "shared")
    if contexts == "shared":
        return 1
    if contexts == "per_thread":
        return _MAX_EXCLUSIVE_THREADS if settings.get("exclusive_profiles") else MAX_THREAD_CONTEXTS
    return int(contexts)


def _build_options(settings: Settings) -> BuildOptions:
    fields = {field.name: settings[field.name] for field in dataclasses.fields(BuildOptions) if field.name in settings}
    fields["precision"] = "fp16" if settings.get("precision") == "fp16" else None
    fields["profile_copies"] = _context_count(settings) if settings.get("exclusive_profiles") else 1
    fields["weight_streaming"] = settings.get("weight_budget") is not None
    fields["plugins"] = tuple(map(os.path.abspath, settings.get("plugins", ())))
    return BuildOptions(**fields)


def _placement_options(settings: Settings) -> PlacementOptions:
    return PlacementOptions(
        min_engine_nodes=settings.get("min_engine_nodes"),
        exclude_ops=tuple(sorted(set(settings.get("exclude_ops", ())))),
        keep_fp32=tuple(sorted(set(settings.get("keep_fp32", ())))),
        build_timeout=float(settings.get("build_timeout", PlacementOptions.build_timeout)),
    )


def _cache_folder(settings: Settings) -> Path | None:
    if not settings.get("cache", True):
        return None
    try:
        return cache_folder(settings.get("cache_dir"))
    except ValueError as problem:
        log.warning("%s Until then, each session builds its engines again.", problem)
        return None
