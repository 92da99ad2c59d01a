"""Estimates the host memory that ONNX Runtime needs to run a partition's nodes once."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import onnx
import onnx_ir as ir

from trt_ep.graph.io.serialize import to_proto
from trt_ep.spec.dtypes import Array

_WEIGHT_COPIES = 3  # They are serialized, parsed, and packed for the kernels.
_LIVE_TENSORS = 4  # An operator's inputs and output, and a residual, are held at once.
_ELEMENT_BYTES = 4  # The CPU computes narrower types in 32 bits.


class Footprint(NamedTuple):
    """In bytes."""

    weights: int
    total: int


def footprint(model: ir.Model, inputs: Mapping[str, Array]) -> Footprint:
    """Returns the estimate for these inputs. Tensors whose shapes ONNX cannot infer are left out of it."""
    constants = [value.const_value for value in model.graph.initializers.values() if value.const_value is not None]
    weights = sum(tensor.nbytes for tensor in constants)
    widened = sum(tensor.nbytes for tensor in constants if tensor.dtype == ir.DataType.FLOAT16)
    # The caller's tensors are copied to the host, and both the engine and the reference give outputs of their own.
    boundary = 3 * sum(array.nbytes for array in inputs.values())
    activations = _LIVE_TENSORS * _ELEMENT_BYTES * _largest_tensor(model, inputs)
    return Footprint(weights, _WEIGHT_COPIES * weights + widened + boundary + activations)


def _largest_tensor(model: ir.Model, inputs: Mapping[str, Array]) -> int:
    """Returns its number of elements. Attention's scores count, though no tensor of the graph may show them."""
    proto, _ = to_proto(model)
    for value in proto.graph.input:
        dims = value.type.tensor_type.shape.dim
        del dims[:]
        for size in inputs[value.name].shape:
            dims.add(dim_value=size)
    with suppress(onnx.shape_inference.InferenceError):
        proto = onnx.shape_inference.infer_shapes(proto, data_prop=True)

    graph = proto.graph
    shapes = {
        value.name: [dim.dim_value or 1 for dim in value.type.tensor_type.shape.dim]
        for value in (*graph.input, *graph.value_info, *graph.output)
    }
    sizes = [math.prod(shape) for shape in shapes.values()]
    for node in graph.node:
        if node.op_type.endswith("Attention"):
            sizes.append(_scores(node, shapes.get(node.input[0]), inputs))
    return max(sizes, default=0)


def _scores(attention: onnx.NodeProto, query: list[int] | None, inputs: Mapping[str, Array]) -> int:
    if query and len(query) == 4:
        return math.prod(query[:3]) * query[2]
    heads = max((each.i for each in attention.attribute if each.name.endswith("num_heads")), default=1)
    # Inference stops at ONNX Runtime's own operators, and the tokens then tell the batch and the length.
    tokens = query or next((list(array.shape) for array in inputs.values() if array.ndim == 2), [])
    return heads * tokens[0] * tokens[1] ** 2 if len(tokens) >= 2 else 0
