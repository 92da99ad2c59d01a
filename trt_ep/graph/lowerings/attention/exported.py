"""Restates attention that an exporter has written out as ONNX's Attention, which TensorRT is sure to fuse.

TensorRT fuses the written-out form only if nothing unusual lies between the products, and it can prove every shape.
"""

from __future__ import annotations

import math

import onnx_ir as ir

from trt_ep.graph.lowerings.attention import fused, masks, pattern
from trt_ep.graph.lowerings.attention.masks import Mask
from trt_ep.graph.lowerings.attention.operands import head_count, unrepeated, unscaled, untransposed
from trt_ep.graph.lowerings.heads import fixed_size, shape_from, shared, size_of
from trt_ep.graph.nodes import attribute, required, scalar
from trt_ep.graph.rewrite import Results, Rules, Writer
from trt_ep.graph.types import static_sizes
from trt_ep.spec.wording import NOT_FUSED

rules = Rules()
_LEAST_HIDING = -10000.0  # What the oldest exports put in place of a hidden score.


class _NotFusable(Exception):
    """The attention stays as it is written. The message says why."""


def lacks_shapes(node: ir.Node, half: bool) -> bool:
    """Whether the node ends an attention that could be fused if the ranks and head sizes of its operands were known."""
    found = pattern.find(node)
    if found is None or not (half or node.outputs[0].dtype in fused.NARROW_TYPES):
        return False
    query, keys = found.first_product.inputs
    has_sizes = fixed_size(query, -1) and fixed_size(node.inputs[1], -1)
    return not has_sizes or keys is None or keys.shape is None or found.softmax.outputs[0].shape is None


@rules.on("MatMul", "Einsum")
def _attention(op: Writer, node: ir.Node) -> Results:
    found = pattern.find(node)
    if found is None:
        return None
    try:
        return _Attention(op, node, found).write()
    except _NotFusable as reason:
        op.note_unchanged(f"{NOT_FUSED}: {reason}")
        return None


class _Attention:
    def __init__(self, op: Writer, node: ir.Node, found: pattern.Pattern) -> None:
        self._op = op
        self._node = node
        self._found = found
        self._value = required(node, 2)[1]
        types = (fused.type_obstacle(each, self._value.dtype) for each in (node, *found.nodes))
        if obstacle := found.obstacle(node) or next(filter(None, types), None):
            raise _NotFusable(obstacle)

        query, keys = required(found.first_product, 2)
        self._rank = len(query.shape or ())
        if self._rank not in (2, 3, 4) or any(len(each.shape or ()) != self._rank for each in (keys, self._value)):
            raise _NotFusable("its queries, keys and values do not have one known rank, from 2 to 4")
        self._query, query_scale = unscaled(query)
        keys, key_scale = unscaled(keys)
        self._key = keys if found.first_product.op_type == "Einsum" else untransposed(op, keys)
        self._scale = query_scale * key_scale
        self._bias: ir.Value | None = None
        self._batch_and_heads: ir.Value | None = None  # These split the first axis of operands that have rank 3.

    def write(self) -> ir.Value:
        """Returns the result of the second product."""
        op = self._op
        head_size = fixed_size(self._query, -1) or fixed_size(self._key, -1)
        value_size = fixed_size(self._value, -1)
        if obstacle := fused.size_obstacle(head_size, value_size):
            raise _NotFusable(obstacle)
        if not self._query.dtype == self._key.dtype == self._value.dtype:
            raise _NotFusable("its queries, keys and values differ in type")
        assert head_size
        assert value_size

        self._check_softmax()
        for step, position in self._found.steps:
            self._follow(step, position)
        dense = self._dense_mask() if fused.fits_kernel(head_size, value_size) else None
        query, key, value = map(self._with_rank_4, (self._query, self._key, self._value))
        query, key, value = self._aligned(query, key, value, may_group=dense is None)
        heads = fused.Heads(query, key, value, head_size, value_size)
        if dense and fixed_size(query, 1) == fixed_size(key, 1):
            result = fused.attend_through_dense_mask(op, heads, self._scale, *dense, self._found.zeroes_nan)
        else:
            result = fused.attend(op, heads, self._scale, self._mask(), 0.0 if self._found.zeroes_nan else math.nan)

        if self._batch_and_heads is not None:
            return op.Reshape(result, shape_from(op, op.Shape(self._query, end=2), value_size), allowzero=1)
        return result if self._rank == 4 else op.Squeeze(result, [1] if self._rank == 3 else [0, 1])

    def _check_softmax(self) -> None:
        softmax = self._found.softmax
        axis = attribute(softmax, "axis", -1 if (softmax.version or 0) >= 13 else 1)
        if axis not in (-1, len(softmax.outputs[0].shape or ()) - 1):
            raise _NotFusable("its Softmax is not over the keys")
        reshapes = [node for node in self._found.nodes if node.op_type == "Reshape"]
        ranks = [len(node.outputs[0].shape or ()) for node in reshapes]
        if ranks and (self._rank != 3 or ranks != [4, 3] * (len(ranks) // 2) or ranks[1:] == []):
            raise _NotFusable("its scores are reshaped")

    def _follow(self, step: ir.Node, position: int) -> None:
        """Moves one operation on the scores into the scale, the queries or the bias."""
        op = self._op
        if step.op_type == "Reshape" and self._batch_and_heads is None:
            if self._bias is not None:
                raise _NotFusable("its scores are reshaped after a bias is added")
            self._batch_and_heads = op.Slice(step.inputs[1], [0], [2])
        elif step.op_type == "Add":
            bias = self._broadcastable(step, 1 - position)
            self._bias = bias if self._bias is None else self._combined("Add", self._bias, bias)
        elif step.op_type in ("Mul", "Div"):
            self._rescale(step, required(step, 2)[1 - position])
        elif step.op_type == "Where":
            self._hide(step, position)
        elif step.op_type == "Max":
            floor = scalar(step.inputs[-1])
            if len(step.inputs) != 2 or floor is None or floor > _LEAST_HIDING:
                raise _NotFusable("it has a Max between its products")
            if self._bias is not None:
                self._bias = self._combined("Max", self._bias, required(step, 2)[1])

    def _rescale(self, step: ir.Node, factor: ir.Value) -> None:
        if number := scalar(factor):
            self._scale *= number if step.op_type == "Mul" else 1 / number
        elif self._batch_and_heads is None and (factor.shape == () or fixed_size(factor, -1) == 1):
            factor = self._op.cast(factor, self._query.dtype)
            self._query = self._op.node(step.op_type, [self._query, factor], {}).outputs[0]
        else:
            raise _NotFusable("its scores are multiplied by a tensor")
        if self._bias is not None:
            self._bias = self._combined(step.op_type, self._bias, factor)

    def _hide(self, step: ir.Node, position: int) -> None:
        """A hidden score is replaced, not lowered, which is the same as adding a bias that swamps it."""
        op = self._op
        fill = scalar(masks.unexpanded(op, self._node, required(step, 3)[3 - position]))
        later = self._found.steps[self._found.steps.index((step, position)) + 1 :]
        is_biased_later = any(node.op_type in ("Add", "Where") for node, _ in later)
        if fill is None or fill > (masks.SWAMPING if is_biased_later else _LEAST_HIDING):
            raise _NotFusable("it replaces some scores with a value that does not hide them")
        condition = self._broadcastable(step, 0)
        earlier = self._bias

        def make() -> list[ir.Value]:
            kept = op.constant(0.0) if earlier is None else op.cast(earlier, ir.DataType.FLOAT)
            choices = (kept, min(fill, masks.SWAMPING))
            return [op.Where(condition, *(choices if position == 1 else choices[::-1]))]

        (self._bias,) = shared(op, self._node, ("hidden", condition, earlier, fill, position), make)

    def _broadcastable(self, step: ir.Node, position: int) -> ir.Value:
        """Returns the step's mask or bias, for scores of rank 4."""
        op = self._op
        given = required(step, position + 1)[position]
        if len(given.shape or ()) > len(step.outputs[0].shape or ()):
            raise _NotFusable("its mask has more axes than its scores")
        if len(step.outputs[0].shape or ()) != 3:
            return masks.unexpanded(op, self._node, given)
        if self._batch_and_heads is not None or given.shape is None:
            raise _NotFusable("its mask is applied to scores whose heads lie along the batch")
        narrow = masks.unexpanded(op, self._node, given)
        if len(narrow.shape or ()) < 3:
            return narrow
        return shared(op, self._node, ("one head", narrow), lambda: [op.Unsqueeze(narrow, [1])])[0]

    def _combined(self, op_type: str, bias: ir.Value, other: ir.Value) -> ir.Value:
        op = self._op

        def make() -> list[ir.Value]:
            operands = [op.cast(each, ir.DataType.FLOAT) for each in (bias, other)]
            return list(op.node(op_type, operands, {}).outputs)

        return shared(op, self._node, (op_type, bias, other), make)[0]

    def _dense_mask(self) -> tuple[ir.Value, float] | None:
        """For a mask that is computed for each query, returns the visible keys and the others' bias."""
        bias = self._bias
        sizes = None if bias is None else static_sizes(bias)
        if bias is None or sizes is None or len(sizes) < 2 or sizes[-2] == 1 or sizes[-3:-2] not in ([], [1]):
            return None
        choice = masks.as_choice(self._op, bias)
        return choice if choice and choice[1] <= masks.SWAMPING else None

    def _mask(self) -> Mask:
        bias, dtype = self._bias, self._value.dtype
        if bias is None or bias.shape == ():
            return Mask()
        assert dtype is not None
        return shared(self._op, self._node, ("mask", bias, dtype), lambda: masks.from_bias(self._op, bias, dtype))

    def _with_rank_4(self, operand: ir.Value) -> ir.Value:
        op = self._op
        if self._batch_and_heads is not None:
            return op.Reshape(operand, op.Concat(self._batch_and_heads, op.Shape(operand, start=1), axis=0))
        return operand if self._rank == 4 else op.Unsqueeze(operand, [1] if self._rank == 3 else [0, 1])

    def _aligned(self, query: ir.Value, key: ir.Value, value: ir.Value, may_group: bool) -> list[ir.Value]:
        """Fixes the numbers of heads, and gives all one batch size. MatMul broadcasts both, and Attention does not."""
        op = self._op
        heads = head_count(query) or head_count(key)
        grouped = (unrepeated(key), unrepeated(value)) if may_group else (key, value)
        if grouped[0] is not key and grouped[1] is not value and heads == head_count(key) == head_count(value):
            key, value = grouped
        kv_heads = head_count(key) or head_count(value) or heads
        if head_count(value) not in (None, kv_heads) or (heads and kv_heads and heads % kv_heads):
            raise _NotFusable("its queries, keys and values differ in their numbers of heads")

        batched = next((each for each in (query, key, value) if fixed_size(each, 0) != 1), None)
        aligned = []
        for operand, count in ((query, heads or kv_heads), (key, kv_heads), (value, kv_heads)):
            if batched is not None and fixed_size(operand, 0) == 1:
                operand = op.Expand(operand, shape_from(op, size_of(op, batched, 0), 1, 1, 1))
            if count and not fixed_size(operand, 1):
                operand = op.Reshape(operand, [0, count, 0, 0])
            aligned.append(operand)
        return aligned
