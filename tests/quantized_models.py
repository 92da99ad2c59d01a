"""Builds models whose operands are drawn arrays, which the text format would have to name one by one."""

import logging
import platform
import re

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
EXACT = 0 if platform.machine() in ("x86_64", "AMD64") else 1  # Other kernels round in another order.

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


def assert_same_bits(model, feed):
    """One engine with ONNX Runtime's answers, down to their infinities and the signs of their zeros."""
    with trt_ep.InferenceSession(model, device=Emulator(), cache=False, strict=True) as session:
        results = session.run(None, feed)
    for info, got, want in zip(model.graph.output, results, unoptimized(model).run(None, feed), strict=True):
        np.testing.assert_array_equal(got, want, info.name, strict=True)
        np.testing.assert_array_equal(np.signbit(got), np.signbit(want), info.name)


class Graph:
    """Values are names. An array given in place of one becomes a constant, and None an input that is left out."""

    def __init__(self):
        self.proto = onnx.GraphProto(name="test")
        self.feed = {}
        self.free_inputs = set()

    def input(self, array, free=0, free_name=None):
        """The first `free` axes are dynamic, and have this name."""
        name, array = f"x{len(self.feed)}", np.asarray(array)
        self.feed[name] = array
        if free:
            self.free_inputs.add(name)
        self.proto.input.append(_declared(name, array.dtype, [free_name] * free + list(array.shape[free:])))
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


def add_drawn_products(graph, random, rng, dtype):
    """A MatMul or Gemm on dequantized weights for each layout of their scales, with all else drawn."""
    for layout in ("scalar", "vector", "vector", "blocks", "blocks"):
        for kind in (random.choice([np.int8, np.uint8]), random.choice([np.uint8, ml_dtypes.int4, ml_dtypes.uint4])):
            shape = random.choice([(64, 48), (33, 7), (160, 130), (16, 1)])
            axis = random.choice([0, 1, -1, -2])
            sizes = {"scalar": [], "vector": [shape[axis]], "blocks": list(shape)}[layout]
            settings = {"axis": axis}
            if layout == "blocks":
                settings["block_size"] = random.choice([16, 32])
                sizes[axis] = -(-shape[axis] // settings["block_size"])
            scale, zero = grid(rng, kind, *sizes, symmetric=random.random() < 0.3)
            scale = np.asarray(random.choice([scale, scale, -scale, np.ones_like(scale)]), dtype)
            matrix = graph.add("DequantizeLinear", integers(rng, kind, *shape), scale, zero, **settings)
            if random.random() < 0.3:
                matrix = graph.add("Transpose", matrix)
                shape = shape[::-1]
            graph.output(_drawn_product(graph, random, rng, matrix, shape, dtype), dtype)


def _drawn_product(graph, random, rng, matrix, shape, dtype):
    if random.random() < 0.5:
        rows, free = random.choice([((2, 3), 1), ((1,), 0), ((), 0)])
        return graph.add("MatMul", graph.input(rng.standard_normal((*rows, shape[0])).astype(dtype), free), matrix)
    settings = {name: random.randint(0, 1) for name in ("transA", "transB")}
    settings |= {name: random.choice([1.0, 0.5]) for name in ("alpha", "beta")}
    depth, columns = shape[::-1] if settings["transB"] else shape
    x = rng.standard_normal((3, depth)).astype(dtype)
    left = graph.input(x.T.copy() if settings["transA"] else x)
    return graph.add(
        "Gemm", left, matrix, random.choice([None, rng.standard_normal(columns).astype(dtype)]), **settings
    )


def _declared(name, dtype, shape):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def plan_size(model, feed, folder, **keywords):
    """In bytes, of the model's one engine."""
    with trt_ep.InferenceSession(model, device=Emulator(), cache_dir=folder, strict=True, **keywords) as session:
        session.run(None, feed)
        assert session.stats().fallback_runs == 0
    (plan,) = folder.rglob("*.engine")
    return plan.stat().st_size


def for_target(target):
    """Providers that build for one kind of GPU, and log what the builder says."""
    options = {"nv_target_sm": target, "trt_detailed_build_log": True}
    return [("TensorrtExecutionProvider", options), "CPUExecutionProvider"]


def scratch_and_plan_size(model, folder, caplog, **keywords):
    """In bytes, of the model's one engine for sm89. Its axis `rows` ranges up to 16."""
    settings = {"providers": for_target("sm89"), "profiles": [{"rows": (1, 1, 16)}]}
    with caplog.at_level(logging.INFO, "trt_ep"):
        trt_ep.InferenceSession(model, device=Emulator(), cache_dir=folder, strict=True, **settings, **keywords).close()
    (scratch,) = re.findall(r"Total Activation Memory: (\d+)", caplog.text)
    (plan,) = folder.rglob("*.engine")
    return int(scratch), plan.stat().st_size
