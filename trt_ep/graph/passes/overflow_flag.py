"""Gives a graph that computes in fp16 one more output, by which it reports an overflow.

The flag is the sum of the tensors in which float arithmetic ends: the float outputs, and what operators such as ArgMax
decide on. An infinity or a NaN on the way reaches one of those. TensorRT writes them to memory in any case, so reading
them breaks no fusion.
"""

from __future__ import annotations

import onnx_ir as ir

from trt_ep.graph import efficient_nms
from trt_ep.graph.context import ModelContext, NodeContext
from trt_ep.graph.nodes import all_nodes, op_of, reads, walk

_PRODUCTS = {"Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum", "LSTM", "GRU", "RNN", "Attention"}
_CAN_OVERFLOW = {*_PRODUCTS, "Add", "Sub", "Mul", "Div", "Sum", "Pow", "Exp", "CumSum", "ReduceSum", "ReduceProd"}
# These operators turn an infinity or a NaN into an answer that looks ordinary.
_DECIDING = {
    *("ArgMax", "ArgMin", "TopK", "Hardmax", "NonMaxSuppression", efficient_nms.OPERATOR, "Sign"),
    *("Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
}
_PASSING = {"Cast", "Identity", "Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Expand", "Tile", "Concat"}
_SELECTING = {"Gather", "GatherElements", "GatherND", "Slice", "Split", "Shape", "Where"}


def add_overflow_flag(model: ir.Model) -> None:
    """Appends the flag to the outputs, and says so in the model's context, unless nothing can overflow."""
    graph = model.graph
    if not any(node.outputs[0].dtype == ir.DataType.FLOAT16 for node in all_nodes(graph)):
        return
    at_risk: set[ir.Value] = set()
    learned: set[ir.Value] = set()  # These follow a product. A mask does not, and may be infinite on purpose.
    watched: dict[ir.Value, ir.Node] = {}
    for node in graph:
        operands = reads(node)
        if _decides(node):
            watched |= {value: node for value in operands if value in learned}
            continue
        in_fp16 = {op_of(each) for each in walk(node) if each.outputs[0].dtype == ir.DataType.FLOAT16}
        floats = [value for value in node.outputs if _is_float(value)]
        if in_fp16 & _CAN_OVERFLOW or not at_risk.isdisjoint(operands):
            at_risk.update(floats)
        if in_fp16 & _PRODUCTS or not learned.isdisjoint(operands):
            learned.update(floats)
    for output in graph.outputs:
        producer = output.producer()
        if producer and output in at_risk and not _is_kv_cache(output):
            watched[output] = producer

    flag = None
    for value, beside in watched.items():
        if not _is_computed_with(value):
            total = _sum_of(graph, value, beside)
            flag = _append(graph, "Add", [flag, total], beside) if flag else total
    if flag:
        flag.shape = ir.Shape([])
        graph.outputs.append(flag)
    ModelContext(model).has_overflow_flag = flag is not None


def _is_float(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()


def _decides(node: ir.Node) -> bool:
    is_cast_to_integer = op_of(node) == "Cast" and not _is_float(node.outputs[0])
    return is_cast_to_integer or node.op_type in _DECIDING


def _before_casts(value: ir.Value) -> ir.Value:
    producer = value.producer()
    while producer and op_of(producer) in ("Cast", "Identity") and producer.inputs[0]:
        value = producer.inputs[0]
        producer = value.producer()
    return value


def _is_kv_cache(output: ir.Value) -> bool:
    """Whether it is a cache, which is large and may hold anything where it is unused."""
    source = _before_casts(output)
    producer = source.producer()
    op = op_of(producer) if producer else ""
    return op == "TensorScatter" or (op == "Attention" and source.index() != 0)


def _is_computed_with(value: ir.Value) -> bool:
    """Whether more float arithmetic reads the value, and so carries an overflow on to a later tensor."""
    pending = [_before_casts(value)]
    while pending:
        for reader in pending.pop().consumers():
            if _decides(reader) or op_of(reader) in _SELECTING or NodeContext(reader).sums_for_flag:
                continue
            if op_of(reader) in _PASSING:
                pending.append(reader.outputs[0])
            elif _is_float(reader.outputs[0]):
                return True
    return False


def _sum_of(graph: ir.Graph, value: ir.Value, beside: ir.Node) -> ir.Value:
    """Returns the value's sum in float32, in which no sum of finite float16 values overflows."""
    may_be_scalar = value.shape is None or value.shape.rank() == 0
    if value.dtype != ir.DataType.FLOAT:
        value = _append(graph, "Cast", [value], beside, to=ir.DataType.FLOAT)
    if may_be_scalar:  # TensorRT reduces no scalar.
        value = _append(graph, "Flatten", [value], beside, axis=0)
    return _append(graph, "ReduceSum", [value], beside, keepdims=0)


def _append(graph: ir.Graph, op: str, inputs: list[ir.Value], beside: ir.Node, **attributes: int) -> ir.Value:
    node = ir.node(op, inputs, attributes, version=graph.opset_imports.get(""))
    NodeContext(node).origin = NodeContext(beside).origin
    NodeContext(node).sums_for_flag = True
    node.outputs[0].type = ir.TensorType(ir.DataType.FLOAT)
    graph.append(node)
    return node.outputs[0]
