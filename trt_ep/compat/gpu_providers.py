"""Whether ONNX Runtime's GPU providers work here, found out without a word on the terminal.

ONNX Runtime lists each provider that it was built with. When one does not load, it reports that through its default
logger, whose level cannot be read and so could not be put back, and goes on with the CPU.
"""

from __future__ import annotations

import ctypes
import re
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime
from onnxruntime.capi import _pybind_state as unpatched
from onnxruntime.datasets import get_example

from trt_ep.fallback.ort_model import CUDA
from trt_ep.gpu.cuda import Cuda
from trt_ep.gpu.device import Device
from trt_ep.host.locks import process_lock

_LIBRARIES = {
    CUDA: "libonnxruntime_providers_cuda.so",
    "TensorrtExecutionProvider": "libonnxruntime_providers_tensorrt.so",
}
_CUDNN = "libcudnn.so.9"

_checking = process_lock()
# With the provider's default options. Faults are not kept: the program may yet load a library, or free memory.
_working_devices: dict[Device, dict[str, str]] = {}


def needs_gpu(provider: str) -> bool:
    """Whether this is one of ONNX Runtime's providers for NVIDIA's GPUs."""
    return provider in _LIBRARIES


def why_not_loaded(provider: str) -> str | None:
    """Why the libraries of one of ONNX Runtime's providers do not load, or None if they do. It does not start CUDA."""
    if provider not in unpatched.get_available_providers():
        return "it is not installed"
    if needs_gpu(provider):
        with _checking:
            _preload_nvidia_packages()
        try:
            _load(provider)
            ctypes.CDLL(_CUDNN)  # Newer providers load without it, and then fail at their first convolution.
        except OSError as error:
            return str(error)
    return None


def why_no_cuda_fallback(device: Device) -> str | None:
    """Why the CUDA provider cannot run a node on a real GPU, or None if it has."""
    with _checking:
        if device in _working_devices:
            return None
        return why_not_loaded(CUDA) or _try_driver() or _try_one_node(device)


def default_options(provider: str, device: Device | None) -> dict[str, str]:
    """The options that a fallback provider reports when it is given none."""
    return _working_devices.get(device, {}) if provider == CUDA and device else {}


@cache
def _preload_nvidia_packages() -> None:
    """CUDA's libraries from pip, such as PyTorch's, are not on the loader's path."""
    # preload_dlls prints a line for each missing library. Redirecting stdout would silence the other threads too.
    onnxruntime.print = lambda *words, **keywords: None
    try:
        onnxruntime.preload_dlls()
    finally:
        del onnxruntime.print


def _load(provider: str) -> ctypes.CDLL:
    """Safe only after `import onnxruntime`, which sets the host that the library's initializers call."""
    return ctypes.CDLL(str(Path(onnxruntime.__file__).parent / "capi" / _LIBRARIES[provider]))


def _try_driver() -> str | None:
    """The provider's CUDA runtime may be newer than ours. This is its first call, whose failure it would log."""
    library = _load(CUDA)  # Its handle also finds the C functions of the libraries that it links to.
    try:
        count_devices, describe = library["cudaGetDeviceCount"], library["cudaGetErrorString"]
    except AttributeError:  # A build with the runtime linked statically.
        return None
    describe.restype = ctypes.c_char_p
    status = count_devices(ctypes.byref(ctypes.c_int()))
    return describe(status).decode() if status else None


def _try_one_node(device: Device) -> str | None:
    """A provider that loads may still have no kernels for this GPU, or no room on it."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    model = get_example("sigmoid.onnx")  # Making one would import onnx, which a cached session does without.
    with Cuda(device).current():
        try:
            providers = [(CUDA, {"device_id": device.ordinal})]
            session = onnxruntime.InferenceSession(model, options, providers, enable_fallback=False)
            if CUDA not in session.get_providers():
                return "ONNX Runtime does not start it"
            session.run(None, {arg.name: np.zeros(arg.shape, np.float32) for arg in session.get_inputs()})
            _working_devices[device] = session.get_provider_options().get(CUDA, {})
        except Exception as error:
            return _without_source_locations(str(error))
    return None


def _without_source_locations(message: str) -> str:
    """ONNX Runtime puts C++ signatures before a failed CUDA call's cause, and files and lines after it."""
    found = re.search(r"\w+ failure \d+: [^;]*", message)
    return (found[0] if found else message).strip()
