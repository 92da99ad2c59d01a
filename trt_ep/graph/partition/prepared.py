"""A model that is ready to be partitioned: loaded, folded and typed, with its nodes still the user's own."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property

import onnx_ir as ir

from trt_ep.graph.extract import copy_of
from trt_ep.graph.io.load import load, name_dimensions
from trt_ep.graph.io.model_file import ModelFile
from trt_ep.graph.io.serialize import for_onnxruntime
from trt_ep.graph.nodes import attribute, reads
from trt_ep.graph.partition.kv_caches import fix_head_dimensions
from trt_ep.graph.passes.fold import fold_constants
from trt_ep.graph.passes.positions import position_nodes
from trt_ep.graph.shapes.infer import infer, refine
from trt_ep.graph.types import spec_of
from trt_ep.spec import dtypes
from trt_ep.spec.options import FixedSizes, SessionOptions, Variant
from trt_ep.spec.partitioning import Guard, Signature, Subgraph, TensorSpec

Nodes = tuple[ir.Node, ...]


class Prepared:
    """A loaded model and questions about its parts. It never changes: passes work on copies.

    In `nodes`, each If that is `opened` gives way to the nodes of its branches, whose results go by the If's names.
    """

    def __init__(
        self, model: ir.Model, signature: Signature, symbols: dict[str, tuple[str, int]], opened: Collection[str] = ()
    ) -> None:
        self.model = model
        self.signature = signature
        self.symbols = symbols
        self.opened = frozenset(opened)
        self.guards: dict[ir.Node, Guard] = {}
        self.readers: dict[ir.Value, list[ir.Node]] = {}
        self._stands_for: dict[ir.Value, ir.Value] = {}
        self.nodes: Nodes = tuple(self._flatten(model.graph, ()))
        # Constants aside, and with what bodies capture, which onnx_ir lists as uses by the nodes inside them.
        self.reads = {node: [value for value in reads(node) if not value.is_initializer()] for node in self.nodes}
        for node, values in self.reads.items():
            for value in values:
                self.readers.setdefault(value, []).append(node)

    @classmethod
    def load(
        cls, file: ModelFile, variant: Variant, session_options: SessionOptions, analyse: bool, fixed: FixedSizes = ()
    ) -> Prepared:
        """Loads a model. Without `analyse` nothing is folded or inferred, which suits ONNX Runtime running it whole."""
        model, signature = load(file, variant.overridden, fixed)
        symbols, in_place = name_dimensions(model.graph.inputs), dict(variant.in_place)
        if analyse:
            for value in (value for value in model.graph.inputs if value.name in in_place):
                batch = value.shape[0] if value.shape else None
                value.shape, value.meta["in_place"] = ir.Shape([batch, *in_place[value.name or ""]]), True
            fold_constants(model, outputs_too=True)
            infer(model, symbols, session_options)
            fix_head_dimensions(model)
        found = {value.name: spec_of(value) for value in model.graph.outputs}
        outputs = tuple(
            dataclasses.replace(
                spec,
                type=spec.type or found[spec.name].type,
                shape=found[spec.name].shape if spec.shape is None else spec.shape,
            )
            for spec in signature.outputs
        )
        return cls(model, dataclasses.replace(signature, outputs=outputs), symbols)

    @cached_property
    def refined(self) -> Prepared:
        """The same model with symbolic shapes."""
        model = copy_of(self.model, list(self.model.graph), self.model.graph.inputs, self.model.graph.outputs)
        refine(model, self.symbols)
        return Prepared(model, self.signature, self.symbols)

    @cached_property
    def position_nodes(self) -> frozenset[str | None]:
        """The names of the nodes, in bodies too, that compute angles, positions, indices or sizes."""
        return frozenset(node.name for node in position_nodes(self.model.graph))

    def opening(self, names: Collection[str]) -> Prepared:
        """The same model with just these Ifs opened."""
        return self if self.opened == set(names) else Prepared(self.model, self.signature, self.symbols, names)

    def spec(self, value: ir.Value) -> TensorSpec:
        """What is known of a value, under the name by which partitions know it."""
        return dataclasses.replace(spec_of(value), name=self.name_of(value))

    def spec_named(self, name: str) -> TensorSpec:
        """As `spec`, by name. Raises KeyError for an unknown name."""
        return self.spec(self._values[name])

    def name_of(self, value: ir.Value) -> str:
        """The name by which partitions know a value. A branch's result has the name of the If's output."""
        while value in self._stands_for:
            value = self._stands_for[value]
        return value.name or ""

    def boundary(self, nodes: Nodes) -> tuple[list[ir.Value], list[ir.Value]]:
        """The values that enter and leave a set of nodes, constants aside."""
        inside = set(nodes)
        read = dict.fromkeys(value for node in nodes for value in self.reads[node])
        made = (value for node in nodes for value in node.outputs)
        outputs = [v for v in made if v.is_graph_output() or not inside.issuperset(self.readers.get(v, ()))]
        return [value for value in read if value.producer() not in inside], outputs

    def between(self, inputs: Collection[str], outputs: Sequence[str], guard: Guard) -> Nodes:
        """The nodes that compute `outputs` from `inputs`, in run order. Raises KeyError for an unknown name."""
        found, wanted, given = set(), [self._result(name, guard) for name in outputs], set(inputs)
        while wanted:
            value = wanted.pop()
            if self.name_of(value) not in given and (node := value.producer()) is not None and node not in found:
                found.add(node)
                wanted += self.reads[node]
        return tuple(sorted(found, key=self._positions.__getitem__))

    def cut_out(self, nodes: Nodes, inputs: Sequence[TensorSpec], outputs: Sequence[str]) -> ir.Model:
        """The nodes as a model for ONNX Runtime. Only the model's own inputs keep their shapes."""
        read = {self.name_of(value): value for node in nodes for value in self.reads[node]}
        given = [read.get(spec.name) or self._values[spec.name] for spec in inputs]
        results = [self._result(name, self.guards[nodes[0]] if nodes else ()) for name in outputs]
        model = copy_of(self.model, nodes, given, results)
        for spec, original, value in zip(inputs, given, model.graph.inputs, strict=True):
            if not original.is_graph_input():
                known = dtypes.BY_NAME.get(spec.type)
                value.type, value.shape = ir.TensorType(ir.DataType(known.onnx)) if known else value.type, None
        copies = (*model.graph.inputs, *model.graph.outputs)
        for original, value in zip((*given, *results), copies, strict=True):
            value.name = self.name_of(original)
        return model

    def for_fallback(self, nodes: Nodes, inputs: Sequence[TensorSpec], outputs: Sequence[str]) -> Subgraph:
        """What `cut_out` gives, serialized."""
        return for_onnxruntime(self.cut_out(nodes, inputs, outputs))

    @cached_property
    def _positions(self) -> dict[ir.Node, int]:
        return {node: position for position, node in enumerate(self.nodes)}

    @cached_property
    def _values(self) -> dict[str | None, ir.Value]:
        graph, computed = self.model.graph, (value for node in self.guards for value in node.outputs)
        return {value.name: value for value in (*graph.inputs, *graph.outputs, *computed)}

    def _result(self, name: str, guard: Guard) -> ir.Value:
        value = self._values[name]
        while (node := value.producer()) is not None and node.name in self.opened and node.op_type == "If":
            branch = "then_branch" if guard[len(self.guards[node])][1] else "else_branch"
            value = attribute(node, branch).outputs[value.index()]
        return value

    def _flatten(self, graph: ir.Graph, guard: Guard) -> Iterator[ir.Node]:
        for node in graph:
            self.guards[node] = guard
            if node.name not in self.opened or node.op_type != "If" or (condition := node.inputs[0]) is None:
                yield node
                continue
            self.readers.setdefault(condition, []).append(node)
            for wanted, body in ((True, attribute(node, "then_branch")), (False, attribute(node, "else_branch"))):
                self._stands_for |= zip(body.outputs, node.outputs, strict=True)
                yield from self._flatten(body, (*guard, (self.name_of(condition), wanted)))
