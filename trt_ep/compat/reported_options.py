"""What `get_provider_options` says of TensorRT: every option, in a form that can be given back to `set_providers`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from trt_ep.compat.provider_options import OPTIONS, TENSORRT_PROVIDERS, Option, Unset
from trt_ep.spec.options import BuildOptions

_DEFAULTS = {**vars(BuildOptions()), "cache": True, "context_embed_mode": True}
_TEXTS = ("path", "paths", "prefix", "name", "file", "shapes", "exclude", "sm")  # How such options' names end.


def reported_options(provider: str, given: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, str]:
    """Each option's value in effect. `settings` is what the options, the keywords and the environment came to."""
    foreign = "nv_" if provider == TENSORRT_PROVIDERS[0] else "trt_"
    settings = {**_DEFAULTS, **settings, "has_user_stream": "user_stream" in settings}
    given = {name: value for name, value in given.items() if type(value) is not Unset}
    reported: dict[str, str] = {}
    for option in OPTIONS:
        names = [name for name in option.names.split() if not name.startswith(foreign)]
        if option.verdict == "works":  # Its names are aliases, which could come to contradict each other.
            names = [] if given.keys() & set(option.names.split()) else names[:1]
        reported |= {name: _in_effect(name, option, settings) for name in names}
    for name, value in given.items():
        reported[name] = {"true": "1", "false": "0"}.get(str(value).lower(), "" if value is None else _text(value))
    return reported


def _in_effect(name: str, option: Option, settings: Mapping[str, Any]) -> str:
    value = settings.get(option.setting)
    if option.setting == "precision":
        return _text(value == "fp16")
    if value is not None:
        return _text(value, ";" if option.setting == "plugins" else ",")
    if option.setting == "min_engine_nodes":
        return Unset("1")  # A plain 1 would also keep the engines that do not pay.
    return "" if name.rpartition("_")[2] in _TEXTS else "0"


def _text(value: Any, separator: str = ",") -> str:
    if isinstance(value, list | tuple | set | frozenset):
        return separator.join(map(str, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else str(int(value) if type(value) is bool else value)
