"""A TensorRT execution provider with ONNX Runtime's API."""

from __future__ import annotations

import importlib.util
import sys
from typing import TYPE_CHECKING, Any

from trt_ep.fallback import telemetry as _telemetry
from trt_ep.host import forks as _forks
from trt_ep.spec.terminal import guard_logs as _guard_logs

__version__ = "0.1.0"

_telemetry.turn_off()
_guard_logs()

# Each name loads on first use, so that the builder process and the command line can import the package quickly.
_MODULE_OF = {
    "InferenceSession": "trt_ep.api.session",
    "IOBinding": "trt_ep.api.binding",
    "OrtValue": "trt_ep.api.ort_value",
    "SessionOptions": "trt_ep.compat.session_options",
    "ModelCompiler": "trt_ep.api.model_compiler",
    "NodeArg": "trt_ep.compat.model_info",
    "ModelMetadata": "trt_ep.compat.model_info",
    "TrtEpError": "trt_ep.errors",
    "InvalidArgument": "trt_ep.errors",
    "NewShapeError": "trt_ep.errors",
    "DeviceLost": "trt_ep.errors",
    "get_available_providers": "trt_ep.compat.providers",
    "get_device": "trt_ep.api.device_choice",
    "patch": "trt_ep.patching.hooks",
    "copy_tensors": "trt_ep.api.ort_value",
    "get_ep_devices": "trt_ep.api.device_choice",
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
__all__ = list(_MODULE_OF)

if TYPE_CHECKING:
    from trt_ep.api.binding import IOBinding as IOBinding
    from trt_ep.api.model_compiler import ModelCompiler as ModelCompiler
    from trt_ep.api.ort_value import OrtValue as OrtValue
    from trt_ep.api.session import InferenceSession as InferenceSession
    from trt_ep.compat.providers import get_available_providers as get_available_providers
    from trt_ep.compat.session_options import SessionOptions as SessionOptions
    from trt_ep.errors import DeviceLost as DeviceLost
    from trt_ep.errors import InvalidArgument as InvalidArgument
    from trt_ep.errors import NewShapeError as NewShapeError
    from trt_ep.errors import TrtEpError as TrtEpError
    from trt_ep.patching.hooks import patch as patch


def __getattr__(name: str) -> Any:
    if name in ("backend", "emulator"):
        with _forks.blocked():
            return importlib.import_module(f"trt_ep.{name}")
    if name in _MODULE_OF:
        globals()[name] = _load(name)
        return globals()[name]
    # `from trt_ep import cli` asks here first, and must work even if ONNX Runtime is broken.
    if not name.startswith("_") and not _is_submodule(name) and name in _onnxruntime_names():
        return getattr(importlib.import_module("onnxruntime"), name)
    raise AttributeError(f"module 'trt_ep' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULE_OF, *_onnxruntime_names()})


def _load(name: str) -> object:
    module = _MODULE_OF[name]
    # A forked child may be refused new imports, and `except trt_ep.TrtEpError` must still work there.
    if module == "trt_ep.errors" and hasattr(sys.modules.get(module), name):
        return getattr(sys.modules[module], name)
    with _forks.blocked():
        return getattr(importlib.import_module(module), name)


def _is_submodule(name: str) -> bool:
    return name.isidentifier() and importlib.util.find_spec(f"trt_ep.{name}") is not None


def _onnxruntime_names() -> list[str]:
    """Returns ONNX Runtime's public names. They differ by release, so they are looked up rather than listed."""
    return [name for name in dir(importlib.import_module("onnxruntime")) if not name.startswith("_")]
