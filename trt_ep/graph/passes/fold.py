"""Computes ahead of time whatever depends only on constants, where the result is known to be small."""

from __future__ import annotations

import logging

import onnx_ir as ir

from trt_ep.fallback.ort_model import one_off
from trt_ep.graph.extract import copy_of
from trt_ep.graph.io.serialize import for_onnxruntime, is_weight
from trt_ep.graph.nodes import add_constant, all_nodes, bodies, is_used, op_of, prune
from trt_ep.graph.shapes.infer import infer_node
from trt_ep.graph.types import element_count
from trt_ep.spec import dtypes

log = logging.getLogger("trt_ep")

_MAX_RESULT_ELEMENTS = 1 << 20  # A result with more elements is folded only if an operand is as large.
_MAX_REMEMBERED_ELEMENTS = 1024
_MAX_OPERAND_BYTES = 1 << 26
_MAX_ADDED_BYTES = 1 << 28
RANDOM = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial"}
# TensorRT reads precision from quantization nodes, so they stay even on weights.
_KEPT = RANDOM | {"Dropout", "QuantizeLinear", "DequantizeLinear"}
# The data decides the size of these results, but none has more elements than its input has coordinates.
_SELECTING = {"NonZero", "Unique", "Compress"}
_PLAIN_TYPES = frozenset(
    dtypes.BY_NAME[name].onnx for name in dtypes.BY_NAME.keys() - dtypes.NOT_IN_NUMPY - {dtypes.STRING}
)


def fold_constants(model: ir.Model, outputs_too: bool = False) -> None:
    """Replaces with constants the nodes that read only constants. A node that fails to fold stays, and others go on.

    An engine's or a body's outputs must come from nodes, so they stay. `outputs_too` folds those of the main graph.
    """
    folder = Folder(model)
    added_bytes = 0
    for node in all_nodes(model.graph):
        may_fold_outputs = outputs_too and node.graph is model.graph
        gives_output = any(value.is_graph_output() for value in node.outputs)
        if (gives_output and not may_fold_outputs) or added_bytes >= _MAX_ADDED_BYTES:
            continue
        results = folder.evaluate(node)
        if results:
            added_bytes += _replace_with_constants(model, node, results)
    prune(model.graph)


def _replace_with_constants(model: ir.Model, node: ir.Node, results: list[ir.TensorProtocol]) -> int:
    """Removes the node, and frees the operands that only it read. Returns by how many bytes the constants grew."""
    growth = 0
    for old, tensor in zip((value for value in node.outputs if value.name), results, strict=True):
        new = add_constant(model, tensor)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        new.name = old.name
        growth += tensor.nbytes
    operands = {value for value in node.inputs if value is not None}
    assert node.graph is not None
    node.graph.remove(node, safe=True)
    for value in operands:
        if value.const_value is not None and not is_used(value):
            growth -= value.const_value.nbytes
            del model.graph.initializers[value.name or ""]
            value.const_value = None
    return growth


class Folder:
    """Evaluates nodes on ONNX Runtime. Exporters repeat the same few, so results are remembered."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._results: dict[tuple[object, ...], list[ir.TensorProtocol] | None] = {}

    def evaluate(self, node: ir.Node) -> list[ir.TensorProtocol] | None:
        """Returns the results of the node's named outputs, or None if it is not to be folded."""
        if node.domain or op_of(node) in _KEPT or not node.inputs or any(bodies(node)):
            return None
        given = [value for value in node.inputs if value is not None]
        if not all(map(_is_foldable_operand, given)):
            return None
        if any(map(is_weight, given)):
            return self._compute(node)
        key = _key(node)
        if key in self._results:
            return self._results[key]
        results = self._compute(node)
        if not results or all(tensor.size <= _MAX_REMEMBERED_ELEMENTS for tensor in results):
            self._results[key] = results
        return results

    def _compute(self, node: ir.Node) -> list[ir.TensorProtocol] | None:
        outputs = [value for value in node.outputs if value.name]
        try:
            infer_node(node)
            if not all(value.dtype in _PLAIN_TYPES and _stays_small(node, value) for value in outputs):
                return None
            alone = copy_of(self._model, [node], [], outputs)
            alone.graph.opset_imports.update({"": node.version or 0})
            return [ir.Tensor(result) for result in one_off(for_onnxruntime(alone), threads=1).run(None, {})]
        except Exception as error:  # The node stays, and whoever runs it reports what is wrong with it.
            log.debug("%s was left unfolded: %s", node.name, error)
            return None


def _is_foldable_operand(value: ir.Value) -> bool:
    tensor = value.const_value
    return tensor is not None and tensor.dtype in _PLAIN_TYPES and tensor.nbytes <= _MAX_OPERAND_BYTES


def _key(node: ir.Node) -> tuple[object, ...]:
    """Returns a key that is equal for two nodes that give the same results."""
    tensors = [value and value.const_value for value in node.inputs]
    contents = [tensor and (tensor.dtype, tensor.shape.numpy(), tensor.tobytes()) for tensor in tensors]
    attributes = [ir.serde.serialize_attribute(each).SerializeToString() for each in node.attributes.values()]
    named_outputs = [bool(value.name) for value in node.outputs]
    return (node.op_type, node.version, *contents, *attributes, *named_outputs)


def _stays_small(node: ir.Node, result: ir.Value) -> bool:
    operands = [value.const_value for value in node.inputs if value is not None and value.const_value is not None]
    if node.op_type in _SELECTING:
        return operands[0].size * len(operands[0].shape) <= _MAX_RESULT_ELEMENTS
    count = element_count(result)
    if count is None or not isinstance(result.type, ir.TensorType):
        return False
    return count <= max(_MAX_RESULT_ELEMENTS, *(tensor.size for tensor in operands))
