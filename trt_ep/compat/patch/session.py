"""What an `onnxruntime.InferenceSession` becomes under `trt_ep.patch`."""

from __future__ import annotations

import copyreg
import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import onnxruntime

from trt_ep.api.device_choice import is_named
from trt_ep.api.session import KEYWORDS, ONNXRUNTIME_KEYWORDS, Feed, InferenceSession, Names
from trt_ep.api.session_state import SessionState
from trt_ep.compat.option_weights import check_run_options
from trt_ep.compat.patch.providers import Request, for_onnxruntime
from trt_ep.errors import AdapterInOptions, DeviceError, OptionError, TrtEpError, warn
from trt_ep.fallback.ort_model import CUDA, optimized_model_path
from trt_ep.graph.io.model_file import ModelFile
from trt_ep.store.compiled.reader import is_compiled

_SHRINKAGE = "memory.enable_memory_arena_shrinkage"


class Observer(Protocol):
    """Is told what becomes of each session."""

    def opened(self, session: InferenceSession, core: SessionState) -> None:
        """A session has opened on trt_ep, or has been opened again by `set_providers`."""

    def ran(self, core: SessionState) -> None:
        """A call of `run` or `run_with_iobinding` has succeeded."""

    def passed_on(self, model: str, reason: str) -> None:
        """A model has gone to ONNX Runtime's own session, for this reason."""


@dataclass(frozen=True)
class Settings:
    """What a patch gives to each session. They win over the library's own provider options."""

    keywords: Mapping[str, Any]
    provider_options: Mapping[str, Any] = field(default_factory=dict)
    observer: Observer | None = None

    def then(self, later: Settings) -> Settings:
        """These settings, overlaid with the keywords of a patch inside this one."""
        return Settings({**self.keywords, **later.keywords}, self.provider_options, self.observer)


def take_over(
    session: Any,
    open_real: Callable[..., None],
    settings: Settings,
    /,
    path_or_bytes: Any,
    sess_options: Any = None,
    providers: Any = None,
    provider_options: Any = None,
    **keywords: Any,
) -> None:
    """Opens a new object of ONNX Runtime's class, or of a subclass, as a PatchedSession or else with `open_real`."""
    label = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else "The model in memory"
    ours = {name: value for name, value in keywords.items() if name in (*KEYWORDS, *ONNXRUNTIME_KEYWORDS)}
    ours = {name: value for name, value in settings.keywords.items() if name in KEYWORDS} | ours
    is_tool = isinstance(sess_options, onnxruntime.SessionOptions) and optimized_model_path(sess_options)
    kind: Any = type(session)
    state, reason = dict(vars(session)), "its session writes an optimized model"
    if not is_tool:
        try:
            session.__class__ = with_base(kind, PatchedSession)
            session._patch, session._library_class = settings, kind
            session._real_arguments = open_real, path_or_bytes, keywords
            InferenceSession.__init__(session, path_or_bytes, sess_options, providers, provider_options, **ours)
            return
        except Exception as error:
            if ours.get("strict") or (isinstance(error, DeviceError) and is_named(ours.get("device"))):
                raise
            session.__class__, session.__dict__, reason = kind, state, str(error) or type(error).__name__
            if _is_compiled(path_or_bytes):
                raise
    open_real(session, path_or_bytes, sess_options, *for_onnxruntime(providers, provider_options), **keywords)
    if settings.observer:
        settings.observer.passed_on(label, reason)
    if not is_tool:  # The warning comes last, since a broken model needs only ONNX Runtime's own error.
        warn(f"{label} runs on ONNX Runtime, without TensorRT: {reason}", RuntimeWarning)


def _is_compiled(model: Any) -> bool:
    """Whether it is a file that only TensorRT can run, so that ONNX Runtime's error would say less than ours."""
    try:
        return is_compiled(ModelFile(model))
    except TrtEpError:
        return False


@functools.cache
def with_base(kind: Any, ours: Any) -> Any:
    """The class in which `ours` comes between a library's subclass and ONNX Runtime's class."""
    if issubclass(ours, kind):
        return ours
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__doc__": kind.__doc__}
    return type(kind)(kind.__name__, (kind, ours), names)


class PatchedSession(InferenceSession, onnxruntime.InferenceSession):
    """Uses TensorRT whichever providers the library lists, and reports those providers back to it."""

    _patch: Settings
    _library_class: Any
    _real_arguments: tuple[Callable[..., None], Any, Mapping[str, Any]]
    _real_session: Any = None

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        """Reached only by a library that initializes a session twice, or makes one with `type(session)`."""
        real: Any = (kind for kind in type(self).__mro__ if issubclass(kind, onnxruntime.InferenceSession))
        self.__class__ = next(kind for kind in real if not issubclass(kind, InferenceSession))
        onnxruntime.InferenceSession.__init__(self, *arguments, **keywords)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A subclass with `__getstate__` is pickled as itself, since this class cannot be found by its name."""
        if self._library_class.__getstate__ is object.__getstate__:
            raise TypeError("An InferenceSession cannot be pickled or copied")
        return copyreg._reconstructor, (self._library_class, object, None), self.__getstate__()  # type: ignore[attr-defined]

    def run(self, output_names: Names, input_feed: Feed, run_options: Any = None) -> list[Any]:
        if self._state.is_disowned:
            reason = "its session was opened before the process forked, and CUDA cannot be used across a fork"
            return self._run_real(reason, output_names, input_feed, self._for_fallback(run_options))
        try:
            results = super().run(output_names, input_feed, self._for_fallback(run_options))
        except AdapterInOptions:
            return self._run_real("a LoRA adapter would not reach TensorRT", output_names, input_feed, run_options)
        if observer := self._patch.observer:
            observer.ran(self._state)
        return results

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> None:
        super().run_with_iobinding(iobinding, self._for_fallback(run_options))
        if observer := self._patch.observer:
            observer.ran(self._state)

    def run_with_ort_values(self, output_names: Names, input_dict_ort_values: Feed, run_options: Any = None) -> Any:
        return super().run_with_ort_values(output_names, input_dict_ort_values, self._for_fallback(run_options))

    def run_async(
        self, output_names: Names, input_feed: Feed, callback: Any, user_data: Any, run_options: Any = None
    ) -> None:
        super().run_async(output_names, input_feed, callback, user_data, self._for_fallback(run_options))

    @functools.cached_property
    def _sess(self) -> Any:
        return self._real("the program uses the private attribute _sess")._sess

    def _open(self, file: ModelFile, providers: Any, provider_options: Any) -> None:
        request = Request(self._sess_options, providers, provider_options, is_first=not hasattr(self, "_state"))
        listed, derived = request.for_trt_ep(self._keywords, self._patch.provider_options)
        self._tool_settings = derived | {k: v for k, v in self._patch.keywords.items() if k not in KEYWORDS}
        try:
            super()._open(file, listed, None)
        except OptionError as error:
            if not self._keywords.pop("profiles", None):
                raise
            super()._open(file, listed, None)  # A program has several models, and the profiles may be for another.
            warn(f"{file.label} is opened without the patch's profiles: {error}", RuntimeWarning)
        self._provider_options = request.reported(self._provider_options, self._state)
        self._real_session, self._request = None, (providers, provider_options)
        # ONNX Runtime's private attributes, which libraries read.
        self._providers, self._sess_options_initial = list(self._provider_options), self._sess_options
        self._inputs_meta, self._outputs_meta = InferenceSession.get_inputs(self), InferenceSession.get_outputs(self)
        self._model_meta, self._enable_fallback = InferenceSession.get_modelmeta(self), False
        if self._patch.observer:
            self._patch.observer.opened(self, self._state)

    def _for_fallback(self, run_options: Any) -> Any:
        """ONNX Runtime fails a run that asks to shrink an arena which it lacks, as the fallback may lack CUDA's."""
        if run_options is None:
            return None
        if CUDA not in self._provider_options or CUDA in dict(self._state.options.fallback_providers):
            return run_options
        try:
            arenas = run_options.get_run_config_entry(_SHRINKAGE).split(";")
        except RuntimeError:  # ONNX Runtime raises for an entry that is not set.
            return run_options
        check_run_options(run_options, bool(self._state.feeds.overridable))  # The options below would drop an adapter.
        on_host = onnxruntime.RunOptions()  # An entry cannot be changed without a warning, nor the options copied.
        on_host.terminate, on_host.log_severity_level = run_options.terminate, run_options.log_severity_level
        on_host.add_run_config_entry(_SHRINKAGE, ";".join(name for name in arenas if not name.startswith("gpu")))
        return on_host

    def _run_real(self, reason: str, *arguments: Any) -> list[Any]:
        return self._real(reason).run(*arguments)  # type: ignore[no-any-return]

    def _real(self, reason: str) -> Any:
        """ONNX Runtime's own session for the model, opened at first need."""
        if self._real_session is None:
            (open_real, model, keywords), label = self._real_arguments, self._state.file.label
            real = object.__new__(onnxruntime.InferenceSession)
            providers = (["CPUExecutionProvider"], None) if self._state.is_disowned else for_onnxruntime(*self._request)
            open_real(real, model, self._sess_options, *providers, **keywords)
            self._real_session = real
            if self._patch.observer:
                self._patch.observer.passed_on(label, reason)
            warn(f"{label} runs on ONNX Runtime, without TensorRT: {reason}", RuntimeWarning)
        return self._real_session
