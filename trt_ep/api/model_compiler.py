"""ModelCompiler: ONNX Runtime's API for writing a compiled file."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnxruntime

from trt_ep.api.device_choice import DeviceArgument, choose_device
from trt_ep.api.tool_session import ToolSession
from trt_ep.compat.ep_context import default_path
from trt_ep.compat.model_info import ModelArgument
from trt_ep.compat.session_options import chosen_providers
from trt_ep.errors import Fail, OptionError
from trt_ep.graph.io.model_file import ModelFile
from trt_ep.spec.digest import Bytes
from trt_ep.spec.options import Output

# These are the values of ONNX Runtime's OrtCompileApiFlags.
_ERROR_IF_NO_ENGINE = 1
_ERROR_IF_OUTPUT_EXISTS = 2


class ModelCompiler:
    """Builds a model's engines, and writes them with the rest of it as one ONNX model. TensorRT-RTX needs no GPU.

    The named arguments are ONNX Runtime's, but plans are embedded by default. `keywords` are InferenceSession's.
    """

    def __init__(
        self,
        sess_options: onnxruntime.SessionOptions | None,
        input_model_path_or_bytes: ModelArgument,
        embed_compiled_data_into_model: bool = True,
        external_initializers_file_path: str | os.PathLike[str] | None = None,
        external_initializers_size_threshold: int = 1024,
        flags: int = 0,
        graph_optimization_level: onnxruntime.GraphOptimizationLevel | None = None,
        get_initializer_location_func: object = None,
        **keywords: Any,
    ) -> None:
        if get_initializer_location_func is not None:
            raise OptionError("get_initializer_location_func is not supported. Give external_initializers_file_path.")
        self._file = ModelFile(input_model_path_or_bytes)
        self._sess_options = sess_options
        self._flags = int(flags)
        self._keywords = keywords
        self._output = Output(
            path=None,
            embed=bool(embed_compiled_data_into_model),
            data_file=os.fspath(external_initializers_file_path or ""),
            threshold=external_initializers_size_threshold,
        )

    def compile_to_file(self, output_model_path: str | os.PathLike[str] | None = None) -> None:
        """Writes the compiled model. By default `model.onnx` gives `model_ctx.onnx`, beside it."""
        path = default_path(output_model_path, self._file)
        if self._flags & _ERROR_IF_OUTPUT_EXISTS and path.exists():
            raise Fail(f"{path} already exists")
        output = dataclasses.replace(self._output, path=path)
        data_file = Path(output.data_file)
        if data_file.is_absolute() and data_file.is_relative_to(path.parent):
            output = dataclasses.replace(output, data_file=str(data_file.relative_to(path.parent)))
        self._compile(output)

    def compile_to_bytes(self) -> bytes:
        """Returns the compiled model, which must fit in 2 GB."""
        return b"".join(self._compile(self._output))

    def compile_to_stream(self, write_function: Callable[[bytes], object]) -> None:
        """Gives the compiled model to `write_function`, in pieces."""
        for chunk in self._compile(self._output):
            write_function(bytes(chunk))

    def _compile(self, output: Output) -> list[Bytes]:
        keywords = dict(self._keywords)
        has_target = any(given.get("nv_target_sm") for _, given in chosen_providers(self._sess_options))
        if has_target or _lacks_tensorrt(keywords.get("device")):
            keywords["device"] = "emulator"  # The engines are then built for the target, or else for Ampere and later.
        with ToolSession(self._file, self._sess_options, output=output, **keywords) as session:
            if self._flags & _ERROR_IF_NO_ENGINE and not session.explain().node_share:
                raise Fail(f"No node of {self._file.label} runs on TensorRT")
            return session.compile()


def _lacks_tensorrt(device: DeviceArgument) -> bool:
    _, reason = choose_device(device, None)
    return reason is not None
