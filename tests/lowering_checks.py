"""Holds a lowering to ONNX Runtime's own kernel, through TensorRT's real parser and builder."""

import os

import numpy as np
import onnxruntime
import pytest
from hypothesis import settings
from support import make_model, reference

import trt_ep
from trt_ep.emulator import Emulator

_THOROUGHNESS = int(os.environ.get("TRT_EP_TEST_EXAMPLES", "1"))


def examples(count):
    """Settings for a property test. TRT_EP_TEST_EXAMPLES multiplies the count."""
    return settings(max_examples=count * _THOROUGHNESS)


def unoptimized(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    return reference(model, options)


def assert_near(results, expected, tolerance):
    """Floats may differ by this share of their largest value. Integers and shapes may not."""
    for got, want in zip(results, expected, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        largest = np.abs(want[np.isfinite(want)]).max(initial=0) if want.dtype.kind == "f" else 0
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * float(largest))


def assert_one_engine(model, *feeds, tolerance=1e-4, **keywords):
    """The model is one engine with ONNX Runtime's answers. Returns its explanation."""
    device, expected = Emulator(), unoptimized(model)
    with trt_ep.InferenceSession(model, device=device, cache=False, verify=False, **keywords) as session:
        for feed in feeds:
            assert_near(session.run(None, feed), expected.run(None, feed), tolerance)
        explanation, stats = session.explain(), session.stats()
    assert (stats.engine_runs, stats.fallback_runs) == (len(feeds), 0), str(explanation)
    assert device.violations == []
    return explanation


def assert_left_on_fallback(model, feed, reason, tolerance=1e-4):
    """The answer is still right, and `explain()` gives this reason."""
    with trt_ep.InferenceSession(model, device=Emulator(), cache=False, min_engine_nodes=1, verify=False) as session:
        assert_near(session.run(None, feed), unoptimized(model).run(None, feed), tolerance)
        assert any(reason in (part.reason or "") for part in session.explain().partitions), str(session.explain())


def side_by_side(inputs, lines, opset=17, domains="", **constants):
    """One model of several lines of nodes, which spares builds. `@` is the number of a line, whose result is y@."""
    body = " ".join(line.replace("@", str(count)) for count, line in enumerate(lines))
    outputs = ", ".join(f"y{count}" for count in range(len(lines)))
    return make_model(f"({inputs}) => ({outputs}) {{ {body} }}", opset, domains, **constants)


def widest(**shapes):
    """A profile for inputs of these shapes, in which each axis that is None ranges from 0 to a million."""
    spans = (0, 8, 1 << 20)
    return [{name: tuple(tuple(size or free for size in shape) for free in spans) for name, shape in shapes.items()}]


def is_older(package, *release):
    return tuple(map(int, package.__version__.split(".")[:2])) < release


def assert_refused_alike(model, good, bad, message):
    """One engine answers the good feed. ONNX Runtime rejects each bad one, and the session does with this message."""
    expected = unoptimized(model)
    with trt_ep.InferenceSession(model, device=Emulator(), cache=False, verify=False) as session:
        assert_near(session.run(None, good), expected.run(None, good), 1e-4)
        for change in bad:
            with pytest.raises(Exception, match="ONNXRuntimeError"):
                expected.run(None, good | change)
            with pytest.raises(trt_ep.errors.InvalidArgument, match=message):
                session.run(None, good | change)
        assert session.stats().fallback_runs == 0
