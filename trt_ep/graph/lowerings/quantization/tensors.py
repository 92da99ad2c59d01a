"""How a quantized tensor gets from one rule to the next.

Each rule gives a result of the node's own integer type, in case it leaves the engine, and records on it the floats that
it was made from. The next rule reads those, and the conversion is pruned. Hence all these rules are one pass.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from trt_ep.graph.context import Fact, MetaView
from trt_ep.graph.lowerings.quantization.weights import as_floats, middle, weight_of
from trt_ep.graph.nodes import constant
from trt_ep.graph.rewrite import Rules, Writer
from trt_ep.spec.dtypes import Array

FLOAT = ir.DataType.FLOAT
INT8 = ir.DataType.INT8
UINT8 = ir.DataType.UINT8

Number = Array | ir.Value
"""A scale or a zero point in float32: an array if the model fixes it."""

rules = Rules()


class Levels(NamedTuple):
    """A tensor of integers, as `floats + zero`. float32 holds them exactly."""

    floats: ir.Value
    zero: float = 0
    signed: ir.Value | None = None
    """The same as int8, where a QuantizeLinear that TensorRT takes has made it."""


class _IntegerContext(MetaView):
    levels = Fact[Levels | None](None)
    """The floats that a rule made this tensor of integers from."""


def recorded(value: ir.Value | None) -> Levels | None:
    """Returns the levels that an earlier rule made the value from, if one did."""
    return None if value is None else _IntegerContext(value).levels


def has_axes(value: ir.Value) -> bool:
    """Returns whether a value may have axes.

    TensorRT's QuantizeLinear and DequantizeLinear turn a scalar into a vector.
    """
    return value.shape is None or len(value.shape) > 0


def levels_of(op: Writer, value: ir.Value) -> Levels:
    """Returns any tensor of integers as Levels, wherever it comes from."""
    if known := recorded(value):
        return known
    if weight := weight_of(value):
        return Levels(as_floats(op, weight, np.dtype(np.float32)), weight.shift)
    if (tensor := value.const_value) is not None:
        return Levels(op.lazy(lambda: ir.Tensor(tensor.numpy().astype(np.float32)), FLOAT, tensor.shape.numpy()))
    is_pair = value.dtype == INT8 and has_axes(value)
    return Levels(op.DequantizeLinear(value, 1.0) if is_pair else op.Cast(value, to=FLOAT))


def less(op: Writer, value: ir.Value, zero: Number | float = 0) -> ir.Value:
    """Returns `value - zero`, in float32."""
    floats, own, _ = levels_of(op, value)
    if isinstance(zero, ir.Value):
        return op.Sub(op.Add(floats, own) if own else floats, zero)
    return op.Sub(floats, zero - own) if np.any(zero != own) else floats


def as_integers(op: Writer, levels: Levels, dtype: ir.DataType) -> ir.Value:
    """Returns the levels as a tensor of `dtype`, for a rule to return. Later rules can get the levels back from it."""
    whole = op.Add(levels.floats, levels.zero) if levels.zero else levels.floats
    is_pair = dtype == INT8 and has_axes(whole)
    result = op.QuantizeLinear(whole, 1.0, np.int8(0)) if is_pair else op.Cast(whole, to=dtype)
    _IntegerContext(result).levels = levels
    return result


def from_int8(op: Writer, signed: ir.Value, dtype: ir.DataType) -> ir.Value:
    """Returns the result for a rule to return, where that is a real int8 tensor or stands 128 above one."""
    return signed if dtype == INT8 else as_integers(op, Levels(op.DequantizeLinear(signed, 1.0), 128, signed), dtype)


def to_int8(op: Writer, value: ir.Value) -> ir.Value:
    """Reverses `from_int8`, for any tensor of 8 bits that is not a constant."""
    if value.dtype == INT8:
        return value
    known = recorded(value)
    return (known and known.signed) or op.QuantizeLinear(less(op, value, middle(UINT8)), 1.0, np.int8(0))


def number(op: Writer, value: ir.Value | None, default: float = 0) -> Number:
    """Returns a scale or a zero point. One with a single element becomes a scalar, as ONNX Runtime reads it."""
    if value is None or value.const_value is not None:
        contents = np.asarray(default if value is None else constant(value)).astype(np.float32)
        return contents.reshape(()) if contents.size == 1 else contents
    result = less(op, value) if value.dtype and value.dtype.is_integer() else op.cast(value, FLOAT)
    return op.Squeeze(result, [0]) if value.shape == (1,) else result


def rank_of(factor: Number) -> int:
    """Returns a scale's or zero point's rank. One whose rank is unknown counts as a scalar."""
    return len(factor.shape or ())


def combine(op: Writer, kind: str, left: Number, right: Number) -> Number:
    """Multiplies or divides two numbers, and writes no node if both are known."""
    if isinstance(left, ir.Value) or isinstance(right, ir.Value):
        return op.node(kind, [left, right], {}).outputs[0]
    with np.errstate(all="ignore"):
        return np.asarray(left * right if kind == "Mul" else left / right)
