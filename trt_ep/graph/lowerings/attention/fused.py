"""Writes attention in the forms for which TensorRT has one kernel, which never writes the scores to memory.

`attend` writes ONNX's Attention, which takes grouped heads and lengths, but only adds a 16-bit mask.
`attend_in_steps` and `attend_through_dense_mask` write two products, between which TensorRT fuses other arithmetic too.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from trt_ep.graph.context import ModelContext, NodeContext
from trt_ep.graph.lowerings.attention import biases, kv_cache, masks
from trt_ep.graph.lowerings.attention.masks import Choice, Mask
from trt_ep.graph.lowerings.heads import Size, axis_identity, count_up, fixed_size, shape_from, shared, size_of
from trt_ep.graph.lowerings.single_precision import in_fp32
from trt_ep.graph.nodes import made_by, op_of, scalar
from trt_ep.graph.rewrite import Writer
from trt_ep.graph.types import static_sizes

NARROW_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)

_LOGIC = ("And", "Or", "Not", "Cast", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
_HEAD_SIZES = range(12, 257, 4)
_LOWEST_HALF = float(np.finfo(np.float16).min)


class Heads(NamedTuple):
    """The operands of attention, each as [batch, heads, length, head_size]."""

    query: ir.Value
    key: ir.Value
    value: ir.Value
    head_size: int
    value_size: int


class ScoreStep(NamedTuple):
    """One elementwise operation on the scores."""

    op_type: str
    operands: tuple[ir.Value | None, ...]
    """The operator's inputs, with None in the place of the scores."""
    is_narrow: bool = False
    """Whether it is safe in 16 bits, which halves the memory of its operand. This counts only for a first step."""


def type_obstacle(node: ir.Node, dtype: ir.DataType | None) -> str | None:
    """Returns why TensorRT has no fused kernel for attention of this type, or None if it has one."""
    if dtype in NARROW_TYPES or (dtype == ir.DataType.FLOAT and NodeContext(node).wants_fp16):
        return None
    if NodeContext(node).wants_fp32:
        return "TensorRT fuses it only in 16 bits, and it is kept in fp32"
    return 'TensorRT fuses it only in 16 bits, which precision="fp16" asks for'


def size_obstacle(*sizes: Size | None) -> str | None:
    """Returns why TensorRT has no fused kernel for heads of these sizes, or None if it has one."""
    for size in sizes:
        if not isinstance(size, int):
            return "the size of its heads is not fixed"
        if size > _HEAD_SIZES[-1]:
            return f"its heads have more than {_HEAD_SIZES[-1]} channels"
    return None


def fits_kernel(head_size: int, value_size: int) -> bool:
    """Returns whether the kernel takes heads of these sizes without padding."""
    return head_size == value_size and head_size in _HEAD_SIZES


def attend(
    op: Writer,
    heads: Heads,
    scale: float,
    mask: Mask,
    when_empty: float = math.nan,
    is_causal: bool = False,
    lengths: ir.Value | None = None,
) -> ir.Value:
    """Writes attention with a mask, and returns its result as [batch, heads, queries, value_size].

    Args:
        when_empty: The result of a query for which the model hides every key.
        is_causal: Sets TensorRT's causal flag. Take it from `causal`.
        lengths: The int32 count of keys in each row of the batch. The kernel skips the rest, which `mask` must hide.
    """
    if mask.unshifted is None:
        result = _attention_node(op, heads, scale, mask, is_causal, lengths)
    else:
        result = attend_in_steps(op, _ungrouped(op, heads, lengths), scale, adding(mask.unshifted))
        if math.isnan(when_empty):  # Softmax has already given NaN to the empty rows.
            return result
    if mask.is_empty is None:
        return result
    return op.Where(mask.is_empty, when_empty, result)


def adding(bias: ir.Value) -> list[ScoreStep]:
    """Returns the steps that add a bias to the scores."""
    return [ScoreStep("Add", (None, term), biases.is_small_table(term)) for term in biases.terms(bias)]


def attend_in_steps(
    op: Writer, heads: Heads, scale: float, steps: Sequence[ScoreStep], zeroes_nan: bool = False
) -> ir.Value:
    """Writes two 16-bit products with the model's own float32 arithmetic between them, and returns the result.

    The heads must not be grouped. With `zeroes_nan`, a query whose weights are NaN gets weights of zero.
    """
    query, key, value = _padded_operands(op, heads._replace(query=op.Mul(heads.query, scale)))
    key, value = _pinned(op, query, key, value)
    sizes: list[Size] = [size_of(op, query, 0), size_of(op, query, 1), size_of(op, query, 2), size_of(op, key, 2)]
    scores = _in_16_bits(op.MatMul(query, op.Transpose(key, perm=[0, 1, 3, 2])))
    for step in steps:
        scores = _apply(op, step, scores, sizes)
    weights = in_fp32(op.Softmax(op.cast(scores, ir.DataType.FLOAT)))
    result = _in_16_bits(op.MatMul(op.cast(weights, value.dtype), value))
    if zeroes_nan:
        # An IsNaN on float32 weights would end the fusion, so the result is mended. A NaN in the values still shows.
        with_zero_weights = _in_16_bits(op.ReduceSum(op.Mul(value, 0), [2]))
        result = _in_16_bits(op.Where(op.IsNaN(result), with_zero_weights, result))
    return _unpadded(op, result, heads)


def attend_through_dense_mask(op: Writer, heads: Heads, scale: float, mask: Choice, zeroes_nan: bool) -> ir.Value:
    """Writes attention in the form for which TensorRT fuses a mask of bools, and returns its result.

    ONNX's Attention would turn the mask into float16, which doubles the largest tensor that is written out.
    """
    key, value = _pinned(op, heads.query, heads.key, heads.value)
    sizes: list[Size] = [size_of(op, heads.query, 0), 1, size_of(op, heads.query, 2), size_of(op, key, 2)]
    visible = _fitted(op, mask.visible, sizes)
    query = op.Mul(heads.query, scale)
    transposed = op.Transpose(key, perm=[0, 1, 3, 2])

    hides_outright = mask.hidden == -math.inf
    scores = _in_16_bits(op.MatMul(query, transposed))
    scores = _in_16_bits(op.Where(visible, scores, -math.inf if hides_outright else _LOWEST_HALF))
    weights = _in_16_bits(op.Softmax(scores))
    if zeroes_nan and hides_outright:
        is_nan = _in_16_bits(op.IsNaN(weights))
        weights = _in_16_bits(op.Where(is_nan, 0, weights))
    return _in_16_bits(op.MatMul(weights, value))


def causal(op: Writer, node: ir.Node, query: ir.Value, key: ir.Value) -> tuple[Mask, bool]:
    """Returns the mask and the causal flag with which query i sees keys 0 to i, and no others.

    Torch-TensorRT reports wrong answers from the flag for 512 keys or more, in TensorRT 10 and TensorRT-RTX.
    """
    if op.target.trusts_causal_flag:
        return Mask(), True

    def make() -> Mask:
        assert query.dtype is not None
        return masks.never_empty(op, not_later(op, query, key), query.dtype)

    return shared(op, node, ("causal", axis_identity(query, 2), axis_identity(key, 2), query.dtype), make), False


def not_later(op: Writer, query: ir.Value, key: ir.Value, offset: ir.Value | None = None) -> ir.Value:
    """Returns, as [..., queries, keys], whether a key comes no later than the query.

    `offset` is the position of the first query.
    """
    position = op.Unsqueeze(count_up(op, size_of(op, query, 2)), [1])
    if offset is not None:
        position = op.Add(position, op.cast(offset, ir.DataType.INT32))
    return op.LessOrEqual(count_up(op, size_of(op, key, 2)), position)


def _attention_node(
    op: Writer, heads: Heads, scale: float, mask: Mask, is_causal: bool, lengths: ir.Value | None
) -> ir.Value:
    """Writes ONNX's Attention, and returns its result."""
    own_scale = _unique_scale(op, heads)
    query = op.Mul(heads.query, scale / own_scale)
    if mask.is_flat is not None:
        query = op.Where(mask.is_flat, 0, query)

    inputs = [*_padded_operands(op, heads._replace(query=query)), mask.added]
    settings = {"scale": own_scale, "is_causal": 1 if is_causal else None}
    if lengths is None:
        node = op.node("Attention", inputs, settings)
    else:
        inputs += [None, None, op.Cast(lengths, to=ir.DataType.INT64)]
        node = op.node("Attention", inputs, settings, version=24)
        NodeContext(node).has_lengths = True
    return _unpadded(op, _in_16_bits(node.outputs[0]), heads)


def _unique_scale(op: Writer, heads: Heads) -> float:
    """Returns a scale that no other Attention with these keys has.

    The builder crashes if one tensor is the keys of two attentions, or both the queries and the keys of one. Its
    parser multiplies both by the root of the scale, so a scale of their own makes them different tensors.
    """
    uses = ModelContext(op.model).attention_keys
    if heads.query is heads.key:
        uses[heads.key] += 1
    scale = 1 + uses[heads.key] / 16
    uses[heads.key] += 1
    return scale


def _ungrouped(op: Writer, heads: Heads, lengths: ir.Value | None) -> Heads:
    """Returns the operands with keys and values for each head of queries, and with zeros after each row's length."""
    count = fixed_size(heads.query, 1)
    operands = []
    for operand, channels in ((heads.key, heads.head_size), (heads.value, heads.value_size)):
        if lengths is not None:
            operand = kv_cache.cleared_from(op, operand, lengths)
        if count is None or count != fixed_size(operand, 1):
            operand = _repeated(op, operand, size_of(op, heads.query, 1), channels)
        operands.append(operand)
    return heads._replace(key=operands[0], value=operands[1])


def _repeated(op: Writer, grouped: ir.Value, count: ir.Value, channels: int) -> ir.Value:
    """Returns keys or values with each head repeated, so that there are `count` heads."""
    repeats = op.Div(count, size_of(op, grouped, 1))
    repeated = op.Expand(op.Unsqueeze(grouped, [2]), shape_from(op, repeats, 1, 1))
    shape = shape_from(op, size_of(op, grouped, 0), count, size_of(op, grouped, 2), channels)
    return op.Reshape(repeated, shape, allowzero=1)


def _pinned(op: Writer, query: ir.Value, key: ir.Value, value: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Returns the keys and values, reshaped to the sizes that they already have.

    TensorRT fuses two products only if it can prove that all sizes agree, which these Reshapes show it.
    """
    shape = op.Concat(op.Shape(query, end=2), op.Shape(key, start=2), axis=0)
    key = op.Reshape(key, shape, allowzero=1)
    return key, op.Reshape(value, op.Shape(key), allowzero=1)


def _apply(op: Writer, step: ScoreStep, scores: ir.Value, sizes: list[Size]) -> ir.Value:
    """Writes one step on scores of these sizes, and returns the scores after it."""
    is_narrow = step.is_narrow and made_by(scores, "MatMul") is not None
    dtype = scores.dtype if is_narrow else ir.DataType.FLOAT
    inputs = []
    for operand in step.operands:
        if operand is None:
            inputs.append(op.cast(scores, dtype))
            continue
        fitted = _fitted(op, operand, sizes) if _is_cheap_to_fit(operand) else operand
        inputs.append(fitted if fitted.dtype == ir.DataType.BOOL else op.cast(fitted, dtype))
    result = op.node(step.op_type, inputs, {}).outputs[0]
    return _in_16_bits(result) if is_narrow else in_fp32(result)


def _in_16_bits(result: ir.Value) -> ir.Value:
    """Has precision="fp16" convert the node that makes this result, whatever its operands are. Returns the result."""
    node = result.producer()
    assert node is not None
    NodeContext(node).is_fused = True
    return result


def _is_cheap_to_fit(operand: ir.Value) -> bool:
    """Returns whether `_fitted` would write much less to memory than the scores take."""
    sizes = static_sizes(operand)
    if sizes is None:
        return False
    heads, queries, keys = [1, 1, 1, *sizes][-3:]
    if 1 in (queries, keys):
        return True
    return heads == 1 and (operand.dtype == ir.DataType.BOOL or _chooses_numbers(operand))


def _chooses_numbers(value: ir.Value) -> bool:
    """Returns whether the value comes from a Where between two constant numbers."""
    where = made_by(value, "Where")
    return where is not None and all(scalar(choice) is not None for choice in where.inputs[1:])


def _fitted(op: Writer, mask: ir.Value, sizes: list[Size]) -> ir.Value:
    """Returns the mask with the scores' size on each axis that is not known to be 1, in a way that TensorRT can see.

    TensorRT writes to memory what is expanded, so each term of the mask is expanded alone, along its own axes.
    """
    node = mask.producer()
    if node is not None and (op_of(node) in _LOGIC or _chooses_numbers(mask)):
        terms = [_fitted(op, term, sizes) for term in node.inputs if term is not None]
        return op.node(node.op_type, terms, dict(node.attributes)).outputs[0]
    own = static_sizes(mask)
    if own is not None and all(size == 1 for size in own):
        return mask
    if own is not None:
        own = [1] * (4 - len(own)) + own
        sizes = [1 if known == 1 else size for known, size in zip(own, sizes, strict=True)]
    shape = shape_from(op, *sizes)
    return op.Reshape(op.Expand(mask, shape), shape, allowzero=1)


def _kernel_size(heads: Heads) -> int:
    """Returns a head size that the kernel has, and that holds both the keys and the values."""
    size = max(heads.head_size, heads.value_size)
    if size in _HEAD_SIZES:
        return size
    return max(16, math.ceil(size / 8) * 8)


def _padded_operands(op: Writer, heads: Heads) -> list[ir.Value]:
    """Returns the queries, keys and values with the kernel's head size. Channels of zeros change no score."""
    operands = []
    for operand, size in (
        (heads.query, heads.head_size),
        (heads.key, heads.head_size),
        (heads.value, heads.value_size),
    ):
        missing = _kernel_size(heads) - size
        operands.append(op.Pad(operand, [0, 0, 0, 0, 0, 0, 0, missing]) if missing else operand)
    return operands


def _unpadded(op: Writer, result: ir.Value, heads: Heads) -> ir.Value:
    """Returns the result without the channels that `_padded_operands` added."""
    if _kernel_size(heads) == heads.value_size:
        return result
    return op.Slice(result, [0], [heads.value_size], [3])
