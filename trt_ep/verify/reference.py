"""The user's own nodes on ONNX Runtime, as the standard that `verify` holds an engine to."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from trt_ep.errors import TrtEpError
from trt_ep.fallback.ort_model import one_off
from trt_ep.graph.context import NodeContext
from trt_ep.graph.extract import copy_of
from trt_ep.graph.io.serialize import for_onnxruntime
from trt_ep.graph.nodes import add_constant, all_values, operands, reads, walk
from trt_ep.graph.passes.fold import RANDOM
from trt_ep.graph.passes.widen import widen
from trt_ep.spec.dtypes import Array
from trt_ep.spec.options import SessionOptions

Feeds = Mapping[str, Array]

_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_QUANTIZED = ("Quantiz", "quantiz", "QLinear", "QGemm", "Integer", "NBits")
_JUMPS = {"ArgMax", "ArgMin", "TopK", "NonMaxSuppression", "Hardmax", "Round", "Floor", "Ceil", "Sign"}
_SMALL = 4  # A float tensor with no more elements may hold sizes or limits, which rounding leaves alone.
_PAIRS = 3
_LARGEST_IN_FP16 = float(np.finfo(np.float16).max)
_LEAST_MASK = 1e9
_DROPS_ZERO_POINTS = "ONNX Runtime's CPU kernel ignores packed zero points beside g_idx"


class Reference:
    """A partition's own nodes on ONNX Runtime. No session is kept, since one holds the weights again."""

    def __init__(self, model: ir.Model, session_options: SessionOptions, run_options: object = None) -> None:
        """`run_options` are ONNX Runtime's, by which another thread can terminate a run."""
        self._model = model
        self._session_options = session_options
        self._run_options = run_options
        nodes = list(model.graph.all_nodes())
        ops = {node.op_type for node in nodes}
        self.is_quantized = any(map(_is_quantized, ops))
        self.has_jumps = self.is_quantized or not ops.isdisjoint(_JUMPS)
        """Whether the least change of a value can move an output by a whole step."""
        types = {value.dtype for value in all_values(model.graph)}
        types.update(node.attributes["to"].value for node in nodes if "to" in node.attributes)
        self.narrowest = next((dtype.name.lower() for dtype in reversed(_FLOATS) if dtype in types), "float")
        """The name of the least precise float type in the model."""
        self.flaw = _DROPS_ZERO_POINTS if any(map(_has_groups_and_packed_zeros, nodes)) else None
        """Why ONNX Runtime's answer is known to be wrong, if it is."""

    def run(self, feeds: Feeds) -> list[Array]:
        """Returns all outputs, in order. Raises NoKernel if ONNX Runtime cannot run a node."""
        return self._run(self._copy(), feeds)

    def random_outputs(self) -> set[int]:
        """The positions of the outputs that depend on random numbers."""
        drawn: set[ir.Value] = set()
        for outer in self._model.graph:
            draws = any(n.op_type in RANDOM or (n.op_type == "Dropout" and operands(n, 3)[2]) for n in walk(outer))
            if draws or not drawn.isdisjoint(reads(outer)):
                drawn.update(outer.outputs)
        return {position for position, value in enumerate(self._model.graph.outputs) if value in drawn}

    def disturbed(self, feeds: Feeds, share: float) -> Iterator[list[Array]]:
        """Outputs with weights and inputs each off by about that share, which shows what rounding alone can do.

        Each disturbance is followed by its opposite, so that one of the two tips a near tie.
        """
        for seed, signed_share in itertools.product(range(_PAIRS), (share, -share)):
            random = np.random.default_rng(seed)
            model = self._copy()
            for value in model.graph.initializers.values():
                tensor = value.const_value
                is_scale = any(_is_quantized(node.op_type) for node in value.consumers())
                if tensor and tensor.dtype in _FLOATS and (tensor.size > _SMALL or is_scale):
                    value.const_value = ir.Tensor(_disturb(tensor.numpy(), signed_share, random), tensor.dtype)
            disturbed_feeds = dict(feeds)
            for name, array in feeds.items():
                if "float" in array.dtype.name and array.size > _SMALL:
                    disturbed_feeds[name] = _disturb(array, signed_share, random)
            try:
                outputs = self._run(model, disturbed_feeds)
            except TrtEpError:  # A disturbed size can make a shape invalid, which shows nothing about rounding.
                if getattr(self._run_options, "terminate", False):
                    raise
            else:
                yield outputs

    def magnitudes(self, feeds: Feeds) -> dict[str, float]:
        """Returns the largest absolute value in each float32 or float16 tensor of the main graph, by name.

        The float16 nodes are computed in float32, so that one overflow does not spoil all that follows it.
        """
        model = self._copy()
        graph = model.graph
        values = (*graph.inputs, *(value for node in graph for value in node.outputs))
        tensors = {value.name: value for value in values if value.name and value.dtype in _FLOATS[:2]}
        for node in graph:
            NodeContext(node).wants_fp32 = True
        widen(model)
        tensors = {name: value for name, value in tensors.items() if value.graph is graph}

        flat = add_constant(model, ir.Tensor(np.array([-1])))
        graph.outputs.clear()
        for name, value in tensors.items():  # Reducing inside the graph lets ONNX Runtime free each tensor as usual.
            for op, extra in (("Abs", []), ("Reshape", [flat]), ("ReduceMax", [])):
                result = ir.Value(name=f"{name}/{op} for verify")
                graph.append(ir.node(op, [value, *extra], outputs=[result], name=result.name))
                value = result
            graph.outputs.append(value)
        results = self._run(model, feeds) if tensors else []
        return {name: float(result.max(initial=0)) for name, result in zip(tensors, results, strict=True)}

    def overflows_in_fp16(self, feeds: Feeds) -> bool:
        """Whether some tensor is too large for fp16, and yet not as large as the masks that models use on purpose."""
        return any(_LARGEST_IN_FP16 < size < _LEAST_MASK for size in self.magnitudes(feeds).values())

    def _run(self, model: ir.Model, feeds: Feeds) -> list[Array]:
        return one_off(for_onnxruntime(model), self._session_options).run(None, feeds, self._run_options)

    def _copy(self) -> ir.Model:
        graph = self._model.graph
        return copy_of(self._model, list(graph), graph.inputs, graph.outputs)


def _is_quantized(op_type: str) -> bool:
    return any(mark in op_type for mark in _QUANTIZED)


def _has_groups_and_packed_zeros(node: ir.Node) -> bool:
    zeros, groups = operands(node, 5)[3:]
    return (
        node.op_type == "MatMulNBits" and groups is not None and zeros is not None and zeros.dtype == ir.DataType.UINT8
    )


def _disturb(array: Array, share: float, random: np.random.Generator) -> Array:
    factors = 1 + share * random.standard_normal(array.shape, np.float32)
    with np.errstate(over="ignore"):  # A mask at the type's limit becomes infinite, which hides the same entries.
        return np.asarray(array * factors).astype(array.dtype)
