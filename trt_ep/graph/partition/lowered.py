"""A partition as TensorRT gets it: after every pass, and with names that depend on nothing else in the model."""

from __future__ import annotations

import dataclasses
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property

import onnx_ir as ir

from trt_ep.graph.conditions.operators import conditions_of
from trt_ep.graph.context import ModelContext, NodeContext
from trt_ep.graph.extract import copy_of
from trt_ep.graph.io.serialize import is_weight, raw_bytes, to_proto
from trt_ep.graph.known_bugs import unsupported_reason
from trt_ep.graph.nodes import all_graphs, all_nodes, all_values, is_quantizer, label, operands, walk
from trt_ep.graph.partition.prepared import Nodes, Prepared
from trt_ep.graph.passes.positions import PRODUCTS
from trt_ep.graph.passes.widen import can_widen
from trt_ep.graph.pipeline import run_passes
from trt_ep.graph.types import spec_of, static_sizes
from trt_ep.host.collector import collector_paused
from trt_ep.spec import dtypes
from trt_ep.spec.partitioning import Constraints, Network, Subgraph, Target, lengths_name

_COMPUTES_POSITIONS = "kept in fp32: it computes angles, positions, indices or sizes"
_PRODUCT_IN_FP32 = "left in fp32: its operands are quantized, or its constants are outside fp16's range"
_OTHER_IN_FP32 = "left in fp32: fp16 is unsafe for it, or for what it reads"
_REARRANGING = ("Identity", "Reshape", "Squeeze", "Unsqueeze", "Gather", "Slice")
NO_ARITHMETIC = (*_REARRANGING, "Cast", "Concat", "ConstantOfShape", "Expand", "Flatten", "Split", "Tile", "Transpose")
_NODE_NAME = re.compile(r"node_(\d+)_")


class Lowered:
    """A copy of a partition's nodes that has been through every pass.

    Each node of `model` has as its `origin` the position in `nodes` of the user's node that it stands for.
    """

    @collector_paused()
    def __init__(self, prepared: Prepared, nodes: Nodes, constraints: Constraints, fp16: bool, target: Target) -> None:
        inputs, outputs = prepared.boundary(nodes)
        self.nodes = nodes
        self.input_names = tuple(map(prepared.name_of, inputs))
        self.model = copy_of(prepared.model, nodes, inputs, outputs)
        self._context = ModelContext(self.model)
        self._context.notes = {}
        self._context.target = target
        self._context.asks_for_fp16 = fp16
        self._set_node_contexts(prepared, constraints, fp16)
        self.conditions = conditions_of(self.model)
        run_passes(self.model)
        if fp16:
            self._note_nodes_left_in_fp32()
        self._rename()

    @cached_property
    def unsupported_reasons(self) -> dict[ir.Node, str]:
        """The partition's nodes that TensorRT must not get, each with the reason."""
        reasons = {}
        for node in reversed(all_nodes(self.model.graph)):  # In reverse, so that a node's first reason wins.
            reason = unsupported_reason(node, self._context.target)
            if reason:
                reasons[self._original(node)] = reason
        return reasons

    @property
    def converted(self) -> set[ir.Node]:
        """The partition's nodes that are at least partly in fp16 here, and not in the model."""
        return {self._original(node) for node in all_nodes(self.model.graph) if NodeContext(node).is_converted}

    @property
    def expansion_depth(self) -> int:
        """How many levels of function bodies have been written out."""
        return max((NodeContext(node).expansion_level for node in all_nodes(self.model.graph)), default=0)

    @property
    def why_not_in_fp16(self) -> str | None:
        """Why nothing in it is in fp16, or None if something is, by conversion or by its author's choice."""
        if any(value.dtype == ir.DataType.FLOAT16 for value in all_values(self.model.graph)):
            return None
        return "none of its float32 operators is safe and faster in fp16"

    @property
    def notes(self) -> dict[str, list[str]]:
        """What the passes have to tell the user, each with the nodes that it concerns."""
        notes = self._context.notes
        return {note: [label(self.nodes[origin]) for origin in sorted(origins)] for note, origins in notes.items()}

    def annotated(self, network: Network) -> Network:
        """Returns the network with marks for the overflow flag, and for shape tensors that only bound slices."""
        ports = [
            dataclasses.replace(port, saturates=port.is_shape_tensor and _only_bounds_slices(value))
            for port, value in zip(network.inputs, self.model.graph.inputs, strict=True)
        ]
        return dataclasses.replace(network, inputs=tuple(ports), has_overflow_flag=self._context.has_overflow_flag)

    def outline(self) -> tuple[bytes, dict[str, int]]:
        """Returns the serialized graph and the size of each weight, which is all that the parser needs."""
        model, weights = self._serialized
        return model, {name: tensor.nbytes for name, tensor in weights.items()}

    def subgraph(self) -> Subgraph:
        """Returns the serialized graph and its weights, which a build needs."""
        model, weights = self._serialized
        return Subgraph(model, {name: raw_bytes(tensor) for name, tensor in weights.items()})

    def disagreement(self, network: Network, inner_shapes: Mapping[str, tuple[int, ...]]) -> str | None:
        """Returns how the parser's network differs from ONNX's types and shapes, or None if they agree.

        The text names a node as the parser's own errors do.
        """
        inputs = self.model.graph.inputs
        if len(network.inputs) != len(inputs) or len(network.outputs) != len(self.model.graph.outputs):
            return "it merges or drops an input or an output"
        for port, spec in zip(network.inputs, map(spec_of, inputs), strict=True):
            if port.dtype != dtypes.tensorrt_name(spec.type) or len(port.shape) != len(spec.shape or ()):
                return f"it changes the type or rank of a {spec.type} input"
            if port.is_shape_tensor and (spec.type not in dtypes.INDEX_TYPES or -1 in port.shape):
                return f"it needs a {spec.type} input as a shape, which takes integers of fixed length"
        ports = {port.name: port for port in network.outputs}
        for node in self.model.graph:
            for spec in map(spec_of, node.outputs):
                output = ports.get(spec.name)
                if output and output.dtype != dtypes.tensorrt_name(spec.type):
                    return f"{node.name}: it computes {output.dtype} where ONNX has {spec.type}"
                shape = output.shape if output else inner_shapes.get(spec.name)
                if shape is not None and spec.shape is not None and not _agree(shape, spec.shape):
                    return f"{node.name}: it computes shape {shape} where ONNX has {spec.shape}"
                if shape is not None and -1 in shape and _squeezes_every_axis(self._original(node)):
                    return f"{node.name}: it has no axes, and a free axis would stay even when its size is 1"
        return None

    @cached_property
    def _serialized(self) -> tuple[bytes, dict[str, ir.TensorProtocol]]:
        # A query carries no weights, but the parser checks scales and zero points, so those stay in the message.
        quantizers = filter(is_quantizer, all_nodes(self.model.graph))
        checked = {value for node in quantizers for value in node.inputs[1:]}
        proto, weights = to_proto(self.model, lambda value: is_weight(value) and value not in checked)
        return proto.SerializeToString(deterministic=True), weights

    def _original(self, node: ir.Node) -> ir.Node:
        return self.nodes[NodeContext(node).origin]

    def _set_node_contexts(self, prepared: Prepared, constraints: Constraints, fp16: bool) -> None:
        """Tells the passes where each node comes from, whether it may be in fp16, and whether to expand it."""
        for origin, outer in enumerate(self.model.graph):
            name = outer.name or ""
            for node in walk(outer):
                context = NodeContext(node)
                context.origin = origin
                context.levels_to_expand = constraints.expanded.get(name, 0)
                context.computes_positions = node.name in prepared.position_nodes
                context.wants_fp32 = name in constraints.in_fp32
                context.wants_fp16 = fp16 and not context.wants_fp32 and not context.computes_positions
                if fp16 and context.computes_positions and node.op_type in PRODUCTS:
                    self._context.add_note(_COMPUTES_POSITIONS, node)
            if constraints.in_fp32.get(name) and (fp16 or can_widen(outer)):
                self._context.add_note(f"kept in fp32: {constraints.in_fp32[name]}", outer)

    def _note_nodes_left_in_fp32(self) -> None:
        """Says why, for each node that computes floats, may be in fp16, and yet has no part that is."""
        converted = {NodeContext(node).origin for node in all_nodes(self.model.graph) if NodeContext(node).is_converted}
        for node in self.model.graph if converted else ():
            context = NodeContext(node)
            is_left = context.wants_fp16 and context.origin not in converted
            if is_left and node.outputs[0].dtype == ir.DataType.FLOAT and node.op_type not in NO_ARITHMETIC:
                self._context.add_note(_PRODUCT_IN_FP32 if node.op_type in PRODUCTS else _OTHER_IN_FP32, node)

    def _rename(self) -> None:
        """Names values and nodes by their positions, so that equal partitions get equal digests.

        Free dimensions lose their names: TensorRT requires two of one name to be equal, and ONNX Runtime does not.
        """
        graph = self.model.graph
        names = {value: f"tensor_{count}" for count, value in enumerate(all_values(graph))}
        names |= {value: f"input_{count}" for count, value in enumerate(graph.inputs)}
        names |= {value: f"output_{count}" for count, value in enumerate(graph.outputs)}
        ir.convenience.rename_values(list(names), list(names.values()))
        for each in all_graphs(graph):
            each.name = "body"
            each.doc_string = None
            for value in (*each.inputs, *each.outputs):
                sizes = static_sizes(value)
                value.shape = None if sizes is None else ir.Shape(sizes)
                value.metadata_props.clear()
        counts = Counter[int]()
        for node in all_nodes(graph):
            context = NodeContext(node)
            node.name = f"node_{context.origin}_{counts[context.origin]}"
            counts[context.origin] += 1
            node.doc_string = None
            node.metadata_props.clear()
            if node.op_type == "Attention" and context.has_lengths and (lengths := node.inputs[6]):
                lengths.name = lengths_name(node.name)  # The builder finds the lengths by this name.


def named_in(nodes: Nodes, message: str) -> Nodes:
    """Returns those of a partition's nodes that a message from TensorRT names."""
    positions = dict.fromkeys(map(int, _NODE_NAME.findall(message)))
    return tuple(nodes[position] for position in positions if position < len(nodes))


def _only_bounds_slices(value: ir.Value) -> bool:
    """Returns whether the value ends up only as the starts, ends or steps of Slice nodes."""
    for node, position in value.uses():
        passes_on = node.op_type == "Concat" or (node.op_type in _REARRANGING and position == 0)
        is_bound = node.op_type == "Slice" and position in (1, 2, 4)
        if not (is_bound or (passes_on and _only_bounds_slices(node.outputs[0]))):
            return False
    return not value.is_graph_output()


def _squeezes_every_axis(node: ir.Node) -> bool:
    return node.op_type == "Squeeze" and "axes" not in node.attributes and operands(node, 2)[1] is None


def _agree(parsed: Sequence[int], inferred: Sequence[object]) -> bool:
    """Returns whether two shapes have the same rank, and the same size wherever both know it."""
    if len(parsed) != len(inferred):
        return False
    pairs = zip(parsed, inferred, strict=True)
    return all(theirs == ours for theirs, ours in pairs if theirs >= 0 and isinstance(ours, int))
