"""What `get_provider_options` says of TensorRT: every option, in a form that can be given back to `set_providers`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from trt_ep.compat.provider_options import OPTIONS, TENSORRT_PROVIDERS, Option, Unset
from trt_ep.spec.options import BuildOptions

_DEFAULTS = {**vars(BuildOptions()), "cache": True, "context_embed_mode": True}
# An option whose name ends in one of these words holds text, and is reported as empty when it is not set.
_TEXT_ENDINGS = ("path", "paths", "prefix", "name", "file", "shapes", "exclude", "sm")


def reported_options(provider: str, given: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, str]:
    """Returns each option's value in effect. `settings` combine the options, the keywords and the environment."""
    other_prefix = "nv_" if provider == TENSORRT_PROVIDERS[0] else "trt_"
    settings = {**_DEFAULTS, **settings, "has_user_stream": "user_stream" in settings}
    given = {name: value for name, value in given.items() if type(value) is not Unset}
    reported = {}
    for option in OPTIONS:
        aliases = option.names.split()
        names = [name for name in aliases if not name.startswith(other_prefix)]
        # Only one alias of a working option is reported. A program that changed one of two would contradict the other.
        if option.verdict == "works":
            names = names[:1] if given.keys().isdisjoint(aliases) else []
        for name in names:
            reported[name] = _in_effect(name, option, settings)
    for name, value in given.items():
        text = "" if value is None else _text(value)
        reported[name] = {"true": "1", "false": "0"}.get(text.lower(), text)
    return reported


def _in_effect(name: str, option: Option, settings: Mapping[str, Any]) -> str:
    value = settings.get(option.setting)
    if option.setting == "precision":
        return _text(value == "fp16")
    if value is not None:
        return _text(value, ";" if option.setting == "plugins" else ",")
    if option.setting == "min_engine_nodes":
        return Unset("1")  # Given back, a plain "1" would keep the small engines that the default drops.
    return "" if name.rpartition("_")[2] in _TEXT_ENDINGS else "0"


def _text(value: object, separator: str = ",") -> str:
    if isinstance(value, list | tuple | set | frozenset):
        return separator.join(map(str, value))
    if isinstance(value, bool):
        return str(int(value))
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    return str(value)
