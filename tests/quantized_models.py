"""Builds models whose operands are drawn arrays, which the text format would have to name one by one."""

import numpy as np
import onnx
from hypothesis import strategies as st
from onnx import helper

import trt_ep
from trt_ep.emulator import Emulator

seeds = st.integers(0, 2**16)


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
        results = [f"v{len(self.proto.node)}_{at}" for at in range(outputs)]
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
