"""The elementwise operators of `ai.onnx.ml`, with which scikit-learn's pipelines begin."""

from __future__ import annotations

import math

import onnx_ir as ir

from trt_ep.graph.lowerings.heads import fixed_size, size_of
from trt_ep.graph.nodes import attribute
from trt_ep.graph.rewrite import Results, Rules, Writer

_IMPUTER_ATTRIBUTES = {ir.DataType.FLOAT: ("float", 0.0), ir.DataType.INT64: ("int64", 0)}

rules = Rules()


@rules.on("ai.onnx.ml.Scaler")
def _scaler(op: Writer, node: ir.Node) -> Results:
    (x,) = node.inputs
    offset = attribute(node, "offset")
    scale = attribute(node, "scale")
    if x is None or not x.shape or not scale or len(offset or ()) != len(scale):
        return None
    if len(scale) > 1 and len(x.shape) > 2:
        return None  # ONNX Runtime then counts features by axis 1, and yet steps through them along the last.
    return op.Mul(op.Sub(op.cast(x, ir.DataType.FLOAT), offset), scale)


@rules.on("ai.onnx.ml.Binarizer")
def _binarizer(op: Writer, node: ir.Node) -> Results:
    (x,) = node.inputs
    if x is None or x.dtype != ir.DataType.FLOAT:
        return None
    return op.Cast(op.Greater(x, attribute(node, "threshold", 0.0)), to=x.dtype)


@rules.on("ai.onnx.ml.Imputer")
def _imputer(op: Writer, node: ir.Node) -> Results:
    (x,) = node.inputs
    if x is None or not x.shape or x.dtype not in _IMPUTER_ATTRIBUTES:
        return None
    kind, zero = _IMPUTER_ATTRIBUTES[x.dtype]
    values = attribute(node, f"imputed_value_{kind}s")
    if not values:
        return None
    replaced = attribute(node, f"replaced_value_{kind}", zero)
    is_missing = op.IsNaN(x) if math.isnan(replaced) else op.Equal(x, replaced)
    return op.Where(is_missing, _for_each_element(op, op.constant(values, x.dtype), len(values), x), x)


def _for_each_element(op: Writer, values: ir.Value, count: int, x: ir.Value) -> ir.Value:
    """Lays an Imputer's values out as ONNX Runtime reads them.

    It counts features by axis 1, and yet steps through them element by element. With another number of values than
    of features, it uses only the first.
    """
    rank = len(x.shape or ())
    feature_axis = min(rank - 1, 1)
    if count == 1 or (rank <= 2 and fixed_size(x, feature_axis) == count):
        return values
    are_all_used = op.Cast(op.Equal(size_of(op, x, feature_axis), count), to=ir.DataType.INT64)
    positions = op.Mul(op.Mod(op.Range(0, op.Size(x), 1), count), are_all_used)
    return op.Reshape(op.Gather(values, positions), op.Shape(x), allowzero=1)
