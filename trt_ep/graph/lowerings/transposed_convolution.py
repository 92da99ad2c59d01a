"""TensorRT-RTX builds a ConvTranspose with strides or with dilations, but not with both.

Along an axis, input `i` and tap `k` add to output `i * stride + k * dilation`. The taps that land on one remainder of
the stride, which is called a phase, make a ConvTranspose with no stride. Interleaving the phases gives the result with
just the original's products. Zeros between the taps would multiply those by the dilation on each axis.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from trt_ep.graph.lowerings.heads import fixed_size, size_of
from trt_ep.graph.nodes import attribute, operands
from trt_ep.graph.rewrite import Results, Rules, Unsupported, Writer

rules = Rules()


class _Axis(NamedTuple):
    """One spatial axis."""

    position: int
    taps: int
    stride: int
    dilation: int

    @property
    def reach(self) -> int:
        """How far beyond the first tap the last one lands."""
        return (self.taps - 1) * self.dilation

    @property
    def period(self) -> int:
        """The distance between the taps of one phase."""
        return self.stride // math.gcd(self.stride, self.dilation)

    @property
    def phase_dilation(self) -> int:
        return self.dilation * self.period // self.stride


@rules.on("ConvTranspose")
def _strided_and_dilated(op: Writer, node: ir.Node) -> Results:
    x, weight, bias = operands(node, 3)
    strides = attribute(node, "strides", [1])
    dilations = attribute(node, "dilations", [1])
    if x is None or weight is None or weight.shape is None or max(strides) == 1 or max(dilations) == 1:
        return None
    rank = len(weight.shape)
    axes = []
    for position, stride, dilation in zip(range(2, rank), strides, dilations, strict=True):
        taps = fixed_size(weight, position)
        if not taps:
            return None
        axes.append(_Axis(position, taps, stride, dilation))

    settings = {"group": attribute(node, "group", 1), "dilations": [axis.phase_dilation for axis in axes]}
    whole = _interleaved(op, x, weight, axes, settings)
    starts, ends = zip(*(_margins(node, x, axis) for axis in axes), strict=True)
    result = op.Pad(whole, [0, 0, *starts, 0, 0, *ends])
    return result if bias is None else op.Add(result, op.Unsqueeze(bias, list(range(1, rank - 1))))


def _interleaved(
    op: Writer, x: ir.Value, weight: ir.Value, axes: Sequence[_Axis], settings: Mapping[str, object]
) -> ir.Value:
    """Returns the result with no padding taken off, and with `(size + reach // stride) * stride` entries on an axis."""
    if not axes:
        return op.ConvTranspose(x, weight, **settings)
    axis, *later_axes = axes
    rank = len(weight.shape or ())
    phases = {}
    for first in range(min(axis.period, axis.taps)):
        taps = op.Slice(weight, [first], [axis.taps], [axis.position], [axis.period])
        phase = _interleaved(op, x, taps, later_axes, settings)
        shift, remainder = divmod(first * axis.dilation, axis.stride)
        phase_reach = (axis.taps - 1 - first) // axis.period * axis.phase_dilation
        pads = [0] * 2 * rank
        pads[axis.position] = shift
        pads[rank + axis.position] = axis.reach // axis.stride - shift - phase_reach
        phases[remainder] = op.Unsqueeze(op.Pad(phase, pads) if any(pads) else phase, [axis.position + 1])

    zeros = op.Expand(op.constant(0, x.dtype), op.Shape(phases[0]))
    stacked = op.Concat(*(phases.get(each, zeros) for each in range(axis.stride)), axis=axis.position + 1)
    before = op.Shape(stacked, end=axis.position)
    length = op.Mul(size_of(op, stacked, axis.position), axis.stride)
    after = [op.Shape(stacked, start=axis.position + 2)] if later_axes else []
    return op.Reshape(stacked, op.Concat(before, length, *after, axis=0), allowzero=1)


def _margins(node: ir.Node, x: ir.Value, axis: _Axis) -> tuple[int, int]:
    """Returns how many entries the interleaved result lacks at each end of an axis. A surplus is negative."""
    count = len(attribute(node, "strides"))
    index = axis.position - 2
    # With no padding, the result has `size * stride + excess` entries.
    excess = axis.reach + 1 - axis.stride + attribute(node, "output_padding", [0] * count)[index]
    auto_pad = attribute(node, "auto_pad", "NOTSET")
    if "output_shape" in node.attributes:
        size = fixed_size(x, axis.position)
        if size is None:
            raise Unsupported("with strides, dilations and output_shape, TensorRT needs an input of fixed size")
        total = size * axis.stride + excess - attribute(node, "output_shape")[-count:][index]
    elif auto_pad.startswith("SAME"):
        if any(attribute(node, "output_padding", ())):
            raise Unsupported("ONNX and ONNX Runtime disagree on its size with both auto_pad and output_padding")
        total = max(excess, 0)
    else:
        pads = attribute(node, "pads", [0] * 2 * count)
        return -pads[index], excess - axis.reach // axis.stride * axis.stride - pads[count + index]
    start = max(total, 0) // 2 if auto_pad == "SAME_UPPER" else (max(total, 0) + 1) // 2
    return -start, excess - axis.reach // axis.stride * axis.stride - (total - start)
