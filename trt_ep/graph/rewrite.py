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
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from trt_ep.graph.context import ModelContext, NodeContext
from trt_ep.graph.nodes import add_constant, all_nodes, bodies, is_used, label, op_of, prune, walk
from trt_ep.graph.shapes.infer import infer_node
from trt_ep.spec.partitioning import Target

log = logging.getLogger(__name__)

OPSET = 23
"""The opset in which rules write their nodes. A later pass raises the other nodes to match."""
_TYPES_AFTER_OPSET = ("INT2", "UINT2")  # No operator of that opset takes these.
_OLDEST_OPSET = 7  # Older opsets broadcast by other rules, so their models are left alone.

Results = ir.Value | Sequence[ir.Value | None] | None
"""The values that replace a node's outputs, in their order. A rule returns None to leave the node as it is."""
Rule = Callable[["Writer", ir.Node], Results]
Step = Callable[..., Sequence[ir.Value]]


class Unsupported(Exception):
    """Raised by a rule that cannot be exact for a node, which then goes to the fallback. The message says why."""


class Writer:
    """Writes the nodes that replace one node.

    `op.Add(x, 1)` makes a typed node and returns its output. A literal gets the type that the operator's schema
    requires of it, which here is the type of `x`.
    """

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
        self,
        op_type: str,
        inputs: Sequence[object],
        attributes: Mapping[str, Any],
        outputs: int = 1,
        version: int = OPSET,
    ) -> ir.Node:
        """Writes a node and returns it. Use this for a node with several outputs, or of another opset.

        Each input is a value, a literal or None. An attribute that is None is left out.
        """
        values = self._as_values(onnx.defs.get_schema(op_type, version), inputs)
        for dtype in (value.dtype for value in values if value is not None):
            if dtype is not None and dtype.name in _TYPES_AFTER_OPSET:
                raise Unsupported(f"TensorRT has no type for tensor({dtype.name.lower()})")
        node = ir.node(op_type, values, attributes, num_outputs=outputs, version=version)
        for inner in walk(node):
            NodeContext(inner).inherit(self._replaced)
        for value in node.outputs:
            value.name = self.fresh_name()
        if not any(bodies(node)) and all(value is None or value.type is not None for value in values):
            infer_node(node)
        self.nodes.append(node)
        return node

    def constant(self, contents: object, dtype: ir.DataType | None = None) -> ir.Value:
        """Adds a tensor, an array or a literal as a constant. Python's floats become float32, unless `dtype` is set."""
        if isinstance(contents, ir.TensorProtocol):
            return add_constant(self.model, contents)
        array = np.asarray(contents, dtype.numpy() if dtype else None)
        if array.dtype == float and not dtype:
            array = array.astype(np.float32)
        return add_constant(self.model, ir.Tensor(array))

    def lazy(self, make: Callable[[], ir.TensorProtocol], dtype: ir.DataType, shape: Sequence[int]) -> ir.Value:
        """Adds a weight that `make` computes only for a build, since a query to the parser needs no weights."""
        return add_constant(self.model, ir.LazyTensor(make, dtype, ir.Shape(shape)))

    def cast(self, value: ir.Value, dtype: ir.DataType | None) -> ir.Value:
        """Returns the value in this type, and writes a Cast only if it has another."""
        return value if value.dtype == dtype else self.Cast(value, to=dtype)

    def loop(
        self, trips: ir.Value | None, begins: ir.Value | None, initial: Sequence[ir.Value], step: Step
    ) -> Sequence[ir.Value]:
        """Writes a Loop whose states keep their shapes, and returns the last states.

        `step` gets a writer for the body, the number of the trip and the states. It returns the next states, after
        the condition for another trip if the loop was given one as `begins`.
        """
        trip = self._placeholder(ir.TensorType(ir.DataType.INT64), ir.Shape([]))
        going = self._placeholder(ir.TensorType(ir.DataType.BOOL), ir.Shape([]))
        states = [self._placeholder(value.type, value.shape) for value in initial]
        inside = Writer(self.model, self._replaced)
        results = list(step(inside, trip, *states))
        if begins is None:
            results.insert(0, inside.Identity(inside.constant(True)))
        body = ir.Graph([trip, going, *states], results, nodes=inside.nodes, name=self.fresh_name())
        last_states = self.node("Loop", [trips, begins, *initial], {"body": body}, len(initial)).outputs
        for last, first in zip(last_states, initial, strict=True):
            last.type = first.type
            last.shape = first.shape
        return last_states

    @property
    def target(self) -> Target:
        """What the engine is built for."""
        return ModelContext(self.model).target

    def note_unchanged(self, note: str) -> None:
        """Has `explain()` say this of a node that the rule leaves as it is."""
        ModelContext(self.model).add_note(note, self._replaced)

    def fresh_name(self) -> str:
        """Returns a name that no other value in the model has."""
        context = ModelContext(self.model)
        context.value_count += 1
        return f"trt_ep/value_{context.value_count}"

    def _placeholder(self, of_type: ir.TypeProtocol | None, shape: ir.Shape | None) -> ir.Value:
        return ir.Value(name=self.fresh_name(), type=of_type, shape=shape)

    def _as_values(self, schema: onnx.defs.OpSchema, inputs: Sequence[object]) -> list[ir.Value | None]:
        """Turns each literal into a constant, and drops the inputs at the end that are left out."""
        formal = schema.inputs
        last = len(formal) - 1  # The last formal input may be variadic.
        pairs = [(formal[min(position, last)].type_str, given) for position, given in enumerate(inputs)]
        types = {variable: given.dtype for variable, given in pairs if isinstance(given, ir.Value)}
        values: list[ir.Value | None] = []
        for variable, given in pairs:
            if given is None or isinstance(given, ir.Value):
                values.append(given)
            else:
                values.append(self.constant(given, types.get(variable)))
        while values and values[-1] is None:
            values.pop()
        return values


class Rules:
    """A pass that offers each node, in bodies too, to the rules for its operator until one replaces it."""

    def __init__(self) -> None:
        self._by_op: dict[str, list[Rule]] = {}

    def on(self, *ops: str) -> Callable[[Rule], Rule]:
        """Registers a rule for operators, named with their domain. "*" stands for all."""

        def register(rule: Rule) -> Rule:
            for op in ops:
                self._by_op.setdefault(op, []).append(rule)
            return rule

        return register

    def concerns(self, ops: Set[str]) -> bool:
        """Returns whether it has a rule for any of these operators."""
        return "*" in self._by_op or not ops.isdisjoint(self._by_op)

    def __call__(self, model: ir.Model) -> None:
        if model.opset_imports.get("", OPSET) < _OLDEST_OPSET:
            return
        has_tried = False
        for node in all_nodes(model.graph):
            for rule in self._by_op.get(op_of(node)) or self._by_op.get("*", []):
                has_tried = True
                if NodeContext(node).unsupported_reason is not None or _apply(rule, model, node):
                    break
        if has_tried:
            prune(model.graph)


@contextmanager
def sketch(model: ir.Model, beside: ir.Node) -> Iterator[Writer]:
    """Gives a writer for nodes that are only to be looked at. They never enter the graph.

    The block ends early if the types of a node do not fit, since whoever runs a malformed model reports that.
    """
    writer = Writer(model, beside)
    try:
        with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            yield writer
    finally:
        _disconnect(writer.nodes)


def _apply(rule: Rule, model: ir.Model, node: ir.Node) -> bool:
    """Offers a node to a rule, and returns whether the rule replaced it."""
    writer = Writer(model, node)
    try:
        results = rule(writer, node)
        if results is not None:
            _replace(node, [results] if isinstance(results, ir.Value) else results, writer)
            return True
    except Unsupported as reason:
        NodeContext(node).unsupported_reason = str(reason)
    except Exception as error:
        # Either the node is malformed, or the rule has a bug. The fallback can still report the first or run the
        # node, so this is logged and not raised.
        with_traceback = log.isEnabledFor(logging.DEBUG)
        log.error("Rewriting %r failed, so it goes to the fallback: %r", label(node), error, exc_info=with_traceback)
        NodeContext(node).unsupported_reason = f"it could not be rewritten: {type(error).__name__}: {error}"
    _disconnect(writer.nodes)
    return False


def _disconnect(discarded: Sequence[ir.Node]) -> None:
    """Clears the inputs of nodes that never entered the graph, which would otherwise count as uses of its values."""
    for outer in discarded:
        for node in walk(outer):
            for position in range(len(node.inputs)):
                node.replace_input_with(position, None)


def _replace(node: ir.Node, results: Sequence[ir.Value | None], writer: Writer) -> None:
    """Inserts the written nodes, and makes the readers of the node's outputs read the results."""
    replacements: dict[ir.Value, ir.Value] = {}
    for position, old in enumerate(node.outputs):
        if not is_used(old):
            continue
        new = results[position] if position < len(results) else None
        if new is None:
            raise Unsupported(f"TensorRT has nothing that gives its output {position}")
        if old.dtype and new.dtype and old.dtype != new.dtype:
            raise TypeError(f"the result is {new.dtype}, not {old.dtype}")
        is_fresh = new.producer() in writer.nodes and new not in replacements.values()
        if old.is_graph_output() and not is_fresh:  # Each output of a graph must be a value of its own.
            new = writer.Identity(new)
        replacements[old] = new
    assert node.graph is not None
    node.graph.insert_before(node, writer.nodes)
    for old, new in replacements.items():
        if new.producer() in writer.nodes:
            new.type = old.type or new.type
            if old.shape is not None:
                new.shape = old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    for note in writer.notes:
        ModelContext(writer.model).add_note(note, node)
