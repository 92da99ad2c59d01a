"""Restates attention that an exporter has written out, in a form that TensorRT fuses.

TensorRT fuses the exporter's own form only if nothing unusual lies between the products, and it can prove every shape.
"""

from __future__ import annotations

import math

import onnx_ir as ir

from trt_ep.graph.context import NodeContext
from trt_ep.graph.lowerings.attention import biases, fused, masks, operands, pattern
from trt_ep.graph.lowerings.attention.fused import ScoreStep
from trt_ep.graph.lowerings.attention.masks import Choice, Mask
from trt_ep.graph.lowerings.heads import fixed_size, shape_from, shared, size_of
from trt_ep.graph.nodes import attribute, required, scalar
from trt_ep.graph.rewrite import Results, Rules, Writer
from trt_ep.graph.types import static_sizes
from trt_ep.spec.wording import NOT_FUSED

rules = Rules()


class _NotFusable(Exception):
    """The attention stays as it is written. The message says why."""


def lacks_shapes(node: ir.Node, half: bool) -> bool:
    """Returns whether the node ends an attention that could be fused if its ranks and head sizes were known."""
    found = pattern.find(node)
    if found is None or not (half or node.outputs[0].dtype in fused.NARROW_TYPES):
        return False
    query, keys = found.first_product.inputs
    has_sizes = fixed_size(query, -1) and fixed_size(node.inputs[1], -1)
    return not has_sizes or keys is None or keys.shape is None or found.softmax.outputs[0].shape is None


@rules.on("MatMul", "Einsum")
def _attention(op: Writer, node: ir.Node) -> Results:
    # The rule for ONNX's Attention has already fused such a node, or has said why it could not.
    if NodeContext(node).is_fused or NodeContext(node).expansion_level:
        return None
    found = pattern.find(node)
    if found is None:
        return None
    try:
        return _Attention(op, node, found).write()
    except _NotFusable as reason:
        op.note_unchanged(f"{NOT_FUSED}: {reason}")
        if NodeContext(node).wants_fp16:
            # TensorRT still tries to fuse it, and its builder can then fail on a guard in float32.
            for guard in found.nan_guard:
                NodeContext(guard).is_fused = True
        return None


def _rank(value: ir.Value) -> int:
    """Returns the value's rank, or 0 if it is unknown."""
    return len(value.shape or ())


class _Attention:
    """Rewrites one attention. Its constructor and `write` raise `_NotFusable` for a form that must stay as it is."""

    def __init__(self, op: Writer, node: ir.Node, found: pattern.Pattern) -> None:
        self._op = op
        self._node = node
        self._found = found
        self._value = required(node, 2)[1]
        query, keys = required(found.first_product, 2)
        self._rank = _rank(query)
        self._check_nodes()
        if self._rank not in (2, 3, 4) or _rank(keys) != self._rank or _rank(self._value) != self._rank:
            raise _NotFusable("its queries, keys and values do not have one known rank, from 2 to 4")

        self._query, query_scale = operands.unscaled(query)
        self._key, key_scale = operands.unscaled(keys)
        if found.first_product.op_type == "MatMul":
            self._key = operands.untransposed(op, self._key)
        self._scale = query_scale * key_scale
        self._steps: list[ScoreStep] = []
        # These two sizes split the first axis of operands whose heads lie along the batch.
        self._batch_and_heads = self._find_batch_and_heads()

    def write(self) -> ir.Value:
        """Writes the fused form, and returns the result of the second product."""
        op = self._op
        head_size = fixed_size(self._query, -1) or fixed_size(self._key, -1)
        value_size = fixed_size(self._value, -1)
        obstacle = fused.size_obstacle(head_size, value_size)
        if obstacle:
            raise _NotFusable(obstacle)
        if not self._query.dtype == self._key.dtype == self._value.dtype:
            raise _NotFusable("its queries, keys and values differ in type")
        assert head_size
        assert value_size

        for step, position in self._found.steps:
            self._follow(step, position)
        result = self._attend(head_size, value_size)

        if self._batch_and_heads is not None:
            return op.Reshape(result, shape_from(op, op.Shape(self._query, end=2), value_size), allowzero=1)
        if self._rank == 4:
            return result
        return op.Squeeze(result, self._missing_axes())

    def _check_nodes(self) -> None:
        obstacle = self._found.obstacle(self._node)
        for node in (self._node, *self._found.nodes):
            obstacle = obstacle or fused.type_obstacle(node, self._value.dtype)
        if obstacle:
            raise _NotFusable(obstacle)
        softmax = self._found.softmax
        default_axis = -1 if (softmax.version or 0) >= 13 else 1
        if attribute(softmax, "axis", default_axis) not in (-1, _rank(softmax.outputs[0]) - 1):
            raise _NotFusable("its Softmax is not over the keys")

    def _find_batch_and_heads(self) -> ir.Value | None:
        """Returns the first two sizes of the scores where the model reshapes them to rank 4 and back, or else None."""
        reshapes = [node for node in self._found.nodes if node.op_type == "Reshape"]
        if not reshapes:
            return None
        ranks = [_rank(node.outputs[0]) for node in reshapes]
        if self._rank != 3 or ranks != [4, 3] * (len(ranks) // 2):
            raise _NotFusable("its scores are reshaped")
        return self._op.Slice(reshapes[0].inputs[1], [0], [2])

    def _follow(self, node: ir.Node, position: int) -> None:
        """Moves one operation on the scores into the scale, the queries or the steps.

        `position` is that of the scores among the node's inputs.
        """
        if node.op_type in pattern.PASSING:
            return
        inputs = required(node, len(node.inputs))
        if node.op_type in ("Mul", "Div") and not self._steps and self._rescale(node.op_type, inputs[1 - position]):
            return
        arguments: list[ir.Value | None] = []
        for index, given in enumerate(inputs):
            arguments.append(None if index == position else self._broadcastable(node, given))
        bias = arguments[1 - position] if node.op_type == "Add" else None
        if bias is not None:
            self._steps += fused.adding(bias)
        else:
            self._steps.append(ScoreStep(node.op_type, tuple(arguments)))

    def _rescale(self, op_type: str, factor: ir.Value) -> bool:
        """Applies a factor before the first product if it is the same for all keys, and returns whether it is."""
        number = scalar(factor)
        if number:
            self._scale *= number if op_type == "Mul" else 1 / number
            return True
        is_for_each_query = self._batch_and_heads is None and fixed_size(factor, -1) == 1
        if factor.shape == () or is_for_each_query:
            factor = self._op.cast(factor, self._query.dtype)
            self._query = self._op.node(op_type, [self._query, factor], {}).outputs[0]
            return True
        return False

    def _broadcastable(self, node: ir.Node, given: ir.Value) -> ir.Value:
        """Returns an operand of a node between the products, in a shape that suits scores of rank 4."""
        op = self._op
        scores_rank = _rank(node.outputs[0])
        if _rank(given) > scores_rank or (scores_rank > self._rank and self._batch_and_heads is None):
            raise _NotFusable("its mask has more axes than its scores")
        narrow = masks.unexpanded(op, self._node, given)
        if scores_rank != 3:
            return narrow
        if narrow.shape is None:
            raise _NotFusable("the rank of its mask is unknown")
        if _rank(narrow) < 3:
            return narrow
        if self._batch_and_heads is None or fixed_size(narrow, 0) == 1:
            return shared(op, self._node, ("one head", narrow), lambda: [op.Unsqueeze(narrow, [1])])[0]
        return self._with_rank_4(op.Expand(narrow, shape_from(op, size_of(op, self._query, 0), 1, 1)))

    def _attend(self, head_size: int, value_size: int) -> ir.Value:
        """Writes the fused form that suits the steps, and returns its result with rank 4."""
        op = self._op
        zeroes_nan = self._found.zeroes_nan
        bias = self._only_bias()
        if self._steps and bias is None:
            heads = self._heads(head_size, value_size, may_group=False)
            return fused.attend_in_steps(op, heads, self._scale, self._steps, zeroes_nan)

        dense_mask = self._dense_mask(bias) if fused.fits_kernel(head_size, value_size) else None
        heads = self._heads(head_size, value_size, may_group=dense_mask is None)
        if dense_mask is not None and fixed_size(heads.query, 1) == fixed_size(heads.key, 1):
            return fused.attend_through_dense_mask(op, heads, self._scale, dense_mask, zeroes_nan)
        return fused.attend(op, heads, self._scale, self._mask(bias), when_empty=0.0 if zeroes_nan else math.nan)

    def _only_bias(self) -> ir.Value | None:
        """Returns the bias if all that the steps do is add one that ONNX's Attention can take, or else None."""
        op = self._op
        op_types = [step.op_type for step in self._steps]
        if op_types not in (["Add"], ["Add", "Max"]):
            return None
        bias = self._steps[0].operands[1]
        if bias is None or not biases.can_shift(bias):
            return None
        if op_types == ["Add"]:
            return bias
        # OPT raises its scores to float32's lowest number. Only a bias can take a score below that.
        _, *floors = self._steps[1].operands
        floor = scalar(floors[0]) if len(floors) == 1 else None
        if floor is None or floor > -biases.SWAMPING:
            return None
        return shared(op, self._node, ("raised", bias, floor), lambda: [op.Max(bias, floor)])[0]

    def _dense_mask(self, bias: ir.Value | None) -> Choice | None:
        """Returns the bias as a choice, if it swamps the hidden keys and differs between queries but not heads."""
        sizes = static_sizes(bias) if bias is not None else None
        if bias is None or sizes is None or len(sizes) < 2:
            return None
        has_heads = len(sizes) > 2 and sizes[-3] != 1
        if sizes[-2] == 1 or has_heads:
            return None
        choice = masks.as_choice(self._op, bias)
        if choice is None or choice.hidden > -biases.SWAMPING:
            return None
        return choice

    def _mask(self, bias: ir.Value | None) -> Mask:
        if bias is None or scalar(bias) == 0:
            return Mask()
        op = self._op
        dtype = self._value.dtype
        assert dtype is not None
        if bias.shape == ():
            return masks.from_bias(op, op.Unsqueeze(bias, [0]), dtype)
        return shared(op, self._node, ("mask", bias, dtype), lambda: masks.from_bias(op, bias, dtype))

    def _missing_axes(self) -> list[int]:
        """Returns the axes of [batch, heads, length, head_size] that operands of rank 2 or 3 lack."""
        return [1] if self._rank == 3 else [0, 1]

    def _with_rank_4(self, operand: ir.Value) -> ir.Value:
        op = self._op
        if self._batch_and_heads is not None:
            return op.Reshape(operand, op.Concat(self._batch_and_heads, op.Shape(operand, start=1), axis=0))
        if self._rank == 4:
            return operand
        return op.Unsqueeze(operand, self._missing_axes())

    def _heads(self, head_size: int, value_size: int, may_group: bool) -> fused.Heads:
        """Returns the operands with rank 4, fixed numbers of heads and one batch size.

        With `may_group`, keys and values that the model repeats for each head of a group are not repeated.
        """
        op = self._op
        query, key, value = map(self._with_rank_4, (self._query, self._key, self._value))
        query_heads = operands.head_count(query) or operands.head_count(key)
        if may_group and query_heads == operands.head_count(key) == operands.head_count(value):
            key, value = operands.grouped(key, value)
        key_heads = operands.head_count(key) or operands.head_count(value) or query_heads
        query_heads = query_heads or key_heads
        divides = not (query_heads and key_heads) or query_heads % key_heads == 0
        if not divides or operands.head_count(value) not in (None, key_heads):
            raise _NotFusable("its queries, keys and values differ in their numbers of heads")
        if query_heads == 1 and any((fixed_size(mask, 1) or 1) > 1 for mask in self._masks_of_rank_4()):
            raise _NotFusable("its mask has more heads than its queries")

        query = operands.with_head_count(op, query, query_heads)
        key = operands.with_head_count(op, key, key_heads)
        value = operands.with_head_count(op, value, key_heads)
        query, key, value = self._with_one_batch(query, key, value)
        return fused.Heads(query, key, value, head_size, value_size)

    def _masks_of_rank_4(self) -> list[ir.Value]:
        return [operand for step in self._steps for operand in step.operands if operand and _rank(operand) == 4]

    def _with_one_batch(self, *given: ir.Value) -> list[ir.Value]:
        """Returns the operands with one batch size. MatMul broadcasts a batch of 1, and the fused kernel does not."""
        op = self._op
        batched = [operand for operand in (*given, *self._masks_of_rank_4()) if fixed_size(operand, 0) != 1]
        if not batched:
            return list(given)
        may_differ = len({operands.batch_identity(operand) for operand in batched}) > 1
        batch = size_of(op, batched[0], 0)
        if may_differ:
            for other in batched[1:]:
                batch = op.Where(op.Equal(batch, 1), size_of(op, other, 0), batch)
        shape = shape_from(op, batch, 1, 1, 1)
        expanded = []
        for operand in given:
            may_be_shared = may_differ or operand not in batched
            expanded.append(op.Expand(operand, shape) if may_be_shared else operand)
        return expanded
