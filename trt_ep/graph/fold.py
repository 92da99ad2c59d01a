"""Computes ahead of time whatever depends only on constants."""

from __future__ import annotations

import logging
import math

import numpy as np
import onnx

from trt_ep.errors import TrtEpError
from trt_ep.graph.extract import boundary, extract
from trt_ep.graph.model import Constant, Graph, Node, bodies
from trt_ep.host.ort_model import one_off
from trt_ep.spec import dtypes

log = logging.getLogger("trt_ep")

_LARGEST_RESULT = 1 << 20
_LARGEST_OPERAND_BYTES = 1 << 26
_RANDOM = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial"}
# TensorRT reads precision from quantization nodes, so they stay even on weights.
_KEPT = _RANDOM | {"Dropout", "QuantizeLinear", "DequantizeLinear"}
_EXPANDING = {"ConstantOfShape", "Expand", "Tile", "Range"}
_PLAIN_TYPES = frozenset(dtypes.BY_ONNX) - {onnx.TensorProto.BFLOAT16}


def lift_constants(graph: Graph) -> None:
    for node in graph.nodes:
        if node.op == "Constant" and len(node.proto.attribute) == 1:
            value = onnx.helper.get_attribute_value(node.proto.attribute[0])
            if not isinstance(value, onnx.TensorProto):
                kind = node.proto.attribute[0].name
                dtype = np.float32 if "float" in kind else np.int64 if "int" in kind else object
                value = onnx.numpy_helper.from_array(np.array(value, dtype))
            graph.constants[node.outputs[0]] = Constant.of(value)
    graph.prune()


def fold_constants(graph: Graph) -> None:
    """Goes in rounds: whether an expansion is small enough is known only once its operands are."""
    while nodes := _foldable(graph):
        _, outputs = boundary(graph, nodes)
        try:
            results = one_off(extract(graph, nodes, [], outputs).for_onnxruntime()).run(outputs, {})
        except TrtEpError as error:
            log.debug("Constants were left unfolded: %s", error)
            return
        graph.constants.update(zip(outputs, map(Constant.from_array, results), strict=True))
        graph.prune()


def _foldable(graph: Graph) -> list[int]:
    known = {
        name
        for name, constant in graph.constants.items()
        if constant.header.data_type in _PLAIN_TYPES and len(constant.data or b"") <= _LARGEST_OPERAND_BYTES
    }
    chosen = []
    for index, node in enumerate(graph.nodes):
        if known.issuperset(node.inputs) and _is_plain(node) and _stays_small(graph, node):
            known.update(node.outputs)
            chosen.append(index)
    return chosen


def _is_plain(node: Node) -> bool:
    """Whether the node always gives the same results, and they are tensors that NumPy holds."""
    if node.op in _KEPT or "." in node.op or "Sequence" in node.op or "Optional" in node.op or any(bodies(node.proto)):
        return False
    return all(
        (a.t.data_type if a.HasField("t") else a.i) in _PLAIN_TYPES
        for a in node.proto.attribute
        if a.HasField("t") or a.name in ("to", "dtype", "output_datatype")
    )


def _stays_small(graph: Graph, node: Node) -> bool:
    if node.op not in _EXPANDING:
        return True
    operands = [value for name in node.proto.input if (value := graph.constant(name)) is not None]
    if len(operands) != len(node.proto.input):
        return False
    if node.op == "Range":
        start, limit, step = (float(operand.item()) for operand in operands)
        return step != 0 and (limit - start) / step <= _LARGEST_RESULT
    repeated = operands[0].size if node.op != "ConstantOfShape" else 1
    return bool(repeated * math.prod(operands[-1].ravel().tolist()) <= _LARGEST_RESULT)
