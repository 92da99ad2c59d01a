"""The option --device, and the fixtures that follow it."""

import faulthandler
import os
import sys

import pytest
from cuda.bindings import runtime
from hybrid.device import HybridDevice, why_rehearsed
from support import PATIENCE, ROOT, python_path

from trt_ep import OrtValue
from trt_ep.api.device_choice import choose_device, unsupported_by_edition
from trt_ep.errors import DeviceError
from trt_ep.gpu import device as gpu_device

_BANNER = pytest.StashKey[str]()
_STDERR = pytest.StashKey[int]()


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=("emulator", "hybrid", "cuda"),
        default="emulator",
        help="Where runtime tests run. hybrid is real CUDA with emulated engines, or with no GPU a rehearsal of that.",
    )


def pytest_configure(config):
    choice = config.getoption("--device")
    config.stash[_BANNER] = f"device: {_describe(choice)}"
    if choice == "cuda" or (choice == "hybrid" and not why_rehearsed()):
        config.stash[_STDERR] = os.dup(sys.__stderr__.fileno())  # Before tests' output is captured.


def _describe(choice):
    if choice == "emulator":
        return "the emulator, not a GPU"
    if choice == "hybrid":
        if reason := why_rehearsed():
            return f"hybrid, REHEARSING ON EMULATED CUDA. Nothing runs on a GPU. {reason}"
        return "hybrid, real CUDA on the {} ({}), with emulated engines".format(*gpu_device.identify(runtime, 0))
    try:
        gpu = gpu_device.CudaDevice(0)
    except DeviceError as error:
        raise pytest.UsageError(f"--device cuda: {error}") from None
    doubt = f". {reason}, or use --device hybrid" if (reason := unsupported_by_edition(gpu)) else ""
    return f"cuda, the {gpu.name} ({gpu.architecture}) with {gpu.edition.label}{doubt}"


def pytest_report_header(config):
    return config.stash[_BANNER]


def pytest_terminal_summary(terminalreporter, config):
    """Again at the end, since -q leaves out the header."""
    if config.getoption("--device") != "emulator":
        terminalreporter.write_line(config.stash[_BANNER])


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "on_gpu" in item.fixturenames:
            item.add_marker("device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """pytest-timeout's signal cannot end a call that hangs inside CUDA. This prints every stack and ends the worker."""
    if _STDERR not in item.config.stash or not item.get_closest_marker("device") or item.get_closest_marker("timeout"):
        return (yield)
    faulthandler.dump_traceback_later(PATIENCE + 30, exit=True, file=item.config.stash[_STDERR])
    try:
        return (yield)
    finally:
        faulthandler.cancel_dump_traceback_later()


@pytest.fixture
def on_gpu(request):
    """Whether the device under test is "cuda:0". For hybrid it makes that name mean so, in subprocesses too."""
    choice = request.config.getoption("--device")
    if choice == "hybrid":
        request.getfixturevalue("hybrid_device")
    return choice != "emulator"


@pytest.fixture
def hybrid_device(monkeypatch):
    """What "cuda:0" opens during this test, whatever --device says. It must end clean."""
    monkeypatch.setattr(gpu_device, "CudaDevice", HybridDevice)
    monkeypatch.setenv("PYTHONPATH", python_path(ROOT / "tests/hybrid/startup", ROOT / "tests"))
    gpu_device.open_gpu.cache_clear()
    opened = gpu_device.open_gpu(0)
    yield opened
    gpu_device.open_gpu.cache_clear()
    assert (opened.close(), opened.violations) == (0, [])


@pytest.fixture
def device(on_gpu, emulator):
    """A session's `device`."""
    return "cuda:0" if on_gpu else emulator


@pytest.fixture
def cudart(device):
    """Its CUDA runtime."""
    return choose_device(device, None)[0].cudart


@pytest.fixture
def on_device(device):
    """Copies an array to an OrtValue there."""
    return lambda array: OrtValue.ortvalue_from_numpy(array, "cuda" if isinstance(device, str) else device)


@pytest.fixture
def real_cuda(cudart):
    """Skips the test on the emulator's CUDA."""
    if cudart is not runtime:
        pytest.skip("needs a GPU, and --device hybrid or cuda")
