"""Computes ahead of time whatever depends only on constants, where the result is known to be small."""

from __future__ import annotations

import logging
import math

import onnx_ir as ir

from trt_ep.fallback.ort_model import one_off
from trt_ep.graph.extract import copy_of
from trt_ep.graph.io.serialize import for_onnxruntime, is_weight
from trt_ep.graph.nodes import add_constant, bodies, is_used, op_of, prune
from trt_ep.graph.shapes.infer import infer_node
from trt_ep.graph.types import static_sizes
from trt_ep.spec import dtypes

log = logging.getLogger("trt_ep")

_LARGEST_EXPANSION = 1 << 20  # Elements. A larger result is folded only if an operand is as large.
_LARGEST_OPERAND_BYTES = 1 << 26
_MAX_ADDED_BYTES = 1 << 28
RANDOM = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial"}
# TensorRT reads precision from quantization nodes, so they stay even on weights.
_KEPT = RANDOM | {"Dropout", "QuantizeLinear", "DequantizeLinear"}
# The data sizes these results, but none has more elements than its input has coordinates.
_SELECTING = {"NonZero", "Unique", "Compress"}
_PLAIN_TYPES = frozenset(
    dtypes.BY_NAME[name].onnx for name in dtypes.BY_NAME.keys() - dtypes.NOT_IN_NUMPY - {dtypes.STRING}
)


def fold_constants(model: ir.Model, outputs_too: bool = False) -> None:
    """Folds node by node, so that one which fails spares the rest. An engine's or a body's outputs stay computed."""
    folder, added = Folder(model), 0
    for node in list(model.graph.all_nodes()):
        needs_node = any(map(ir.Value.is_graph_output, node.outputs)) and not (
            outputs_too and node.graph is model.graph
        )
        if not needs_node and added < _MAX_ADDED_BYTES and (results := folder.evaluate(node)):
            for old, tensor in zip((value for value in node.outputs if value.name), results, strict=True):
                new = add_constant(model, tensor)
                old.replace_all_uses_with(new, replace_graph_outputs=True)
                new.name = old.name
                added += tensor.nbytes
            operands = {value for value in node.inputs if value is not None}
            assert node.graph is not None
            node.graph.remove(node, safe=True)
            for value in (value for value in operands if not is_used(value) and value.const_value):
                added -= value.const_value.nbytes  # type: ignore[union-attr]
                model.graph.initializers.pop(value.name or "").const_value = None
    prune(model.graph)


class Folder:
    """Evaluates nodes on ONNX Runtime. Exporters repeat the same few, so results are remembered."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._results: dict[object, list[ir.TensorProtocol] | None] = {}

    def evaluate(self, node: ir.Node) -> list[ir.TensorProtocol] | None:
        """The results of the node's named outputs, or None if it is not to be folded."""
        if node.domain or op_of(node) in _KEPT or not node.inputs or any(bodies(node)):
            return None
        tensors = [value.const_value for value in node.inputs if value is not None]
        if not all(t is not None and t.dtype in _PLAIN_TYPES and t.nbytes <= _LARGEST_OPERAND_BYTES for t in tensors):
            return None
        if any(value and is_weight(value) for value in node.inputs):
            return self._compute(node)
        contents = [
            v and v.const_value and (v.dtype, v.const_value.shape.numpy(), v.const_value.tobytes()) for v in node.inputs
        ]
        attributes = [ir.serde.serialize_attribute(each).SerializeToString() for each in node.attributes.values()]
        key = (node.op_type, node.version, *contents, *attributes, *(bool(value.name) for value in node.outputs))
        results = self._results[key] if key in self._results else self._compute(node)
        if not results or all(tensor.size <= 1024 for tensor in results):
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


def _stays_small(node: ir.Node, result: ir.Value) -> bool:
    operands = [value.const_value for value in node.inputs if value is not None and value.const_value is not None]
    if node.op_type in _SELECTING:
        return operands[0].size * len(operands[0].shape) <= _LARGEST_EXPANSION
    sizes = static_sizes(result)
    if sizes is None or None in sizes or not isinstance(result.type, ir.TensorType):
        return False
    return math.prod(size or 0 for size in sizes) <= max(_LARGEST_EXPANSION, *(tensor.size for tensor in operands))
