"""Known miscompilations: nodes that TensorRT's parser would accept and turn into something else.

The parser itself says which operators it supports. This module lists only what it accepts and gets wrong.
"""

from __future__ import annotations

import onnx
import onnx_ir as ir

from trt_ep.graph.context import NodeContext
from trt_ep.graph.nodes import attribute, constant, made_by, op_of, operands
from trt_ep.graph.types import spec_of, static_sizes, type_text
from trt_ep.spec import dtypes
from trt_ep.spec.partitioning import Target

UNKNOWN_RANK = "it reads a tensor whose rank is unknown until a run shows it, and TensorRT would take that for a scalar"

_MAX_RANK = 8
_MAX_BOXES = 5000
_MATRIX_PRODUCTS = ("MatMul", "Gemm", "LSTM", "GRU", "RNN")
_NOT_ON_TURING = (ir.DataType.BFLOAT16, ir.DataType.INT4, ir.DataType.FLOAT8E4M3FN, ir.DataType.FLOAT4E2M1)
_PLUGIN_DOMAINS = ("trt.plugins", "trt")
# An engine can use these types inside, but not as its inputs or outputs.
_INNER_TYPES = {"tensor(float8e4m3fn)", "tensor(float8e8m0)", "tensor(float4e2m1)", "tensor(int4)"}


def unsupported_reason(node: ir.Node, target: Target) -> str | None:
    """Returns why TensorRT must not get a node that has been through all the passes, or None if it may."""
    reason = NodeContext(node).unsupported_reason
    for check in (_foreign, ignored_input, _loop, _pooling, _recurrent, _seeded, _suppression, _types):
        reason = reason or check(node)
    if target.is_turing:
        reason = reason or _on_turing(node)
    return reason


def why_cannot_cross(value: ir.Value, entering: bool) -> str | None:
    """Returns why a tensor cannot enter or leave an engine, or None if it can."""
    spec = spec_of(value)
    if not dtypes.tensorrt_name(spec.type):
        return f"a {spec.type or 'tensor of unknown type'} cannot enter or leave an engine"
    if entering and spec.shape is None:
        return UNKNOWN_RANK
    return None


def _types(node: ir.Node) -> str | None:
    for value in (*node.inputs, *node.outputs):
        if value is None:
            continue
        name = type_text(value)
        if name == "tensor(double)":
            return "TensorRT would compute float64 as float32; export the model in float32 if that is enough"
        if name and name not in _INNER_TYPES and not dtypes.tensorrt_name(name):
            return f"TensorRT has no type for {name}"
        if isinstance(value.type, ir.TensorType) and len(value.shape or ()) > _MAX_RANK:
            return f"TensorRT allows at most {_MAX_RANK} dimensions"
    return None


def _on_turing(node: ir.Node) -> str | None:
    """Finds what RTX 20 cards lack. The parser accepts it, so each case would otherwise cost a failed build."""
    for value in (*node.inputs, *node.outputs):
        if value is not None and value.dtype in _NOT_ON_TURING:
            return f"TensorRT-RTX has no {spec_of(value).type} on RTX 20 cards"
    is_product = op_of(node) in _MATRIX_PRODUCTS or (op_of(node) == "Einsum" and len(node.inputs) > 1)
    is_3d_convolution = op_of(node) == "Conv" and len(getattr(node.inputs[1], "shape", None) or ()) == 5
    if not (is_product or is_3d_convolution) or node.inputs[0] is None or node.inputs[0].dtype != ir.DataType.FLOAT:
        return None
    context = NodeContext(node)
    if context.wants_fp16 or context.wants_fp32 or context.computes_positions:
        return "TensorRT-RTX has no float32 matrix products on RTX 20 cards, and this one must stay in fp32"
    return 'TensorRT-RTX has no float32 matrix products on RTX 20 cards; precision="fp16" puts them on the GPU'


def _foreign(node: ir.Node) -> str | None:
    if not node.domain or (node.domain in _PLUGIN_DOMAINS and not onnx.defs.has(node.op_type)):
        return None
    return f"TensorRT ignores domains, and could take {op_of(node)} for another operator"


def ignored_input(node: ir.Node) -> str | None:
    """Returns the reason if TensorRT would ignore one of the node's inputs. Its function body is then tried first."""
    if op_of(node) == "Attention" and operands(node, 7)[6] is not None and not NodeContext(node).has_lengths:
        return "TensorRT ignores its input nonpad_kv_seqlen"
    return None


def _loop(node: ir.Node) -> str | None:
    if node.op_type != "Loop":
        return None
    trips, condition = operands(node, 2)
    keeps_going = _keeps_going(attribute(node, "body"))
    if condition is None and not keeps_going:
        return "TensorRT ignores a loop body's condition when the loop is given none"
    has_scan_outputs = len(node.outputs) > max(len(node.inputs) - 2, 0)
    if has_scan_outputs and not (trips and keeps_going and (condition is None or _is_true(condition))):
        return "the loop may exit early, and TensorRT would pad its scan outputs to the trip limit"
    return None


def _keeps_going(body: ir.Graph) -> bool:
    """Returns whether a loop's body never asks to stop."""
    value: ir.Value | None = body.outputs[0]
    while copy := made_by(value, "Identity"):
        value = copy.inputs[0]
    if literal := made_by(value, "Constant"):
        return "value" in literal.attributes and bool(attribute(literal, "value").numpy().all())
    return value is body.inputs[1] or _is_true(value)


def _is_true(value: ir.Value | None) -> bool:
    contents = constant(value)
    return contents is not None and bool(contents.all())


def _pooling(node: ir.Node) -> str | None:
    if node.op_type not in ("MaxPool", "AveragePool", "LpPool") or not attribute(node, "ceil_mode"):
        return None
    kernel = attribute(node, "kernel_shape", [])
    rank = len(kernel)
    strides = attribute(node, "strides", [1] * rank)
    dilations = attribute(node, "dilations", [1] * rank)
    pads = attribute(node, "pads", [0] * 2 * rank)
    sizes = ((node.inputs[0] and static_sizes(node.inputs[0])) or [None] * (rank + 2))[2:]
    for size, width, stride, dilation, before, after in zip(
        sizes, kernel, strides, dilations, pads[:rank], pads[rank:], strict=False
    ):
        reach = (width - 1) * dilation + 1
        if size is None or stride < 1:
            in_padding = after + stride > reach
        else:
            last_window = -((reach - size - before - after) // stride)  # This division rounds up.
            in_padding = last_window * stride >= size + before
        if in_padding:
            return "with ceil_mode the last window can start in the padding, where TensorRT adds an element"
    return None


def _recurrent(node: ir.Node) -> str | None:
    if node.op_type in ("RNN", "GRU", "LSTM") and attribute(node, "layout"):
        return "TensorRT ignores layout=1; export the layer with the sequence axis first"
    return None


def _seeded(node: ir.Node) -> str | None:
    is_idle_dropout = node.op_type == "Dropout" and operands(node, 3)[2] is None
    return "TensorRT ignores its seed" if "seed" in node.attributes and not is_idle_dropout else None


def _suppression(node: ir.Node) -> str | None:
    """TensorRT's limit is on the scores of one image, so a box counts once for each class."""
    if node.op_type != "NonMaxSuppression":
        return None
    boxes, scores = ((value and static_sizes(value)) or [None] * 3 for value in operands(node, 2))
    if len(boxes) == len(scores) == 3:
        class_count = scores[1] or 0
        box_count = scores[2] or boxes[1] or 0
        if 0 < class_count * box_count <= _MAX_BOXES:
            return None
    return f"it may get more than {_MAX_BOXES:,} boxes over all classes, and TensorRT would drop the rest"
