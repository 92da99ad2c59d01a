"""Whether a session is asked to write a compiled file, and how, from ONNX Runtime's entries and options."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

from trt_ep.api.device_choice import choose_device
from trt_ep.api.session_state import SessionState
from trt_ep.engines.compiled import lay_out
from trt_ep.errors import OptionError
from trt_ep.fallback.ort_model import CPU, config_entry
from trt_ep.graph.io.model_file import ModelFile
from trt_ep.spec.digest import Bytes
from trt_ep.spec.options import Output


def requested_output(settings: Mapping[str, Any], session_options: Any, file: ModelFile) -> Output | None:
    """The compiled file that the session is to write, if any.

    `settings` are those of the provider options and keywords. A tool's own `output` comes first.
    """
    if output := _read(settings, session_options, file):
        _check_destination(output, file)
    return output


def write_compiled(core: SessionState) -> list[Bytes]:
    """Writes the file that the session was asked for, and returns its bytes. With no usable GPU the emulator builds."""
    assert core.options.output
    _check_destination(core.options.output, core.file)  # Again, now that the model's external data is known.
    if not core.options.without_tensorrt:
        return lay_out(core.program, core.options.output).chunks
    options = dataclasses.replace(
        core.options, without_tensorrt=None, fallback_providers=((CPU, {}),), user_stream=None
    )
    builder = SessionState(core.file, options, choose_device("emulator", None)[0])
    try:
        return write_compiled(builder)
    finally:
        builder.close(abort=True)


def default_path(given: str | os.PathLike[str] | None, file: ModelFile) -> Path:
    """The given file, or else `STEM_ctx.onnx` in the given folder or beside the model."""
    if given and not (os.path.isdir(given) or os.fspath(given).endswith(os.sep)):
        return Path(os.path.abspath(given))
    return _path_in(given, file)


def _path_in(folder: str | os.PathLike[str] | None, file: ModelFile) -> Path:
    if file.path is None:
        raise OptionError(
            "The model is in memory and has no name, so the compiled file's whole path must be given, "
            "such as model_ctx.onnx"
        )
    return Path(os.path.abspath(folder or file.path.parent), f"{file.path.stem}_ctx.onnx")


def _means_folder(given: str, cache_dir: Any) -> bool:
    """Whether a session's path stands for a folder, which need not exist yet.

    ONNX Runtime's provider takes a path with no extension for one. The end of a version, as in `v1.2`, is no extension.
    """
    path = Path(os.path.abspath(given))
    has_extension = path.suffix[1:2].isalpha()
    holds_cache = bool(cache_dir) and Path(os.path.abspath(cache_dir)).is_relative_to(path)
    return holds_cache or not has_extension


def _read(settings: Mapping[str, Any], session_options: Any, file: ModelFile) -> Output | None:
    if "output" in settings:
        given: Output = settings["output"]
        return given if settings.get("context_embed_mode", 1) else dataclasses.replace(given, embed=False)

    def entry(name: str) -> str:
        return config_entry(session_options, f"ep.context_{name}")

    def flag(name: str, default: bool) -> bool:
        if (text := entry(name).strip()) not in ("", "0", "1"):
            raise OptionError(f'The session entry ep.context_{name} must be "0" or "1", not {text!r}')
        return text == "1" if text else bool(settings.get(f"context_{name}", default))

    if not flag("enable", False) and not settings.get("context_enable"):
        return None
    named = entry("file_path") or settings.get("context_file_path")
    if named and _means_folder(named, settings.get("cache_dir")):
        path = _path_in(named, file)
    else:
        path = default_path(named, file)
    return Output(
        path, flag("embed_mode", True), entry("node_name_prefix"), entry("model_external_initializers_file_name")
    )


def _check_destination(output: Output, file: ModelFile) -> None:
    if output.path is None:
        if not output.embed or output.data_file:
            raise OptionError("A compiled model that is not written to a file can have no files beside it")
        return
    if output.path.is_dir():
        raise OptionError(f"The compiled file needs a name: {output.path} is a folder")
    for folder in output.path.parents:
        if os.path.isfile(folder):
            raise OptionError(f"The compiled file {output.path} cannot be written: {folder} is a file, not a folder")
    data_file = PurePath(output.data_file)
    if data_file.is_absolute() or ".." in data_file.parts:
        raise OptionError(f"The file for initializers, {output.data_file!r}, must lie in the compiled file's folder")
    taken = set(map(Path.resolve, file.paths))
    for path in (output.path, *[output.path.parent / data_file] * bool(output.data_file)):
        if path.resolve() in taken:
            raise OptionError(f"Compiling would overwrite {path}")
        taken.add(path.resolve())
