"""Small models, and ways to check and steer a session."""

import os
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import psutil
from onnxruntime.capi import onnxruntime_pybind11_state as onnxruntime_errors
from systems import OWN_CONSOLE, without_wines_noise

from trt_ep.compiler.builder.worker import Worker
from trt_ep.graph.io.model_file import ModelFile
from trt_ep.graph.partition.lowered import Lowered
from trt_ep.graph.partition.prepared import Prepared
from trt_ep.spec.options import Variant
from trt_ep.spec.partitioning import Constraints, Target

ROOT = Path(__file__).parents[1]
PATIENCE = 120  # Seconds. Only a test that has already failed waits this long.


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def make_model(graph, opset=17, domains="", **constants):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}{domains}]> test {graph}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in constants.items())
    return model


ONE_ENGINE = make_model("(float[N,8] x) => (float[N,8] y) { p = MatMul(x, w) y = Tanh(p) }", w=floats(8, 8))
STATIC = make_model("(float[2,8] x) => (float[2,8] y) { p = MatMul(x, w) y = Tanh(p) }", w=floats(8, 8))
WIDE = make_model("(float[N,8] x) => (float[N,256] y) { y = MatMul(x, w) }", w=floats(8, 256))
# Det is not TensorRT's. `early` goes round it, from one engine to the next.
TWO_ENGINES = make_model(
    """(float[N,8] x) => (float[N,8] y, float[N,8] early) {
        p = MatMul(x, w)  early = Tanh(p)  q = Slice(early, start, stop, axis)  m = Reshape(q, square)
        d = Det(m)  column = Unsqueeze(d, axis)  y = Add(early, column) }""",
    w=floats(8, 8),
    start=[0],
    stop=[4],
    axis=[1],
    square=[0, 2, 2],
)
WEIGHT_BYTES = 4 << 20
HEAVY = make_model(
    "(float[N,512] x) => (float[N,512] y) { a = MatMul(x, w0) b = MatMul(a, w1) c = MatMul(b, w2) y = MatMul(c, w3) }",
    **{f"w{index}": floats(512, 512, seed=index) / 20 for index in range(4)},
)


def with_budget(budget):
    return [("NvTensorRTRTXExecutionProvider", {"nv_weight_streaming_budget": budget})]


def rows(count, seed=0):
    return {"x": floats(count, 8, seed=seed)}


def save_with_external_data(model, folder):
    folder.mkdir(exist_ok=True)
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    onnx.save(copy, folder / "model.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0)
    return folder / "model.onnx"


def reference(model, options=None):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def runs_on_onnxruntime(model):
    """Whether the installed ONNX Runtime opens the model. Its releases differ in their kernels and their checks."""
    try:
        reference(model)
    except (onnxruntime_errors.Fail, onnxruntime_errors.NotImplemented):
        return False
    return True


def assert_same(got, want, tolerance=1e-4):
    if isinstance(want, list | tuple):
        for got_item, want_item in zip(got, want, strict=True):
            assert_same(got_item, want_item, tolerance)
    elif isinstance(want, np.ndarray) and want.dtype in (np.float32, np.float16):
        assert (np.asarray(got).dtype, np.shape(got)) == (want.dtype, want.shape)
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)
    elif isinstance(want, np.ndarray):
        np.testing.assert_array_equal(got, want, strict=True)
    else:
        assert got == want


def assert_runs_right(session, model, *feeds, tolerance=1e-4):
    expected = reference(model)
    for feed in feeds:
        assert_same(session.run(None, feed), expected.run(None, feed), tolerance)


def bind(session, x, y="cuda"):
    """A binding for a model from x to y. A tuple holds the arguments for a bare pointer."""
    binding = session.io_binding()
    binding.bind_input("x", *x) if isinstance(x, tuple) else binding.bind_ortvalue_input("x", x)
    binding.bind_output("y", *y) if isinstance(y, tuple) else binding.bind_output("y", y)
    return binding


def run_bound(session, x, y="cuda"):
    binding = bind(session, x, y)
    session.run_with_iobinding(binding)
    return binding.get_outputs()[0]


def ops_on(session, backend):
    return {op for part in session.explain().partitions if part.backend == backend for op in part.op_types}


def engines(session):
    return [part for part in session.explain().partitions if part.backend == "tensorrt"]


def in_threads(count, work):
    """Calls `work(index)` on that many threads, started together."""
    barrier = threading.Barrier(count)

    def start(index):
        barrier.wait(PATIENCE)
        return work(index)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(start, range(count)))


def hammer(session, model, lengths=(1, 9, 30, 4, 60), threads=8):
    expected = reference(model)

    def work(thread):
        for turn, length in enumerate(lengths):
            feed = rows(length + thread % 4, seed=100 * thread + turn)
            assert_same(session.run(None, feed), expected.run(None, feed))

    in_threads(threads, work)


def fail_builds(monkeypatch, when, error):
    """Fails the builds that `when` picks by their serialized model and profiles. The rest are real."""
    build = Worker.build

    def failing(worker, subgraph, profiles, *arguments):
        if when(subgraph.model, profiles):
            raise error
        return build(worker, subgraph, profiles, *arguments)

    monkeypatch.setattr(Worker, "build", failing)


def fail_at(emulator, function, position):
    """Fails the call of a vendor function that has this many before it."""
    machine, enter = emulator._machine, emulator._machine.enter

    def fail_one(name, *arguments, **keywords):
        if name == function and machine.calls[name] == position:
            machine.fail_next(name, None)
        return enter(name, *arguments, **keywords)

    machine.enter = fail_one


def lower(model, half=False, constraints=None, target=None):
    """The whole model as TensorRT would get it."""
    prepared = Prepared.load(ModelFile(model), Variant(), None, analyse=True).refined
    return Lowered(
        prepared, prepared.nodes, constraints or Constraints(), half, target or Target(has_key_value_lengths=True)
    )


class Gate:
    """Holds each call of a function at its start, until opened."""

    def __init__(self, monkeypatch, owner, name):
        self.opened = threading.Event()
        self.arrivals = threading.Semaphore(0)
        original = getattr(owner, name)

        def gated(*arguments, **keywords):
            self.arrivals.release()
            while not self.opened.wait(0.01):
                if owner is Worker:
                    arguments[0].check_open()  # A real build can be stopped too.
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, gated)

    def await_arrivals(self, count=1):
        assert all(self.arrivals.acquire(timeout=PATIENCE) for _ in range(count))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.opened.set()


def python_path(*folders):
    """PYTHONPATH with these in front. What it already holds may be all that finds TensorRT."""
    return os.pathsep.join([*map(str, folders), *filter(None, [os.environ.get("PYTHONPATH")])])


def start_python(code, *arguments, **environment):
    """In a new process, which can import this module."""
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": python_path(ROOT, ROOT / "tests", ROOT / "benchmarks"), **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **OWN_CONSOLE,
    )


def finish(process, status=0):
    try:
        out, err = process.communicate(timeout=PATIENCE)
    finally:
        process.kill()
    assert process.returncode == status, err
    return out, without_wines_noise(err)


def run_python(code, *arguments, **environment):
    return finish(start_python(code, *arguments, **environment))[0].strip()


def builder_processes(parent=None):
    found = []
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):  # The process may be ending, or another user's.
            words = psutil.Process(pid).cmdline()
            if "trt_ep.compiler.builder.child" in words and words[-1] == str(parent or os.getpid()):
                found.append(pid)
    return found


def call(function, *arguments):
    """A checked CUDA call."""
    status, *results = function(*arguments)
    assert not status, status
    return results[0] if results else None
