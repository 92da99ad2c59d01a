"""TensorRT's pooling has no dilation, and no norms but L1 and L2. Such windows become strided slices, axis by axis."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from trt_ep.graph.lowerings.signed_zeros import with_positive_zeros
from trt_ep.graph.nodes import attribute, is_used
from trt_ep.graph.rewrite import Results, Rules, Unsupported, Writer

_TO_THE_END = 2**31 - 1

rules = Rules()


class _Window(NamedTuple):
    """A kernel along one axis."""

    width: int
    stride: int
    dilation: int
    before: int
    after: int
    ceil_mode: bool

    @property
    def reach(self) -> int:
        return (self.width - 1) * self.dilation

    @property
    def overhang(self) -> int:
        """The further padding that rounds the count of windows up, and lets none start in the padding."""
        return min(self.stride - 1, self.reach - self.after) if self.ceil_mode else 0

    def taps(self, op: Writer, padded: ir.Value, axis: int) -> list[ir.Value]:
        """Returns, for each place in the kernel, the elements that all the windows have there."""
        starts = range(0, self.reach + 1, self.dilation)
        return [op.Slice(padded, [at], [at - self.reach or _TO_THE_END], [axis], [self.stride]) for at in starts]


@rules.on("MaxPool", "AveragePool", "LpPool")
def _pool(op: Writer, node: ir.Node) -> Results:
    (x,) = node.inputs
    kind = node.op_type
    power = attribute(node, "p", 2)
    if x is None or not x.dtype or (set(attribute(node, "dilations", ())) <= {1} and power in (1, 2)):
        return None
    if any(map(is_used, node.outputs[1:])):
        return None
    windows = _windows(node)
    if kind == "MaxPool":
        return _over_windows(op, "Max", x, windows, -math.inf if x.dtype.is_floating_point() else int(x.dtype.min))
    wide = op.cast(x, ir.DataType.FLOAT) if x.dtype.bitwidth < 32 else x
    if kind == "LpPool":
        total = _over_windows(op, "Sum", op.Pow(op.Abs(wide), float(power)), windows, 0)
        return op.cast(op.Pow(total, 1 / power), x.dtype)
    mean = with_positive_zeros(op, _over_windows(op, "Sum", wide, windows, 0))  # The kernel's sums start from 0.0.
    counts_padding = attribute(node, "count_include_pad", 0)
    for axis, window in enumerate(windows, -len(windows)):
        mean = op.Div(mean, _counts(op, wide, axis, window, counts_padding))
    return op.cast(mean, x.dtype)


def _windows(node: ir.Node) -> list[_Window]:
    kernel = attribute(node, "kernel_shape")
    auto_pad = attribute(node, "auto_pad", "NOTSET")
    if auto_pad.startswith("SAME"):
        raise Unsupported("ONNX Runtime and ONNX differ on the padding of such a window; export it with explicit pads")
    rank = len(kernel)
    ceil_mode = bool(attribute(node, "ceil_mode"))
    strides, dilations = (attribute(node, name, [1] * rank) for name in ("strides", "dilations"))
    pads = attribute(node, "pads", [0] * 2 * rank) if auto_pad == "NOTSET" else [0] * 2 * rank
    return [_Window(kernel[i], strides[i], dilations[i], pads[i], pads[rank + i], ceil_mode) for i in range(rank)]


def _over_windows(op: Writer, combine: str, x: ir.Value, windows: list[_Window], filler: float) -> ir.Value:
    pads = [0, 0, *(each.before for each in windows), 0, 0, *(each.after + each.overhang for each in windows)]
    x = op.Pad(x, pads, filler) if any(pads) else x
    for axis, window in enumerate(windows, 2):
        x = op.node(combine, window.taps(op, x, axis), {}).outputs[0]
    return x


def _counts(op: Writer, x: ir.Value, axis: int, window: _Window, counts_padding: bool) -> ir.Value:
    """Returns how many elements each window has along an axis, which is counted from the end."""
    if not window.overhang and (counts_padding or not (window.before or window.after)):
        return op.constant(window.width, x.dtype)
    length = op.Gather(op.Shape(x), [axis])
    ones = op.Pad(op.Expand(op.constant(1, x.dtype), length), [window.before, window.after], counts_padding)
    counts = op.Max(op.Sum(*window.taps(op, op.Pad(ones, [0, window.overhang]), 0)), 1)
    return op.Unsqueeze(counts, np.arange(1, -axis)) if axis < -1 else counts
