"""Reads the settings that depend on both SessionOptions and the model. It avoids onnx, which is slow to import."""

from __future__ import annotations

import json
import os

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


def fixed_sizes(file: ModelFile, session_options: onnxruntime.SessionOptions | None) -> FixedSizes:
    """Returns the free axes that the options override, by name or by denotation, with their sizes.

    SessionOptions has no getter for the overrides, so ONNX Runtime applies them to a model of just the inputs.
    """
    if session_options is None:
        return ()
    try:
        inputs = Subgraph(wire.inputs_alone(file.data))
        declared = probe_session(inputs, None).get_inputs()
    except (ValueError, TrtEpError):  # Loading the model will give a better message.
        return ()
    if all(isinstance(size, int) for arg in declared for size in arg.shape):
        return ()
    try:
        overridden = probe_session(inputs, session_options).get_inputs()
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


def probe_session(model: Subgraph, session_options: onnxruntime.SessionOptions | None) -> onnxruntime.InferenceSession:
    """Opens a silent ONNX Runtime session that is never run, to see what the options do to it."""
    return OrtModel(
        model,
        session_options,
        providers=(),  # The session then takes those that the options hold.
        graph_optimization_level=onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC,  # This level applies overrides.
        intra_op_num_threads=1,
        inter_op_num_threads=1,
        log_severity_level=4,
    ).session


def options_in_model(file: ModelFile, read_config_from_model: object) -> onnxruntime.SessionOptions | None:
    """Returns the SessionOptions in the model's metadata, or None if it has none or they are not asked for."""
    if read_config_from_model is None:
        read_config_from_model = os.environ.get("ORT_LOAD_CONFIG_FROM_MODEL")
    if read_config_from_model not in (1, "1"):
        return None
    try:
        entries = wire.Message(file.data).messages(wire.METADATA)
    except ValueError:
        return None
    metadata = {entry.text(wire.KEY): entry.text(wire.VALUE) for entry in entries}
    config = metadata.get("ort_config")
    if not config:
        return None
    options = onnxruntime.SessionOptions()
    try:
        given = json.loads(config).get("session_options", {})
        for name in given.keys() & _CONFIGURABLE:
            option_type = type(getattr(options, name))
            setattr(options, name, option_type(given[name]))
    except (ValueError, TypeError, AttributeError) as error:
        raise OptionError(f"The metadata ort_config of {file.label} cannot be read: {error}") from None
    return options
