"""Replaces a node that TensorRT has refused with ONNX's own function body for its operator.

Function bodies compute from shapes much that TensorRT wants as constants, such as axes. So whatever is known ahead of
a run is folded as the body is written.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from trt_ep.graph.context import NodeContext
from trt_ep.graph.known_bugs import ignored_input
from trt_ep.graph.nodes import all_nodes, attribute, constant, made_by, walk
from trt_ep.graph.passes.fold import Folder
from trt_ep.graph.rewrite import Results, Rules, Unsupported, Writer
from trt_ep.graph.types import element_count, static_sizes, type_proto
from trt_ep.spec.dtypes import Array

# TensorRT has these operators, and fuses them better than their bodies, so they stay whole inside another's body.
_NATIVE = {"Softmax", "LogSoftmax", "Relu", "LeakyRelu", "PRelu", "Gelu", "Clip", "Gemm", "CastLike", "Range"}
# Attention's early bodies disagree with its kernels, and have been checked only from this release of ONNX on.
_MISWRITTEN = {"Attention"} if tuple(map(int, onnx.__version__.split(".")[:2])) < (1, 24) else set()

_Scope = MutableMapping[str, ir.Value | None]
_Values = Sequence[ir.Value | None]


def expand_functions(model: ir.Model) -> None:
    """Replaces each node that has `levels_to_expand` with its body, and so on for that many levels."""
    deepest = 0
    for node in all_nodes(model.graph):
        context = NodeContext(node)
        if ignored_input(node):
            context.levels_to_expand = max(context.levels_to_expand, 1)
        deepest = max(deepest, context.levels_to_expand)
    folder = Folder(model)
    rules = Rules()
    rules.on("*")(lambda op, node: _expand(op, node, folder))
    for _ in range(deepest):
        rules(model)


def _expand(op: Writer, node: ir.Node, folder: Folder) -> Results:
    level = NodeContext(node).expansion_level + 1
    is_inner = level > 1 or node.graph is not op.model.graph
    if level > NodeContext(node).levels_to_expand or (is_inner and node.op_type in _NATIVE):
        return None
    if node.domain or node.op_type in _MISWRITTEN or not node.version or not onnx.defs.has(node.op_type, node.version):
        return None
    schema = onnx.defs.get_schema(node.op_type, node.version)
    function = _function_of(node, schema)
    if not function:
        return None
    defaults = {name: each.default_value for name, each in schema.attributes.items() if each.default_value.type}
    given = {each.name: each for each in ir.serde.serialize_node(node).attribute}
    version = next(opset.version for opset in function.opset_import if not opset.domain)
    scope: dict[str, ir.Value | None] = dict(zip(function.input, node.inputs, strict=False))
    _Inliner(op, folder, defaults | given, version).write(function.node, scope)
    results = [scope.get(name) for name in function.output]
    results = [op.Identity(each) if each and each.producer() not in op.nodes else each for each in results]
    for made in (inner for outer in op.nodes for inner in walk(outer)):
        NodeContext(made).expansion_level = level
    op.notes.append("written out as ONNX's function body, since TensorRT refuses the operator in this form")
    return results


def _function_of(node: ir.Node, schema: onnx.defs.OpSchema) -> onnx.FunctionProto | None:
    """Returns the newest body that the node's opset allows, or else the oldest, or None if there is none."""
    dependent = schema.context_dependent_function_opset_versions  # type: ignore[attr-defined]
    versions = [*schema.function_opset_versions, *dependent]  # type: ignore[attr-defined]
    if not versions or any(value is not None and value.type is None for value in node.inputs):
        return None
    version = max((each for each in versions if each <= (node.version or 0)), default=min(versions))
    if version in dependent:
        types = [(type_proto(value) if value else onnx.TypeProto()).SerializeToString() for value in node.inputs]
        proto = ir.serde.serialize_node(node).SerializeToString()
        body = schema.get_context_dependent_function_with_opset_version(version, proto, types)  # type: ignore[attr-defined]
    else:
        body = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    return onnx.FunctionProto.FromString(body) if body else None


class _Inliner:
    """Writes the nodes of one function body. `attributes` are those of the call, which the body may refer to."""

    def __init__(self, op: Writer, folder: Folder, attributes: Mapping[str, onnx.AttributeProto], version: int) -> None:
        self._op = op
        self._folder = folder
        self._attributes = attributes
        self._version = version

    def write(self, nodes: Iterable[onnx.NodeProto], scope: _Scope) -> None:
        """Writes the nodes. `scope` maps the body's names to values, and gains the values that these nodes make."""
        for proto in nodes:
            inputs = [scope.get(name) for name in proto.input]
            attributes = self._attributes_of(proto)
            if proto.op_type == "If" and (condition := constant(inputs[0])) is not None:
                results = self._inline(attributes["then_branch" if condition else "else_branch"].g, scope)
            elif any(each.HasField("g") for each in attributes.values()):
                results = self._control_flow(proto, inputs, attributes, scope)
            else:
                values = {name: ir.serde.deserialize_attribute(each) for name, each in attributes.items()}
                results = self._node(proto.op_type, inputs, values, len(proto.output))
            scope.update((name, value) for name, value in zip(proto.output, results, strict=True) if name)

    def _attributes_of(self, proto: onnx.NodeProto) -> dict[str, onnx.AttributeProto]:
        """Returns a node's attributes, with each reference replaced by the call's attribute of that name."""
        attributes = {}
        for each in proto.attribute:
            if not each.ref_attr_name:
                attributes[each.name] = each
            elif each.ref_attr_name in self._attributes:
                attributes[each.name] = self._attributes[each.ref_attr_name]
        return attributes

    def _inline(self, body: onnx.GraphProto, scope: _Scope, inputs: Sequence[ir.Value] = ()) -> _Values:
        own: _Scope = {info.name: value for info, value in zip(body.input, inputs, strict=True)}
        inner = ChainMap(own, scope)
        self.write(body.node, inner)
        return [inner[output.name] for output in body.output]

    def _graph(self, body: onnx.GraphProto, scope: _Scope, inputs: Sequence[ir.Value] = ()) -> ir.Graph:
        """Writes a body of an If or a Scan, and moves its nodes from the writer into a graph of their own."""
        op = self._op
        first = len(op.nodes)
        outputs = [op.Identity(value) for value in self._inline(body, scope, inputs)]
        graph = ir.Graph(inputs, outputs, nodes=op.nodes[first:], name=body.name)
        del op.nodes[first:]
        return graph

    def _control_flow(
        self, proto: onnx.NodeProto, inputs: _Values, attributes: Mapping[str, onnx.AttributeProto], scope: _Scope
    ) -> _Values:
        """Writes an If or a Scan. ONNX cannot infer one node that captures values, so the bodies give the types."""
        settings: dict[str, object]
        if proto.op_type == "If":
            branches = {name: self._graph(each.g, scope) for name, each in attributes.items()}
            settings = dict(branches)
            body = branches["then_branch"]
            first_stacked = len(body.outputs)
        elif proto.op_type == "Scan" and set(attributes) == {"body", "num_scan_inputs"}:
            scanned_count = attributes["num_scan_inputs"].i
            first_stacked = len(inputs) - scanned_count
            formal = [self._scan_input(value, at >= first_stacked) for at, value in enumerate(inputs)]
            body = self._graph(attributes["body"].g, scope, formal)
            settings = {"body": body, "num_scan_inputs": scanned_count}
        else:
            raise Unsupported(f"its function body has a {proto.op_type} that cannot be written out")
        results = self._op.node(proto.op_type, inputs, settings, len(proto.output), self._version).outputs
        for position, (result, inner) in enumerate(zip(results, body.outputs, strict=True)):
            added_axes = 1 if position >= first_stacked else 0  # A Scan stacks its last outputs along a new axis.
            result.type = inner.type
            result.shape = None if inner.shape is None else ir.Shape([None] * (len(inner.shape) + added_axes))
        return results

    def _scan_input(self, given: ir.Value | None, is_scanned: bool) -> ir.Value:
        """Returns the input of a Scan's body that stands for `given`. One that is scanned lacks its first axis."""
        value = ir.Value(name=self._op.fresh_name(), type=given.type if given else None)
        sizes = static_sizes(given) if given else None
        if sizes is not None:
            value.shape = ir.Shape(sizes[1:] if is_scanned else sizes)
        return value

    def _node(self, op_type: str, inputs: _Values, attributes: Mapping[str, ir.Attr], outputs: int) -> _Values:
        """Writes one plain node, and returns its results, which are constants if they are known ahead of a run."""
        op = self._op
        if op_type == "Identity":
            return inputs
        if op_type == "CastLike" and (like := inputs[1]) and like.dtype:
            return self._node("Cast", inputs[:1], {"to": ir.AttrInt64("to", like.dtype)}, outputs)
        if op_type == "Cast" and inputs[0] and inputs[0].dtype == attributes["to"].value:
            return inputs
        if op_type == "Range":  # AffineGrid's body gives it vectors of one element, which only ONNX Runtime takes.
            inputs = [self._node("Squeeze", [v], {}, 1)[0] if v and v.shape else v for v in inputs]
        renamed = {name: ir.Attr(name, each.type, each.value) for name, each in attributes.items()}
        node = op.node(op_type, inputs, renamed, outputs, self._version)
        if op_type == "Constant":
            return [op.constant(ir.convenience.get_const_tensor(node.outputs[0]))]
        known = _from_shapes(node)
        if known is not None:
            return [op.constant(known)]
        folded = self._folder.evaluate(node)
        return [op.constant(tensor) for tensor in folded] if folded else node.outputs


def _from_shapes(node: ir.Node) -> Array | None:
    """Returns the result of a Shape, a Size, or a Gather from a Shape, if it depends on fixed sizes only."""
    if not node.inputs or node.inputs[0] is None:
        return None
    first = node.inputs[0]
    if node.op_type == "Size" and not made_by(first, "Shape"):
        count = element_count(first)
        return None if count is None else np.array(count, np.int64)
    shape = node if node.op_type == "Shape" else made_by(first, "Shape")
    sizes = static_sizes(shape.inputs[0]) if shape and shape.inputs[0] else None
    if shape is None or sizes is None:
        return None
    known = np.array([-1 if size is None else size for size in sizes], np.int64)
    known = known[attribute(shape, "start", 0) : attribute(shape, "end")]
    if node.op_type == "Size":
        return np.array(known.size, np.int64)
    if node.op_type == "Gather" and (positions := constant(node.inputs[1])) is not None:
        known = known[positions]
    elif node is not shape:
        return None
    return known if (known >= 0).all() else None
