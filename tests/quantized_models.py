"""Builds models whose operands are drawn arrays, which the text format would have to name one by one."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
from hypothesis import strategies as st
from lowering_checks import unoptimized
from onnx import helper

import trt_ep
from trt_ep.emulator import Emulator

IS_OLD = tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 24)

seeds = st.integers(0, 2**16)


def integers(rng, dtype, *shape):
    """From the whole range of the type."""
    limits = ml_dtypes.iinfo(dtype)
    return rng.integers(limits.min, limits.max + 1, shape).astype(dtype)


def weights(rng, dtype, *shape):
    """Of 7 bits, with which no kernel of ONNX Runtime's saturates."""
    return integers(rng, dtype, *shape) // dtype(2)


def grid(rng, dtype, *shape, symmetric=False, scale=0.02):
    """A scale and a zero point."""
    limits = ml_dtypes.iinfo(dtype)
    middle = np.full(shape, (limits.min + limits.max + 1) // 2).astype(dtype)
    return (scale * rng.uniform(0.5, 2, shape)).astype(np.float32), middle if symmetric else integers(
        rng, dtype, *shape
    )


def assert_within(steps, graph, opset=21, **keywords):
    """One engine, whose integers are at most that many steps from ONNX Runtime's. So are floats, in millionths."""
    model, device = graph.model(opset), Emulator()
    with trt_ep.InferenceSession(model, device=device, cache=False, **keywords) as session:
        results, stats, explanation = session.run(None, graph.feed), session.stats(), session.explain()
    assert (stats.engine_runs, stats.fallback_runs, device.violations) == (1, 0, []), str(explanation)
    for info, got, want in zip(model.graph.output, results, unoptimized(model).run(None, graph.feed), strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape), info.name
        step = 1e-6 * np.abs(want).max(initial=0) if want.dtype.kind == "f" else 1
        np.testing.assert_allclose(got.astype(float), want, rtol=0, atol=steps * step, err_msg=info.name)
    return explanation


class Graph:
    """Values are names. An array given in place of one becomes a constant, and None an input that is left out."""

    def __init__(self):
        self.proto = onnx.GraphProto(name="test")
        self.feed = {}

    def input(self, array, free=0):
        """The first `free` axes are dynamic."""
        name, array = f"x{len(self.feed)}", np.asarray(array)
        self.feed[name] = array
        self.proto.input.append(_declared(name, array.dtype, [None] * free + list(array.shape[free:])))
        return name

    def constant(self, array):
        name = f"c{len(self.proto.initializer)}"
        self.proto.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
        return name

    def add(self, op, *operands, outputs=1, **attributes):
        domain, _, op_type = op.rpartition(".")
        names = ["" if each is None else each if isinstance(each, str) else self.constant(each) for each in operands]
        while not names[-1]:
            names.pop()
        results = [f"{op_type}{len(self.proto.node)}_{at}" for at in range(outputs)]
        self.proto.node.append(helper.make_node(op_type, names, results, results[0], domain=domain, **attributes))
        return results[0] if outputs == 1 else results

    def output(self, name, dtype):
        self.proto.output.append(_declared(name, dtype, None))

    def model(self, opset=21):
        opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(self.proto, ir_version=10, opset_imports=opsets)


def _declared(name, dtype, shape):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def plan_size(model, feed, folder, **keywords):
    """In bytes, of the model's one engine."""
    with trt_ep.InferenceSession(model, device=Emulator(), cache_dir=folder, strict=True, **keywords) as session:
        session.run(None, feed)
        assert session.stats().fallback_runs == 0
    (plan,) = folder.rglob("*.engine")
    return plan.stat().st_size
