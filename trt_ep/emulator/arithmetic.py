"""Runs the builder's graph as it is written: node by node, with each result rounded to its declared type.

ONNX Runtime's CPU provider computes runs of float16 nodes in float32, which hides overflow, and lacks most kernels for
bfloat16. So both become float32 here, with a cast down and up again after each node. Its optimizer stays off.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from trt_ep.emulator.silence import make_silent
from trt_ep.errors import TrtEpError, from_onnxruntime
from trt_ep.fallback.ort_model import OrtModel, one_off
from trt_ep.graph.io.serialize import for_onnxruntime
from trt_ep.graph.lowerings.attention.kv_cache import cleared_from
from trt_ep.graph.nodes import all_values, op_of, operands
from trt_ep.graph.rewrite import Writer
from trt_ep.spec.dtypes import Array

_SINGLE = ir.DataType.FLOAT
_NARROW = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "precision", "softmax_precision", "stash_type")
_EXACT = {"Reshape", "Transpose", "Squeeze", "Unsqueeze", "Concat", "Slice", "Gather", "Expand", "Identity", "Pad"}


class Arithmetic:
    """Rewrites a typed model in place, and runs it. `tamper` lets tests imitate a GPU's rounding, or a wrong kernel."""

    def __init__(self, model: ir.Model, tamper: Callable[[ir.Model], None] | None) -> None:
        self._inputs = [value.name or "" for value in model.graph.inputs]
        self._output_types = [value.dtype for value in model.graph.outputs]
        if tamper:
            tamper(model)
        _widen(model)
        make_silent(model)
        _spell_out_attention(model)
        self._runner = _runner_for(model)

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """Returns the outputs for these inputs, both in the graph's order."""
        widened = (each.astype(np.float32) if each.dtype.name.endswith("float16") else each for each in inputs)
        try:
            results = self._runner.run(None, dict(zip(self._inputs, widened, strict=True)))
        except TrtEpError:
            raise
        except Exception as error:
            raise from_onnxruntime(error) from None
        pairs = zip(results, self._output_types, strict=True)
        return [np.asarray(result, dtype.numpy() if dtype in _NARROW else None) for result, dtype in pairs]


def _runner_for(model: ir.Model) -> OrtModel | ReferenceEvaluator:
    """Returns a session of ONNX Runtime's, or ONNX's reference evaluator if ONNX Runtime lacks a kernel.

    Older opsets are tried too. ONNX Runtime has some kernels only for those, and the newer ones only added types.
    """
    opset = model.opset_imports.get("", 0)
    for version in dict.fromkeys((opset, min(opset, 23), min(opset, 21))):
        model.opset_imports[""] = version
        with suppress(TrtEpError):
            return one_off(for_onnxruntime(model))
    model.opset_imports[""] = opset
    return ReferenceEvaluator(onnx.load_model_from_string(for_onnxruntime(model).model))


def _spell_out_attention(model: ir.Model) -> None:
    """Gives each head of an Attention its own keys, values and mask.

    ONNX 1.19's reference evaluator pairs grouped heads wrongly, and ONNX Runtime 1.23 broadcasts few masks.
    """
    for node in list(model.graph.all_nodes()):
        if op_of(node) == "Attention" and "q_num_heads" not in node.attributes and operands(node, 5)[4] is None:
            op = Writer(model, node)
            query, key, value, mask, _, _, lengths = operands(node, 7)
            assert key is not None
            assert value is not None
            if lengths is not None:  # TensorRT's kernel reads nothing after a row's length.
                key = cleared_from(op, key, op.Cast(lengths, to=ir.DataType.INT32))
                value = cleared_from(op, value, op.Cast(lengths, to=ir.DataType.INT32))
                node.resize_inputs(4)
            heads = op.Squeeze(op.Shape(query, start=1, end=2))
            kv_heads = op.Squeeze(op.Shape(key, start=1, end=2))
            groups = op.Div(op.Range(0, heads, 1), op.Div(heads, kv_heads))
            node.replace_input_with(1, op.Gather(key, groups, axis=1))
            node.replace_input_with(2, op.Gather(value, groups, axis=1))
            if mask is not None:
                node.replace_input_with(
                    3, op.Expand(mask, op.Concat(op.Shape(query, end=3), op.Shape(key, start=2, end=3), axis=0))
                )
            assert node.graph is not None
            node.graph.insert_before(node, op.nodes)


def _round_trip(value: ir.Value, dtype: ir.DataType) -> None:
    """Makes every reader of a node's float32 result see it rounded to `dtype`."""
    node = value.producer()
    assert node is not None
    assert node.graph is not None
    down = ir.node("Cast", [None], {"to": dtype}, outputs=[ir.Value(name=f"{value.name}/narrow")])
    up = ir.node("Cast", down.outputs, {"to": _SINGLE}, outputs=[ir.Value(name=f"{value.name}/rounded")])
    up.outputs[0].type = ir.TensorType(_SINGLE)
    value.replace_all_uses_with(up.outputs[0], replace_graph_outputs=True)
    down.replace_input_with(0, value)
    node.graph.insert_after(node, [down, up])


def _widen(model: ir.Model) -> None:
    """Turns each 16-bit float into float32, and rounds the result of each node that computes one."""
    for node in model.graph.all_nodes():
        for name, each in list(node.attributes.items()):
            if name in _TYPE_ATTRIBUTES and each.value in _NARROW:
                node.attributes[name] = ir.AttrInt64(name, _SINGLE)
            elif each.type == ir.AttributeType.TENSOR and each.value.dtype in _NARROW:
                node.attributes[name] = ir.AttrTensor(name, ir.Tensor(each.value.numpy().astype(np.float32)))
    for value in list(all_values(model.graph)):
        if isinstance(value.type, ir.TensorType) and value.type.dtype in _NARROW:
            dtype = value.type.dtype
            producer = value.producer()
            value.type = ir.TensorType(_SINGLE)
            if value.const_value is not None:
                value.const_value = ir.Tensor(value.const_value.numpy().astype(np.float32))
            elif producer is not None and producer.op_type not in _EXACT:
                _round_trip(value, dtype)
