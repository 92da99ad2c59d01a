"""trt_ep's errors. Where ONNX Runtime has a class for the same fault, trt_ep's class derives from it too."""

from __future__ import annotations

import difflib
import inspect
import warnings
from collections.abc import Iterable

from trt_ep.spec.terminal import one_line

try:
    from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors
except ImportError as error:
    error.add_note("ONNX Runtime is missing or broken. For the repair, run: trt-ep doctor")
    raise


class TrtEpError(RuntimeError):
    """The base of every error that trt_ep raises. Each argument is a line of its message."""

    def __str__(self) -> str:
        return "\n".join(one_line(str(line)) for line in self.args)


class OptionError(TrtEpError, ValueError):
    """An option is unknown, out of range, or at odds with another."""


class WeightsInOptions(OptionError):
    """SessionOptions replace some of the model's weights. The argument says how."""

    def __str__(self) -> str:
        return (
            f"Weights in SessionOptions would not reach TensorRT, and {super().__str__()}. "
            "Put them in the model or its external data, or make the initializer an input and feed it."
        )


class AdapterInOptions(OptionError):
    """RunOptions have a LoRA adapter."""


class MissingInput(TrtEpError, ValueError):
    """A feed lacks an input that the model requires."""


class InvalidArgument(TrtEpError, ort_errors.InvalidArgument):
    """A tensor or name does not suit the model."""


class NoSuchFile(TrtEpError, ort_errors.NoSuchFile):
    """The model, or a file that it needs, cannot be read."""


class InvalidProtobuf(TrtEpError, ort_errors.InvalidProtobuf):
    """The file is not an ONNX model."""


class InvalidGraph(TrtEpError, ort_errors.InvalidGraph):
    """The model breaks ONNX's rules, or one of trt_ep's limits."""


class BeyondLimit(InvalidGraph):
    """The model is larger, or nests more deeply, than trt_ep allows."""


class Fail(TrtEpError, ort_errors.Fail):
    """A run failed or was terminated."""


class StrictError(Fail):
    """`strict=True`, and some nodes cannot run on TensorRT."""


class WrongAnswer(Fail):
    """`verify` found that an engine gives wrong answers, and the session may not repair it."""


class RuntimeException(TrtEpError, ort_errors.RuntimeException):
    """An operator on the fallback raised."""


class NoKernel(TrtEpError, ort_errors.NotImplemented):
    """The fallback has no kernel for an operator."""


class SessionClosed(TrtEpError):
    """The session is closed, or belongs to another process."""


class NewShapeError(TrtEpError):
    """No profile holds a shape, and the session may not build one that does."""


class CacheMiss(NewShapeError):
    """`build=False`, and the cache lacks what the session needs."""


class BuildError(TrtEpError, ort_errors.EPFail):
    """TensorRT did not produce an engine."""

    def __init__(self, message: str, *, transient: bool = False) -> None:
        super().__init__(message)
        self.transient = transient  # A transient error is the machine's fault, so another try may work.


class DeviceError(TrtEpError, ort_errors.EPFail):
    """There is no usable GPU, or a CUDA or TensorRT call failed."""


class OutOfMemory(DeviceError):
    """The GPU has no room for a buffer or a context."""


class DeviceLost(DeviceError):
    """CUDA reported a sticky error: only a new process can use the GPU again."""


_COUNTERPARTS = (InvalidArgument, NoSuchFile, InvalidProtobuf, InvalidGraph, RuntimeException, NoKernel)
_MAX_SUGGESTIONS = 12


def from_onnxruntime(error: Exception) -> TrtEpError:
    """Converts an error of ONNX Runtime's to one that both `except TrtEpError` and its original handler catch."""
    for counterpart in _COUNTERPARTS:
        onnxruntime_class = counterpart.__bases__[1]
        if isinstance(error, onnxruntime_class):
            return counterpart(str(error))
    return Fail(str(error))


def suggest(name: object, valid: Iterable[str]) -> str:
    """Returns a sentence for a message about an unknown name: the nearest valid name, or else a list of them."""
    names = list(valid)
    nearest = difflib.get_close_matches(str(name), names, n=1)
    if nearest:
        return f"Did you mean {nearest[0]!r}?"
    shown = [repr(each) for each in names[:_MAX_SUGGESTIONS]]
    if len(names) > _MAX_SUGGESTIONS:
        shown.append("...")
    return f"Valid names: {', '.join(shown) or 'none'}."


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warns at the line of the program that called trt_ep, however deep this call is."""
    frame = inspect.currentframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "trt_ep":
        frame = frame.f_back
        level += 1
    warnings.warn(message, category, stacklevel=level)
