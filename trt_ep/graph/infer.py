"""Types, ranks and symbolic shapes for every tensor.

ONNX's inference and onnx-shape-inference each leave ranks unknown that the other finds, so both run.
"""

from __future__ import annotations

import dataclasses
import json
import logging
import re
from typing import Any

import onnx

from trt_ep.errors import TrtEpError
from trt_ep.graph.extract import extract
from trt_ep.graph.model import Graph, spec_of, type_name, without_shape
from trt_ep.graph.to_ir import to_ir
from trt_ep.host.ort_model import one_off
from trt_ep.spec import dtypes
from trt_ep.spec.partitioning import Dim

log = logging.getLogger("trt_ep")


def infer(graph: Graph, session_options: Any) -> None:
    """Fills `graph.types` and `graph.specs`. Shapes in the file count only where no rule gives one."""
    opaque = [name for node in graph.nodes if "." in node.op for name in node.outputs]
    hints = {name: _rank_only(graph.declared[name]) for name in opaque if name in graph.declared}
    _infer_with_onnx(graph, hints)
    if untyped := [name for name in graph.producer if name not in graph.types]:
        hints |= {name: without_shape(graph.declared[name]) for name in untyped if name in graph.declared} | hints
        hints |= _ask_onnxruntime(graph, untyped, session_options)
        _infer_with_onnx(graph, hints)
    graph.specs = {name: spec_of(name, proto) for name, proto in graph.types.items()}


def refine(graph: Graph) -> None:
    """Adds the ranks and formulas that cuts need. It is slow, and a model that stays whole does without."""
    shapes = (spec.shape for spec in graph.specs.values())
    if graph.refined or all(shape is not None and all(isinstance(size, int) for size in shape) for shape in shapes):
        return
    import onnx_shape_inference

    model = to_ir(_model(graph, {name: graph.types[name] for name in graph.producer if name in graph.types}))
    try:
        onnx_shape_inference.infer_symbolic_shapes(model, warn_on_missing=False)
    except Exception as error:  # What it found before the node that it failed on still holds.
        log.debug("Symbolic shape inference stopped early: %s", error)
    specs = dict(graph.specs)
    for value in (value for node in model.graph for value in node.outputs):
        if value.name in specs and value.shape is not None and specs[value.name].type.startswith("tensor("):
            shape = tuple(_dim(graph, size if isinstance(size, int) else size.value) for size in value.shape)
            known = value.metadata_props.get(onnx_shape_inference.SYM_DATA_KEY)
            values = tuple(_dim(graph, item) for item in json.loads(known)) if known else None
            specs[value.name] = dataclasses.replace(specs[value.name], shape=shape, values=values)
    graph.specs, graph.refined = specs, True


def _model(graph: Graph, known: dict[str, onnx.TypeProto]) -> onnx.ModelProto:
    model = graph.empty_model()
    model.graph.node.extend(node.proto for node in graph.nodes)
    model.graph.input.extend(onnx.ValueInfoProto(name=name, type=graph.types[name]) for name in graph.inputs)
    model.graph.value_info.extend(onnx.ValueInfoProto(name=name, type=proto) for name, proto in known.items())
    for name, constant in graph.constants.items():
        constant.write(model.graph.initializer.add(), name, location="unread")
    return model


def _infer_with_onnx(graph: Graph, hints: dict[str, onnx.TypeProto]) -> None:
    model = _model(graph, hints)
    for name, constant in graph.constants.items():
        graph.types[name] = onnx.helper.make_tensor_type_proto(constant.header.data_type, constant.header.dims)
    try:
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
        log.debug("ONNX's shape inference failed: %s", error)
    for value in model.graph.value_info:
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param not in graph.symbols and not dim.HasField("dim_value"):
                dim.Clear()  # A made-up name would keep the symbolic pass from finding the formula.
        if type_name(value.type):
            graph.types[value.name] = value.type


def _ask_onnxruntime(graph: Graph, names: list[str], session_options: Any) -> dict[str, onnx.TypeProto]:
    """It knows its own operators, and those that the user registered."""
    subgraph = extract(graph, range(len(graph.nodes)), graph.inputs, names).for_onnxruntime()
    try:
        outputs = one_off(subgraph, session_options).session.get_outputs()
    except TrtEpError as error:
        log.debug("ONNX Runtime inferred no types: %s", error)
        return {}
    return {
        # It reports an unknown rank as it does a scalar's.
        arg.name: onnx.helper.make_tensor_type_proto(dtypes.BY_NAME[arg.type].onnx, arg.shape or None)
        for arg in outputs
        if arg.type in dtypes.BY_NAME and (arg.shape or arg.name not in graph.declared)
    }


def _rank_only(proto: onnx.TypeProto) -> onnx.TypeProto:
    relaxed = onnx.TypeProto()
    relaxed.CopyFrom(proto)
    for dim in relaxed.tensor_type.shape.dim:
        dim.Clear()
    return relaxed


def _dim(graph: Graph, size: object) -> Dim:
    """Keeps a formula only if the model's input dimensions decide it."""
    if isinstance(size, int):
        return size
    if not isinstance(size, str):
        return None
    if re.fullmatch(r"-?\d+", size):
        return int(size)
    variables = re.findall(r"[A-Za-z_]\w*\b(?!\()", size)
    return size if variables and all(name in graph.symbols for name in variables) else None
