"""Reads ONNX Runtime's EPContext options, which ask a session to write a compiled file."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import onnxruntime

from trt_ep.errors import OptionError
from trt_ep.fallback.ort_model import config_entry
from trt_ep.graph.io.model_file import ModelFile
from trt_ep.spec.options import Output


def requested_output(
    settings: Mapping[str, Any], session_options: onnxruntime.SessionOptions | None, file: ModelFile
) -> Output | None:
    """Returns the compiled file that the session is to write, or None. Raises OptionError if it cannot be written.

    `settings` come from the provider options and the keywords. A ToolSession's `output` wins over the others.
    """
    output: Output | None = settings.get("output")
    if output is None:
        output = _output_in_options(settings, session_options, file)
    elif not settings.get("context_embed_mode", True):
        output = dataclasses.replace(output, embed=False)
    if output:
        check_destination(output, file)
    return output


def default_path(given: str | os.PathLike[str] | None, file: ModelFile) -> Path:
    """Returns the given file's path, or else that of `STEM_ctx.onnx` in the given folder or beside the model."""
    if given and not (os.path.isdir(given) or os.fspath(given).endswith((os.sep, "/"))):
        return Path(os.path.abspath(given))
    return _path_in(given, file)


def _path_in(folder: str | os.PathLike[str] | None, file: ModelFile) -> Path:
    if file.path is None:
        raise OptionError(
            "The model is in memory and has no name, so the compiled file's whole path must be given, "
            "such as model_ctx.onnx"
        )
    return Path(os.path.abspath(folder or file.path.parent), f"{file.path.stem}_ctx.onnx")


def _means_folder(given: str, cache_dir: str | os.PathLike[str] | None) -> bool:
    """Whether a session's path stands for a folder, which need not exist yet.

    ONNX Runtime's provider takes a path with no extension as a folder. The `.2` of `v1.2` is not an extension.
    """
    path = Path(os.path.abspath(given))
    has_extension = path.suffix[1:2].isalpha()
    holds_cache = cache_dir and Path(os.path.abspath(cache_dir)).is_relative_to(path)
    return bool(holds_cache) or not has_extension


def _output_in_options(
    settings: Mapping[str, Any], session_options: onnxruntime.SessionOptions | None, file: ModelFile
) -> Output | None:
    """Reads the session entries `ep.context_*`, and the provider options that mean the same."""

    def entry(name: str) -> str:
        return config_entry(session_options, f"ep.context_{name}")

    def flag(name: str, default: bool) -> bool:
        text = entry(name).strip()
        if not text:
            return bool(settings.get(f"context_{name}", default))
        if text not in ("0", "1"):
            raise OptionError(f'The session entry ep.context_{name} must be "0" or "1", not {text!r}')
        return text == "1"

    if not flag("enable", False) and not settings.get("context_enable"):
        return None
    given_path = entry("file_path") or settings.get("context_file_path")
    if given_path and _means_folder(given_path, settings.get("cache_dir")):
        path = _path_in(given_path, file)
    else:
        path = default_path(given_path, file)
    return Output(
        path,
        embed=flag("embed_mode", True),
        node_prefix=entry("node_name_prefix"),
        data_file=entry("model_external_initializers_file_name"),
    )


def check_destination(output: Output, file: ModelFile) -> None:
    """Raises OptionError if the output cannot be written there, or would overwrite one of the model's files."""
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
    if data_file.anchor or ".." in data_file.parts:
        raise OptionError(f"The file for initializers, {output.data_file!r}, must lie in the compiled file's folder")
    taken = set(map(Path.resolve, file.paths))
    written = [output.path]
    if output.data_file:
        written.append(output.path.parent / data_file)
    for path in written:
        if path.resolve() in taken:
            raise OptionError(f"Compiling would overwrite {path}")
        taken.add(path.resolve())
