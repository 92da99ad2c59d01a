"""What an emulated engine computes: its partition, on ONNX Runtime."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from trt_ep.errors import TrtEpError, from_onnxruntime
from trt_ep.gpu.device import EngineOrigin
from trt_ep.host.ort_model import OrtModel
from trt_ep.spec import dtypes
from trt_ep.spec.dtypes import Array
from trt_ep.spec.profiles import Shape, Shapes

_MOST_SHAPES = 1024
_CONTROL_FLOW = {"If", "Loop", "Scan"}
_SIZED_BY_DATA = {"NonZero", "NonMaxSuppression", "Unique", "Compress"}
# For each operator, the first operand whose values, like those of all after it, decide the result's shape.
_FIRST_SHAPE_OPERAND = {
    **dict.fromkeys(("ConstantOfShape", "Range", "HannWindow", "HammingWindow", "BlackmanWindow"), 0),
    **dict.fromkeys(("Reshape", "Expand", "Slice", "Tile", "Pad", "Resize", "Upsample", "TopK", "Split"), 1),
    **dict.fromkeys(("OneHot", "Squeeze", "Unsqueeze", "STFT", "DFT", "AffineGrid"), 1),
}


class _Loaded(NamedTuple):
    run: Callable[[Mapping[str, Array]], list[Any]]
    data_dependent: bool
    control_flow: bool


class Computation:
    def __init__(self, origin: EngineOrigin) -> None:
        self._origin = origin
        self._lock = threading.Lock()
        self._loaded: _Loaded | None = None
        self._shapes: dict[Shapes, Mapping[str, Shape] | str] = {}

    @property
    def capturable(self) -> bool:
        return not (self._load().data_dependent or self._load().control_flow)

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        ports = self._origin.network.outputs
        return {port.name: np.asarray(result) for port, result in zip(ports, self._load().run(feeds), strict=True)}

    def output_shapes(self, sizes: Shapes) -> Mapping[str, Shape] | str:
        """With -1 where the data decides. Or why the sizes do not fit together."""
        known = self._shapes.get(sizes)
        if known is None:
            if len(self._shapes) >= _MOST_SHAPES:
                self._shapes.clear()
            known = self._shapes[sizes] = self._find_shapes(sizes)
        return known

    def _find_shapes(self, sizes: Shapes) -> Mapping[str, Shape] | str:
        network = self._origin.network
        declared = {port.name: port.shape for port in network.outputs}
        fixed = not any(port.is_shape_tensor or -1 in port.shape for port in (*network.inputs, *network.outputs))
        if fixed or not self.capturable:  # On made-up data a loop might never end.
            return declared
        problem = ""
        for filler in (1, 0):
            feeds = {
                port.name: np.reshape(size, port.shape).astype(dtypes.BY_TENSORRT[port.dtype].dtype)
                if port.is_shape_tensor
                else np.full(size, filler, dtypes.BY_TENSORRT[port.dtype].dtype)
                for port, size in zip(network.inputs, sizes, strict=True)
            }
            try:
                return {name: result.shape for name, result in self.run(feeds).items()}
            except TrtEpError as error:
                problem = str(error)
        return problem

    def _load(self) -> _Loaded:
        import onnx

        from trt_ep.graph.model import walk

        with self._lock:
            if self._loaded is None:
                subgraph = self._origin.subgraph()
                model = onnx.load_model_from_string(subgraph.model)
                try:
                    run: Any = partial(OrtModel(subgraph, None).run, None)
                except TrtEpError:  # Its CPU provider lacks kernels that TensorRT has, such as most for bfloat16.
                    run = partial(_run_reference, model)
                shape_inputs = {port.name for port in self._origin.network.inputs if port.is_shape_tensor}
                control_flow = any(n.op_type in _CONTROL_FLOW for outer in model.graph.node for n in walk(outer))
                self._loaded = _Loaded(run, _is_data_dependent(model.graph, shape_inputs), control_flow)
            return self._loaded


def _run_reference(model: Any, feeds: Mapping[str, Array]) -> list[Any]:
    from onnx.reference import ReferenceEvaluator

    try:
        return list(ReferenceEvaluator(model).run(None, dict(feeds)))
    except Exception as error:
        raise from_onnxruntime(error) from None


def _is_data_dependent(graph: Any, shape_inputs: set[str]) -> bool:
    data = {value.name for value in graph.input} - shape_inputs
    for node in graph.node:
        first = _FIRST_SHAPE_OPERAND.get(node.op_type, 1 if node.op_type.startswith("Reduce") else len(node.input))
        last = 2 if node.op_type in ("OneHot", "Pad") else None
        if node.op_type in _SIZED_BY_DATA or not data.isdisjoint(node.input[first:last]):
            return True
        if node.op_type.startswith("Random") or (
            node.op_type not in ("Shape", "Size") and not data.isdisjoint(node.input)
        ):
            data.update(node.output)
    return False
