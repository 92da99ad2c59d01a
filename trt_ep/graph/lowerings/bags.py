"""Computes all trips at once of a loop that reduces one slice of rows in each, as both exporters write EmbeddingBag.

TensorRT refuses such a loop, since a shape changes from trip to trip. The exporters' bodies differ by mode and by
version, so the body is translated node by node, and not matched as a whole.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from trt_ep.graph.lowerings.loops import State, TripCounter, appended_tensor, listed_before, offset_from, states_of
from trt_ep.graph.lowerings.segments import Combination, reduce_segments
from trt_ep.graph.nodes import attribute, bodies, constant, is_used, op_of, operands, scalar, walk
from trt_ep.graph.passes.fold import RANDOM
from trt_ep.graph.rewrite import OPSET, Results, Rules, Writer
from trt_ep.graph.types import element_count, static_sizes

_INT64 = ir.DataType.INT64
_REDUCTIONS: dict[str, Combination] = {"ReduceSum": "Add", "ReduceMean": "Add", "ReduceMax": "Max", "ReduceMin": "Min"}
_ON_NUMBERS = ("Add", "Sub", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
_NOTE = "its bags are reduced together, in one pass over the rows for each doubling of the longest bag"

rules = Rules()


class _Untranslatable(Exception):
    """The body does something other than reduce a slice."""


@dataclass(frozen=True)
class _Numbers:
    """A value that has one element in each trip."""

    vector: ir.Value
    rank: int  # The rank that the value has in the body.
    ahead: int | None = None  # By how much it exceeds the number of the trip, if that is a constant.


@dataclass(frozen=True)
class _Bags:
    """A value that is a slice of the same rows in each trip."""

    rows: ir.Value
    starts: ir.Value
    lengths: ir.Value


@dataclass(frozen=True)
class _Stack:
    """A value that has the same shape in each trip, with the trips along a new first axis."""

    stacked: ir.Value


_Translation = ir.Value | _Numbers | _Bags | _Stack
"""What a value of the body is over all trips. A plain value is the same in each."""


@rules.on("Loop")
def _bags(op: Writer, loop: ir.Node) -> Results:
    kinds = set(map(op_of, walk(loop)))
    if "Slice" not in kinds or kinds.isdisjoint(_REDUCTIONS):
        return None
    states = states_of(loop)
    count = TripCounter(op, loop, states).count()
    if count is None:
        return None
    translator = _Translator(op, loop, count)
    for state in states:
        if state.initial is not None and scalar(state.initial) == 0 and offset_from(state.after) == (state.before, 1):
            translator.add_counter(state.before, state.initial)
    try:
        results = [_last(op, translator, *each) for each in zip(states, loop.outputs, strict=False)]
        results += map(translator.stacked, attribute(loop, "body").outputs[1 + len(states) :])
    except _Untranslatable:
        return None
    op.notes.append(_NOTE)
    return results if translator.has_varying_bounds else None


def _last(op: Writer, translator: _Translator, state: State, result: ir.Value) -> ir.Value | None:
    """Returns what a state is after the loop. Only a list that starts empty may be read there."""
    if not is_used(result):
        return None
    if listed_before(state.initial) != []:
        raise _Untranslatable
    return op.SplitToSequence(translator.stacked(appended_tensor(state)), keepdims=0)


def _rank(value: ir.Value) -> int:
    if value.shape is None:
        raise _Untranslatable
    return len(value.shape)


def _may_be_alike(one: ir.Value, other: ir.Value, first_axis: int) -> bool:
    """Returns whether one shape may be the other's from `first_axis` on, so that neither would be broadcast."""
    pairs = zip(static_sizes(one) or (), (static_sizes(other) or [])[first_axis:], strict=False)
    return _rank(one) + first_axis == _rank(other) and all(None in pair or pair[0] == pair[1] for pair in pairs)


def _axes(node: ir.Node) -> list[int]:
    """Returns the constant axes of a node, which older opsets have as an attribute."""
    given = constant(operands(node, 2)[1])
    return list(attribute(node, "axes", ())) if given is None else given.ravel().tolist()


class _Translator:
    """Writes, before the loop, nodes that compute the values of its body for all trips."""

    def __init__(self, op: Writer, loop: ir.Node, count: ir.Value) -> None:
        self.has_varying_bounds = False
        """Whether any bounds were read from a tensor. TensorRT itself runs a loop over windows of one size."""
        body: ir.Graph = attribute(loop, "body")
        self._op = op
        self._graphs = {body, *body.subgraphs()}
        self._trips = op.Range(0, count, 1)
        self._known: dict[ir.Value, _Translation] = {}
        self._reduced: dict[tuple[_Bags, Combination], ir.Value] = {}
        self._known[body.inputs[0]] = _Numbers(self._trips, len(body.inputs[0].shape or ()), ahead=0)

    def add_counter(self, state: ir.Value, initial: ir.Value) -> None:
        """Records that a state of the loop is the number of the trip."""
        self._known[state] = _Numbers(self._op.cast(self._trips, initial.dtype), len(initial.shape or ()), ahead=0)

    def stacked(self, value: ir.Value | None) -> ir.Value:
        """Returns the value of each trip along a new first axis."""
        translation = self._translate(value)
        if not isinstance(translation, _Stack):
            raise _Untranslatable
        return translation.stacked

    def _translate(self, value: ir.Value | None) -> _Translation:
        if value is None:
            raise _Untranslatable
        if value.graph not in self._graphs:
            return value
        if value not in self._known:
            node = value.producer()
            if value.const_value is not None:
                self._known[value] = self._op.constant(value.const_value)
            elif node is None or node.domain or node.op_type in RANDOM or len(node.outputs) > 1:
                raise _Untranslatable
            else:
                self._known[value] = self._node(node)
        return self._known[value]

    def _node(self, node: ir.Node) -> _Translation:
        kind = node.op_type
        if kind == "If":
            return self._choice(node)
        inputs = [self._translate(value) for value in node.inputs]
        if not inputs or any(bodies(node)):
            raise _Untranslatable
        if all(isinstance(each, ir.Value) for each in inputs):
            return self._copy(node, inputs)
        match kind, inputs:
            case "Identity", [same]:
                return same
            case "CastLike", [ir.Value() as value, _Numbers(vector)]:
                known = constant(value)
                return self._op.cast(value, vector.dtype) if known is None else self._op.constant(known, vector.dtype)
            case "Slice", [ir.Value() as rows, _Numbers() as start, end, *rest] if self._is_along_rows(rest):
                return self._slice(rows, start, end)
            case "Gather", [ir.Value() as table, indices] if attribute(node, "axis", 0) == 0:
                return self._gather(table, indices)
            case _, [_Bags() as bags, *_]:
                return self._on_bags(node, bags, inputs[1:])
            case "Div", [_Stack(stacked), _Numbers(vector, rank)] if rank < _rank(stacked):
                return _Stack(self._op.Div(stacked, self._beside(vector, stacked)))
            case _:
                return self._on_numbers(node, inputs)

    def _copy(self, node: ir.Node, inputs: Sequence[object]) -> ir.Value:
        return self._op.node(node.op_type, inputs, dict(node.attributes), version=node.version or OPSET).outputs[0]

    def _beside(self, vector: ir.Value, stacked: ir.Value) -> ir.Value:
        """Returns a number for each trip, with the axes that broadcast it over that trip's part of a stack."""
        new_axes = list(range(1, _rank(stacked)))
        return self._op.Unsqueeze(vector, new_axes) if new_axes else vector

    def _numbers(self, value: _Translation) -> _Numbers:
        if isinstance(value, _Numbers):
            return value
        if not isinstance(value, ir.Value) or element_count(value) != 1 or _rank(value) > 1:
            raise _Untranslatable
        return _Numbers(self._op.Expand(value, self._op.Shape(self._trips)), _rank(value))

    def _on_numbers(self, node: ir.Node, inputs: Sequence[_Translation]) -> _Numbers:
        first = self._numbers(inputs[0])
        kind = node.op_type
        if kind == "Unsqueeze" and (axes := _axes(node)):
            return replace(first, rank=first.rank + len(axes))
        if kind == "Reshape" and (shape := constant(node.inputs[1])) is not None:
            return replace(first, rank=shape.size)
        if kind == "Cast":
            return _Numbers(self._copy(node, [first.vector]), first.rank)
        if kind not in _ON_NUMBERS:
            raise _Untranslatable
        second = self._numbers(inputs[1])
        step = scalar(inputs[1]) if kind == "Add" and isinstance(inputs[1], ir.Value) else None
        ahead = None if step is None or first.ahead is None else first.ahead + int(step)
        return _Numbers(self._copy(node, [first.vector, second.vector]), max(first.rank, second.rank), ahead)

    @staticmethod
    def _is_along_rows(axes_and_steps: Sequence[_Translation]) -> bool:
        given = [scalar(each) if isinstance(each, ir.Value) else None for each in axes_and_steps]
        return given == [0, 1][: len(given)]

    def _slice(self, rows: ir.Value, start: _Numbers, until: _Translation) -> _Numbers | _Bags:
        op = self._op
        end = self._numbers(until)
        if start.ahead is not None and start.ahead >= 0 and end.ahead == start.ahead + 1 and _rank(rows) == 1:
            return _Numbers(op.Gather(rows, start.vector), 1)
        self.has_varying_bounds |= start.ahead is None or end.ahead is None
        size = op.Gather(op.Shape(rows), 0)
        bounds = []
        for bound in (op.cast(start.vector, _INT64), op.cast(end.vector, _INT64)):
            bounds.append(op.Min(op.Max(op.Where(op.Less(bound, 0), op.Add(bound, size), bound), 0), size))
        starts, ends = bounds
        return _Bags(rows, starts, op.Max(op.Sub(ends, starts), 0))

    def _gather(self, table: ir.Value, indices: _Translation) -> _Numbers | _Bags:
        if isinstance(indices, _Bags):
            return replace(indices, rows=self._op.Gather(table, indices.rows))
        if not isinstance(indices, _Numbers) or _rank(table) != 1:
            raise _Untranslatable
        return _Numbers(self._op.Gather(table, indices.vector), indices.rank)

    def _on_bags(self, node: ir.Node, bags: _Bags, others: Sequence[_Translation]) -> _Bags | _Stack:
        kind = node.op_type
        has_floats = bags.rows.dtype is not None and bags.rows.dtype.is_floating_point()
        if kind in _REDUCTIONS and _axes(node) == [0] and has_floats and _rank(bags.rows):
            return self._reduce(node, bags)
        if kind == "Unsqueeze" and (axes := _axes(node)) and min(axes) > 0:
            return replace(bags, rows=self._op.Unsqueeze(bags.rows, axes))
        match kind, others:
            case "Mul", [_Bags(factors)] if _rank(factors) == _rank(bags.rows) and self._has_one_span(node):
                return replace(bags, rows=self._op.Mul(bags.rows, self._as_many_rows(factors, bags.rows)))
            case _:
                raise _Untranslatable

    @staticmethod
    def _has_one_span(product: ir.Node) -> bool:
        """Returns whether both operands come from slices with the same bounds."""
        bounds = set()
        for value in product.inputs:
            node = value and value.producer()
            while node and node.op_type in ("Gather", "Unsqueeze", "Identity"):
                source = node.inputs[1 if node.op_type == "Gather" else 0]
                node = source and source.producer()
            bounds.add(tuple(node.inputs[1:3]) if node and node.op_type == "Slice" else value)
        return len(bounds) == 1

    def _as_many_rows(self, factors: ir.Value, rows: ir.Value) -> ir.Value:
        """Cuts or pads the weights of samples, which need to match the rows only within the bags."""
        op = self._op
        missing = op.Sub(op.Shape(rows, end=1), op.Shape(factors, end=1))
        return op.Pad(factors, op.Concat([0], missing, axis=0), None, [0])

    def _reduce(self, node: ir.Node, bags: _Bags) -> _Stack:
        op = self._op
        how = _REDUCTIONS[node.op_type]
        if (bags, how) not in self._reduced:
            self._reduced[bags, how] = reduce_segments(op, bags.rows, bags.starts, bags.lengths, how)
        result = self._reduced[bags, how]
        if node.op_type == "ReduceMean":  # ONNX Runtime's mean of no rows is 0.
            result = op.Div(result, self._beside(op.cast(op.Max(bags.lengths, 1), result.dtype), result))
        result = op.cast(result, bags.rows.dtype)
        return _Stack(op.Unsqueeze(result, [1]) if attribute(node, "keepdims", 1) else result)

    def _choice(self, node: ir.Node) -> _Bags | _Stack:
        """Computes both branches of an If, and picks one in each trip."""
        op = self._op
        picks = self._numbers(self._translate(node.inputs[0])).vector
        branches = [self._translate(attribute(node, name).outputs[0]) for name in ("then_branch", "else_branch")]
        match branches:
            case [_Bags() as first, _Bags() as second] if first.rows is second.rows:
                starts = op.Where(picks, first.starts, second.starts)
                return _Bags(first.rows, starts, op.Where(picks, first.lengths, second.lengths))
            case [_Stack(one), _Stack(other)] if _may_be_alike(one, other, first_axis=0):
                return _Stack(op.Where(self._beside(picks, one), one, other))
            case [ir.Value() as fixed, _Stack(other)] if _may_be_alike(fixed, other, first_axis=1):
                return _Stack(op.Where(self._beside(picks, other), fixed, other))
            case _:
                raise _Untranslatable
