"""ONNX Runtime's SessionOptions, less what would be silently lost."""

from __future__ import annotations

from typing import Any, NoReturn

import onnxruntime

from trt_ep.errors import OptionError


class SessionOptions(onnxruntime.SessionOptions):
    """Applies to the fallback. `enable_profiling` applies to the whole session."""

    def add_initializer(self, *arguments: Any) -> NoReturn:
        # ONNX Runtime has no way to read these back, so engines would be built with the file's weights.
        raise OptionError(
            "Weights in SessionOptions would not reach TensorRT. Put them in the model or its external data, "
            "or make the initializer an input and feed it."
        )

    add_external_initializers = add_external_initializers_from_files_in_memory = add_initializer
