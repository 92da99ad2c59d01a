"""A model that is ready to be partitioned: loaded, folded and typed, with its nodes still the user's own."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property

import onnx_ir as ir

from trt_ep.graph.context import ValueContext
from trt_ep.graph.extract import copy_of, show_lengths_of_sizes
from trt_ep.graph.io.load import load, name_dimensions
from trt_ep.graph.io.model_file import ModelFile
from trt_ep.graph.io.serialize import for_onnxruntime
from trt_ep.graph.nodes import attribute, reads
from trt_ep.graph.partition.kv_caches import fix_head_dimensions
from trt_ep.graph.passes.fold import fold_constants
from trt_ep.graph.passes.positions import position_nodes
from trt_ep.graph.shapes.infer import infer, infer_again, needs_refining, refine
from trt_ep.graph.shapes.learned import apply_learned
from trt_ep.graph.types import spec_of
from trt_ep.host.collector import collector_paused
from trt_ep.spec import dtypes
from trt_ep.spec.options import FixedSizes, SessionOptions, Variant
from trt_ep.spec.partitioning import Constraints, Guard, Signature, Subgraph, TensorSpec

Nodes = tuple[ir.Node, ...]

_BRANCHES = {True: "then_branch", False: "else_branch"}


class Prepared:
    """A loaded model, which answers questions about its parts. It never changes, since passes work on copies.

    An If that is `opened` is decided on the host. In `nodes` it is replaced by the nodes of its branches, and the
    results of those take the names of the If's outputs.
    """

    def __init__(
        self, model: ir.Model, signature: Signature, symbols: dict[str, tuple[str, int]], opened: Collection[str] = ()
    ) -> None:
        self.model = model
        self.signature = signature
        self.symbols = symbols
        self.opened = frozenset(opened)
        self.guards: dict[ir.Node, Guard] = {}  # The conditions of the opened Ifs around each node.
        self.readers: dict[ir.Value, list[ir.Node]] = {}
        self._stands_for: dict[ir.Value, ir.Value] = {}  # The If's output for each result of an opened branch.
        self._last_learned: tuple[object, Prepared] | None = None
        self.nodes: Nodes = tuple(self._flatten(model.graph, ()))
        # Unlike onnx_ir's inputs and uses, `reads` and `readers` omit constants, and include what a body captures.
        self.reads = {node: [value for value in reads(node) if not value.is_initializer()] for node in self.nodes}
        for node, values in self.reads.items():
            for value in values:
                self.readers.setdefault(value, []).append(node)

    @classmethod
    @collector_paused()
    def load(
        cls, file: ModelFile, variant: Variant, session_options: SessionOptions, analyse: bool, fixed: FixedSizes = ()
    ) -> Prepared:
        """Loads a model. Without `analyse` nothing is folded or inferred, which suits ONNX Runtime running it whole."""
        model, signature = load(file, variant.overridden, fixed)
        symbols = name_dimensions(model.graph.inputs)
        if analyse:
            _mark_in_place(model, variant)
            fold_constants(model, outputs_too=True)
            infer(model, symbols, session_options)
            fix_head_dimensions(model)
        inferred = {value.name: spec_of(value) for value in model.graph.outputs}
        outputs = tuple(_completed(spec, inferred[spec.name]) for spec in signature.outputs)
        return cls(model, dataclasses.replace(signature, outputs=outputs), symbols)

    @cached_property
    @collector_paused()
    def refined(self) -> Prepared:
        """The same model with symbolic shapes."""
        if not needs_refining(self.model):
            return self
        model = self.copy()
        refine(model, self.symbols)
        return Prepared(model, self.signature, self.symbols)

    def refined_under(self, constraints: Constraints) -> Prepared:
        """Returns the same model with symbolic shapes, and with the ranks and the free axes that runs have shown."""
        if not (constraints.ranks or constraints.free_axes):
            return self.refined
        key = (dict(constraints.ranks), dict(constraints.free_axes))
        if self._last_learned is None or self._last_learned[0] != key:
            model = self.copy()
            for inference in (infer_again, refine):  # Each would bring a wrong size back.
                apply_learned(model.graph, constraints)
                inference(model, self.symbols)
            apply_learned(model.graph, constraints)
            self._last_learned = (key, Prepared(model, self.signature, self.symbols))
        return self._last_learned[1]

    def copy(self) -> ir.Model:
        """Returns a copy of the whole model, which can be changed freely."""
        graph = self.model.graph
        return copy_of(self.model, list(graph), graph.inputs, graph.outputs)

    @cached_property
    def position_nodes(self) -> frozenset[str | None]:
        """The names of the nodes, in bodies too, that compute angles, positions, indices or sizes."""
        return frozenset(node.name for node in position_nodes(self.model.graph))

    def opening(self, names: Collection[str]) -> Prepared:
        """Returns the same model with just these Ifs opened."""
        if self.opened == set(names):
            return self
        return Prepared(self.model, self.signature, self.symbols, names)

    def branches(self) -> list[Nodes]:
        """Returns the nodes in order, split wherever a branch of an opened If starts or ends."""
        return [tuple(nodes) for _, nodes in itertools.groupby(self.nodes, lambda node: self.guards[node])]

    def spec(self, value: ir.Value) -> TensorSpec:
        """Returns what is known of a value, under the name by which partitions know it."""
        return dataclasses.replace(spec_of(value), name=self.name_of(value))

    def spec_named(self, name: str) -> TensorSpec:
        """Returns what is known of the value of this name. Raises KeyError for an unknown name."""
        return self.spec(self._values[name])

    def name_of(self, value: ir.Value) -> str:
        """Returns the name by which partitions know a value. A branch's result has the name of the If's output."""
        while value in self._stands_for:
            value = self._stands_for[value]
        return value.name or ""

    def boundary(self, nodes: Nodes) -> tuple[list[ir.Value], list[ir.Value]]:
        """Returns the values that enter a set of nodes, other than constants, and the values that leave it."""
        inside = set(nodes)
        read = dict.fromkeys(value for node in nodes for value in self.reads[node])
        inputs = [value for value in read if value.producer() not in inside]
        outputs = []
        for value in (value for node in nodes for value in node.outputs):
            if value.is_graph_output() or not inside.issuperset(self.readers.get(value, ())):
                outputs.append(value)
        return inputs, outputs

    def between(self, inputs: Collection[str], outputs: Sequence[str], guard: Guard) -> Nodes:
        """Returns the nodes that compute `outputs` from `inputs`, in run order. Raises KeyError for an unknown name."""
        given = set(inputs)
        found = set()
        pending = [self._result(name, guard) for name in outputs]
        while pending:
            value = pending.pop()
            node = value.producer()
            if node is not None and node not in found and self.name_of(value) not in given:
                found.add(node)
                pending += self.reads[node]
        return tuple(sorted(found, key=self._positions.__getitem__))

    def cut_out(self, nodes: Nodes, inputs: Sequence[TensorSpec], outputs: Sequence[str]) -> ir.Model:
        """Returns the nodes as a model for ONNX Runtime. Only the whole model's own inputs keep their shapes."""
        read = {self.name_of(value): value for node in nodes for value in self.reads[node]}
        given = [read.get(spec.name) or self._values[spec.name] for spec in inputs]
        guard = self.guards[nodes[0]] if nodes else ()
        results = [self._result(name, guard) for name in outputs]
        model = copy_of(self.model, nodes, given, results)
        for spec, original, value in zip(inputs, given, model.graph.inputs, strict=True):
            if not original.is_graph_input():
                value.shape = None
                if spec.type in dtypes.BY_NAME:
                    value.type = ir.TensorType(ir.DataType(dtypes.BY_NAME[spec.type].onnx))
        if not all(original.is_graph_input() for original in given):
            show_lengths_of_sizes(model)
        copies = (*model.graph.inputs, *model.graph.outputs)
        for original, value in zip((*given, *results), copies, strict=True):
            value.name = self.name_of(original)
        return model

    def for_fallback(self, nodes: Nodes, inputs: Sequence[TensorSpec], outputs: Sequence[str]) -> Subgraph:
        """Returns the model that `cut_out` gives, serialized for ONNX Runtime."""
        return for_onnxruntime(self.cut_out(nodes, inputs, outputs))

    @cached_property
    def _positions(self) -> dict[ir.Node, int]:
        return {node: position for position, node in enumerate(self.nodes)}

    @cached_property
    def _values(self) -> dict[str | None, ir.Value]:
        graph = self.model.graph
        computed = (value for node in self.guards for value in node.outputs)
        return {value.name: value for value in (*graph.inputs, *graph.outputs, *computed)}

    def _result(self, name: str, guard: Guard) -> ir.Value:
        """Returns the value of this name. For an opened If's output, that is the result of the branch in `guard`."""
        value = self._values[name]
        while (node := value.producer()) is not None and self._is_opened(node):
            depth = len(self.guards[node])
            _, is_true = guard[depth]
            value = attribute(node, _BRANCHES[is_true]).outputs[value.index()]
        return value

    def _is_opened(self, node: ir.Node) -> bool:
        return node.op_type == "If" and node.name in self.opened

    def _flatten(self, graph: ir.Graph, guard: Guard) -> Iterator[ir.Node]:
        """Yields the graph's nodes with each opened If replaced by its branches, and records each node's guard."""
        for node in graph:
            self.guards[node] = guard
            condition = node.inputs[0] if self._is_opened(node) else None
            if condition is None:
                yield node
                continue
            self.readers.setdefault(condition, []).append(node)
            for is_true, name in _BRANCHES.items():
                body = attribute(node, name)
                self._stands_for |= zip(body.outputs, node.outputs, strict=True)
                yield from self._flatten(body, (*guard, (self.name_of(condition), is_true)))


def _mark_in_place(model: ir.Model, variant: Variant) -> None:
    """Marks the KV caches that this variant updates in place, and fixes all their sizes but the batch."""
    sizes = dict(variant.in_place)
    for value in model.graph.inputs:
        if value.name in sizes:
            batch = value.shape[0] if value.shape else None
            value.shape = ir.Shape([batch, *sizes[value.name]])
            ValueContext(value).is_updated_in_place = True


def _completed(declared: TensorSpec, inferred: TensorSpec) -> TensorSpec:
    """Returns a declared output, with the inferred type or shape wherever the file gives none."""
    shape = inferred.shape if declared.shape is None else declared.shape
    return dataclasses.replace(declared, type=declared.type or inferred.type, shape=shape)
