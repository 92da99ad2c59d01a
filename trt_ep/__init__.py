"""A TensorRT execution provider with ONNX Runtime's API."""

from __future__ import annotations

import importlib.util
import sys
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from trt_ep.fallback import telemetry as _telemetry
from trt_ep.host import forks as _forks
from trt_ep.spec.terminal import guard_logs as _guard_logs

__version__ = "0.1.0"

_telemetry.turn_off()
_guard_logs()

# Names load on first use, so that importing the package, as the builder process and the command do, is quick.
_HOMES = {
    "InferenceSession": "trt_ep.api.session",
    "IOBinding": "trt_ep.api.binding",
    "OrtValue": "trt_ep.api.ort_value",
    "SessionOptions": "trt_ep.compat.session_options",
    "ModelCompiler": "trt_ep.api.model_compiler",
    "NodeArg": "trt_ep.api.session",
    "ModelMetadata": "trt_ep.api.session",
    "TrtEpError": "trt_ep.errors",
    "InvalidArgument": "trt_ep.errors",
    "NewShapeError": "trt_ep.errors",
    "DeviceLost": "trt_ep.errors",
    "get_available_providers": "trt_ep.api.arguments",
    "get_device": "trt_ep.api.device_choice",
    "patch": "trt_ep.compat.patch.hooks",
    "copy_tensors": "trt_ep.api.ort_value",
    "get_ep_devices": "trt_ep.compat.ep_devices",
    "register_execution_provider_library": "trt_ep.compat.ep_devices",
    "unregister_execution_provider_library": "trt_ep.compat.ep_devices",
    "LoraAdapter": "trt_ep.compat.unsupported",
    "SessionIOBinding": "trt_ep.compat.unsupported",
    "RunOptions": "onnxruntime",
    "ExecutionMode": "onnxruntime",
    "ExecutionOrder": "onnxruntime",
    "GraphOptimizationLevel": "onnxruntime",
    "capi": "onnxruntime",
    "get_all_providers": "onnxruntime",
    "preload_dlls": "onnxruntime",
    "set_default_logger_severity": "onnxruntime",
    "set_default_logger_verbosity": "onnxruntime",
    "disable_telemetry_events": "onnxruntime",
    "set_seed": "onnxruntime",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from trt_ep.api.arguments import get_available_providers as get_available_providers
    from trt_ep.api.binding import IOBinding as IOBinding
    from trt_ep.api.model_compiler import ModelCompiler as ModelCompiler
    from trt_ep.api.ort_value import OrtValue as OrtValue
    from trt_ep.api.session import InferenceSession as InferenceSession
    from trt_ep.compat.patch.hooks import patch as patch
    from trt_ep.compat.session_options import SessionOptions as SessionOptions
    from trt_ep.errors import DeviceLost as DeviceLost
    from trt_ep.errors import InvalidArgument as InvalidArgument
    from trt_ep.errors import NewShapeError as NewShapeError
    from trt_ep.errors import TrtEpError as TrtEpError


def __getattr__(name: str) -> Any:
    if name in ("backend", "emulator"):
        with _forks.blocked():
            return importlib.import_module(f"trt_ep.{name}")
    if name not in _HOMES:
        if name not in _onnxruntime_names(name):
            raise AttributeError(f"module 'trt_ep' has no attribute {name!r}")
        return getattr(importlib.import_module("onnxruntime"), name)
    is_loaded_error = _HOMES[name] == "trt_ep.errors" and hasattr(sys.modules.get("trt_ep.errors"), name)
    with nullcontext() if is_loaded_error else _forks.blocked():  # An `except` must work where loading is refused.
        globals()[name] = value = getattr(importlib.import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES, *_onnxruntime_names()})


def _onnxruntime_names(wanted: str = "") -> list[str]:
    """ONNX Runtime's other public names need nothing from trt_ep. They differ by release, so they are not listed."""
    if wanted.startswith("_") or (wanted.isidentifier() and importlib.util.find_spec(f"trt_ep.{wanted}")):
        return []  # `from trt_ep import cli` asks here first, and must work with ONNX Runtime broken.
    return [name for name in dir(importlib.import_module("onnxruntime")) if not name.startswith("_")]
