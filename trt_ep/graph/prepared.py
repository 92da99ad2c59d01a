"""A model that is ready to be partitioned: loaded, folded and typed, with its nodes still the user's own."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property

import onnx_ir as ir

from trt_ep.graph.extract import copy_of
from trt_ep.graph.infer import infer, refine
from trt_ep.graph.load import load, name_dimensions
from trt_ep.graph.nodes import reads
from trt_ep.graph.passes.fold import fold_constants
from trt_ep.graph.serialize import for_onnxruntime
from trt_ep.graph.types import spec_of
from trt_ep.host.model_file import ModelFile
from trt_ep.spec import dtypes
from trt_ep.spec.options import SessionOptions
from trt_ep.spec.partitioning import Signature, Subgraph, TensorSpec

Nodes = tuple[ir.Node, ...]


class Prepared:
    """It never changes: passes work on copies of its parts."""

    def __init__(self, model: ir.Model, signature: Signature, symbols: dict[str, tuple[str, int]]) -> None:
        self.model = model
        self.signature = signature
        self.symbols = symbols
        self.nodes: Nodes = tuple(model.graph)
        self.position = {node: position for position, node in enumerate(self.nodes)}
        # Constants aside, and with what bodies capture, which onnx_ir lists as uses by the nodes inside them.
        self.reads = {node: [value for value in reads(node) if not value.is_initializer()] for node in self.nodes}
        self.readers: dict[ir.Value, list[ir.Node]] = {}
        for node, values in self.reads.items():
            for value in values:
                self.readers.setdefault(value, []).append(node)

    @classmethod
    def load(
        cls, file: ModelFile, overridden: Collection[str], session_options: SessionOptions, analyse: bool
    ) -> Prepared:
        """Without `analyse` nothing is folded or inferred, which suits a model that goes to ONNX Runtime whole."""
        model, signature = load(file, overridden)
        symbols = name_dimensions(model.graph.inputs)
        if analyse:
            fold_constants(model, outputs_too=True)
            infer(model, symbols, session_options)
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
        model = copy_of(self.model, self.nodes, self.model.graph.inputs, self.model.graph.outputs)
        refine(model, self.symbols)
        return Prepared(model, self.signature, self.symbols)

    @cached_property
    def _values(self) -> dict[str | None, ir.Value]:
        computed = (value for node in self.nodes for value in node.outputs)
        return {value.name: value for value in (*self.model.graph.inputs, *self.model.graph.outputs, *computed)}

    def boundary(self, nodes: Nodes) -> tuple[list[ir.Value], list[ir.Value]]:
        """The values that enter and leave a set of nodes, constants aside."""
        inside = set(nodes)
        read = dict.fromkeys(value for node in nodes for value in self.reads[node])
        made = (value for node in nodes for value in node.outputs)
        outputs = [v for v in made if v.is_graph_output() or not inside.issuperset(self.readers.get(v, ()))]
        return [value for value in read if value.producer() not in inside], outputs

    def find(self, names: Iterable[str]) -> list[ir.Value]:
        """The values with these names. Raises KeyError."""
        return [self._values[name] for name in names]

    def between(self, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> Nodes:
        """The nodes that compute `outputs` from `inputs`, in run order."""
        found, given, wanted = set(), set(inputs), list(outputs)
        while wanted:
            value = wanted.pop()
            if value not in given and (node := value.producer()) is not None and node not in found:
                found.add(node)
                wanted += self.reads[node]
        return tuple(sorted(found, key=self.position.__getitem__))

    def for_fallback(self, nodes: Nodes, inputs: Sequence[TensorSpec], outputs: Sequence[str]) -> Subgraph:
        """The nodes as a model for ONNX Runtime. Only the model's own inputs keep their shapes."""
        given = self.find(spec.name for spec in inputs)
        model = copy_of(self.model, nodes, given, self.find(outputs))
        for spec, original, value in zip(inputs, given, model.graph.inputs, strict=True):
            if not original.is_graph_input():
                known = dtypes.BY_NAME.get(spec.type)
                value.type, value.shape = ir.TensorType(ir.DataType(known.onnx)) if known else value.type, None
        return for_onnxruntime(model)
