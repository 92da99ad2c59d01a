"""The user's own nodes on ONNX Runtime, as the standard that `verify` holds an engine to."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np
import onnx_ir as ir

from trt_ep.errors import TrtEpError
from trt_ep.fallback.ort_model import one_off
from trt_ep.graph.extract import copy_of
from trt_ep.graph.io.serialize import for_onnxruntime
from trt_ep.graph.nodes import add_constant, all_values, operands, reads, walk
from trt_ep.graph.passes.fold import RANDOM
from trt_ep.spec.dtypes import Array
from trt_ep.spec.options import SessionOptions

Feeds = Mapping[str, Array]

_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_QUANTIZED = ("Quantiz", "quantiz", "QLinear", "QGemm", "Integer", "NBits")
_JUMPS = {"ArgMax", "ArgMin", "TopK", "NonMaxSuppression", "Hardmax", "Round", "Floor", "Ceil", "Sign"}
_SMALL = 4  # A float tensor with no more elements may hold sizes or limits, which rounding leaves alone.
_PAIRS = 3


class Reference:
    """A partition's own nodes on ONNX Runtime. Raises that library's error if it has no kernel for one."""

    def __init__(self, model: ir.Model, session_options: SessionOptions) -> None:
        self._model = model
        self._session_options = session_options
        self._session = one_off(for_onnxruntime(model), session_options)
        ops = {node.op_type for node in model.graph.all_nodes()}
        self.is_quantized = any(mark in op for op in ops for mark in _QUANTIZED)
        self.has_jumps = self.is_quantized or not ops.isdisjoint(_JUMPS)
        casts = (node.attributes["to"].value for node in model.graph.all_nodes() if "to" in node.attributes)
        types = {*casts, *(value.dtype for value in all_values(model.graph))}
        self.narrowest = next((dtype.name.lower() for dtype in _FLOATS[::-1] if dtype in types), "float")

    def run(self, feeds: Feeds) -> list[Array]:
        """All outputs, in order."""
        return self._session.run(None, feeds)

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
        for seed, sign in ((seed, sign) for seed in range(_PAIRS) for sign in (share, -share)):
            random, model = np.random.default_rng(seed), self._copy()

            def shake(array: Array, random: np.random.Generator = random, sign: float = sign) -> Array:
                return np.asarray(array * (1 + sign * random.standard_normal(array.shape, np.float32))).astype(
                    array.dtype
                )

            for value in model.graph.initializers.values():
                is_scale = any(mark in node.op_type for node in value.consumers() for mark in _QUANTIZED)
                if (tensor := value.const_value) and tensor.dtype in _FLOATS and (tensor.size > _SMALL or is_scale):
                    value.const_value = ir.Tensor(shake(tensor.numpy()), tensor.dtype)
            shaken = {name: shake(x) if "float" in x.dtype.name and x.size > _SMALL else x for name, x in feeds.items()}
            with suppress(TrtEpError):
                yield one_off(for_onnxruntime(model), self._session_options).run(None, shaken)

    def magnitudes(self, feeds: Feeds) -> dict[str, float]:
        """The largest absolute value in each float32 tensor of the main graph, by name."""
        model = self._copy()
        computed = (value for node in model.graph for value in node.outputs)
        tensors = [
            value for value in (*model.graph.inputs, *computed) if value.name and value.dtype == ir.DataType.FLOAT
        ]
        flat = add_constant(model, ir.Tensor(np.array([-1])))
        model.graph.outputs.clear()
        for tensor in tensors:  # Reducing inside the graph lets ONNX Runtime free each tensor as usual.
            value = tensor
            for op, extra in (("Abs", []), ("Reshape", [flat]), ("ReduceMax", [])):
                result = ir.Value(name=f"{tensor.name}/{op} for verify")
                model.graph.append(ir.node(op, [value, *extra], outputs=[result], name=result.name))
                value = result
            model.graph.outputs.append(value)
        results = one_off(for_onnxruntime(model), self._session_options).run(None, feeds) if tensors else []
        return {
            tensor.name or "": float(result.max(initial=0)) for tensor, result in zip(tensors, results, strict=True)
        }

    def _copy(self) -> ir.Model:
        graph = self._model.graph
        return copy_of(self._model, list(graph), graph.inputs, graph.outputs)
