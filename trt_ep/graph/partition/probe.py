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
_SHAPE_TENSOR_TYPES = (*dtypes.INDEX_TYPES, "tensor(bool)")


class Observed(NamedTuple):
    """What one run showed, by tensor name."""

    shapes: Mapping[str, Shape]
    values: Mapping[str, Shape]  # The elements of each tensor that TensorRT might take for a shape tensor.

    def at(self, inputs: tuple[str, ...], network: Network) -> Shapes:
        """Returns the sizes with which these inputs reach an engine."""
        sizes = []
        for name, port in zip(inputs, network.inputs, strict=True):
            if port.is_shape_tensor:
                sizes.append(port.values_in(np.array(self.values.get(name, ()))))
            else:
                sizes.append(self.shapes[name])
        return tuple(sizes)


def probe(model: ir.Model, feeds: Mapping[str, object], session_options: SessionOptions) -> Observed:
    """Runs the model once, and returns the shapes that it saw. It changes the model, so give it a copy.

    Raises ONNX Runtime's error if the feeds do not suit the model.
    """
    graph = model.graph
    values = (*graph.inputs, *(value for node in graph for value in node.outputs))
    tensors = {value.name: value for value in values if value.name and dtypes.tensorrt_name(spec_of(value).type)}
    integers = {name: value for name, value in tensors.items() if spec_of(value).type in _SHAPE_TENSOR_TYPES}
    graph.outputs.clear()
    graph.outputs.extend(integers.values())
    for name, value in tensors.items():  # Asking for shapes, not tensors, lets ONNX Runtime free each tensor as usual.
        shape = ir.Value(name=f"{name}/probed shape")
        graph.outputs.append(shape)
        graph.append(ir.node("Shape", [value], outputs=[shape], name=f"{name}/probe"))

    results = one_off(for_onnxruntime(model), session_options).run(None, feeds)
    arrays = dict(zip(integers, results[: len(integers)], strict=True))
    shapes = dict(zip(tensors, results[len(integers) :], strict=True))
    short_arrays = {name: array for name, array in arrays.items() if array.size <= _LONGEST_SHAPE_TENSOR}
    return Observed(
        {name: tuple(shape.tolist()) for name, shape in shapes.items()},
        {name: tuple(map(int, array.ravel())) for name, array in short_arrays.items()},
    )
