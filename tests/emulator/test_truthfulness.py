"""The emulator holds an engine to what TensorRT was really given, and computes that as it is written."""

import dataclasses
import sys
from contextlib import suppress

import ml_dtypes
import numpy as np
import pytest
from support import ONE_ENGINE, ROOT, WIDE, assert_same, floats, make_model, reference, rows
from tampering import tampered, tf32

import trt_ep
from trt_ep.compiler.builder.worker import Worker
from trt_ep.emulator import Emulator
from trt_ep.spec.partitioning import Subgraph
from trt_ep.spec.profiles import exactly, opt_shapes
from trt_ep.store.cache.entry import decode

sys.path.append(str(ROOT / "examples"))
from detector import assert_same_detections, make_detector, make_image

MUTATIONS = {
    "other weights": lambda build, worker, subgraph, *rest: build(
        worker, Subgraph(subgraph.model, {name: bytes(len(data)) for name, data in subgraph.weights.items()}), *rest
    ),
    "other graph": lambda build, worker, subgraph, *rest: build(
        worker, Subgraph(subgraph.model.replace(b"Tanh", b"Relu"), subgraph.weights), *rest
    ),
    "other ranges": lambda build, worker, subgraph, profiles, *rest: build(
        worker, subgraph, (exactly(opt_shapes(profiles[0])),), *rest
    ),
    "not the one that TensorRT built": lambda build, *arguments: dataclasses.replace(
        outcome := build(*arguments), plan=bytes(outcome.plan[:-9]) + b"scribbled"
    ),
}


@pytest.mark.parametrize("violation", MUTATIONS)
def test_a_build_of_something_else_is_a_violation(monkeypatch, violation):
    model = make_model("(float[N,8] x) => (float[N,256] y) { p = MatMul(x, w) y = Tanh(p) }", w=floats(8, 256))
    build, device = Worker.build, Emulator()
    monkeypatch.setattr(Worker, "build", lambda *arguments: MUTATIONS[violation](build, *arguments))
    with trt_ep.InferenceSession(model, device=device) as session, suppress(trt_ep.TrtEpError):
        session.run(None, rows(2))
    assert violation in device.violations[0]


def test_four_bytes_are_no_plan(open_emulated, monkeypatch):
    build = Worker.build
    monkeypatch.setattr(Worker, "build", lambda *arguments: dataclasses.replace(build(*arguments), plan=b"vtrt"))
    with pytest.raises(trt_ep.TrtEpError, match="refuses the plan"):
        open_emulated(ONE_ENGINE).run(None, rows(2))


def test_the_plan_itself_holds_the_weights_and_the_ranges(open_emulated, tmp_path):
    """The record is the builder process's own word, so this looks at what TensorRT wrote."""
    open_emulated(WIDE, profiles=[{"N": (5501, 6607, 7703)}])
    (file,) = (tmp_path / "cache").rglob("*.engine")
    plan = bytes(decode(file.read_bytes(), file.name).payloads[0])
    assert all(weight.tobytes() in plan for weight in floats(8, 256).flat)
    assert all(np.int64(size).tobytes() in plan for size in (5501, 6607, 7703))


@pytest.mark.parametrize(
    ("name", "dtype", "expected"), [("float16", np.float16, [np.inf, 0]), ("bfloat16", ml_dtypes.bfloat16, [300, 0])]
)
def test_each_result_is_rounded_to_its_declared_type(open_emulated, name, dtype, expected):
    model = make_model(
        f"({name}[2] x) => ({name}[2] y) {{ s = Mul(x, x) a = Add(s, big) b = Sub(a, big) y = Div(b, x) }}",
        big=np.array([0, 4096], dtype),
    )
    assert open_emulated(model, verify=False).run(None, {"x": np.array([300, 1], dtype)})[0].tolist() == expected


def test_quantization_nodes_are_not_fused(open_emulated):
    """ONNX Runtime's optimizer would quantize the bias, which then rounds to zero."""
    model = make_model(
        """(float[1,1,2,2] x) => (float[1,1,2,2] y) { q = QuantizeLinear(x, one, z) a = DequantizeLinear(q, one, z)
        k = DequantizeLinear(w, one, z) c = Conv(a, k, bias)
        r = QuantizeLinear(c, fine, z) y = DequantizeLinear(r, fine, z) }""",
        w=np.ones((1, 1, 1, 1), np.int8),
        bias=np.float32([0.25]),
        one=np.float32(1),
        fine=np.float32(0.125),
        z=np.int8(0),
    )
    feed = {"x": np.ones((1, 1, 2, 2), np.float32)}
    assert_same(open_emulated(model).run(None, feed), [feed["x"] + 0.25])


def test_each_gpu_has_memory_bytes_of_its_own():
    api = Emulator(devices=2, memory_bytes=1000).cudart
    for ordinal in (0, 1):
        api.cudaSetDevice(ordinal)
        assert [api.cudaMalloc(600)[0].name for _ in range(2)] == ["cudaSuccess", "cudaErrorMemoryAllocation"]
        assert api.cudaMemGetInfo()[1:] == (400, 1000)
    assert not api.cudaHostAlloc(5000, 0)[0]


def test_the_demos_check_survives_tf32_and_still_sees_wrong_boxes(open_session):
    session, expected, swapped = open_session(make_detector(), device=tampered(tf32)), reference(make_detector()), 0
    for seed, size in enumerate([64, 96, 48, 128] * 8):
        found, right = (each.run(None, make_image(size, seed)) for each in (session, expected))
        assert_same_detections(*found, *right)
        swapped += not np.allclose(found[0], right[0], atol=1e-2)
    assert swapped
    with pytest.raises(AssertionError, match="boxes are among"):
        assert_same_detections(found[0] + 0.05, found[1], *right)
