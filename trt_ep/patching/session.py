"""What an `onnxruntime.InferenceSession` becomes under `trt_ep.patch`."""

from __future__ import annotations

import copyreg
import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import onnxruntime

from trt_ep.api.binding import IOBinding
from trt_ep.api.device_choice import demands_device
from trt_ep.api.ort_value import OrtValue
from trt_ep.api.session import KEYWORDS, ONNXRUNTIME_KEYWORDS, Feed, InferenceSession, OutputNames
from trt_ep.api.session_state import SessionState
from trt_ep.api.settings import Settings
from trt_ep.compat.model_info import ModelArgument
from trt_ep.compat.option_weights import check_run_options
from trt_ep.compat.providers import ProviderOptionsArgument, ProvidersArgument, pair_providers
from trt_ep.compat.session_options import chosen_providers
from trt_ep.errors import AdapterInOptions, DeviceError, OptionError, TrtEpError, warn
from trt_ep.fallback.ort_model import CPU, CUDA, optimized_model_path
from trt_ep.graph.io.model_file import ModelFile
from trt_ep.patching.providers import as_reported, for_onnxruntime, for_trt_ep, without_unknown
from trt_ep.store.compiled.reader import is_compiled

_SHRINKAGE = "memory.enable_memory_arena_shrinkage"


class Observer(Protocol):
    """Is told what becomes of each session, so that `trt-ep exec` can report it."""

    def opened(self, session: InferenceSession, state: SessionState) -> None:
        """A session has opened on trt_ep, or has been opened again by `set_providers`."""

    def ran(self, state: SessionState) -> None:
        """A call of `run` or `run_with_iobinding` has succeeded."""

    def passed_on(self, model: str, reason: str) -> None:
        """A model has gone to ONNX Runtime's own session, for this reason."""


@dataclass(frozen=True)
class PatchSettings:
    """What a patch gives to each session. They win over the library's own provider options."""

    keywords: Settings
    provider_options: Mapping[str, Any] = field(default_factory=dict)
    observer: Observer | None = None

    def overlaid(self, later: PatchSettings) -> PatchSettings:
        """Returns these settings, with the keywords of a later patch on top."""
        return PatchSettings({**self.keywords, **later.keywords}, self.provider_options, self.observer)


def take_over(
    session: onnxruntime.InferenceSession,
    open_real: Callable[..., None],
    settings: PatchSettings,
    /,
    path_or_bytes: ModelArgument,
    sess_options: onnxruntime.SessionOptions | None = None,
    providers: ProvidersArgument = None,
    provider_options: ProviderOptionsArgument = None,
    **keywords: Any,
) -> None:
    """Initializes a new object of ONNX Runtime's class, or of a subclass, as a PatchedSession.

    If trt_ep cannot open the model, `open_real`, which is ONNX Runtime's own `__init__`, opens it with a warning.
    """
    label = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else "The model in memory"

    def pass_on(reason: str) -> None:
        open_real(session, path_or_bytes, sess_options, *for_onnxruntime(providers, provider_options), **keywords)
        if settings.observer:
            settings.observer.passed_on(label, reason)

    if isinstance(sess_options, onnxruntime.SessionOptions) and optimized_model_path(sess_options):
        pass_on("its session writes an optimized model")
        return

    known = {name: value for name, value in keywords.items() if name in (*KEYWORDS, *ONNXRUNTIME_KEYWORDS)}
    our_keywords = {**settings.keywords, **known}
    library_class: type = type(session)
    attributes = dict(vars(session))
    try:
        session.__class__ = with_base(library_class, PatchedSession)
        session._patch = settings
        session._library_class = library_class
        session._real_arguments = open_real, path_or_bytes, keywords
        InferenceSession.__init__(session, path_or_bytes, sess_options, providers, provider_options, **our_keywords)
        return
    except Exception as error:
        demanded_device_failed = isinstance(error, DeviceError) and demands_device(our_keywords.get("device"))
        if our_keywords.get("strict") or demanded_device_failed:
            raise
        session.__class__ = library_class
        session.__dict__ = attributes
        if _is_compiled(path_or_bytes):
            raise
        reason = str(error) or type(error).__name__
    pass_on(reason)
    # The warning comes last, since a broken model needs only ONNX Runtime's own error.
    warn(f"{label} runs on ONNX Runtime, without TensorRT: {reason}", RuntimeWarning)


def _is_compiled(model: ModelArgument) -> bool:
    """Whether the model is a compiled file. Only TensorRT can run one, so ONNX Runtime's error would mislead."""
    try:
        return is_compiled(ModelFile(model))
    except TrtEpError:
        return False


@functools.cache
def with_base(library_class: type, base: type) -> type:
    """Returns a class in which trt_ep's `base` comes between a library's subclass and ONNX Runtime's class."""
    if issubclass(base, library_class):
        return base
    attributes = {name: getattr(library_class, name) for name in ("__module__", "__qualname__", "__doc__")}
    metaclass: Callable[..., type] = type(library_class)
    return metaclass(library_class.__name__, (library_class, base), attributes)


class PatchedSession(InferenceSession, onnxruntime.InferenceSession):  # type: ignore[misc]
    """Uses TensorRT whichever providers the library lists, and reports those providers back to it."""

    _patch: PatchSettings
    _library_class: Any
    _real_arguments: tuple[Callable[..., None], ModelArgument, Mapping[str, Any]]
    _real_session: onnxruntime.InferenceSession | None = None
    _internal_keywords = ("repro_folder",)  # `trt-ep exec --save-failures` gives it.

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        """Turns the object back into the library's class, and initializes that, which goes through the patch again.

        Only a library that initializes a session twice, or makes one with `type(session)`, gets here.
        """
        for kind in type(self).__mro__:
            if issubclass(kind, onnxruntime.InferenceSession) and not issubclass(kind, InferenceSession):
                self.__class__ = kind  # type: ignore[assignment]
                break
        onnxruntime.InferenceSession.__init__(self, *arguments, **keywords)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles a subclass that has `__getstate__` as the library's class, since this one has no importable name."""
        if self._library_class.__getstate__ is object.__getstate__:
            raise TypeError("An InferenceSession cannot be pickled or copied")
        return copyreg._reconstructor, (self._library_class, object, None), self.__getstate__()  # type: ignore[attr-defined]

    def run(
        self, output_names: OutputNames, input_feed: Feed, run_options: onnxruntime.RunOptions | None = None
    ) -> list[Any]:
        if self._state.is_disowned:
            reason = "its session was opened before the process forked, and CUDA cannot be used across a fork"
            return self._run_real(reason, output_names, input_feed, self._for_fallback(run_options))
        try:
            results = super().run(output_names, input_feed, self._for_fallback(run_options))
        except AdapterInOptions:
            return self._run_real("a LoRA adapter would not reach TensorRT", output_names, input_feed, run_options)
        if self._patch.observer:
            self._patch.observer.ran(self._state)
        return results

    def run_with_iobinding(self, iobinding: IOBinding, run_options: onnxruntime.RunOptions | None = None) -> None:
        super().run_with_iobinding(iobinding, self._for_fallback(run_options))
        if self._patch.observer:
            self._patch.observer.ran(self._state)

    def run_with_ort_values(
        self, output_names: OutputNames, input_dict_ort_values: Feed, run_options: onnxruntime.RunOptions | None = None
    ) -> list[OrtValue]:
        return super().run_with_ort_values(output_names, input_dict_ort_values, self._for_fallback(run_options))

    def run_async(
        self,
        output_names: OutputNames,
        input_feed: Feed,
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: onnxruntime.RunOptions | None = None,
    ) -> None:
        super().run_async(output_names, input_feed, callback, user_data, self._for_fallback(run_options))

    @functools.cached_property
    def _sess(self) -> Any:
        return self._real("the program uses the private attribute _sess")._sess

    def _open(
        self,
        file: ModelFile,
        providers: ProvidersArgument,
        provider_options: ProviderOptionsArgument,
        keywords: Settings,
    ) -> None:
        requested = pair_providers(providers or chosen_providers(self._sess_options), provider_options)
        if not hasattr(self, "_state"):  # As in ONNX Runtime, an unknown name is an error only in `set_providers`.
            requested = without_unknown(requested)
        listed, from_cuda = for_trt_ep(requested, keywords, self._patch.provider_options)
        added = {**from_cuda, "may_run_as_written": False}  # ONNX Runtime's own session serves such a model better.
        try:
            super()._open(file, listed, None, {**keywords, **added})
        except OptionError as error:
            # A program may have several models, and the patch's profiles may be meant for another.
            if not self._keywords.pop("profiles", None):
                raise
            super()._open(file, listed, None, {**self._keywords, **added})
            warn(f"{file.label} is opened without the patch's profiles: {error}", RuntimeWarning)
        self._provider_options = as_reported(requested, self._provider_options, self._state.gpu)
        self._real_session = None
        self._provider_arguments = (providers, provider_options)

        # ONNX Runtime has these private attributes, and libraries read them.
        self._providers = list(self._provider_options)
        self._sess_options_initial = self._sess_options
        self._inputs_meta = InferenceSession.get_inputs(self)
        self._outputs_meta = InferenceSession.get_outputs(self)
        self._model_meta = InferenceSession.get_modelmeta(self)
        self._enable_fallback = False
        if self._patch.observer:
            self._patch.observer.opened(self, self._state)

    def _for_fallback(self, run_options: onnxruntime.RunOptions | None) -> onnxruntime.RunOptions | None:
        """Returns the run options without a request to shrink the arena of a CUDA provider that is not there.

        The library was told that it has that provider, and ONNX Runtime fails a run that names an arena which it lacks.
        """
        if run_options is None:
            return None
        if CUDA not in self._provider_options or CUDA in dict(self._state.options.fallback_providers):
            return run_options
        try:
            arenas = run_options.get_run_config_entry(_SHRINKAGE).split(";")
        except RuntimeError:  # ONNX Runtime raises for an entry that is not set.
            return run_options
        check_run_options(run_options, bool(self._state.feeds.overridable))  # The options below would drop an adapter.
        on_host = onnxruntime.RunOptions()  # RunOptions cannot be copied, and changing an entry logs a warning.
        on_host.terminate = run_options.terminate
        on_host.log_severity_level = run_options.log_severity_level
        on_host.add_run_config_entry(_SHRINKAGE, ";".join(name for name in arenas if not name.startswith("gpu")))
        return on_host

    def _run_real(self, reason: str, *arguments: Any) -> list[Any]:
        return self._real(reason).run(*arguments)  # type: ignore[no-any-return]

    def _real(self, reason: str) -> onnxruntime.InferenceSession:
        """Returns ONNX Runtime's own session for the model. The first call opens it, and warns with the reason."""
        if self._real_session is not None:
            return self._real_session
        open_real, model, keywords = self._real_arguments
        providers, provider_options = for_onnxruntime(*self._provider_arguments)
        if self._state.is_disowned:  # A forked child cannot use CUDA.
            providers = [CPU]
            provider_options = None
        real = object.__new__(onnxruntime.InferenceSession)
        open_real(real, model, self._sess_options, providers, provider_options, **keywords)
        self._real_session = real
        label = self._state.file.label
        if self._patch.observer:
            self._patch.observer.passed_on(label, reason)
        warn(f"{label} runs on ONNX Runtime, without TensorRT: {reason}", RuntimeWarning)
        return real
