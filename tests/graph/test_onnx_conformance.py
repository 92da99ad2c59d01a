"""ONNX's node tests: whatever ONNX Runtime gets right, trt_ep gets right, and mostly on TensorRT."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from trt_ep import backend
from trt_ep.emulator import Emulator

pytestmark = [pytest.mark.conformance, pytest.mark.timeout(3600)]

# ONNX allows this test one step of float16. ONNX Runtime stays within it only by computing float16 nodes in float32.
# With the softmax's result rounded to float16, as the model declares it, two elements are two steps away.
WIDER_RTOL = {"test_attention_4d_causal_fp16_expanded": 2e-3}


def as_value(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def check(case, run):
    rtol = WIDER_RTOL.get(case.name, case.rtol)
    for inputs, expected in case.data_sets:
        feeds = {arg.name: as_value(value) for arg, value in zip(case.model.graph.input, inputs, strict=False)}
        Runner.assert_similar_outputs(list(map(as_value, expected)), run(feeds), rtol, case.atol)


def passes_on_onnxruntime(case):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(case.model.SerializeToString(), options, ["CPUExecutionProvider"])
        check(case, lambda feeds: session.run(None, feeds))
    except Exception:
        return False
    return True


def outcome(case):
    """True or False for whether it ran wholly on TensorRT, or what went wrong."""
    device = Emulator()
    try:
        prepared = backend.prepare(case.model, device, cache=False, min_engine_nodes=1)
        with prepared.session as session:
            check(case, lambda feeds: list(prepared.run(feeds)))
            whole = session.explain().node_share == 1 and session.stats().fallback_runs == 0
        assert (device.violations, device.allocated_bytes) == ([], 0)
    except Exception as error:
        return f"{case.name}: {type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return whole


def test_node_tests(capsys):
    with warnings.catch_warnings(action="ignore"):
        cases = [case for case in load_model_tests(kind="node") if passes_on_onnxruntime(case)]
    with ThreadPoolExecutor(2) as pool:
        outcomes = list(pool.map(outcome, cases))
    failures = [result for result in outcomes if isinstance(result, str)]
    with capsys.disabled():
        print(f"\nONNX Runtime passes {len(cases)}, trt_ep {len(cases) - len(failures)}, {outcomes.count(True)} whole")
    assert not failures, "\n".join(failures)
    assert len(cases) >= 1600
    assert outcomes.count(True) >= 1166  # The README states this figure.
