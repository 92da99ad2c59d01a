"""Turns ONNX Runtime's telemetry off, unless the user has chosen."""

from __future__ import annotations

import importlib
import os
import sys

_VARIABLE = "ORT_DISABLE_TELEMETRY"


def turn_off() -> None:
    """Sets the variable that ONNX Runtime reads as it is imported, for this process and those that it starts."""
    if _VARIABLE in os.environ:
        return
    os.environ[_VARIABLE] = "1"
    if sys.modules.get("onnxruntime"):  # The variable comes too late, but the events of sessions can still be stopped.
        importlib.import_module("onnxruntime").disable_telemetry_events()
