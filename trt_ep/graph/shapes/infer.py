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
from trt_ep.graph.context import ModelContext, ValueContext
from trt_ep.graph.extract import copy_of
from trt_ep.graph.io.serialize import for_onnxruntime, graphs_in, is_weight, to_proto
from trt_ep.graph.nodes import all_graphs, all_nodes, all_values, bodies
from trt_ep.graph.shapes.bounds import Formulas
from trt_ep.graph.shapes.contrib import has_shape_rule, infer_contrib
from trt_ep.graph.types import element_count, element_name, set_type, type_proto
from trt_ep.spec import dtypes
from trt_ep.spec.options import SessionOptions

log = logging.getLogger("trt_ep")

# ONNX 1.19 infers nothing for one of these nodes alone, so it is asked about an operator that is typed the same way.
_INFERRED_AS = {"LessOrEqual": "Less", "GreaterOrEqual": "Greater"}

_MAX_TRACKED_ELEMENTS = 4096
# Both libraries follow the elements of vectors through these operators.
_TRACKING = ("Concat", "Gather", "Slice", "Add", "Sub", "Mul", "Cast", "Squeeze", "Unsqueeze")
_HIDDEN = "Hidden"  # No library knows this operator, so inference passes over a node that is given it.
_INFERENCE_ERRORS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError)


def infer(model: ir.Model, symbols: Collection[str], session_options: SessionOptions) -> None:
    """Gives a type to every value whose type can be found. The file's own types count only where nothing else tells."""
    results = [value for node in model.graph for value in node.outputs if value.name]
    for node in model.graph:
        is_foreign = node.domain or not onnx.defs.has(node.op_type)
        if is_foreign and node.op_type != efficient_nms.OPERATOR:
            for value in node.outputs:
                _take_declared(value)
    _infer_with_onnx(model, symbols)
    while efficient_nms.type_outputs(model):
        _infer_with_onnx(model, symbols)
    _infer_past_contrib_nodes(model, symbols)
    untyped = [value for value in results if value.type is None and ValueContext(value).protobuf_type is None]
    if untyped:
        _ask_onnxruntime(model, untyped, session_options)
        infer_again(model, symbols)


def infer_again(model: ir.Model, symbols: Collection[str]) -> None:
    """Infers what follows from types and ranks that have been found in some other way."""
    _infer_with_onnx(model, symbols)
    _infer_past_contrib_nodes(model, symbols)


def needs_refining(model: ir.Model) -> bool:
    """Returns whether `refine` could add anything: a size, or the elements of a tensor that is computed from sizes."""
    if all(value.shape is not None and value.shape.is_static() for value in all_values(model.graph)):
        return False
    if any(node.op_type in ("Shape", "Size") or node.domain for node in all_nodes(model.graph)):
        return True
    return any(value.shape is None or any(map(_is_unknown, value.shape)) for value in all_values(model.graph))


def refine(model: ir.Model, symbols: Collection[str]) -> None:
    """Adds the ranks and formulas that cuts need. It is slow, so a model that stays whole skips it."""
    values = {value.name: value for value in all_values(model.graph)}
    import onnx_shape_inference

    from trt_ep.graph.shapes.corrections import correct_rules, restore_domains

    proto = _outline(model)
    _hide_long_vectors(proto, values)
    _hide_misjudged(proto)
    for info in (info for graph in graphs_in(proto.graph) for info in (*graph.input, *graph.output, *graph.value_info)):
        if info.name in values and ValueContext(values[info.name]).protobuf_type is not None:
            info.ClearField("type")  # onnx_ir cannot read the type of a map.
    outline = ir.from_proto(proto)
    correct_rules(outline)
    try:
        onnx_shape_inference.infer_symbolic_shapes(outline, warn_on_missing=False)
    except Exception as error:  # What it found before the node that it failed on still holds.
        log.debug("Symbolic shape inference stopped early: %s", error)
    restore_domains(outline)
    formulas = Formulas(symbols)
    for node in _inner_first(outline.graph):
        with suppress(LookupError):  # A malformed node bounds nothing.
            formulas.visit(node)
        for found in node.outputs:
            value = values.get(found.name)
            if value is None or found.shape is None or not isinstance(found.type, ir.TensorType):
                continue
            value.type = value.type or found.type
            value.shape = ir.Shape(map(formulas.dim, found.shape))
            elements = found.metadata_props.get(onnx_shape_inference.SYM_DATA_KEY)
            if elements:
                ValueContext(value).element_formulas = tuple(map(formulas.dim, json.loads(elements)))
    ModelContext(model).broadcasts = tuple(formulas.broadcasts)


def infer_node(node: ir.Node) -> None:
    """Types the outputs of one standard node from its inputs. Raises one of ONNX's errors if they do not fit."""
    assert node.version
    inputs = {value.name or "": value for value in node.inputs if value is not None}
    small_constants = {
        name: ir.serde.serialize_tensor(value.const_value)
        for name, value in inputs.items()
        if value.const_value and not is_weight(value)
    }
    found = onnx.shape_inference.infer_node_outputs(
        onnx.defs.get_schema(_INFERRED_AS.get(node.op_type, node.op_type), node.version, node.domain),
        ir.serde.serialize_node(node),
        {name: type_proto(value) for name, value in inputs.items()},
        small_constants,
        opset_imports=[onnx.helper.make_opsetid(node.domain, node.version)],
    )
    for value in node.outputs:
        if value.name in found:
            set_type(value, found[value.name])


def _outline(model: ir.Model) -> onnx.ModelProto:
    """Returns the model without its weights, and with all that is known of its values."""
    proto, _ = to_proto(model)
    proto.graph.ClearField("output")
    for graph, target in zip(all_graphs(model.graph), graphs_in(proto.graph), strict=True):
        for value in (value for node in graph for value in node.outputs if value.type is not None):
            target.value_info.add(name=value.name, type=type_proto(value))
    return proto


def _infer_with_onnx(model: ir.Model, symbols: Collection[str]) -> None:
    """Runs ONNX's inference twice. The first round finds the long vectors, whose elements the second must skip."""
    values = {value.name: value for value in all_values(model.graph)}
    proto = _outline(model)
    # Most values share a few types, and reading one is slow.
    read: dict[bytes, tuple[ir.TypeProtocol | None, ir.Shape | None]] = {}
    for tracks_elements in (False, True):
        try:
            proto = onnx.shape_inference.infer_shapes(proto, data_prop=tracks_elements)
        except _INFERENCE_ERRORS as error:
            log.debug("ONNX's shape inference failed: %s", error)
        for info in _inferred_infos(proto):
            tensor = info.type.tensor_type
            dims = tensor.shape.dim
            for dim in dims:
                if dim.dim_param not in symbols and not dim.HasField("dim_value"):
                    dim.Clear()  # An invented name would keep `refine` from finding the formula.
            value = values.get(info.name)
            if value is None or not (tracks_elements or len(dims) == 1):
                continue
            text = tensor.SerializeToString()
            if text in read:
                value.type, value.shape = read[text]
            else:
                set_type(value, info.type)
                if element_name(tensor.elem_type):
                    read[text] = (value.type, value.shape)
        _hide_long_vectors(proto, values)


def _inferred_infos(proto: onnx.ModelProto) -> Iterator[onnx.ValueInfoProto]:
    """Yields the declaration of every value but the model's own inputs."""
    for graph in graphs_in(proto.graph):
        yield from graph.value_info
        yield from graph.output
        if graph is not proto.graph:
            yield from graph.input


def _infer_past_contrib_nodes(model: ir.Model, symbols: Collection[str]) -> None:
    """Infers contrib nodes and what follows them one by one, since ONNX's inference stops at each contrib node."""
    reached: set[ir.Value] = set()
    for node in all_nodes(model.graph):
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
    """Returns the shape that was found, with its unknown sizes filled from the one that was known before."""
    if found is None:
        return known
    if known is None or len(found) != len(known):
        return found
    return ir.Shape([old if _is_unknown(new) else new for new, old in zip(found, known, strict=True)])


def _is_unknown(size: int | ir.SymbolicDim) -> bool:
    return isinstance(size, ir.SymbolicDim) and size.value is None


def _hide_misjudged(proto: onnx.ModelProto) -> None:
    """Hides from onnx-shape-inference the results whose shapes it gets wrong.

    It assumes that every KV cache grows, ignores transBatch, and overlooks the value size of MultiHeadAttention.
    """
    for graph in graphs_in(proto.graph):
        for position, node in reversed(list(enumerate(graph.node))):
            transposes_batch = any(each.name.startswith("transBatch") and each.i for each in node.attribute)
            if transposes_batch or node.op_type == "MultiHeadAttention":
                node.op_type = _HIDDEN
            elif node.domain and node.op_type.endswith("Attention") and len(node.output) > 1:
                graph.node.insert(position, onnx.helper.make_node(_HIDDEN, [], node.output[1:]))
                del node.output[1:]


def _hide_long_vectors(proto: onnx.ModelProto, values: dict[str | None, ir.Value]) -> None:
    """Hides the nodes that handle long vectors.

    Both libraries track each element of a vector, so a chain of Concat could take any amount of memory.
    """
    long = {name for name, value in values.items() if _is_long_vector(value)}
    if not long:
        return
    for node in (node for graph in graphs_in(proto.graph) for node in graph.node):
        reads_only_vectors = all(len(values[name].shape or ()) <= 1 for name in node.input if name in values)
        tracks_long_vector = node.op_type in _TRACKING and reads_only_vectors and not long.isdisjoint(node.input)
        if tracks_long_vector or not long.isdisjoint(node.output):
            node.op_type = _HIDDEN


def _is_long_vector(value: ir.Value) -> bool:
    return len(value.shape or ()) == 1 and (element_count(value) or 0) > _MAX_TRACKED_ELEMENTS


def _take_declared(value: ir.Value) -> None:
    """Gives a value its declared type and rank. A declared size may only be that of the exporter's example input."""
    declared = ValueContext(value).declared_type
    if declared is not None:
        set_type(value, declared)
        if value.shape is not None:
            value.shape = ir.Shape([None] * len(value.shape))


def _ask_onnxruntime(model: ir.Model, untyped: list[ir.Value], session_options: SessionOptions) -> None:
    """Takes types from ONNX Runtime, which knows its own operators and those that the user registered."""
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
            if sizes:  # ONNX Runtime reports an empty shape both for a scalar and for an unknown rank.
                value.shape = ir.Shape(sizes)


def _caches_and_what_follows(model: ir.Model) -> set[ir.Value]:
    """Returns the KV caches that attention nodes give out, and all values computed from them.

    A cache may grow or be updated in place, and ONNX Runtime infers a length that is right for only one of the two.
    """
    found: set[ir.Value] = set()
    for node in model.graph:
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
        elif node.domain and node.op_type.endswith("Attention"):
            found.update(node.outputs[1:])
    return found


def _inner_first(graph: ir.Graph) -> Iterator[ir.Node]:
    """Yields the nodes in order, with the nodes of a body before the node that holds it."""
    for node in graph:
        for body in bodies(node):
            yield from _inner_first(body)
        yield node
