"""What each check works with: a device, sessions on it, and ways to say what must hold."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx
import onnxruntime

from trt_ep.api.device_choice import DeviceArgument, choose_device
from trt_ep.api.tool_session import ToolSession
from trt_ep.compat.gpu_providers import why_no_cuda_fallback
from trt_ep.fallback.ort_model import CPU
from trt_ep.gpu.tensors import DeviceResources
from trt_ep.runtime.profile_manager import ProfileManager
from trt_ep.spec.dtypes import Array
from trt_ep.verify.measure import error_of

Feed = Mapping[str, Array]
Result = TypeVar("Result")

_TF32_TOLERANCE = 2e-2  # TensorRT may round the operands of a float32 product to 11 bits.


class Broken(Exception):
    """The assumption does not hold on this device."""


class NotApplicable(Exception):
    """The assumption is not made of this device."""


def expect(holds: object, otherwise: str) -> None:
    """Raises Broken with the message, unless the condition holds."""
    if not holds:
        raise Broken(otherwise)


class Rig(ExitStack):
    """One check's hold on a device. Leaving the `with` block closes all that the check has opened."""

    def __init__(self, device: DeviceArgument, cache_dir: Path, tolerance: float = _TF32_TOLERANCE) -> None:
        """`cache_dir` must be empty. `tolerance` is for float32 results, by the measure that `verify` uses."""
        super().__init__()
        self._device = device
        self._cache_dir = cache_dir
        self._tolerance = tolerance

    @cached_property
    def gpu(self) -> DeviceResources:
        """Memory and streams on the device, which is current on this thread from now on."""
        device, _ = choose_device(self._device, None)
        assert device
        gpu = DeviceResources(device)
        self.callback(gpu.close)
        self.enter_context(gpu.cuda.current())
        return gpu

    def require_cuda_provider(self) -> None:
        """Raises NotApplicable unless sessions on this device would use ONNX Runtime's CUDA provider."""
        device = self.gpu.cuda.device
        if not device.is_hardware or why_no_cuda_fallback(device):
            raise NotApplicable("the fallback is on the CPU")

    def open(self, model: onnx.ModelProto, fallback: str = CPU, strict: bool = True, **keywords: Any) -> ToolSession:
        """Returns a session in which no repair by `verify` can hide a wrong engine, nor by default the fallback."""
        session = ToolSession(
            model,
            providers=[("TensorrtExecutionProvider", {"device_id": self.gpu.cuda.ordinal}), fallback],
            device=self._device,
            cache_dir=self._cache_dir,
            strict=strict,
            verify=False,
            **keywords,
        )
        return self.enter_context(session)

    def expect_close(self, name: str, result: Array, expected: Array, tolerance: float | None = None) -> None:
        """Raises Broken unless a tensor is the expected one, within the tolerance."""
        expect(result.dtype == expected.dtype, f"{name} has type {result.dtype}, not {expected.dtype}")
        expect(result.shape == expected.shape, f"{name} has shape {list(result.shape)}, not {list(expected.shape)}")
        tolerance = tolerance or self._tolerance
        error = error_of(result, expected, quantized=False)
        expect(error <= tolerance, f"{name} {list(result.shape)} has an error of {error:.2g}, above {tolerance:g}")

    def expect_right(
        self, session: ToolSession, model: onnx.ModelProto, *feeds: Feed, tolerance: float | None = None
    ) -> None:
        """Runs the feeds in turn, and raises Broken unless each output is what ONNX Runtime gives."""
        names = [output.name for output in model.graph.output]
        for feed, expected in zip(feeds, reference_outputs(model, *feeds), strict=True):
            for name, result, wanted in zip(names, session.run(None, feed), expected, strict=True):
                self.expect_close(name, result, wanted, tolerance)


def reference_outputs(model: onnx.ModelProto, *feeds: Feed) -> list[list[Array]]:
    """Returns what ONNX Runtime's CPU provider gives for each feed."""
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=[CPU])
    return [list(map(np.asarray, session.run(None, feed))) for feed in feeds]


def in_threads(count: int, work: Callable[[int], Result]) -> list[Result]:
    """Returns `work(index)` from each of that many new threads, which start together."""
    ready = threading.Barrier(count)

    def start(index: int) -> Result:
        ready.wait()
        return work(index)

    with ThreadPoolExecutor(count) as pool:
        try:
            return list(pool.map(start, range(count)))
        finally:
            ready.abort()  # If one thread does not start, the others would wait for it.


def profile_manager_of(session: ToolSession) -> ProfileManager:
    """Returns what owns the engine and the slots of a session that has one engine."""
    (manager,) = session._state.program.managers
    return manager.runner.profile_manager
