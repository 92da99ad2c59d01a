"""The last resort for a model that trt_ep cannot read and ONNX Runtime can: the file itself, run on the fallback."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import onnx
import onnxruntime as ort
from google.protobuf.message import DecodeError, Message

from trt_ep.errors import (
    BeyondLimit,
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    NoKernel,
    RuntimeException,
    StrictError,
    TrtEpError,
)
from trt_ep.fallback.ort_model import OrtModel
from trt_ep.graph.io.model_file import ModelFile
from trt_ep.graph.io.validity import escaped
from trt_ep.spec.digest import Bytes
from trt_ep.spec.options import Options, Variant
from trt_ep.spec.partitioning import Partition, Partitioning, Signature, Subgraph, TensorSpec

_METADATA = ("producer_name", "graph_name", "domain", "description", "graph_description", "version")
# Loading raises the first of these. ONNX Runtime raises any of them for the nodes as trt_ep has cut them out.
_GRAPH_ERRORS = (InvalidGraph, Fail, InvalidArgument, NoKernel, RuntimeException)


def as_written(file: ModelFile, variant: Variant, options: Options, error: TrtEpError) -> Partitioning | None:
    """Returns the file as one partition on the fallback, in answer to the error that opening it gave.

    Returns None if the error stands, because it is not about the graph or because ONNX Runtime refuses the file too.
    """
    if _is_in_ort_format(file) and isinstance(error, InvalidProtobuf):
        why = "it is in ONNX Runtime's own format; give the .onnx file that it was made from"
        subgraph = Subgraph(bytes(file.data))
        op_types = Counter(["model"])
    elif isinstance(error, _GRAPH_ERRORS) and not isinstance(error, BeyondLimit | StrictError):
        why = f"only ONNX Runtime can read the model, as it is written: {error}"
        try:
            proto = onnx.ModelProto.FromString(bytes(file.data))
        except DecodeError:
            return None
        subgraph = _with_external_data(proto, file)
        op_types = Counter(str(node.op_type) for node in proto.graph.node)
    else:
        return None
    try:
        model = OrtModel(subgraph, options.session_options, options.fallback_providers, log_severity_level=4)
        signature = _signature(model.session)
    except (TrtEpError, UnicodeDecodeError):
        return None
    file.check_unchanged()
    overridden = [spec for spec in signature.overridable if spec.name in variant.overridden]
    partition = Partition(
        backend="fallback",
        nodes=op_types.total(),
        inputs=(*signature.inputs, *overridden),
        outputs=tuple(dict.fromkeys(signature.outputs)),
        op_types=dict(op_types.most_common()),
        flops=0.0,
        reasons={why: ["Every node"]},
    )
    return Partitioning(signature, {}, (partition,), is_as_written=True, fallbacks={0: subgraph})


def _is_in_ort_format(file: ModelFile) -> bool:
    return file.data[4:8] == b"ORTM"


def _with_external_data(proto: onnx.ModelProto, file: ModelFile) -> Subgraph:
    """Returns the model with the data files that it names, so that ONNX Runtime looks for none itself.

    Raises if one is missing, or lies outside the model's folder.
    """
    files: dict[str, Bytes] = {}
    numbers: dict[str, int] = {}
    for tensor in _external_tensors(proto):
        for entry in (entry for entry in tensor.external_data if entry.key == "location"):
            location = escaped(entry.value)
            files[location] = file.external(location)
            entry.value = str(numbers.setdefault(location, len(numbers)))
    return Subgraph(proto.SerializeToString(), files)


def _external_tensors(message: Message) -> Iterator[onnx.TensorProto]:
    if isinstance(message, onnx.TensorProto):
        if message.data_location == onnx.TensorProto.EXTERNAL:
            yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if isinstance(value, Message) else value:
                yield from _external_tensors(part)


def _signature(session: ort.InferenceSession) -> Signature:
    about = session.get_modelmeta()
    metadata: dict[str, Any] = {name: getattr(about, name) for name in (*_METADATA, "custom_metadata_map")}
    return Signature(
        inputs=_specs(session.get_inputs()),
        overridable=_specs(session.get_overridable_initializers()),
        outputs=_specs(session.get_outputs()),
        metadata=metadata,
    )


def _specs(arguments: Iterable[ort.NodeArg]) -> tuple[TensorSpec, ...]:
    """ONNX Runtime reports an empty shape both for a scalar and for an unknown rank."""
    return tuple(TensorSpec(each.name, each.type, tuple(each.shape or ()) or None) for each in arguments)
