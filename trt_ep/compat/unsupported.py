"""ONNX Runtime's classes that cannot work with an engine, and say so rather than being ignored."""

from __future__ import annotations

from typing import Any

from trt_ep.errors import OptionError


class LoraAdapter:
    """Refuses to be made: RunOptions has no getter for its adapters, so a run would leave them out in silence."""

    def __init__(self) -> None:
        raise OptionError(
            "A LoRA adapter would not reach TensorRT. Feed its parameters as inputs instead: "
            "AdapterFormat.read_adapter(path).get_parameters() gives them by name."
        )


class SessionIOBinding:
    """Refuses to be made: it binds to ONNX Runtime's C session, and a session of trt_ep's has none."""

    def __init__(self, session: Any) -> None:
        raise OptionError("SessionIOBinding is not supported. Use the session's io_binding().")
