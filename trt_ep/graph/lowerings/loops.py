"""Gives loops the one form in which TensorRT sizes scan outputs rightly: a count of trips, and no condition.

Keras and `while` loops test a counter, from which the count follows. PyTorch's appended lists become scan outputs.
"""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from trt_ep.graph.nodes import attribute, bodies, constant, made_by, operands
from trt_ep.graph.passes.fold import RANDOM
from trt_ep.graph.rewrite import OPSET, Results, Rules, Writer

_INT64 = ir.DataType.INT64
_COUNTER_TYPES = (_INT64, ir.DataType.INT32)
_ENDLESS = 2**31 - 1  # TensorRT counts trips in int32.
# For `counter <comparison> limit`: the sign of the step that ends it, and whether the limit itself still passes.
_COMPARISONS = {"Less": (1, 0), "LessOrEqual": (1, 1), "Greater": (-1, 0), "GreaterOrEqual": (-1, 1)}

rules = Rules()


class State(NamedTuple):
    """A value that the loop carries."""

    initial: ir.Value | None
    before: ir.Value
    after: ir.Value


@rules.on("Loop")
def _loop(op: Writer, node: ir.Node) -> Results:
    body: ir.Graph = attribute(node, "body")
    states = states_of(node)
    appended = {state: tensor for state in states if (tensor := appended_tensor(state)) and tensor.shape is not None}
    kept = [state for state in states if state not in appended]
    scanned = body.outputs[1 + len(states) :]
    if not (appended or scanned) or not (count := TripCounter(op, node, states).count()):
        return None
    prefixes = {state: listed_before(state.initial) for state in appended}
    if None in prefixes.values():
        return None

    true = op.constant(True)
    inside = Writer(op.model, node)
    body.outputs[:] = list(map(inside.Identity, (true, *(state.after for state in kept), *scanned, *appended.values())))
    body.extend(inside.nodes)
    body.inputs[1].replace_all_uses_with(true)
    body.inputs[2:] = [state.before for state in kept]
    del node.attributes["body"]
    inputs = [count, None, *(state.initial for state in kept)]
    new = list(op.node("Loop", inputs, {"body": body}, len(body.outputs) - 1).outputs)
    results = dict(zip(kept, new, strict=False))
    for (state, tensor), stacked in zip(appended.items(), new[len(kept) + len(scanned) :], strict=True):
        stacked.type = tensor.type
        stacked.shape = ir.Shape([None] * (len(tensor.shape or ()) + 1))
        results[state] = op.SplitToSequence(stacked, keepdims=0)
        for earlier in reversed(prefixes[state] or ()):
            results[state] = op.SequenceInsert(results[state], earlier, op.constant(0))
    return [*(results[state] for state in states), *new[len(kept) : len(kept) + len(scanned)]]


def states_of(loop: ir.Node) -> list[State]:
    """Returns the values that a Loop carries, in the order of its outputs."""
    body: ir.Graph = attribute(loop, "body")
    return [State(*each) for each in zip(loop.inputs[2:], body.inputs[2:], body.outputs[1:], strict=False)]


def appended_tensor(state: State) -> ir.Value | None:
    """Returns the tensor that each trip appends to a sequence, if the body does nothing else with that sequence."""
    insert = made_by(_source(state.after), "SequenceInsert")
    if not insert or insert.inputs[0] is not state.before or len(state.before.uses()) > 1 or operands(insert, 3)[2]:
        return None
    value: ir.Value | None = state.after
    while value is not None and len(value.uses()) == (value is not state.after):
        if not (copy := made_by(value, "Identity")):
            return insert.inputs[1]
        value = copy.inputs[0]
    return None


def listed_before(sequence: ir.Value | None) -> list[ir.Value | None] | None:
    """Returns the elements of a list that is written out before the loop."""
    later: list[ir.Value | None] = []
    while (insert := made_by(sequence, "SequenceInsert")) and not operands(insert, 3)[2]:
        sequence = insert.inputs[0]
        later = [insert.inputs[1], *later]
    start = made_by(sequence, "SequenceEmpty", "SequenceConstruct")
    return [*start.inputs, *later] if start else None


def _source(value: ir.Value | None) -> ir.Value | None:
    while copy := made_by(value, "Identity"):
        value = copy.inputs[0]
    return value


class TripCounter:
    """Works out, with nodes before the loop, how many trips it will make."""

    def __init__(self, op: Writer, loop: ir.Node, states: list[State]) -> None:
        self._op = op
        self._loop = loop
        self._body: ir.Graph = attribute(loop, "body")
        self._states = {state.before: state for state in states}
        self._hoisted: dict[ir.Value | None, ir.Value | None] = {}

    def count(self) -> ir.Value | None:
        """Returns the number of trips, or None if the data decides it."""
        op = self._op
        most, begins = operands(self._loop, 2)
        if (bounds := self._bounds(self._body.outputs[0])) is None or not (bounds or most):
            return None
        count = op.Max(op.Min(*bounds, *([self._scalar(most)] if most else []), _ENDLESS), 0)
        if begins is None or ((known := constant(begins)) is not None and known.all()):
            return count
        return op.Where(op.Squeeze(begins) if begins.shape else begins, count, 0)

    def _bounds(self, condition: ir.Value | None) -> list[ir.Value] | None:
        """Returns, for each term of the condition, the number of trips after which it is false."""
        condition = _source(condition)
        while (cast := made_by(condition, "Cast")) and getattr(cast.inputs[0], "dtype", None) == ir.DataType.BOOL:
            condition = _source(cast.inputs[0])
        literal = made_by(condition, "Constant")
        known = ir.convenience.get_const_tensor(condition) if literal and condition else constant(condition)
        if condition is self._body.inputs[1] or (known is not None and known.__array__().all()):
            return []
        if both := made_by(condition, "And"):
            left, right = map(self._bounds, both.inputs)
            return None if left is None or right is None else left + right
        if not (test := made_by(condition, *_COMPARISONS)):
            return None
        op = self._op
        sign, inclusive = _COMPARISONS[test.op_type]
        first, second = test.inputs
        for counter, other, direction in ((first, second, sign), (second, first, -sign)):
            base, offset = offset_from(counter)
            start, step = self._progression(base)
            if start and step * direction > 0 and (limit := self._hoist(other)):
                limit = op.Max(op.Min(self._scalar(limit), 1 << 62), -1 << 62)
                gap = op.Mul(op.Sub(limit, op.Add(self._scalar(start), offset)), direction)
                return [op.Add(op.Div(op.Max(op.Add(gap, inclusive + abs(step) - 1), 0), abs(step)), 1)]
        return None

    def _progression(self, value: ir.Value | None) -> tuple[ir.Value | None, int]:
        """Returns the first value and the step of a body's input that counts."""
        if value is self._body.inputs[0]:
            return self._op.constant(0), 1
        state = self._states.get(value) if value else None
        if state is None or state.initial is None or state.initial.dtype not in _COUNTER_TYPES:
            return None, 0
        base, step = offset_from(state.after)
        return state.initial, step if base is value else 0

    def _hoist(self, value: ir.Value | None) -> ir.Value | None:
        """Returns the value as computed before the loop, if it is the same in every trip."""
        if value is None or value.graph is not self._body:
            return value
        if value not in self._hoisted:
            node = value.producer()
            self._hoisted[value] = None
            if value in self._states and _source(self._states[value].after) is value:
                self._hoisted[value] = self._states[value].initial
            elif node and not (node.domain or node.op_type in RANDOM or any(bodies(node))):
                inputs = [self._hoist(each) for each in node.inputs]
                if inputs.count(None) == node.inputs.count(None):
                    settings = (dict(node.attributes), len(node.outputs), node.version or OPSET)
                    self._hoisted[value] = self._op.node(node.op_type, inputs, *settings).outputs[value.index() or 0]
        return self._hoisted[value]

    def _scalar(self, value: ir.Value) -> ir.Value:
        return self._op.cast(self._op.Squeeze(value) if value.shape else value, _INT64)


def offset_from(value: ir.Value | None) -> tuple[ir.Value | None, int]:
    """Returns the integer as another one plus a constant."""
    offset = 0
    while node := made_by(value, "Identity", "Cast", "Squeeze", "Unsqueeze", "Add", "Sub"):
        # The dynamo exporter leaves a body's values untyped, and only a Cast can change their type.
        if node.op_type == "Cast" and attribute(node, "to") not in _COUNTER_TYPES:
            break
        source, added = operands(node, 2)
        if node.op_type in ("Add", "Sub"):
            if node.op_type == "Add" and constant(source) is not None:
                source, added = added, source
            if retyped := made_by(added, "CastLike"):
                added = retyped.inputs[0]
            if (known := constant(added)) is None or known.size != 1 or known.dtype.kind != "i":
                break
            offset += known.item() if node.op_type == "Add" else -known.item()
        value = source
    return value, offset
