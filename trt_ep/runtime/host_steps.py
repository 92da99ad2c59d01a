"""Computes with NumPy the small tensors that input checks need, exactly as ONNX Runtime computes them.

Each operation takes the step's numbers, and then its operands. Where it cannot be sure of ONNX Runtime's result, or
the result would be large, it raises ValueError, and the check then lets the run pass.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from trt_ep.spec import dtypes
from trt_ep.spec.conditions import HostSteps
from trt_ep.spec.dtypes import Array

MAX_ELEMENTS = 1 << 22
"""No step makes a larger tensor out of smaller ones, so that a bad input cannot exhaust the host's memory."""

_INT32_MAX = 2**31 - 1
_INT64_MAX = 2**63 - 1

_Numbers = tuple[int, ...]
_Operation = Callable[..., Array]


class GpuInput(Protocol):
    """What the checks need of an input that lies on the GPU."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The input's shape."""

    @property
    def host(self) -> Array | None:
        """A copy on the host, if there happens to be one."""


Input = Array | GpuInput


def on_host(value: Input) -> Array | None:
    """Returns the input's elements, or None if they lie only on the GPU."""
    return value if isinstance(value, np.ndarray) else value.host


def compute(steps: HostSteps, inputs: Sequence[Input]) -> Array | None:
    """Returns the result of the last step, or None if it cannot be computed exactly from what is on the host."""
    results: list[Array] = []
    try:
        with np.errstate(all="ignore"):
            for op, operands, numbers, data in steps:
                result: Array | None
                if op == "Input":
                    result = on_host(inputs[numbers[0]])
                elif op == "InputSize":
                    result = np.array(inputs[numbers[0]].shape[numbers[1]], np.int64)
                elif op == "Constant":
                    result = np.frombuffer(data, _numpy_type(numbers[0])).reshape(numbers[1:])
                else:
                    result = np.asarray(_OPERATIONS[op](numbers, *[results[at] for at in operands]))
                if result is None:
                    return None
                results.append(result)
        return results[-1]
    except (ValueError, TypeError, LookupError, ArithmeticError):  # Operands that do not fit raise these too.
        return None


@functools.cache
def _numpy_type(onnx_type: int) -> np.dtype[np.generic]:
    return dtypes.BY_ONNX[onnx_type].dtype


def _require_small(count: int, *operands: Array) -> None:
    if count > MAX_ELEMENTS and all(count > operand.size for operand in operands):
        raise ValueError("the result would be too large")


def _require_32_bits(*operands: Array) -> None:
    """Raises ValueError for larger integers, which ONNX Runtime's kernels may compare, clip or sum inexactly."""
    for operand in operands:
        if operand.size and max(-int(operand.min()), int(operand.max())) > _INT32_MAX:
            raise ValueError("ONNX Runtime's result may be inexact")


def _elementwise(function: Callable[..., Array]) -> _Operation:
    def operation(numbers: _Numbers, *operands: Array) -> Array:
        if math.prod([operand.size for operand in operands]) > MAX_ELEMENTS:
            _require_small(np.broadcast(*operands).size, *operands)
        return function(*operands)

    return operation


def _minimum(first: Array, second: Array) -> Array:
    _require_32_bits(first, second)
    return np.asarray(np.minimum(first, second))


def _maximum(first: Array, second: Array) -> Array:
    _require_32_bits(first, second)
    return np.asarray(np.maximum(first, second))


def _modulo(dividend: Array, divisor: Array) -> Array:
    if not divisor.all():
        raise ZeroDivisionError
    return np.asarray(np.mod(dividend, divisor))


def _divide(dividend: Array, divisor: Array) -> Array:
    """Divides integers as ONNX does, which rounds toward zero where NumPy rounds down."""
    if not divisor.all():
        raise ZeroDivisionError
    return np.asarray((dividend - np.fmod(dividend, divisor)) // divisor)


def _cast(numbers: _Numbers, data: Array) -> Array:
    return data.astype(_numpy_type(numbers[0]), copy=False)


def _reshape(numbers: _Numbers, data: Array, shape: Array) -> Array:
    (allows_zero,) = numbers
    sizes = shape.tolist()
    if not allows_zero:
        sizes = [size or data.shape[axis] for axis, size in enumerate(sizes)]
    return data.reshape(sizes)


def _flatten(numbers: _Numbers, data: Array) -> Array:
    (axis,) = numbers
    return data.reshape(math.prod(data.shape[:axis]), math.prod(data.shape[axis:]))


def _squeeze(numbers: _Numbers, data: Array, axes: Array | None = None) -> Array:
    if axes is None:
        return data.squeeze()
    if not axes.size:
        raise ValueError("releases of ONNX Runtime differ on empty axes")
    return data.squeeze(tuple(axes.ravel().tolist()))


def _expand(numbers: _Numbers, data: Array, shape: Array) -> Array:
    sizes = np.broadcast_shapes(data.shape, tuple(shape.tolist()))
    _require_small(math.prod(sizes), data)
    return np.broadcast_to(data, sizes)


def _tile(numbers: _Numbers, data: Array, repeats: Array) -> Array:
    counts = repeats.tolist()
    _require_small(data.size * math.prod(max(count, 1) for count in counts), data)
    return np.tile(data, counts)


def _concat(numbers: _Numbers, *parts: Array) -> Array:
    _require_small(sum(part.size for part in parts))
    return np.concatenate(parts, numbers[0])


def _gather(numbers: _Numbers, data: Array, indices: Array) -> Array:
    (axis,) = numbers
    _require_small(data.size // data.shape[axis] * indices.size, data, indices)
    return data.take(indices, axis)


def _split(numbers: _Numbers, data: Array, lengths: Array | None = None) -> Array:
    """Returns one of a Split's outputs."""
    axis, output, output_count = numbers
    if lengths is None:
        length = -(-data.shape[axis] // output_count)
        start = output * length
    else:
        length = lengths.item(output)
        start = int(lengths[:output].sum())
    index = [slice(None)] * data.ndim
    index[axis] = slice(start, start + length)
    return data[tuple(index)]


def _slice(numbers: _Numbers, data: Array, starts: Array, ends: Array, axes: Array, strides: Array) -> Array:
    index = [slice(None)] * data.ndim
    for axis, start, end, stride in zip(axes.tolist(), starts.tolist(), ends.tolist(), strides.tolist(), strict=True):
        if stride < 0:
            start = max(start, -data.shape[axis])  # Python's slice would be empty, where ONNX starts at element 0.
        if end in (_INT32_MAX, _INT64_MAX):  # ONNX Runtime reads these as "to the end", in either direction.
            end = None
        index[axis] = slice(start, end, stride)
    return data[tuple(index)]


def _range(numbers: _Numbers, start: Array, limit: Array, delta: Array) -> Array:
    _require_32_bits(start, limit, delta)
    count = len(range(start.item(), limit.item(), delta.item()))
    _require_small(count)
    return np.asarray(np.arange(count) * delta.item() + start.item(), start.dtype)


def _cumulative_sum(numbers: _Numbers, data: Array, axis: Array) -> Array:
    is_exclusive, is_reversed = numbers
    along = axis.item()
    if is_reversed:
        sums = np.flip(np.flip(data, along).cumsum(along, data.dtype), along)
    else:
        sums = data.cumsum(along, data.dtype)
    return np.asarray(sums - data) if is_exclusive else sums


def _reduce_sum(numbers: _Numbers, data: Array, axes: Array | None = None) -> Array:
    (keeps_axes,) = numbers
    if axes is not None and not axes.size:
        raise ValueError("releases of ONNX Runtime differ on empty axes")
    along = None if axes is None else tuple(axes.tolist())
    sums = np.asarray(data.sum(along, np.int64, keepdims=bool(keeps_axes)))
    _require_32_bits(data, sums)
    return sums.astype(data.dtype)


_OPERATIONS: dict[str, _Operation] = {
    "Abs": _elementwise(np.abs),
    "Add": _elementwise(np.add),
    "And": _elementwise(np.logical_and),
    "Cast": _cast,
    "Ceil": _elementwise(np.ceil),
    "Concat": _concat,
    "CumSum": _cumulative_sum,
    "Div": _elementwise(_divide),
    "Equal": _elementwise(np.equal),
    "Expand": _expand,
    "Flatten": _flatten,
    "Floor": _elementwise(np.floor),
    "Gather": _gather,
    "Greater": _elementwise(np.greater),
    "GreaterOrEqual": _elementwise(np.greater_equal),
    "Less": _elementwise(np.less),
    "LessOrEqual": _elementwise(np.less_equal),
    "Max": _elementwise(_maximum),
    "Min": _elementwise(_minimum),
    "Mod": _elementwise(_modulo),
    "Mul": _elementwise(np.multiply),
    "Neg": _elementwise(np.negative),
    "Not": _elementwise(np.logical_not),
    "Or": _elementwise(np.logical_or),
    "Range": _range,
    "ReduceSum": _reduce_sum,
    "Reshape": _reshape,
    "Round": _elementwise(np.rint),
    "Shape": lambda numbers, data: np.array(data.shape[numbers[0] : numbers[1]], np.int64),
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Stack": lambda numbers, *scalars: np.array(scalars, np.int64),
    "Sub": _elementwise(np.subtract),
    "Tile": _tile,
    "Transpose": lambda numbers, data: data.transpose(numbers or None),
    "Unsqueeze": lambda numbers, data, axes: np.expand_dims(data, axes.ravel().tolist()),
    "Where": _elementwise(np.where),
}
