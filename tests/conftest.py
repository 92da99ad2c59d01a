import inspect
import logging
import os
import shlex

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads it once, as it is imported.

import pytest
from hypothesis import HealthCheck, settings
from internals import program_of
from systems import IS_WINDOWS

import trt_ep
from trt_ep.compiler.builder.worker import Worker
from trt_ep.emulator import Emulator
from trt_ep.engines.program import Program
from trt_ep.engines.verification import Verification
from trt_ep.gpu.edition import RTX, Edition
from trt_ep.spec.options import Options

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

pytest_plugins = ["devices", "foreign"]


@pytest.fixture(autouse=True)
def isolated(request, tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("TRT_EP_", "ORT_TENSORRT_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("TRT_EP_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TRT_EP_PROGRESS", "0")  # What a test prints must not depend on how long a build takes.
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    if request.config.getoption("--device") == "cuda":  # A GPU can then be held to float32's tolerances.
        monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")


@pytest.fixture(autouse=True)
def paths_in_command_lines(monkeypatch):
    """Tests give command lines as strings, in which the backslashes of a Windows path are not escapes."""
    if IS_WINDOWS:
        split = shlex.split
        monkeypatch.setattr(shlex, "split", lambda line: split(line.replace("\\", "\\\\")))


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call():
    """Removes the variable that names each test, since sessions share a builder only in equal environments."""
    os.environ.pop("PYTEST_CURRENT_TEST", None)


@pytest.fixture(scope="module", autouse=True)
def running_builder(request):
    """Uses the builder as an open session would, since starting one for each test takes longer than most tests.

    A module that looks at the builder's processes starts with none.
    """
    if hasattr(request.module, "builder_processes"):
        yield
        return
    with pytest.MonkeyPatch.context() as patch:
        for name in ("PYTEST_CURRENT_TEST", "NVIDIA_TF32_OVERRIDE"):
            patch.delenv(name, raising=False)
        worker = Worker(RTX, Options(), None, lambda phase: None)
    worker.start()
    yield
    worker.stop()


@pytest.fixture(autouse=True)
def stopped_clock(request, monkeypatch):
    """Timed upkeep would add vendor calls to those that a test counts or makes fail, at any moment."""
    if "emulator" in inspect.signature(request.function).parameters and "quick_clock" not in request.fixturenames:
        monkeypatch.setattr("trt_ep.api.session_state._tick", lambda *arguments: None)


@pytest.fixture(autouse=True)
def rule_errors(request):
    """Fails a test in which a lowering raised an unexpected exception, which for a user is only logged.

    A test that expects such an exception asks for this list of them, and clears it.
    """
    errors = []
    handler = logging.Handler(logging.ERROR)
    handler.emit = lambda record: errors.append(record.args[-1])
    logger = logging.getLogger("trt_ep.graph.rewrite")
    logger.addHandler(handler)
    yield errors
    logger.removeHandler(handler)
    if errors and request.path.parent.name != "fuzz":  # A damaged model may break any rule.
        raise errors[0]


@pytest.fixture(autouse=True)
def run_as_written(request, monkeypatch):
    """Fails a test whose model opens only as it is written, since that would hide a fault in loading or cutting it.

    A test that expects this asks for the list of the errors that led to it.
    """
    errors, install = [], Program._install_as_written

    def install_and_record(program, error):
        is_installed = install(program, error)
        errors.extend([error] * is_installed)
        return is_installed

    monkeypatch.setattr(Program, "_install_as_written", install_and_record)
    yield errors
    is_expected = "run_as_written" in inspect.signature(request.function).parameters
    assert errors == [] or is_expected or request.path.parent.name == "fuzz"


@pytest.fixture(autouse=True)
def no_mismatch(request, monkeypatch):
    """Fails a test in which `verify` finds an engine wrong, since the repair would hide the fault from the test."""
    found, check = [], Verification.check

    def check_and_record(verification, *arguments):
        result = check(verification, *arguments)
        if verification.mismatch:
            found.append(verification.mismatch.result.detail)
        return result

    monkeypatch.setattr(Verification, "check", check_and_record)
    yield
    assert found == [] or request.node.get_closest_marker("mismatch")


@pytest.fixture
def emulator():
    """For tests that need the emulator's own powers, whatever --device says. It must end clean."""
    device = Emulator()
    yield device
    assert device.violations == []
    assert device.allocated_bytes == 0


def _opener(request, device):
    sessions, must_keep_engines = [], []
    defaults = {"device": device}
    if request.node.get_closest_marker("small_engines"):
        defaults["min_engine_nodes"] = 1

    def opener(model, *arguments, **keywords):
        session = trt_ep.InferenceSession(model, *arguments, **defaults | keywords)
        sessions.append(session)
        if "min_engine_nodes" not in keywords:
            must_keep_engines.append(program_of(session))
        return session

    yield opener
    # A comparison with ONNX Runtime shows nothing once the engine has been dropped as too small to pay.
    partitions = [each for program in must_keep_engines for each in program.partitioning.partitions]
    has_dropped_engine = any("min_engine_nodes=1 keeps it" in why for each in partitions for why in each.reasons)
    must_keep_engines.clear()
    while sessions:
        sessions.pop().close()
    assert not has_dropped_engine, "Mark the test small_engines, or pass min_engine_nodes=None if it expects this."


@pytest.fixture
def open_session(request, device):
    """Opens sessions with the default options on the device under test, and closes them."""
    yield from _opener(request, device)


@pytest.fixture
def open_emulated(request, emulator):
    """The same on the emulator, whatever --device says."""
    yield from _opener(request, emulator)


@pytest.fixture
def no_gpu():
    if trt_ep.get_device() == "GPU":
        pytest.skip("needs a machine without a GPU")


@pytest.fixture
def growing(monkeypatch):
    """Ranges start narrow and grow, as on the full edition."""
    monkeypatch.setattr(Edition, "times_kernels", True)
