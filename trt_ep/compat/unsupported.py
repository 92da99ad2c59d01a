"""ONNX Runtime's classes that cannot work with an engine, and say so rather than being ignored."""

from __future__ import annotations

from trt_ep.errors import OptionError


class LoraAdapter:
    """Raises when created. RunOptions has no getter for its adapters, so a run would silently leave them out."""

    def __init__(self) -> None:
        raise OptionError(
            "A LoRA adapter would not reach TensorRT. Feed its parameters as inputs instead: "
            "AdapterFormat.read_adapter(path).get_parameters() gives them by name."
        )


class SessionIOBinding:
    """Raises when created. It binds to ONNX Runtime's C session, and a session of trt_ep's has none."""

    def __init__(self, session: object) -> None:
        raise OptionError("SessionIOBinding is not supported. Use the session's io_binding().")
