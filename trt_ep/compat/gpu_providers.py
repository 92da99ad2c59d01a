"""Finds out whether ONNX Runtime's GPU providers work here, without printing anything.

ONNX Runtime lists each provider that it was built with. When one does not load, it logs that and goes on with the CPU.
Its logger cannot be silenced for a moment, because the level cannot be read and so could not be put back.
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
from trt_ep.host import system
from trt_ep.host.locks import process_lock

_LIBRARIES = {
    CUDA: system.library_name("onnxruntime_providers_cuda"),
    "TensorrtExecutionProvider": system.library_name("onnxruntime_providers_tensorrt"),
}

_checking = process_lock()
# These are the devices on which the CUDA provider has run, each with the provider's default options. A failure is not
# remembered, because the program may yet load a library or free memory.
_working_devices: dict[Device, dict[str, str]] = {}


def needs_gpu(provider: str) -> bool:
    """Whether this is one of ONNX Runtime's providers for NVIDIA's GPUs."""
    return provider in _LIBRARIES


def why_not_loaded(provider: str) -> str | None:
    """Returns why a provider's libraries do not load, or None if they do. It does not start CUDA."""
    if provider not in unpatched.get_available_providers():
        return "it is not installed"
    if needs_gpu(provider):
        with _checking:
            _preload_nvidia_packages()
        try:
            _load(provider)
            system.open_library(system.CUDNN)  # Newer providers load without it, and fail at their first convolution.
        except OSError as error:
            return str(error)
    return None


def why_no_cuda_fallback(device: Device) -> str | None:
    """Runs one node on the CUDA provider on a real GPU. Returns why that failed, or None if it worked."""
    with _checking:
        if device in _working_devices:
            return None
        return why_not_loaded(CUDA) or _try_driver() or _try_one_node(device)


def default_options(provider: str, device: Device | None) -> dict[str, str]:
    """Returns the options that a fallback provider reports when it is given none."""
    return _working_devices.get(device, {}) if provider == CUDA and device else {}


@cache
def _preload_nvidia_packages() -> None:
    """Loads CUDA's libraries from pip packages, such as PyTorch's, which are not on the loader's path."""
    # preload_dlls prints a line for each missing library. Redirecting stdout would silence the other threads too.
    onnxruntime.print = lambda *words, **keywords: None
    try:
        onnxruntime.preload_dlls()
    finally:
        del onnxruntime.print


def _load(provider: str) -> ctypes.CDLL:
    """Loads a provider's library. That is safe only after `import onnxruntime`, whose code the library calls."""
    return system.open_library(str(Path(onnxruntime.__file__).parent / "capi" / _LIBRARIES[provider]))


def _try_driver() -> str | None:
    """Returns why the provider's CUDA runtime, which may be newer than trt_ep's, cannot use the driver, or None.

    This makes the same first call as the provider, which would log its failure.
    """
    library = _load(CUDA)  # Its handle also finds the C functions of the libraries that it links to.
    try:
        count_devices = library["cudaGetDeviceCount"]
        describe = library["cudaGetErrorString"]
    except AttributeError:  # This build has the runtime linked statically, as those for Windows do.
        return None
    describe.restype = ctypes.c_char_p
    status = count_devices(ctypes.byref(ctypes.c_int()))
    return describe(status).decode() if status else None


def _try_one_node(device: Device) -> str | None:
    """Returns why a node does not run, or None. A provider that loads may lack kernels for the GPU, or memory."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    model = get_example("sigmoid.onnx")  # Making a model would import onnx, which a warm start avoids.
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
    """Returns only a failed CUDA call's cause, which ONNX Runtime surrounds with C++ signatures and files."""
    found = re.search(r"\w+ failure \d+: [^;]*", message)
    return (found[0] if found else message).strip()
