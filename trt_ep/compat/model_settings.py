"""What SessionOptions and the model together decide, found without loading onnx, which a warm start does without."""

from __future__ import annotations

import json
import os
from typing import Any

import onnxruntime

from trt_ep.errors import InvalidArgument, OptionError, TrtEpError
from trt_ep.fallback.ort_model import OrtModel
from trt_ep.graph.io import wire
from trt_ep.graph.io.model_file import ModelFile
from trt_ep.spec.options import FixedSizes
from trt_ep.spec.partitioning import Subgraph

_CONFIGURABLE = {
    "intra_op_num_threads",
    "inter_op_num_threads",
    "execution_mode",
    "graph_optimization_level",
    "enable_profiling",
}


def fixed_sizes(file: ModelFile, session_options: Any) -> FixedSizes:
    """The free axes that the options override, by name or by denotation.

    SessionOptions has no getter for the overrides, so ONNX Runtime applies them to a model of just the inputs.
    """
    if session_options is None:
        return ()
    try:
        inputs = Subgraph(wire.inputs_alone(file.data))
        declared = probe(inputs, None).get_inputs()
    except (ValueError, TrtEpError):  # The loader has better words for a broken model.
        return ()
    if all(isinstance(size, int) for arg in declared for size in arg.shape):
        return ()
    try:
        overridden = probe(inputs, session_options).get_inputs()
    except TrtEpError as error:
        if "free dimension override" not in str(error):
            raise
        raise InvalidArgument(
            f"The free-dimension overrides contradict each other, or a size that {file.label} fixes: {error}"
        ) from None
    return tuple(
        (before.name, axis, size)
        for before, after in zip(declared, overridden, strict=True)
        for axis, size in enumerate(after.shape)
        if size != before.shape[axis]
    )


def probe(model: Subgraph, session_options: Any) -> Any:
    """A quiet session of ONNX Runtime's that is never run, on the providers that the options hold."""
    level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC  # The overrides are a pass of this level.
    quiet: dict[str, Any] = {"intra_op_num_threads": 1, "inter_op_num_threads": 1, "log_severity_level": 4}
    return OrtModel(model, session_options, (), graph_optimization_level=level, **quiet).session


def options_in_model(file: ModelFile, read_config_from_model: Any) -> Any:
    """The SessionOptions in the model's metadata, if they are asked for. They replace the caller's."""
    if read_config_from_model is None:
        read_config_from_model = os.environ.get("ORT_LOAD_CONFIG_FROM_MODEL")
    if read_config_from_model not in (1, "1"):
        return None
    try:
        entries = wire.Message(file.data).messages(wire.METADATA)
    except ValueError:
        return None
    if not (config := {each.text(wire.KEY): each.text(wire.VALUE) for each in entries}.get("ort_config")):
        return None
    options = onnxruntime.SessionOptions()
    try:
        given = json.loads(config).get("session_options", {})
        for name in given.keys() & _CONFIGURABLE:
            setattr(options, name, type(getattr(options, name))(given[name]))
    except (ValueError, TypeError, AttributeError) as error:
        raise OptionError(f"The metadata ort_config of {file.label} cannot be read: {error}") from None
    return options
