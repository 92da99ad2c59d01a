"""Keeps the patches that are in force, and installs the hooks in ONNX Runtime that they need.

The hooks go into ONNX Runtime's classes, not in place of their names. So it makes no difference whether a library
imported or subclassed those before the patch or after it, and `isinstance` holds as it did.
"""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, Self

import onnxruntime

from trt_ep.api.arguments import check_keywords
from trt_ep.api.binding import IOBinding
from trt_ep.api.device_choice import tensor_device_type, usable_devices
from trt_ep.api.model_compiler import ModelCompiler
from trt_ep.api.ort_value import OrtValue, copy_tensors, place_of
from trt_ep.api.session import KEYWORDS, InferenceSession, UnknownKeyword
from trt_ep.compat import ep_devices, session_options
from trt_ep.compat.gpu_providers import why_not_loaded
from trt_ep.compat.provider_options import TENSORRT_PROVIDERS
from trt_ep.errors import suggest
from trt_ep.fallback.ort_model import CUDA
from trt_ep.host.locks import process_lock
from trt_ep.patching.session import PatchedSession, PatchSettings, take_over, with_base

Hook = Callable[..., Any]
"""A hook takes the function that it wraps, and then that function's arguments."""

_PACKAGE = str(Path(__file__).parents[1]) + os.sep
_OWN_FOLDERS = (_PACKAGE, os.path.dirname(onnxruntime.__file__) + os.sep)
# These files call the program's own code, such as the callback of `run_async`. A session that is opened below one of
# their frames is the program's, not trt_ep's.
_CALLING_BACK = {
    os.path.normpath(_PACKAGE + name)
    for name in ("api/session.py", "patching/session.py", "runtime/dispatch.py", "host/threads.py")
}

_changing = process_lock()
_patches: list[Patch] = []
_settings: PatchSettings | None = None  # The patches' settings combined, with the later ones winning.
_installed: dict[tuple[object, str], _InstalledHook] = {}  # The key is a class or module, and an attribute's name.


class _InstalledHook(NamedTuple):
    previous: object  # It is None if the owner only inherited the attribute.
    replacement: object


def patch(**keywords: Any) -> Patch:
    """Sends every session that is opened through `onnxruntime` from now on to TensorRT, in all threads.

    The keywords are those of InferenceSession. As a context manager, it undoes itself at the end.
    """
    for name in keywords:
        if name not in KEYWORDS:
            raise UnknownKeyword(f"patch has no keyword {name!r}. {suggest(name, KEYWORDS)}")
    return Patch(PatchSettings({name: value for name, value in keywords.items() if value is not None}))


class Patch:
    """One patch, in force from when it is made. Sessions opened under it stay on TensorRT when it is undone."""

    def __init__(self, settings: PatchSettings) -> None:
        combined = _settings.overlaid(settings) if _settings else settings
        check_keywords(combined.provider_options, combined.keywords)
        self.settings = settings
        self.__enter__()

    def __enter__(self) -> Self:
        with _changing:
            if self not in _patches:
                _apply([*_patches, self])
        return self

    def __exit__(self, *exception: object) -> None:
        with _changing:
            _apply([each for each in _patches if each is not self])


def _apply(patches: list[Patch]) -> None:
    """Puts exactly these patches in force."""
    global _patches, _settings
    _patches = patches
    if patches:
        _settings = functools.reduce(PatchSettings.overlaid, (each.settings for each in patches))
        for owner, name, hook in _hooks():
            if (owner, name) not in _installed and hasattr(owner, name):
                _install(owner, name, hook)
    else:
        _settings = None
        for owner, name in list(_installed):
            _uninstall(owner, name)


def _install(owner: object, name: str, hook: Hook) -> None:
    previous = vars(owner).get(name)
    original = previous.__func__ if isinstance(previous, classmethod) else getattr(owner, name)

    @functools.wraps(original)
    def hooked(*arguments: Any, **keywords: Any) -> Any:
        if _settings:
            return hook(original, *arguments, **keywords)
        return original(*arguments, **keywords)

    replacement = classmethod(hooked) if isinstance(previous, classmethod) else hooked
    _installed[owner, name] = _InstalledHook(previous, replacement)
    setattr(owner, name, replacement)


def _uninstall(owner: object, name: str) -> None:
    """Removes a hook, unless another library has wrapped it since. Such a hook stays, and passes every call on."""
    previous, replacement = _installed[owner, name]
    if vars(owner).get(name) is not replacement:
        return
    del _installed[owner, name]
    if previous is None:
        delattr(owner, name)
    else:
        setattr(owner, name, previous)


def _hooks() -> Iterator[tuple[object, str, Hook]]:
    yield onnxruntime.InferenceSession, "__init__", _open_session
    for name in ("run", "run_with_iobinding", "run_with_ort_values", "run_async"):
        yield onnxruntime.InferenceSession, name, functools.partial(_call_through_class, name)
    yield onnxruntime.IOBinding, "__init__", _open_binding
    yield onnxruntime.ModelCompiler, "__init__", _open_compiler
    for name in ("ortvalue_from_numpy", "ortvalue_from_shape_and_type"):
        yield onnxruntime.OrtValue, name, _make_value
    for name in ("add_provider", "add_provider_for_devices", "has_providers"):
        yield onnxruntime.SessionOptions, name, getattr(session_options, name)
    yield onnxruntime, "get_available_providers", _available_providers
    yield onnxruntime, "get_device", lambda original: "GPU"
    yield onnxruntime, "get_ep_devices", _get_ep_devices
    yield onnxruntime, "copy_tensors", _copy_tensors
    for name in ("register_execution_provider_library", "unregister_execution_provider_library"):
        yield onnxruntime, name, lambda original, *arguments, name=name: getattr(ep_devices, name)(*arguments)


def _keywords() -> Mapping[str, Any]:
    settings = _settings
    return settings.keywords if settings else {}


def _open_session(
    original: Callable[..., None], session: onnxruntime.InferenceSession, /, *arguments: Any, **keywords: Any
) -> None:
    settings = _settings
    if settings is None or _is_own_call(sys._getframe(2)):
        original(session, *arguments, **keywords)
    else:
        take_over(session, original, settings, *arguments, **keywords)


def _is_own_call(frame: FrameType | None) -> bool:
    """Whether the call comes from trt_ep or one of ONNX Runtime's tools, both of which need the real session."""
    while frame:
        if frame.f_code.co_filename.startswith(_OWN_FOLDERS) and frame.f_code.co_filename not in _CALLING_BACK:
            return True
        frame = frame.f_back
    return False


def _call_through_class(
    name: str, original: Callable[..., Any], session: onnxruntime.InferenceSession, /, *rest: Any, **keywords: Any
) -> Any:
    """Sends a call to trt_ep when a subclass writes `InferenceSession.run(self, ...)` rather than using `super()`."""
    method = getattr(PatchedSession, name) if isinstance(session, PatchedSession) else original
    return method(session, *rest, **keywords)


def _open_binding(
    original: Callable[..., None], binding: onnxruntime.IOBinding, /, session: onnxruntime.InferenceSession
) -> None:
    if isinstance(session, InferenceSession):
        binding.__class__ = with_base(binding.__class__, IOBinding)
        IOBinding.__init__(binding, session)
    else:
        original(binding, session)


class _PatchedCompiler(ModelCompiler, onnxruntime.ModelCompiler):  # type: ignore[misc]
    """trt_ep's ModelCompiler, as an instance of ONNX Runtime's class."""


def _open_compiler(
    original: Callable[..., None], compiler: onnxruntime.ModelCompiler, /, *arguments: Any, **keywords: Any
) -> None:
    compiler.__class__ = with_base(compiler.__class__, _PatchedCompiler)
    open_ours: Callable[..., None] = ModelCompiler.__init__
    open_ours(compiler, *arguments, **keywords, **_keywords())


def _make_value(original: Callable[..., Any], kind: type, /, *arguments: Any, **keywords: Any) -> Any:
    """Makes trt_ep's OrtValue for a GPU, which needs no CUDA provider, and ONNX Runtime's own for the host."""
    ours = getattr(OrtValue, original.__name__)
    try:
        bound = inspect.signature(ours).bind(*arguments, **keywords)
    except TypeError:
        return original(kind, *arguments, **keywords)
    given = bound.arguments
    memory_info = given.pop("memory_info", None)
    if memory_info is not None:
        given["device_type"], given["device_id"] = place_of(memory_info)
    if str(given.get("device_type")).lower() not in ("cuda", "gpu") or _is_own_call(sys._getframe(2)):
        return original(kind, *arguments, **keywords)
    given["device_type"] = tensor_device_type(_keywords().get("device"))
    return ours(*bound.args, **bound.kwargs)


def _copy_tensors(
    original: Callable[..., None],
    src: Sequence[onnxruntime.OrtValue],
    dst: Sequence[onnxruntime.OrtValue],
    stream: object = None,
) -> None:
    if any(isinstance(value, OrtValue) for value in (*src, *dst)):
        copy_tensors(src, dst, stream)
    else:
        original(src, dst, stream)


def _get_ep_devices(original: Callable[..., object]) -> list[ep_devices.EpDevice | onnxruntime.OrtEpDevice]:
    return ep_devices.list_ep_devices(usable_devices(_keywords().get("device")))


def _available_providers(original: Callable[[], list[str]]) -> list[str]:
    """Lists TensorRT and CUDA as available. It does not look for a GPU, after which the program could not fork.

    The providers that work without the patch come first, since some libraries move their tensors to the first one.
    """
    working = [name for name in original() if not why_not_loaded(name)]
    return list(dict.fromkeys([*working, *TENSORRT_PROVIDERS, CUDA]))
