"""Writes out ONNX's own function body for a node that TensorRT has refused, as deep as its `meta["expand"]` asks.

Bodies compute from shapes much that TensorRT wants as constants, such as axes, so all that is known ahead is folded.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from trt_ep.graph.known_bugs import ignored_input
from trt_ep.graph.nodes import attribute, constant, made_by, walk
from trt_ep.graph.passes.fold import Folder
from trt_ep.graph.rewrite import Results, Rules, Unsupported, Writer
from trt_ep.graph.types import static_sizes, type_proto
from trt_ep.spec.dtypes import Array

# TensorRT has these, and fuses them better than their bodies. They stay whole inside whatever else is refused.
_NATIVE = {"Softmax", "LogSoftmax", "Relu", "LeakyRelu", "PRelu", "Gelu", "Clip", "Gemm", "CastLike", "Range"}
# Attention's early bodies disagree with its kernels, and have been checked only from this release of ONNX on.
_MISWRITTEN = {"Attention"} if tuple(map(int, onnx.__version__.split(".")[:2])) < (1, 24) else set()

_Scope = MutableMapping[str, ir.Value | None]
_Values = Sequence[ir.Value | None]


def expand_functions(model: ir.Model) -> None:
    """Replaces the marked nodes with their bodies. Each new node gets its level in `meta["expanded"]`."""
    for node in filter(ignored_input, model.graph.all_nodes()):
        node.meta["expand"] = max(node.meta.get("expand", 0), 1)
    deepest = max((node.meta.get("expand", 0) for node in model.graph.all_nodes()), default=0)
    folder, rules = Folder(model), Rules()
    rules.on("*")(lambda op, node: _expand(op, node, folder))
    for _ in range(deepest):
        rules(model)


def _expand(op: Writer, node: ir.Node, folder: Folder) -> Results:
    level = node.meta.get("expanded", 0) + 1
    is_inner = level > 1 or node.graph is not op.model.graph
    if level > node.meta.get("expand", 0) or (is_inner and node.op_type in _NATIVE):
        return None
    if node.domain or node.op_type in _MISWRITTEN or not node.version or not onnx.defs.has(node.op_type, node.version):
        return None
    schema = onnx.defs.get_schema(node.op_type, node.version)
    if not (function := _function_of(node, schema)):
        return None
    defaults = {name: each.default_value for name, each in schema.attributes.items() if each.default_value.type}
    given = {each.name: each for each in ir.serde.serialize_node(node).attribute}
    version = next(opset.version for opset in function.opset_import if not opset.domain)
    scope: dict[str, ir.Value | None] = dict(zip(function.input, node.inputs, strict=False))
    _Inliner(op, folder, defaults | given, version).write(function.node, scope)
    results = [scope.get(name) for name in function.output]
    results = [op.Identity(each) if each and each.producer() not in op.nodes else each for each in results]
    for made in (inner for outer in op.nodes for inner in walk(outer)):
        made.meta["expanded"] = level
    op.notes.append("written out as ONNX's function body, since TensorRT refuses the operator in this form")
    return results


def _function_of(node: ir.Node, schema: onnx.defs.OpSchema) -> onnx.FunctionProto | None:
    """The newest body that the node's opset allows, or else the oldest."""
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
    def __init__(self, op: Writer, folder: Folder, attributes: Mapping[str, onnx.AttributeProto], version: int) -> None:
        self._op = op
        self._folder = folder
        self._attributes = attributes
        self._version = version

    def write(self, nodes: Iterable[onnx.NodeProto], scope: _Scope) -> None:
        """`scope` has the value behind each of the body's names, and gains those that these nodes make."""
        for proto in nodes:
            inputs = [scope.get(name) for name in proto.input]
            attributes = {
                each.name: found
                for each in proto.attribute
                if (found := self._attributes.get(each.ref_attr_name) if each.ref_attr_name else each) is not None
            }
            if proto.op_type == "If" and (condition := constant(inputs[0])) is not None:
                results = self._inline(attributes["then_branch" if condition else "else_branch"].g, scope)
            elif any(each.HasField("g") for each in attributes.values()):
                results = self._control_flow(proto, inputs, attributes, scope)
            else:
                values = {name: ir.serde.deserialize_attribute(each) for name, each in attributes.items()}
                results = self._node(proto.op_type, inputs, values, len(proto.output))
            scope.update((name, value) for name, value in zip(proto.output, results, strict=True) if name)

    def _inline(self, body: onnx.GraphProto, scope: _Scope, inputs: Sequence[ir.Value] = ()) -> _Values:
        inner = ChainMap[str, ir.Value | None]({i.name: v for i, v in zip(body.input, inputs, strict=True)}, scope)
        self.write(body.node, inner)
        return [inner[output.name] for output in body.output]

    def _graph(self, body: onnx.GraphProto, scope: _Scope, inputs: Sequence[ir.Value] = ()) -> ir.Graph:
        op, first = self._op, len(self._op.nodes)
        outputs = [op.Identity(value) for value in self._inline(body, scope, inputs)]
        graph = ir.Graph(inputs, outputs, nodes=op.nodes[first:], name=body.name)
        del op.nodes[first:]
        return graph

    def _control_flow(
        self, proto: onnx.NodeProto, inputs: _Values, attributes: Mapping[str, onnx.AttributeProto], scope: _Scope
    ) -> _Values:
        """ONNX's inference of one node does not see what bodies capture, so results are typed from the bodies."""
        settings: dict[str, object]
        if proto.op_type == "If":
            branches = {name: self._graph(each.g, scope) for name, each in attributes.items()}
            settings, shown = dict(branches), list(branches["then_branch"].outputs)
            ranks = [None if value.shape is None else len(value.shape) for value in shown]
        elif proto.op_type == "Scan" and set(attributes) == {"body", "num_scan_inputs"}:
            states = len(inputs) - attributes["num_scan_inputs"].i
            formal = [ir.Value(name=self._op.fresh_name(), type=value.type if value else None) for value in inputs]
            for at, (value, given) in enumerate(zip(formal, inputs, strict=True)):
                sizes = static_sizes(given) if given else None
                value.shape = None if sizes is None else ir.Shape(sizes[at >= states :])
            body = self._graph(attributes["body"].g, scope, formal)
            settings, shown = {"body": body, "num_scan_inputs": len(inputs) - states}, list(body.outputs)
            ranks = [None if v.shape is None else len(v.shape) + (at >= states) for at, v in enumerate(shown)]
        else:
            raise Unsupported(f"its function body has a {proto.op_type} that cannot be written out")
        results = self._op.node(proto.op_type, inputs, settings, len(proto.output), self._version).outputs
        for result, value, rank in zip(results, shown, ranks, strict=True):
            result.type, result.shape = value.type, None if rank is None else ir.Shape([None] * rank)
        return results

    def _node(self, op_type: str, inputs: _Values, attributes: Mapping[str, ir.Attr], outputs: int) -> _Values:
        op = self._op
        if op_type == "Identity":
            return inputs
        if op_type == "CastLike" and (like := inputs[1]) and like.dtype:
            op_type, inputs, attributes = "Cast", inputs[:1], {"to": ir.AttrInt64("to", like.dtype)}
        if op_type == "Cast" and inputs[0] and inputs[0].dtype == attributes["to"].value:
            return inputs
        if op_type == "Range":  # AffineGrid's body gives it vectors of one element, which only ONNX Runtime takes.
            inputs = [self._node("Squeeze", [v], {}, 1)[0] if v and v.shape else v for v in inputs]
        renamed = {name: ir.Attr(name, each.type, each.value) for name, each in attributes.items()}
        node = op.node(op_type, inputs, renamed, outputs, self._version)
        if op_type == "Constant":
            return [op.constant(ir.convenience.get_const_tensor(node.outputs[0]))]
        if (known := _from_shapes(node)) is not None:
            return [op.constant(known)]
        folded = self._folder.evaluate(node)
        return [op.constant(tensor) for tensor in folded] if folded else node.outputs


def _from_shapes(node: ir.Node) -> Array | None:
    """The node's result, if it tells only of dimensions that are fixed."""
    source = node if node.op_type == "Shape" else made_by(node.inputs[0], "Shape") if node.inputs else None
    measured = (source or node).inputs[0] if node.inputs else None
    if measured is None or (sizes := static_sizes(measured)) is None:
        return None
    known = np.array([-1 if size is None else size for size in sizes], np.int64)
    if source is None:
        return known.prod() if node.op_type == "Size" and None not in sizes else None
    known = known[attribute(source, "start", 0) : attribute(source, "end")]
    if node.op_type == "Size":
        return np.array(known.size, np.int64)
    if node.op_type == "Gather" and (positions := constant(node.inputs[1])) is not None:
        known = known[positions]
    elif node is not source:
        return None
    return known if (known >= 0).all() else None
