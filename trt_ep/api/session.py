"""InferenceSession: ONNX Runtime's API, and what trt_ep adds to it."""

from __future__ import annotations

import copy
import inspect
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Literal, Self

import onnxruntime

from trt_ep.api.arguments import resolve
from trt_ep.api.binding import IOBinding
from trt_ep.api.compiled_output import write_compiled
from trt_ep.api.device_choice import DeviceArgument
from trt_ep.api.explain import explain
from trt_ep.api.explanation import Explanation
from trt_ep.api.ort_value import ElementTypeArgument, OrtValue, zeros_on
from trt_ep.api.session_state import SessionState
from trt_ep.api.settings import Settings
from trt_ep.api.stats import Stats, stats_of
from trt_ep.compat.model_info import ModelArgument, ModelMetadata, NodeArg, node_args
from trt_ep.compat.model_settings import options_in_model
from trt_ep.compat.providers import ProviderOptionsArgument, ProvidersArgument
from trt_ep.compat.session_methods import OrtCompatMethods
from trt_ep.compat.session_options import SessionOptions
from trt_ep.errors import InvalidArgument, OptionError, suggest
from trt_ep.fallback.ort_model import write_optimized_model
from trt_ep.gpu.tensors import DeviceTensor
from trt_ep.graph.io.model_file import ModelFile
from trt_ep.host import finalizers, forks
from trt_ep.runtime.run import Run
from trt_ep.spec.options import NewShapePolicy

OutputNames = Sequence[str] | None
Feed = Mapping[str, Any]

ONNXRUNTIME_KEYWORDS = ("enable_fallback", "disabled_optimizers", "read_config_from_model")


class InferenceSession(OrtCompatMethods):
    """Runs an ONNX model on TensorRT where it can, and on ONNX Runtime elsewhere. Any thread may call it.

    The first four arguments are ONNX Runtime's. docs/api.md describes the keywords.
    """

    _state: SessionState
    _internal_keywords: tuple[str, ...] = ()  # trt_ep's own subclasses take these keywords too.

    def __init__(
        self,
        path_or_bytes: ModelArgument,
        sess_options: onnxruntime.SessionOptions | None = None,
        providers: ProvidersArgument = None,
        provider_options: ProviderOptionsArgument = None,
        *,
        device: DeviceArgument = None,
        contexts: Literal["shared", "per_thread"] | int = "shared",
        exclusive_profiles: bool = False,
        profiles: Sequence[Mapping[str, Any]] | None = None,
        on_new_shape: NewShapePolicy = "build",
        cache: bool | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        build: bool = True,
        build_timeout: float | None = None,
        precision: Literal["fp16"] | None = None,
        keep_fp32: Sequence[str] | None = None,
        cuda_graph: bool | None = None,
        min_engine_nodes: int | None = None,
        exclude_ops: Sequence[str] | None = None,
        strict: bool = False,
        verify: bool | float | None = None,
        **other_keywords: Any,
    ) -> None:
        for name in other_keywords:
            if name not in (*ONNXRUNTIME_KEYWORDS, *self._internal_keywords):
                valid = [
                    "path_or_bytes",
                    "sess_options",
                    "providers",
                    "provider_options",
                    *KEYWORDS,
                    *ONNXRUNTIME_KEYWORDS,
                ]
                raise UnknownKeyword(f"InferenceSession has no keyword {name!r}. {suggest(name, valid)}")
        keywords = {
            "device": device,
            "contexts": contexts,
            "exclusive_profiles": exclusive_profiles,
            "profiles": profiles,
            "on_new_shape": on_new_shape,
            "cache": cache,
            "cache_dir": cache_dir,
            "build": build,
            "build_timeout": build_timeout,
            "precision": precision,
            "keep_fp32": keep_fp32,
            "cuda_graph": cuda_graph,
            "min_engine_nodes": min_engine_nodes,
            "exclude_ops": exclude_ops,
            "strict": strict,
            "verify": verify,
            **other_keywords,
        }
        self._keywords: dict[str, Any] = {name: value for name, value in keywords.items() if value is not None}
        file = ModelFile(path_or_bytes)
        self._sess_options = options_in_model(file, other_keywords.get("read_config_from_model")) or sess_options
        # ONNX Runtime has these two private attributes, and libraries such as Optimum read them.
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        self._model_bytes = None if self._model_path else file.data
        self._open(file, providers, provider_options, self._keywords)

    def run(
        self, output_names: OutputNames, input_feed: Feed, run_options: onnxruntime.RunOptions | None = None
    ) -> list[Any]:
        """Runs the model. Returns the named outputs, or all of them, as arrays that belong to the caller."""
        state = self._state
        names = _as_names(output_names) if output_names else ()
        results = state.perform(state.run, run_options, names, input_feed)
        return _float8_as_bytes(results) if self._gives_float8 else results

    def run_with_ort_values(
        self, output_names: OutputNames, input_dict_ort_values: Feed, run_options: onnxruntime.RunOptions | None = None
    ) -> list[OrtValue]:
        """Runs the model as `run` does, but takes and returns OrtValues."""
        results = self._state.perform(
            self._state.run, run_options, _as_names(output_names or ()), input_dict_ort_values
        )
        return list(map(OrtValue, results))

    def io_binding(self) -> IOBinding:
        """Returns a new, empty set of inputs and outputs for `run_with_iobinding`."""
        return IOBinding(self)

    def create_ortvalue_from_shape_and_type(
        self,
        shape: Sequence[int],
        element_type: ElementTypeArgument,
        device_type: str,
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        """Returns a new OrtValue on the host or on a GPU."""
        gpu = self._state.gpu
        if gpu and device_type in ("cuda", "gpu") and device_id == gpu.cuda.ordinal:
            return zeros_on(gpu.cuda.device, shape, element_type)
        return OrtValue.ortvalue_from_shape_and_type(shape, element_type, device_type, device_id)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: onnxruntime.RunOptions | None = None) -> None:
        """Runs on the bound inputs, and leaves each output where it is bound."""
        if not isinstance(iobinding, IOBinding) or iobinding._state is not self._state:
            raise InvalidArgument("The binding must come from this session's io_binding()")
        self._state.perform(iobinding._run, run_options)

    def submit(
        self, output_names: OutputNames, input_feed: Feed, run_options: onnxruntime.RunOptions | None = None
    ) -> Future[list[Any]]:
        """Copies the inputs and queues a run, waiting only while the queue is full. Returns the outputs' future."""
        return self._submit(output_names, input_feed, run_options, block=True)

    async def arun(
        self, output_names: OutputNames, input_feed: Feed, run_options: onnxruntime.RunOptions | None = None
    ) -> list[Any]:
        """Copies the inputs when it starts, and waits its turn without blocking the event loop."""
        import asyncio  # asyncio is slow to import, and a program that awaits this has imported it already.

        return await asyncio.wrap_future(self._submit(output_names, input_feed, run_options, block=False))

    def run_async(
        self,
        output_names: OutputNames,
        input_feed: Feed,
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: onnxruntime.RunOptions | None = None,
    ) -> None:
        """Queues a run, and then calls `callback(outputs, user_data, error_message)` on another thread."""

        def deliver(future: Future[list[Any]]) -> None:
            if future.cancelled():
                callback([], user_data, "The run was cancelled")
            elif future.exception():
                callback([], user_data, str(future.exception()))
            else:
                callback(future.result(), user_data, "")

        self._submit(output_names, input_feed, run_options, block=True, callback=deliver)

    def warmup(self, *feeds: Feed) -> None:
        """Runs each feed, building what it needs whatever `on_new_shape` says, then creates contexts and runs each."""

        def warm(run: Run) -> None:
            run.warming = {}
            for feed in feeds:
                self._state.run(run, (), feed)
            for manager in self._state.program.managers:
                manager.runner.warm(run)

        self._state.perform(warm, None)

    def explain(self) -> Explanation:
        """Returns what runs where, and why. That can change at a run that first builds an engine."""
        return explain(self._state)

    def stats(self) -> Stats:
        """Returns the counts of builds, cache hits and runs so far, and of the contexts alive now."""
        finalizers.flush()  # This frees the contexts of threads that have ended, so that they are not counted.
        return stats_of(self._state)

    def close(self) -> None:
        """Lets runs under way and in the queue finish, stops any other build, and frees everything."""
        self._state.close()
        self._finalizer.detach()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is KeyboardInterrupt:
            self._state.close(abort=True)
        self.close()

    def get_inputs(self) -> list[NodeArg]:
        """Returns the inputs that a feed must give, in the model's order."""
        return node_args(self._state.signature.inputs)

    def get_outputs(self) -> list[NodeArg]:
        """Returns the model's outputs, in the order that `run` returns them."""
        return node_args(self._state.signature.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """Returns the initializers that are also inputs, which a feed may replace."""
        return node_args(self._state.signature.overridable)

    def get_modelmeta(self) -> ModelMetadata:
        """Returns a copy of the model's metadata."""
        return ModelMetadata(**copy.deepcopy(self._state.signature.metadata))

    def get_session_options(self) -> onnxruntime.SessionOptions:
        """Returns the options that the session was opened with, or default ones."""
        return self._sess_options or SessionOptions()

    def get_providers(self) -> list[str]:
        """Returns the names of the providers in use, most preferred first."""
        return list(self._provider_options)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """Returns each provider's options in effect, in a form that `set_providers` takes back."""
        return {name: dict(given) for name, given in self._provider_options.items()}

    def set_providers(
        self, providers: ProvidersArgument = None, provider_options: ProviderOptionsArgument = None
    ) -> None:
        """Opens the model again with these providers. If that fails, the session stays as it was."""
        old_state = self._state
        old_finalizer = self._finalizer
        old_state.check_usable()
        self._open(old_state.file, providers, provider_options, self._keywords)
        old_finalizer.detach()
        old_state.close()

    def end_profiling(self) -> str:
        """Writes the trace and returns its path, which is empty if profiling is off."""
        trace = self._state.trace
        self._state.trace = None
        return trace.write() if trace else ""

    def get_profiling_start_time_ns(self) -> int:
        """Returns when the trace began, in nanoseconds since the epoch, or 0 if profiling is off."""
        return self._profiling_started

    def _open(
        self,
        file: ModelFile,
        providers: ProvidersArgument,
        provider_options: ProviderOptionsArgument,
        keywords: Settings,
    ) -> None:
        """Opens the model, and only then replaces the session's state."""
        with forks.blocked():
            setup = resolve(file, self._sess_options, providers, provider_options, keywords)
            write_optimized_model(self._model_path or file.data, self._sess_options, setup.options.fallback_providers)
        state = SessionState(file, setup.options, setup.device)
        # A ToolSession that is given an `output` writes it later, after its sample inputs have run.
        if setup.options.output and "output" not in keywords:
            try:
                write_compiled(state)
            except BaseException:
                state.close(abort=True)
                raise
        self._state = state
        self._provider_options = setup.providers
        self._tensorrt_name = next(iter(setup.providers))
        self._gives_float8 = any(spec.type == "tensor(float8e4m3fn)" for spec in state.signature.outputs)
        self._profiling_started = state.trace.started_ns if state.trace else 0
        self._finalizer = weakref.finalize(self, finalizers.defer, state.close_unattended)
        self._finalizer.atexit = False

    def _submit(
        self,
        output_names: OutputNames,
        feed: Feed,
        run_options: onnxruntime.RunOptions | None,
        block: bool,
        callback: Callable[[Future[list[Any]]], None] | None = None,
    ) -> Future[list[Any]]:
        state = self._state
        names = _as_names(output_names or ())
        copies = state.perform(lambda _: _copy_feed(state, feed), None)
        work = partial(self._run_queued, state, names, copies, run_options)
        return state.dispatcher.submit(work, block, callback)

    def _run_queued(
        self, state: SessionState, names: tuple[str, ...], feeds: Feed, run_options: onnxruntime.RunOptions | None
    ) -> list[Any]:
        """Runs a feed that is already checked. It is a method so that queued work keeps the session alive."""
        results = state.perform(state.execute, run_options, names, feeds)
        return _float8_as_bytes(results) if self._gives_float8 else results


_PARAMETERS = inspect.signature(InferenceSession.__init__).parameters
KEYWORDS = tuple(name for name, parameter in _PARAMETERS.items() if parameter.kind is parameter.KEYWORD_ONLY)


class UnknownKeyword(OptionError, TypeError):
    """A keyword that InferenceSession lacks. It is also a TypeError, as Python would raise."""


def _as_names(output_names: Sequence[str]) -> tuple[str, ...]:
    if isinstance(output_names, str):
        raise InvalidArgument(f"output_names must be a list, such as [{output_names!r}], or None")
    return tuple(output_names)


def _copy_feed(state: SessionState, feed: Feed) -> dict[str, Any]:
    """Checks a feed and returns a copy, so that the caller may change its tensors at once. The GPU must be current."""
    gpu = state.gpu
    copies = {}
    for name, value in state.feeds.check(feed).items():
        if gpu and type(value) is DeviceTensor:
            copies[name] = gpu.clone(value)
        else:
            copies[name] = copy.deepcopy(value)
    if gpu and DeviceTensor in map(type, copies.values()):
        gpu.synchronize()  # On the user's stream the copies have only been queued so far.
    return copies


def _float8_as_bytes(results: list[Any]) -> list[Any]:
    """Returns the results with each float8e4m3fn array viewed as uint8, which is how ONNX Runtime's `run` gives it."""
    return [each.view("uint8") if str(getattr(each, "dtype", "")) == "float8_e4m3fn" else each for each in results]
