"""What a rewrite is made of: rules that each take one node, and a writer for the nodes that replace it.

    rules = Rules()

    @rules.on("com.microsoft.QuickGelu")
    def quick_gelu(op: Writer, node: ir.Node) -> ir.Value:
        (x,) = node.inputs
        return op.Mul(x, op.Sigmoid(op.Mul(x, attribute(node, "alpha", 1.702))))

onnxscript's rewriter is not used: importing it takes longer than the whole of a small model's cold start.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from trt_ep.graph.nodes import add_constant, bodies, is_used, op_of, prune, walk
from trt_ep.graph.shapes.infer import infer_node
from trt_ep.spec.partitioning import Target

log = logging.getLogger("trt_ep")

OPSET = 23
"""What rules write in. The last pass raises the other nodes to match."""
_OLDEST_OPSET = 7  # Before it, broadcasting followed other rules.

Results = ir.Value | Sequence[ir.Value | None] | None
"""What replaces a node's outputs, in their order. None in place of them all leaves the node as it is."""
Rule = Callable[["Writer", ir.Node], Results]


class Unsupported(Exception):
    """A rule cannot be exact for this node, which then goes to the fallback. The message says why."""


class Writer:
    """`op.Add(x, 1)` makes a typed node and gives its output. A literal takes the type that the schema ties it to."""

    def __init__(self, model: ir.Model, replaced: ir.Node) -> None:
        self.model = model
        self.nodes: list[ir.Node] = []
        self.notes: list[str] = []
        """What `explain()` should say of the replaced node."""
        self._replaced = replaced

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return lambda *inputs, **attributes: self.node(op_type, inputs, attributes).outputs[0]

    def node(
        self, op_type: str, inputs: Sequence[Any], attributes: dict[str, Any], outputs: int = 1, version: int = OPSET
    ) -> ir.Node:
        """For a node with several outputs, or of another opset. An attribute that is None is left out."""
        formal = onnx.defs.get_schema(op_type, version).inputs
        kinds = [formal[min(at, len(formal) - 1)].type_str for at in range(len(inputs))]
        bound = {kind: given.dtype for kind, given in zip(kinds, inputs, strict=True) if isinstance(given, ir.Value)}
        values = [
            given if given is None or isinstance(given, ir.Value) else self.constant(given, bound.get(kind))
            for kind, given in zip(kinds, inputs, strict=True)
        ]
        while values and values[-1] is None:
            values.pop()
        node = ir.node(op_type, values, attributes, num_outputs=outputs, version=version)
        for inner in walk(node):
            inner.meta.update({**self._replaced.meta, **inner.meta})
        for value in node.outputs:
            value.name = self.fresh_name()
        if not any(bodies(node)) and all(value is None or value.type is not None for value in values):
            infer_node(node)
        self.nodes.append(node)
        return node

    def constant(self, contents: Any, dtype: ir.DataType | None = None) -> ir.Value:
        """From a tensor, an array or a literal. Python's floats are float32 unless `dtype` says otherwise."""
        if not isinstance(contents, ir.TensorProtocol):
            array = np.asarray(contents, dtype.numpy() if dtype else None)
            contents = ir.Tensor(array.astype(np.float32) if array.dtype == float and not dtype else array)
        return add_constant(self.model, contents)

    def lazy(self, make: Callable[[], ir.TensorProtocol], dtype: ir.DataType, shape: Sequence[int]) -> ir.Value:
        """A weight that is computed only for a build, and not for each question to the parser."""
        return add_constant(self.model, ir.LazyTensor(make, dtype, ir.Shape(shape)))

    def cast(self, value: ir.Value, dtype: ir.DataType | None) -> ir.Value:
        """A Cast, unless the value already has that type."""
        return value if value.dtype == dtype else self.Cast(value, to=dtype)

    @property
    def target(self) -> Target:
        """What the engine is built for."""
        target: Target = self.model.meta["target"]
        return target

    def note_unchanged(self, note: str) -> None:
        """Has `explain()` say this of a node that the rule leaves as it is."""
        self.model.meta["notes"].setdefault(note, set()).add(self._replaced.meta["origin"])

    def fresh_name(self) -> str:
        """A name that no other value in the model has."""
        count = self.model.meta["names"] = self.model.meta.get("names", 0) + 1
        return f"trt_ep/value_{count}"


class Rules:
    """A pass that offers each node, in bodies too, to the rules for its operator until one takes it."""

    def __init__(self) -> None:
        self._by_op: dict[str, list[Rule]] = {}

    def on(self, *ops: str) -> Callable[[Rule], Rule]:
        """Registers a rule for operators, named with their domain. "*" stands for all."""

        def register(rule: Rule) -> Rule:
            for op in ops:
                self._by_op.setdefault(op, []).append(rule)
            return rule

        return register

    def concerns(self, ops: set[str]) -> bool:
        """Whether it has a rule for any of these operators."""
        return "*" in self._by_op or not ops.isdisjoint(self._by_op)

    def __call__(self, model: ir.Model) -> None:
        tried = False
        for node in list(model.graph.all_nodes()) if model.opset_imports.get("", OPSET) >= _OLDEST_OPSET else ():
            for rule in self._by_op.get(op_of(node)) or self._by_op.get("*", []):
                tried = True
                if "objection" in node.meta or _apply(rule, model, node):
                    break
        if tried:
            prune(model.graph)


def _apply(rule: Rule, model: ir.Model, node: ir.Node) -> bool:
    writer, replaced = Writer(model, node), False
    try:
        if (results := rule(writer, node)) is not None:
            _replace(node, [results] if isinstance(results, ir.Value) else results, writer)
            replaced = True
    except Unsupported as reason:
        node.meta["objection"] = str(reason)
    except Exception as error:  # A malformed node can break a rule in any way. The fallback says what is wrong with it.
        log.debug("%s was not rewritten", node.name, exc_info=True)
        node.meta["objection"] = f"it could not be rewritten: {type(error).__name__}: {error}"
    for unused in () if replaced else (inner for outer in writer.nodes for inner in walk(outer)):
        for position in range(len(unused.inputs)):
            unused.replace_input_with(position, None)
    return replaced


def _replace(node: ir.Node, results: Sequence[ir.Value | None], writer: Writer) -> None:
    pairs: list[tuple[ir.Value, ir.Value]] = []
    for position, old in enumerate(node.outputs):
        new = results[position] if position < len(results) else None
        if is_used(old):
            if new is None:
                raise Unsupported(f"TensorRT has nothing that gives its output {position}")
            if old.dtype and new.dtype and old.dtype != new.dtype:
                raise TypeError(f"the result is {new.dtype}, not {old.dtype}")
            is_own = new.producer() in writer.nodes and all(new is not other for _, other in pairs)
            pairs.append((old, new if is_own or not old.is_graph_output() else writer.Identity(new)))
    assert node.graph is not None
    node.graph.insert_before(node, writer.nodes)
    for old, new in pairs:
        if new.producer() in writer.nodes:
            new.type, new.shape = old.type or new.type, new.shape if old.shape is None else old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    for note in writer.notes:
        writer.model.meta["notes"].setdefault(note, set()).add(node.meta["origin"])
