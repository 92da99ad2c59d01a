"""Finds the shape of every tensor in a model by running it once on ONNX Runtime."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from trt_ep.fallback.ort_model import one_off
from trt_ep.graph.io.serialize import for_onnxruntime
from trt_ep.graph.types import spec_of
from trt_ep.spec import dtypes
from trt_ep.spec.options import SessionOptions
from trt_ep.spec.partitioning import Network
from trt_ep.spec.profiles import Shape, Shapes

_LONGEST_SHAPE_TENSOR = 64


class Observed(NamedTuple):
    """What one run showed, by tensor name."""

    shapes: Mapping[str, Shape]
    values: Mapping[str, Shape]  # Of the tensors that TensorRT might take for shape tensors.

    def at(self, inputs: tuple[str, ...], network: Network) -> Shapes:
        """The sizes with which these inputs reach an engine."""
        pairs = zip(inputs, network.inputs, strict=True)
        return tuple(
            port.values_in(np.array(self.values.get(name, ()))) if port.is_shape_tensor else self.shapes[name]
            for name, port in pairs
        )


def probe(model: ir.Model, feeds: Mapping[str, object], session_options: SessionOptions) -> Observed:
    """Runs the model, which it takes over, for its shapes. Raises ONNX Runtime's error if the feeds do not suit it."""
    model.graph.outputs.clear()
    values = (*model.graph.inputs, *(value for node in model.graph for value in node.outputs))
    tensors = {value.name: value for value in values if value.name and dtypes.tensorrt_name(spec_of(value).type)}
    integers = {name: v for name, v in tensors.items() if spec_of(v).type in (*dtypes.INDEX_TYPES, "tensor(bool)")}
    model.graph.outputs.extend(integers.values())
    for name, value in tensors.items():  # Asking for shapes, not tensors, lets ONNX Runtime free each tensor as usual.
        model.graph.outputs.append(ir.Value(name=f"{name}/probed shape"))
        model.graph.append(ir.node("Shape", [value], outputs=model.graph.outputs[-1:], name=f"{name}/probe"))
    results = one_off(for_onnxruntime(model), session_options).run(None, feeds)
    return Observed(
        {name: tuple(shape.tolist()) for name, shape in zip(tensors, results[len(integers) :], strict=True)},
        {
            name: tuple(map(int, value.ravel()))
            for name, value in zip(integers, results, strict=False)
            if value.size <= _LONGEST_SHAPE_TENSOR
        },
    )
