"""Raises a model's opset to that of its newest node, and restates the older nodes whose meaning would change.

ONNX's version converter works on whole protobuf models of one opset, and a rewritten model mixes several.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from trt_ep.graph.nodes import all_nodes, attribute, is_used, operands
from trt_ep.graph.rewrite import OPSET, Results, Rules, Unsupported, Writer

_REDUCTIONS = ("Mean", "Max", "Min", "Prod", "L1", "L2", "LogSum", "LogSumExp", "SumSquare")
# For each operator, this has the opset in which attributes became inputs, and those attributes in the inputs' order.
_ATTRIBUTES_TO_INPUTS = {
    "Slice": (10, ("starts", "ends", "axes")),
    "TopK": (10, ("k",)),
    "Clip": (11, ("min", "max")),
    "Pad": (11, ("pads", "value")),
    "Dropout": (12, ("ratio",)),
    "Split": (13, ("split",)),
    **dict.fromkeys(("Squeeze", "Unsqueeze", "ReduceSum"), (13, ("axes",))),
    **{f"Reduce{kind}": (18, ("axes",)) for kind in _REDUCTIONS},
}
_GRID_MODES = {"bilinear": "linear", "bicubic": "cubic"}
_NO_EQUAL = "has no equal in the opset that the engine's other nodes need"

_rules = Rules()


def raise_opset(model: ir.Model, always: bool = False) -> None:
    """Brings all nodes to one opset. Unless `always`, it does nothing to a model that no rule has touched."""
    versions = {node.version or 0 for node in all_nodes(model.graph) if not node.domain}
    if always or versions - {model.opset_imports.get("", 0)}:
        _rules(model)
        model.opset_imports[""] = max(OPSET, model.opset_imports.get("", 0), *versions)
        model.ir_version = max(model.ir_version, 11)


@_rules.on("*")
def _restate(op: Writer, node: ir.Node) -> Results:
    """Rewrites a node of an older opset whose inputs, attributes or defaults have changed since."""
    kind = node.op_type
    version = node.version or OPSET
    if node.domain or version >= OPSET:
        return None
    inputs: list[object] = list(node.inputs)
    attributes = {name: each.value for name, each in node.attributes.items()}
    if kind in ("Softmax", "LogSoftmax", "Hardmax") and version < 13:
        return _over_trailing_axes(op, node)
    if kind == "Upsample" or (kind == "Resize" and version < 11):
        scales = inputs[1] if len(inputs) > 1 else np.float32(attributes["scales"])
        return _old_resize(op, node, scales)
    if kind in _ATTRIBUTES_TO_INPUTS and version < _ATTRIBUTES_TO_INPUTS[kind][0]:
        moved = [attributes.pop(name, None) for name in _ATTRIBUTES_TO_INPUTS[kind][1]]
        if kind == "TopK":
            inputs[1:] = [moved]  # Its count became a vector of one element.
        else:
            inputs[1:] = [None if each in ((), []) else each for each in moved]
    elif kind == "DFT" and version < 20:
        inputs = [*operands(node, 2), attributes.pop("axis", 1)]
    elif kind == "GridSample" and version < 20:
        mode = attributes.get("mode", "linear")
        attributes["mode"] = _GRID_MODES.get(mode, mode)
    elif kind == "RoiAlign" and version < 16:
        attributes["coordinate_transformation_mode"] = "output_half_pixel"
    elif kind == "BatchNormalization" and version < 14:
        if not attributes.pop("spatial", 1) or any(map(is_used, node.outputs[1:])):
            raise Unsupported(f"this form of it {_NO_EQUAL}")
        return op.BatchNormalization(*inputs, **attributes)
    elif kind == "Scatter":
        kind = "ScatterElements"
    elif (kind == "GroupNormalization" and version < 21) or (kind == "Scan" and version < 9):
        raise Unsupported(f"this form of it {_NO_EQUAL}")
    elif kind == "Resize" and attributes.get("coordinate_transformation_mode") == "tf_half_pixel_for_nn":
        raise Unsupported(f"tf_half_pixel_for_nn {_NO_EQUAL}")
    elif kind != "Split" or version >= 18:
        return None
    if kind == "Split" and not any(each is not None for each in inputs[1:]):
        attributes.setdefault("num_outputs", len(node.outputs))
    return op.node(kind, inputs, attributes, len(node.outputs)).outputs


def _over_trailing_axes(op: Writer, node: ir.Node) -> ir.Value:
    """Restates a softmax from before opset 13, which treated all axes from `axis` on as one."""
    (x,) = node.inputs
    axis = attribute(node, "axis", 1)
    if axis == -1 or (x is not None and x.shape is not None and axis == len(x.shape) - 1):
        return op.node(node.op_type, [x], {"axis": -1}).outputs[0]
    flat = op.node(node.op_type, [op.Flatten(x, axis=axis)], {"axis": -1}).outputs[0]
    return op.Reshape(flat, op.Shape(x), allowzero=1)


def _old_resize(op: Writer, node: ir.Node, scales: object) -> ir.Value:
    mode = attribute(node, "mode", "nearest").replace("bilinear", "linear")
    if mode == "nearest" and node.op_type == "Resize":  # ONNX Runtime rounds up where it shrinks, and down elsewhere.
        known = scales.const_value if isinstance(scales, ir.Value) else None
        if known is None or (known.numpy() < 1).any():
            raise Unsupported("a Resize of opset 10 that may shrink has no equal in later opsets")
    settings = {"mode": mode, "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return op.Resize(node.inputs[0], None, scales, **settings)
