"""The conditions under which ONNX Runtime runs an operator, where TensorRT or a lowering would run it regardless.

TensorRT checks no index, and the operators that a lowering writes broadcast where the original does not.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from trt_ep.graph.conditions import bags, selections
from trt_ep.graph.conditions.requirements import AtMost, Requirements
from trt_ep.graph.conditions.tracing import Tracer
from trt_ep.graph.context import ValueContext
from trt_ep.graph.lowerings.heads import fixed_size
from trt_ep.graph.lowerings.selections import mask_of
from trt_ep.graph.nodes import all_nodes, attribute, label, made_by, op_of, operands, scalar
from trt_ep.graph.types import element_count
from trt_ep.spec.conditions import Condition, Sum

_Statement = Callable[[Requirements, ir.Node], None]
_STATEMENTS: dict[str, _Statement] = {}


def conditions_of(model: ir.Model) -> tuple[Condition, ...]:
    """Returns what the model's inputs must satisfy. Of a loop's body, only an EmbeddingBag's is read."""
    need = Requirements(model)
    _state_all(need, model.graph, when_skipped=())
    return need.conditions


def needs_symbolic_sizes(model: ir.Model) -> bool:
    """Returns whether a condition lacks a size that ONNX's own inference loses, and symbolic inference finds."""
    nodes = all_nodes(model.graph)
    if any(map(selections.assigns_through_mask, nodes)):
        return True
    # The tracing exporter writes `mask[rows, columns]` as a lookup in the flattened mask.
    lookups = [operands(node, 2) for node in nodes if op_of(node) == "Gather"]
    flat_indices = [indices for table, indices in lookups if made_by(table, "Flatten")]
    return bool(flat_indices) and None in map(Tracer(model).extremes, flat_indices)


def _state_all(need: Requirements, graph: ir.Graph, when_skipped: tuple[AtMost, ...]) -> None:
    for node in graph:
        op = op_of(node)
        if op in _STATEMENTS:
            need.node_label = label(node)
            need.when_skipped = when_skipped
            _STATEMENTS[op](need, node)
        elif op == "If" and (choice := need.trace.extremes(node.inputs[0])):
            _state_all(need, attribute(node, "then_branch"), (*when_skipped, (choice.greatest, Sum(0))))
            _state_all(need, attribute(node, "else_branch"), (*when_skipped, (Sum(1), choice.least)))


def _on(*ops: str) -> Callable[[_Statement], _Statement]:
    def register(statement: _Statement) -> _Statement:
        _STATEMENTS.update(dict.fromkeys(ops, statement))
        return statement

    return register


def _rank(value: ir.Value | None) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)


def _one_batch(need: Requirements, first: ir.Value | None, others: Sequence[ir.Value | None]) -> None:
    for other in others:
        need.same_size(other, 0, first, 0, "the same number of rows in each")


@_on("Gather", "GatherElements", "Scatter", "ScatterElements", "com.microsoft.GatherBlockQuantized")
def _indexing(need: Requirements, node: ir.Node) -> None:
    table, indices = operands(node, 2)
    axis = attribute(node, "gather_axis" if node.domain else "axis", 0)
    need.within(need.trace.extremes(indices), need.trace.table_size(table, axis), may_be_negative=True)


@_on("GatherND", "ScatterND")
def _indexing_by_tuples(need: Requirements, node: ir.Node) -> None:
    """Holds each column of the index tuples to its own axis of the table."""
    table, tuples = operands(node, 2)
    if mask := mask_of(tuples):
        selections.state_conditions(need, node, mask)
        return
    width = fixed_size(tuples, -1)
    rank = _rank(table)
    first_axis = attribute(node, "batch_dims", 0)
    if tuples is None or width is None or rank is None or not 0 <= first_axis <= rank - width:
        return
    unless: list[AtMost] = []
    if node.op_type == "GatherND":  # ONNX Runtime looks at no index when the result is empty.
        unless = [(need.trace.size(table, axis), Sum(0)) for axis in range(first_axis + width, rank)]
    for column in range(width):
        indices = need.trace.column_extremes(tuples, column, width)
        count = need.trace.table_size(table, first_axis + column)
        need.within(indices, count, may_be_negative=True, unless=unless)


@_on("Loop")
def _embedding_bag(need: Requirements, node: ir.Node) -> None:
    bags.state_conditions(need, node)


@_on("ConcatFromSequence")
def _appended_list(need: Requirements, node: ir.Node) -> None:
    """Holds a loop that fills a list to one trip at least, since ONNX Runtime cannot join an empty list."""
    (sequence,) = operands(node, 1)
    loop = made_by(sequence, "Loop")
    if loop is None or sequence is None or not made_by(loop.inputs[2 + (sequence.index() or 0)], "SequenceEmpty"):
        return
    for trips_or_condition in loop.inputs[:2]:
        if found := need.trace.extremes(trips_or_condition):
            need.at_most(Sum(1), found.least, "at least one tensor to join")


@_on("Conv", "ConvTranspose")
def _convolution(need: Requirements, node: ir.Node) -> None:
    """Holds a kernel of free size to its input and its attributes. TensorRT itself checks any other."""
    x, weight = operands(node, 2)
    if weight is None or weight.shape is None or element_count(weight) is not None:
        return
    count = len(weight.shape) - 2
    for axis, size in enumerate(attribute(node, "kernel_shape", ()), 2):
        need.equal(need.trace.size(weight, axis), Sum(size), "a kernel of the size that kernel_shape gives")
    is_transposed = node.op_type == "ConvTranspose"
    channels = need.trace.size(weight, 0 if is_transposed else 1)
    groups = 1 if is_transposed else attribute(node, "group", 1)
    need.equal(need.trace.size(x, 1), channels and channels * groups, "a kernel for the channels of its input")
    if is_transposed or attribute(node, "auto_pad", "NOTSET").startswith("SAME"):
        return
    pads = attribute(node, "pads", [0] * 2 * count)
    margins = zip(attribute(node, "dilations", [1] * count), pads[:count], pads[count:], strict=False)
    for axis, (dilation, before, after) in enumerate(margins, 2):
        if taps := need.trace.size(weight, axis):
            extent = (taps - 1) * dilation + 1
            need.at_most(extent - before - after, need.trace.size(x, axis), "a kernel that fits into its input")


@_on("SequenceAt")
def _sequence_at(need: Requirements, node: ir.Node) -> None:
    sequence, position = operands(node, 2)
    split = made_by(sequence, "SplitToSequence")
    found = need.trace.extremes(position)
    if split is None or found is None:
        return
    whole, lengths = operands(split, 2)
    step = 1 if lengths is None else scalar(lengths)
    if step and not _rank(lengths):
        size = need.trace.size(whole, attribute(split, "axis", 0))
        why = "a position within its sequence"
        need.at_most(found.greatest * int(step) + 1, size, why)
        need.at_most((found.least + 1) * -int(step) + 1, size, why)


@_on("MatMul")
def _integer_product(need: Requirements, node: ir.Node) -> None:
    left, right = operands(node, 2)
    if left is not None and left.dtype is not None and left.dtype.is_integer():
        need.same_size(left, -1, right, 0 if _rank(right) == 1 else -2, "as many columns in one as rows in the other")


@_on("LSTM", "GRU", "RNN", "ReverseSequence")
def _sequence_lengths(need: Requirements, node: ir.Node) -> None:
    found = need.trace.extremes(operands(node, 5)[1 if node.op_type == "ReverseSequence" else 4])
    if found:
        steps = need.trace.size(node.inputs[0], attribute(node, "time_axis", attribute(node, "layout", 0)))
        need.at_most(found.greatest, steps, "lengths within its sequences")
        need.at_most(Sum(0), found.least, "lengths within its sequences")


@_on("TensorScatter")
def _tensor_scatter(need: Requirements, node: ir.Node) -> None:
    cache, update, starts = operands(node, 3)
    axis = attribute(node, "axis", -2)
    _one_batch(need, cache, [update, starts])
    capacity = need.trace.size(cache, axis)
    count = need.trace.size(update, axis)
    need.at_most(count, capacity, "room in its cache")
    if found := need.trace.extremes(starts):
        need.at_most(Sum(0), found.least, "positions of 0 or more")
        if count and attribute(node, "mode", "linear") == "linear":
            need.at_most(found.greatest + count, capacity, "room in its cache")


@_on("RotaryEmbedding", "com.microsoft.RotaryEmbedding")
def _rotary_embedding(need: Requirements, node: ir.Node) -> None:
    x, *rest = operands(node, 4)
    if node.domain:
        positions, table, _ = rest
    else:
        table, _, positions = rest
    length_axis = 2 if _rank(x) == 4 else 1
    if _rank(positions) == 2:
        need.within(need.trace.extremes(positions), need.trace.size(table, 0), may_be_negative=False)
        _one_batch(need, x, [positions])
        need.same_size(positions, 1, x, length_axis, "a position for each token")
    elif (first := need.trace.extremes(positions)) and (length := need.trace.size(x, length_axis)):
        need.at_most(Sum(0), first.least, "positions of 0 or more")
        need.at_most(first.greatest + length, need.trace.size(table, 0), "positions within its tables")


@_on("com.microsoft.EmbedLayerNormalization", "com.microsoft.QEmbedLayerNormalization")
def _embedding(need: Requirements, node: ir.Node) -> None:
    words, segments, word_table, position_table, segment_table, _, _, mask, positions = operands(node, 9)
    if node.op_type.startswith("Q"):
        positions = None
    for ids, table in ((words, word_table), (segments, segment_table), (positions, position_table)):
        need.within(need.trace.extremes(ids), need.trace.size(table, 0), may_be_negative=False)
    if positions is None:
        need.at_most(need.trace.size(words, 1), need.trace.size(position_table, 0), "no more tokens than positions")
    _one_batch(need, words, [segments, mask])
    for each in (segments, mask, positions):
        need.same_size(each, 1, words, 1, "an entry for each token")


@_on("com.microsoft.SkipLayerNormalization", "com.microsoft.SkipSimplifiedLayerNormalization")
def _skip_normalization(need: Requirements, node: ir.Node) -> None:
    x, skip = operands(node, 2)
    for axis in (-1, -2):
        need.same_size(x, axis, skip, axis, "one shape for its input and its skip")


@_on("com.microsoft.Attention", "com.microsoft.QAttention")
def _self_attention(need: Requirements, node: ir.Node) -> None:
    inputs = operands(node, 9)
    if node.op_type == "QAttention":
        mask = inputs[5]
        past = inputs[8]
        bias = None
    else:
        mask, past, bias = inputs[3:6]
    keys = _sum(need.trace.size(inputs[0], 1), Sum(0) if past is None else need.trace.size(past, 3))
    _mask_and_bias(need, inputs[0], keys, mask, bias)


@_on("com.microsoft.MultiHeadAttention")
def _multi_head_attention(need: Requirements, node: ir.Node) -> None:
    query, key, value, _, mask, bias, past, _ = operands(node, 8)
    _one_batch(need, query, [key, value, past])
    new_keys = need.trace.size(key or query, 2 if _rank(key) == 4 else 1)
    _mask_and_bias(need, query, _sum(new_keys, Sum(0) if past is None else need.trace.size(past, 2)), mask, bias)


def _mask_and_bias(
    need: Requirements, query: ir.Value | None, keys: Sum | None, mask: ir.Value | None, bias: ir.Value | None
) -> None:
    if _rank(mask) in (2, 3):
        _one_batch(need, query, [mask])
        need.equal(need.trace.size(mask, -1), keys, "an entry of its mask for each key")
    if _rank(mask) == 3:
        need.same_size(mask, 1, query, 1, "a row of its mask for each query")
    if _rank(mask) == 1:
        need.at_most(need.trace.size(query, 0), need.trace.size(mask, 0), "a length for each row")
    need.same_size(bias, 2, query, 1, "a row of its bias for each query")
    need.equal(need.trace.size(bias, 3), keys, "an entry of its bias for each key")


@_on("com.microsoft.GroupQueryAttention")
def _group_query_attention(need: Requirements, node: ir.Node) -> None:
    query, key, value, past, _, last_positions, total, cos, _, position_ids = operands(node, 10)
    # Layers that share their lengths have caches of one shape, so only the first states conditions on its cache.
    is_first_layer = not any(other.op_type == node.op_type for other in _earlier_readers(last_positions, node))
    _one_batch(need, query, [key, value, last_positions, past if is_first_layer else None])
    last = need.trace.extremes(last_positions)
    totals = need.trace.extremes(total)
    capacity = Sum(0) if past is None else need.trace.size(past, 2)
    if attribute(node, "do_rotary"):
        positions = need.trace.extremes(position_ids or last_positions)
        need.within(positions, need.trace.size(cos, 0), may_be_negative=False)
    if totals:
        need.at_most(Sum(1), totals.least, "a total length of 1 or more")
    if last:
        need.at_most(Sum(0), last.least, "at least one token in each row")
    if attribute(node, "sliding_window_cache"):
        return
    if past is not None and ValueContext(past).is_updated_in_place:
        need.at_most(totals and totals.greatest, capacity, "room in its cache")
        need.at_most(last and last.greatest + 1, capacity, "room in its cache")
    elif last and totals and is_first_layer:
        need.any_of("room in its cache", (last.greatest + 1, totals.greatest), (last.greatest + 1, capacity))


def _earlier_readers(value: ir.Value | None, node: ir.Node) -> Sequence[ir.Node]:
    """Returns the nodes that read the value before this node does."""
    readers = value.consumers() if value is not None else ()
    return readers[: readers.index(node)] if node in readers else ()


def _sum(first: Sum | None, second: Sum | None) -> Sum | None:
    return None if first is None or second is None else first + second
