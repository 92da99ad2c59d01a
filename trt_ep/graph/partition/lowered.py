"""A partition as TensorRT gets it: through every pass, and under names that depend on nothing else in the model."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Sequence
from functools import cached_property

import onnx_ir as ir

from trt_ep.graph.conditions.operators import conditions_of
from trt_ep.graph.extract import copy_of
from trt_ep.graph.io.serialize import is_weight, raw_bytes, to_proto
from trt_ep.graph.known_bugs import objection
from trt_ep.graph.nodes import all_values, label, walk
from trt_ep.graph.partition.prepared import Nodes, Prepared
from trt_ep.graph.passes.positions import PRODUCTS
from trt_ep.graph.pipeline import run_passes
from trt_ep.graph.types import spec_of, static_sizes
from trt_ep.spec import dtypes
from trt_ep.spec.partitioning import Constraints, Network, Subgraph, Target, lengths_name

_COMPUTES_POSITIONS = "kept in fp32: it computes angles, positions, indices or sizes"
_REARRANGING = ("Identity", "Reshape", "Squeeze", "Unsqueeze", "Gather", "Slice")
_NODE_NAME = re.compile(r"node_(\d+)_")


class Lowered:
    """A partition after every pass. Each node has, in `meta["origin"]`, the position of the one that it stands for."""

    def __init__(self, prepared: Prepared, nodes: Nodes, constraints: Constraints, half: bool, target: Target) -> None:
        self.nodes = nodes
        inputs, outputs = prepared.boundary(nodes)
        self.model = model = copy_of(prepared.model, nodes, inputs, outputs)
        self.input_names = tuple(map(prepared.name_of, inputs))
        model.meta["notes"] = {}
        model.meta["target"] = target
        for position, outer in enumerate(model.graph):
            for node in walk(outer):
                node.meta.update(origin=position, half=half and outer.name not in constraints.in_fp32)
                node.meta["expand"] = constraints.expanded.get(outer.name or "", 0)
                if node.name in prepared.position_nodes:
                    node.meta.update(half=False, computes_positions=True)
                    if half and node.op_type in PRODUCTS:
                        model.meta["notes"].setdefault(_COMPUTES_POSITIONS, set()).add(position)
            if half and (why := constraints.in_fp32.get(outer.name or "")):
                model.meta["notes"].setdefault(f"kept in fp32: {why}", set()).add(position)
        self.conditions = conditions_of(model)
        run_passes(model)
        self._rename()

    @property
    def objections(self) -> dict[ir.Node, str]:
        """The partition's nodes that TensorRT must not get, each with the reason."""
        found = (
            (node, objection(node, self.model.meta["target"])) for node in reversed(list(self.model.graph.all_nodes()))
        )
        return {self.nodes[node.meta["origin"]]: why for node, why in found if why}

    @property
    def converted(self) -> set[ir.Node]:
        """The partition's nodes that are at least partly in fp16 here, and not in the model."""
        return {self.nodes[node.meta["origin"]] for node in self.model.graph.all_nodes() if "converted" in node.meta}

    @property
    def expansion_depth(self) -> int:
        """How many levels of function bodies have been written out."""
        return max((node.meta.get("expanded", 0) for node in self.model.graph.all_nodes()), default=0)

    @property
    def why_not_in_fp16(self) -> str | None:
        """Why nothing in it is in fp16, or None if something is, by conversion or by its author's choice."""
        if any(value.dtype == ir.DataType.FLOAT16 for value in all_values(self.model.graph)):
            return None
        return "none of its float32 operators is safe and faster in fp16"

    @property
    def notes(self) -> dict[str, list[str]]:
        """What the passes have to tell the user, each with the nodes that it concerns."""
        return {note: [label(self.nodes[at]) for at in sorted(ats)] for note, ats in self.model.meta["notes"].items()}

    def with_saturation(self, network: Network) -> Network:
        """Returns the network with a mark on each shape tensor that only bounds slices, as in `x[start:]`."""
        ports = [
            dataclasses.replace(port, saturates=port.is_shape_tensor and _only_bounds_slices(value))
            for port, value in zip(network.inputs, self.model.graph.inputs, strict=True)
        ]
        return dataclasses.replace(network, inputs=tuple(ports))

    def outline(self) -> tuple[bytes, dict[str, int]]:
        """The serialized graph and the size of each weight, which is all that the parser needs."""
        model, weights = self._serialized
        return model, {name: tensor.nbytes for name, tensor in weights.items()}

    def subgraph(self) -> Subgraph:
        """What a build needs."""
        model, weights = self._serialized
        return Subgraph(model, {name: raw_bytes(tensor) for name, tensor in weights.items()})

    def disagreement(self, network: Network, inner_shapes: Mapping[str, tuple[int, ...]]) -> str | None:
        """Where the network that the parser made differs from what ONNX says, in the form of a parser's error."""
        inputs, outputs = self.model.graph.inputs, self.model.graph.outputs
        if (len(network.inputs), len(network.outputs)) != (len(inputs), len(outputs)):
            return "it merges or drops an input or an output"
        for port, spec in zip(network.inputs, map(spec_of, inputs), strict=True):
            if port.dtype != dtypes.tensorrt_name(spec.type) or len(port.shape) != len(spec.shape or ()):
                return f"it changes the type or rank of a {spec.type} input"
            if port.is_shape_tensor and (spec.type not in dtypes.INDEX_TYPES or -1 in port.shape):
                return f"it needs a {spec.type} input as a shape, which takes integers of fixed length"
        ports = {port.name: port for port in network.outputs}
        for node in self.model.graph:
            for spec in map(spec_of, node.outputs):
                shape = ports[spec.name].shape if spec.name in ports else inner_shapes.get(spec.name)
                if spec.name in ports and ports[spec.name].dtype != dtypes.tensorrt_name(spec.type):
                    return f"{node.name}: it computes {ports[spec.name].dtype} where ONNX has {spec.type}"
                if shape is not None and spec.shape is not None and not _agree(shape, spec.shape):
                    return f"{node.name}: it computes shape {shape} where ONNX has {spec.shape}"
        return None

    @cached_property
    def _serialized(self) -> tuple[bytes, dict[str, ir.TensorProtocol]]:
        # A query is sent no weights, but the parser checks the values of scales and zero points.
        quantizers = (node for node in self.model.graph.all_nodes() if node.op_type.endswith("uantizeLinear"))
        checked = {value for node in quantizers for value in node.inputs[1:]}
        proto, weights = to_proto(self.model, lambda value: is_weight(value) and value not in checked)
        return proto.SerializeToString(deterministic=True), weights

    def _rename(self) -> None:
        """Free dimensions lose their names: TensorRT holds two of one name to be equal, and ONNX Runtime does not."""
        graph = self.model.graph
        names = {value: f"tensor_{count}" for count, value in enumerate(all_values(graph))}
        names |= {value: f"input_{count}" for count, value in enumerate(graph.inputs)}
        names |= {value: f"output_{count}" for count, value in enumerate(graph.outputs)}
        ir.convenience.rename_values(list(names), list(names.values()))
        for each in (graph, *graph.subgraphs()):
            each.name, each.doc_string = "body", None
            for value in (*each.inputs, *each.outputs):
                value.shape = None if (sizes := static_sizes(value)) is None else ir.Shape(sizes)
                value.metadata_props.clear()
        counts: dict[int, int] = {}
        for node in graph.all_nodes():
            counts[node.meta["origin"]] = count = counts.get(node.meta["origin"], -1) + 1
            node.name, node.doc_string = f"node_{node.meta['origin']}_{count}", None
            node.metadata_props.clear()
            if node.op_type == "Attention" and node.meta.get("has_lengths") and (lengths := node.inputs[6]):
                lengths.name = lengths_name(node.name)


def named_in(nodes: Nodes, message: str) -> Nodes:
    """Those of a partition's nodes that a message from TensorRT names."""
    positions = dict.fromkeys(map(int, _NODE_NAME.findall(message)))
    return tuple(nodes[position] for position in positions if position < len(nodes))


def _only_bounds_slices(value: ir.Value) -> bool:
    for node, position in value.uses():
        passes_on = node.op_type == "Concat" or (node.op_type in _REARRANGING and position == 0)
        is_bound = node.op_type == "Slice" and position in (1, 2, 4)
        if not (is_bound or (passes_on and _only_bounds_slices(node.outputs[0]))):
            return False
    return not value.is_graph_output()


def _agree(parsed: Sequence[int], inferred: Sequence[object]) -> bool:
    return len(parsed) == len(inferred) and all(
        ours == theirs or theirs < 0 or not isinstance(ours, int) for theirs, ours in zip(parsed, inferred, strict=True)
    )
