"""Finds the shape of every tensor by running the whole graph once on ONNX Runtime."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import onnx

from trt_ep.graph.extract import extract
from trt_ep.graph.model import Graph
from trt_ep.host.ort_model import one_off
from trt_ep.spec import dtypes
from trt_ep.spec.profiles import Shape

_LONGEST_SHAPE_TENSOR = 64


@dataclass(frozen=True)
class Observed:
    shapes: Mapping[str, Shape]
    values: Mapping[str, Shape]  # Of the tensors that TensorRT might take for shape tensors.


def probe(graph: Graph, feeds: Mapping[str, Any], session_options: Any) -> Observed:
    """Raises ONNX Runtime's error if the feeds do not suit the model."""
    tensors = [name for name in (*graph.inputs, *graph.producer) if dtypes.tensorrt_name(graph.spec(name).type)]
    integers = [name for name in tensors if graph.spec(name).type in (*dtypes.INDEX_TYPES, "tensor(bool)")]
    piece = extract(graph, range(len(graph.nodes)), graph.inputs, integers)
    # Asking for shapes, not tensors, lets ONNX Runtime free each tensor as usual.
    for name in tensors:
        piece.model.graph.node.append(onnx.helper.make_node("Shape", [name], [f"{name}/probed shape"]))
        piece.model.graph.output.add(name=f"{name}/probed shape")
    results = one_off(piece.for_onnxruntime(), session_options).run(None, feeds)
    return Observed(
        shapes={name: tuple(shape.tolist()) for name, shape in zip(tensors, results[len(integers) :], strict=True)},
        values={
            name: tuple(map(int, value.ravel()))
            for name, value in zip(integers, results, strict=False)
            if value.size <= _LONGEST_SHAPE_TENSOR
        },
    )
