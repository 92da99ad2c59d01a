"""What an emulated engine computes, and the shapes of its results."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from trt_ep.emulator.machine import Machine
from trt_ep.errors import DeviceError, TrtEpError
from trt_ep.gpu.device import PlanInfo
from trt_ep.host import forks
from trt_ep.spec import dtypes
from trt_ep.spec.dtypes import Array
from trt_ep.spec.partitioning import Port
from trt_ep.spec.profiles import Shape, Shapes

if TYPE_CHECKING:
    import onnx_ir as ir

    from trt_ep.emulator.arithmetic import Arithmetic

_MAX_SHAPES = 1024
_CONTROL_FLOW = {"If", "Loop", "Scan"}
_SIZED_BY_DATA = {"NonZero", "NonMaxSuppression", "Unique", "Compress"}
# For each of these operators, the values of the operands from this position on decide the result's shape.
_FIRST_SHAPE_OPERAND = {
    **dict.fromkeys(("ConstantOfShape", "Range", "HannWindow", "HammingWindow", "BlackmanWindow"), 0),
    **dict.fromkeys(("Reshape", "Expand", "Slice", "Tile", "Pad", "Resize", "Upsample", "TopK", "Split"), 1),
    **dict.fromkeys(("OneHot", "Squeeze", "Unsqueeze", "STFT", "DFT", "AffineGrid"), 1),
}


class _LoadedGraph(NamedTuple):
    arithmetic: Arithmetic
    data_dependent: bool
    control_flow: bool


class Computation:
    """Computes an engine's graph, after checking that it is the graph, with the weights, that the builder got."""

    def __init__(self, plan_info: PlanInfo, machine: Machine) -> None:
        self._machine = machine
        self._plan_info = plan_info
        self._lock = threading.RLock()
        self._loaded: _LoadedGraph | None = None
        self._shapes: dict[Shapes, Mapping[str, Shape] | str] = {}

    @property
    def capturable(self) -> bool:
        """Whether a CUDA graph can hold the engine: it has no control flow, and the data decides no shape."""
        return not (self._load().data_dependent or self._load().control_flow)

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """Returns the outputs for these inputs, both by the network's names."""
        network = self._plan_info.network
        results = self._load().arithmetic.run([feeds[port.name] for port in network.inputs])
        return {port.name: result for port, result in zip(network.outputs, results, strict=True)}

    def output_shapes(self, sizes: Shapes) -> Mapping[str, Shape] | str:
        """Returns each output's shape, with -1 where the data decides, or else why the sizes do not fit together."""
        known = self._shapes.get(sizes)
        if known is None:
            if len(self._shapes) >= _MAX_SHAPES:
                self._shapes.clear()
            known = self._find_shapes(sizes)
            self._shapes[sizes] = known
        return known

    def _find_shapes(self, sizes: Shapes) -> Mapping[str, Shape] | str:
        network = self._plan_info.network
        declared = {port.name: port.shape for port in network.outputs}
        fixed = not any(port.is_shape_tensor or -1 in port.shape for port in (*network.inputs, *network.outputs))
        if fixed or not self.capturable:  # On sample data a loop might never end.
            return declared
        problem = ""
        for filler in (1, 0):  # Ones are safe to divide by, and zeros are safe as indices.
            feeds = {port.name: _sample(port, size, filler) for port, size in zip(network.inputs, sizes, strict=True)}
            try:
                return {name: result.shape for name, result in self.run(feeds).items()}
            except TrtEpError as error:
                problem = str(error)
        return problem

    def _load(self) -> _LoadedGraph:
        return self._loaded or self._load_once()

    @forks.blocked()
    def _load_once(self) -> _LoadedGraph:
        from trt_ep.emulator.arithmetic import Arithmetic
        from trt_ep.graph.io.serialize import from_subgraph

        with self._lock:
            if self._loaded is None:
                subgraph = self._plan_info.subgraph()
                record = self._plan_info.record
                if record and subgraph.digests() != record.digests:
                    part = "weights" if subgraph.digests()[0] == record.digests[0] else "graph"
                    message = f"TensorRT built this plan from other {part} than the model's"
                    self._machine.violations.append(message)
                    raise DeviceError(message)
                model = from_subgraph(subgraph)
                pairs = zip(model.graph.inputs, self._plan_info.network.inputs, strict=True)
                data = {value for value, port in pairs if not port.is_shape_tensor}
                control_flow = any(node.op_type in _CONTROL_FLOW for node in model.graph)
                data_dependent = _is_data_dependent(model.graph, data)
                self._loaded = _LoadedGraph(Arithmetic(model, self._machine.tamper), data_dependent, control_flow)
            return self._loaded


def _sample(port: Port, size: Shape, filler: int) -> Array:
    """Returns an input of this shape that holds only `filler`, or a shape tensor that holds these values."""
    dtype = dtypes.BY_TENSORRT[port.dtype].dtype
    if port.is_shape_tensor:
        return np.reshape(size, port.shape).astype(dtype)
    return np.full(size, filler, dtype)


def _is_data_dependent(graph: ir.Graph, data: set[ir.Value]) -> bool:
    """Whether the contents of the `data` inputs decide any shape. The values that depend on them are added to it."""
    for node in graph:
        first = _FIRST_SHAPE_OPERAND.get(node.op_type, 1 if node.op_type.startswith("Reduce") else len(node.inputs))
        last = 2 if node.op_type in ("OneHot", "Pad") else None
        if node.op_type in _SIZED_BY_DATA or not data.isdisjoint(node.inputs[first:last]):
            return True
        if node.op_type.startswith("Random") or not (node.op_type in ("Shape", "Size") or data.isdisjoint(node.inputs)):
            data.update(node.outputs)
    return False
