"""Types, ranks and symbolic shapes for every value, in bodies too.

ONNX's inference and onnx-shape-inference each leave ranks unknown that the other finds, so both are used.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Collection, Iterator
from contextlib import suppress

import onnx
import onnx_ir as ir

from trt_ep.errors import TrtEpError
from trt_ep.fallback.ort_model import one_off
from trt_ep.graph import efficient_nms
from trt_ep.graph.context import ModelContext
from trt_ep.graph.extract import copy_of
from trt_ep.graph.io.serialize import for_onnxruntime, graphs_in, is_weight, to_proto
from trt_ep.graph.nodes import all_values, bodies
from trt_ep.graph.shapes.bounds import Formulas
from trt_ep.graph.shapes.contrib import has_shape_rule, infer_contrib
from trt_ep.graph.types import set_type, static_sizes, type_proto
from trt_ep.spec import dtypes
from trt_ep.spec.options import SessionOptions

log = logging.getLogger("trt_ep")

_LONGEST_TRACKED = 4096
_INFERENCE_ERRORS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError)


def infer(model: ir.Model, symbols: Collection[str], session_options: SessionOptions) -> None:
    """Types every value that can be. What the file declares counts only where no rule gives an answer."""
    results = [value for node in model.graph for value in node.outputs if value.name]
    for node in model.graph:
        is_foreign = node.domain or not onnx.defs.has(node.op_type)
        for value in node.outputs if is_foreign and node.op_type != efficient_nms.OPERATOR else ():
            _take_declared(value)
    _infer_with_onnx(model, symbols)
    while efficient_nms.type_outputs(model):
        _infer_with_onnx(model, symbols)
    _infer_past_contrib_nodes(model, symbols)
    if untyped := [value for value in results if value.type is None and "type" not in value.meta]:
        _ask_onnxruntime(model, untyped, session_options)
        _infer_with_onnx(model, symbols)
        _infer_past_contrib_nodes(model, symbols)


def refine(model: ir.Model, symbols: Collection[str]) -> None:
    """Adds the ranks and formulas that cuts need. It is slow, and a model that stays whole does without."""
    values = {value.name: value for value in all_values(model.graph)}
    if all(value.shape is not None and value.shape.is_static() for value in values.values()):
        return
    import onnx_shape_inference

    proto = _outline(model)
    _hide_long_vectors(proto, values)
    _hide_misjudged(proto)
    for info in (info for graph in graphs_in(proto.graph) for info in (*graph.input, *graph.output, *graph.value_info)):
        if info.name in values and "type" in values[info.name].meta:
            info.ClearField("type")
    outline = ir.from_proto(proto)
    try:
        onnx_shape_inference.infer_symbolic_shapes(outline, warn_on_missing=False)
    except Exception as error:  # What it found before the node that it failed on still holds.
        log.debug("Symbolic shape inference stopped early: %s", error)
    formulas = Formulas(symbols)
    for node in _inner_first(outline.graph):
        with suppress(LookupError):  # A malformed node bounds nothing.
            formulas.visit(node)
        for found in node.outputs:
            if (value := values.get(found.name)) and found.shape is not None and isinstance(found.type, ir.TensorType):
                value.type, value.shape = value.type or found.type, ir.Shape(map(formulas.dim, found.shape))
                if known := found.metadata_props.get(onnx_shape_inference.SYM_DATA_KEY):
                    value.meta["values"] = tuple(map(formulas.dim, json.loads(known)))
    ModelContext(model).broadcasts = tuple(formulas.broadcasts)


def infer_node(node: ir.Node) -> None:
    """Types the outputs of one standard node from its inputs. Raises one of ONNX's errors if they do not fit."""
    assert node.version
    inputs = {value.name or "": value for value in node.inputs if value is not None}
    found = onnx.shape_inference.infer_node_outputs(
        onnx.defs.get_schema(node.op_type, node.version, node.domain),
        ir.serde.serialize_node(node),
        {name: type_proto(value) for name, value in inputs.items()},
        {n: ir.serde.serialize_tensor(v.const_value) for n, v in inputs.items() if v.const_value and not is_weight(v)},
        opset_imports=[onnx.helper.make_opsetid(node.domain, node.version)],
    )
    for value in node.outputs:
        if value.name in found:
            set_type(value, found[value.name])


def _outline(model: ir.Model) -> onnx.ModelProto:
    """The model without its weights, and with all that is known of its values."""
    proto, _ = to_proto(model)
    proto.graph.ClearField("output")
    for graph, target in zip((model.graph, *model.graph.subgraphs()), graphs_in(proto.graph), strict=True):
        for value in (value for node in graph for value in node.outputs if value.type is not None):
            target.value_info.add(name=value.name, type=type_proto(value))
    return proto


def _infer_with_onnx(model: ir.Model, symbols: Collection[str]) -> None:
    values, proto = {value.name: value for value in all_values(model.graph)}, _outline(model)
    for data_prop in (False, True):
        try:
            proto = onnx.shape_inference.infer_shapes(proto, data_prop=data_prop)
        except _INFERENCE_ERRORS as error:
            log.debug("ONNX's shape inference failed: %s", error)
        for graph in graphs_in(proto.graph):
            for info in (*graph.value_info, *graph.output, *(() if graph is proto.graph else graph.input)):
                for dim in info.type.tensor_type.shape.dim:
                    if dim.dim_param not in symbols and not dim.HasField("dim_value"):
                        dim.Clear()  # An invented name would keep `refine` from finding the formula.
                if info.name in values and (data_prop or len(info.type.tensor_type.shape.dim) == 1):
                    set_type(values[info.name], info.type)
        _hide_long_vectors(proto, values)


def _infer_past_contrib_nodes(model: ir.Model, symbols: Collection[str]) -> None:
    """Node by node, since ONNX's inference would have to start again after each contrib node."""
    reached: set[ir.Value] = set()
    for node in model.graph.all_nodes():
        if has_shape_rule(node):
            infer_contrib(node)
        elif reached.isdisjoint(node.inputs) or node.domain or any(bodies(node)):
            continue
        elif all(value is None or value.type is not None for value in node.inputs):
            known = [value.shape for value in node.outputs]
            with suppress(*_INFERENCE_ERRORS, onnx.defs.SchemaError):
                infer_node(node)
            for value, shape in zip(node.outputs, known, strict=True):
                value.shape = _merged(value.shape, shape)
        reached.update(node.outputs)
    if reached:
        _infer_with_onnx(model, symbols)


def _merged(found: ir.Shape | None, known: ir.Shape | None) -> ir.Shape | None:
    if found is None or known is None or len(found) != len(known):
        return known if found is None else found
    return ir.Shape([old if getattr(new, "value", 0) is None else new for new, old in zip(found, known, strict=True)])


def _hide_misjudged(proto: onnx.ModelProto) -> None:
    """onnx-shape-inference takes every cache for one that grows, and overlooks transBatch and the size of values."""
    for graph in graphs_in(proto.graph):
        for position, node in reversed(list(enumerate(graph.node))):
            transposes_batch = any(each.name.startswith("transBatch") and each.i for each in node.attribute)
            if transposes_batch or node.op_type == "MultiHeadAttention":
                node.op_type = "Hidden"
            elif node.domain and node.op_type.endswith("Attention") and len(node.output) > 1:
                graph.node.insert(position, onnx.helper.make_node("Hidden", [], node.output[1:]))
                del node.output[1:]


def _hide_long_vectors(proto: onnx.ModelProto, values: dict[str | None, ir.Value]) -> None:
    """Both libraries track each element of a vector, so a chain of Concat could take any amount of memory."""
    sizes = ((name, static_sizes(value)) for name, value in values.items())
    long = {name for name, shape in sizes if shape and len(shape) == 1 and (shape[0] or 0) > _LONGEST_TRACKED}
    for node in (node for graph in graphs_in(proto.graph) for node in graph.node) if long else ():
        tracked = node.op_type in ("Concat", "Gather", "Slice", "Add", "Sub", "Mul", "Cast", "Squeeze", "Unsqueeze")
        vectors = all(len(values[name].shape or ()) <= 1 for name in node.input if name in values)
        if not long.isdisjoint(node.output) or (tracked and vectors and not long.isdisjoint(node.input)):
            node.op_type = "Hidden"


def _take_declared(value: ir.Value) -> None:
    """Only the type and the rank, since a size in the file may be that of the input which the exporter traced."""
    if "declared" in value.meta:
        set_type(value, value.meta["declared"])
        value.shape = None if value.shape is None else ir.Shape([None] * len(value.shape))


def _ask_onnxruntime(model: ir.Model, untyped: list[ir.Value], session_options: SessionOptions) -> None:
    """ONNX Runtime knows its own operators, and those that the user registered."""
    subgraph = for_onnxruntime(copy_of(model, list(model.graph), model.graph.inputs, untyped))
    for value in untyped:
        _take_declared(value)
    try:
        outputs = one_off(subgraph, session_options).session.get_outputs()
    except TrtEpError as error:
        log.debug("ONNX Runtime inferred no types: %s", error)
        return
    misjudged = _caches_and_what_follows(model)
    for value, found in zip(untyped, outputs, strict=True):
        if found.type in dtypes.BY_NAME:
            value.type = ir.TensorType(ir.DataType(dtypes.BY_NAME[found.type].onnx))
            sizes = [None] * len(found.shape) if value in misjudged else found.shape
            value.shape = ir.Shape(sizes) if sizes else value.shape  # A scalar's looks like an unknown one.


def _caches_and_what_follows(model: ir.Model) -> set[ir.Value]:
    """ONNX Runtime's inference gives a cache the length that only one way of using it has."""
    found: set[ir.Value] = set()
    for node in model.graph:
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
        elif node.domain and node.op_type.endswith("Attention"):
            found.update(node.outputs[1:])
    return found


def _inner_first(graph: ir.Graph) -> Iterator[ir.Node]:
    for node in graph:
        for body in bodies(node):
            yield from _inner_first(body)
        yield node
