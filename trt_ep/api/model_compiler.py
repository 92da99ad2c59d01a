"""ModelCompiler: ONNX Runtime's API for writing a compiled file."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trt_ep.api.device_choice import choose_device
from trt_ep.api.tool_session import ToolSession
from trt_ep.compat.context_options import default_path
from trt_ep.compat.session_options import chosen_providers
from trt_ep.errors import Fail, OptionError
from trt_ep.graph.io.model_file import ModelFile
from trt_ep.spec.digest import Bytes
from trt_ep.spec.options import Output

_ERROR_IF_NO_ENGINE, _ERROR_IF_OUTPUT_EXISTS = 1, 2  # OrtCompileApiFlags.


class ModelCompiler:
    """Builds a model's engines, and writes them with the rest of it as one ONNX model. TensorRT-RTX needs no GPU.

    The named arguments are ONNX Runtime's, but plans are embedded by default. `keywords` are InferenceSession's.
    """

    def __init__(
        self,
        sess_options: Any,
        input_model_path_or_bytes: Any,
        embed_compiled_data_into_model: bool = True,
        external_initializers_file_path: str | os.PathLike[str] | None = None,
        external_initializers_size_threshold: int = 1024,
        flags: int = 0,
        graph_optimization_level: Any = None,
        get_initializer_location_func: Any = None,
        **keywords: Any,
    ) -> None:
        if get_initializer_location_func is not None:
            raise OptionError("get_initializer_location_func is not supported. Give external_initializers_file_path.")
        self._file = ModelFile(input_model_path_or_bytes)
        self._sess_options, self._flags, self._keywords = sess_options, int(flags), keywords
        data_file = os.fspath(external_initializers_file_path or "")
        self._output = Output(
            None, bool(embed_compiled_data_into_model), "", data_file, external_initializers_size_threshold
        )

    def compile_to_file(self, output_model_path: str | os.PathLike[str] | None = None) -> None:
        """By default `model.onnx` gives `model_ctx.onnx`, beside it."""
        path = default_path(output_model_path, self._file)
        if self._flags & _ERROR_IF_OUTPUT_EXISTS and path.exists():
            raise Fail(f"{path} already exists")
        data_file = Path(self._output.data_file)
        if data_file.is_absolute() and data_file.is_relative_to(path.parent):
            self._compile(
                dataclasses.replace(self._output, path=path, data_file=str(data_file.relative_to(path.parent)))
            )
        else:
            self._compile(dataclasses.replace(self._output, path=path))

    def compile_to_bytes(self) -> bytes:
        """The compiled model, which must fit in 2 GB."""
        return b"".join(self._compile(self._output))

    def compile_to_stream(self, write_function: Callable[[bytes], object]) -> None:
        """Gives the compiled model to `write_function`, in pieces."""
        for chunk in self._compile(self._output):
            write_function(bytes(chunk))

    def _compile(self, output: Output) -> list[Bytes]:
        keywords = dict(self._keywords)
        has_target = any(given.get("nv_target_sm") for _, given in chosen_providers(self._sess_options))
        if has_target or choose_device(keywords.get("device"), None)[1]:
            keywords["device"] = "emulator"  # It builds for that target, or else for Ampere and later.
        with ToolSession(self._file, self._sess_options, output=output, **keywords) as session:
            if self._flags & _ERROR_IF_NO_ENGINE and not session.explain().node_share:
                raise Fail(f"No node of {self._file.label} runs on TensorRT")
            return session.compile()
