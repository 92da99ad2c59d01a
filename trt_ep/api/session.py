"""InferenceSession: ONNX Runtime's API, and what trt_ep adds to it."""

from __future__ import annotations

import copy
import inspect
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType
from typing import Any, Literal, Self

from trt_ep.api.arguments import resolve
from trt_ep.api.binding import IOBinding
from trt_ep.api.explanation import Explanation
from trt_ep.api.ort_value import OrtValue
from trt_ep.api.session_state import SessionState
from trt_ep.api.stats import Stats, explanation_of, stats_of
from trt_ep.compat.context_options import write_compiled
from trt_ep.compat.model_settings import options_in_model
from trt_ep.compat.session_methods import RareMethods
from trt_ep.compat.session_options import SessionOptions
from trt_ep.errors import InvalidArgument, OptionError, suggest
from trt_ep.fallback.ort_model import write_optimized_model
from trt_ep.gpu.tensors import DeviceTensor
from trt_ep.graph.io.model_file import ModelFile
from trt_ep.host import finalizers, forks
from trt_ep.runtime.run import Run
from trt_ep.spec.options import NewShapePolicy
from trt_ep.spec.partitioning import Dim, TensorSpec

Names = Sequence[str] | None
Feed = Mapping[str, Any]

ONNXRUNTIME_KEYWORDS = ("enable_fallback", "disabled_optimizers", "read_config_from_model")


@dataclass(frozen=True)
class NodeArg:
    """An input's or output's name, type and shape, as ONNX Runtime gives them."""

    name: str
    type: str
    shape: list[Dim]


@dataclass(frozen=True)
class ModelMetadata:
    """What a model file says of itself, under ONNX Runtime's names."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession(RareMethods):
    """Runs an ONNX model on TensorRT where it can, and on ONNX Runtime elsewhere. Any thread may call it.

    The first four arguments are ONNX Runtime's. docs/api.md describes the keywords.
    """

    _tool_settings: Mapping[str, Any] = MappingProxyType({})  # See ToolSession.

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        device: Any = None,
        contexts: Literal["shared", "per_thread"] | int = "shared",
        exclusive_profiles: bool = False,
        profiles: Sequence[Mapping[str, Any]] | None = None,
        on_new_shape: NewShapePolicy = "build",
        cache: bool | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        build: bool = True,
        build_timeout: float | None = None,
        precision: Literal["fp16"] | None = None,
        cuda_graph: bool | None = None,
        min_engine_nodes: int | None = None,
        exclude_ops: Sequence[str] | None = None,
        strict: bool = False,
        verify: bool | float = False,
        **unknown: Any,
    ) -> None:
        given = locals()
        for name in (name for name in unknown if name not in ONNXRUNTIME_KEYWORDS):
            valid = [*list(_PARAMETERS)[1:-1], *ONNXRUNTIME_KEYWORDS]
            raise UnknownKeyword(f"InferenceSession has no keyword {name!r}. {suggest(name, valid)}")
        self._keywords = {name: given[name] for name in KEYWORDS if given[name] is not None}
        del given  # The dict refers to `self`, which must die as soon as the user drops it.
        if optimizers := unknown.get("disabled_optimizers"):
            self._keywords["disabled_optimizers"] = optimizers
        file = ModelFile(path_or_bytes)
        self._sess_options = options_in_model(file, unknown.get("read_config_from_model")) or sess_options
        # Optimum, among others, reads these two.
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        self._model_bytes = None if self._model_path else file.data
        self._open(file, providers, provider_options)

    def run(self, output_names: Names, input_feed: Feed, run_options: Any = None) -> list[Any]:
        """Returns the named outputs, or all of them, as arrays that belong to the caller."""
        core = self._state
        results = core.perform(core.run, run_options, _names(output_names) if output_names else (), input_feed)
        return _float8_as_bytes(results) if self._gives_float8 else results

    def run_with_ort_values(
        self, output_names: Names, input_dict_ort_values: Feed, run_options: Any = None
    ) -> list[OrtValue]:
        """As `run`, but takes and returns OrtValues."""
        results = self._state.perform(self._state.run, run_options, _names(output_names or ()), input_dict_ort_values)
        return list(map(OrtValue, results))

    def io_binding(self) -> IOBinding:
        """A new, empty set of inputs and outputs for `run_with_iobinding`."""
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        """Runs on the bound inputs, and leaves each output where it is bound."""
        if not isinstance(iobinding, IOBinding) or iobinding._state is not self._state:
            raise InvalidArgument("The binding must come from this session's io_binding()")
        self._state.perform(iobinding._run, run_options)

    def submit(self, output_names: Names, input_feed: Feed, run_options: Any = None) -> Future[list[Any]]:
        """Copies the inputs and queues a run. Waits only while the queue is full."""
        return self._submit(output_names, input_feed, run_options, block=True)

    async def arun(self, output_names: Names, input_feed: Feed, run_options: Any = None) -> list[Any]:
        """Copies the inputs when it starts, and waits its turn without blocking the event loop."""
        import asyncio  # Slow to import, and whoever awaits this has it already.

        return await asyncio.wrap_future(self._submit(output_names, input_feed, run_options, block=False))

    def run_async(
        self,
        output_names: Names,
        input_feed: Feed,
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Queues a run, and then calls `callback(outputs, user_data, error_message)` on another thread."""

        def deliver(future: Future[list[Any]]) -> None:
            error = "The run was cancelled" if future.cancelled() else future.exception()
            callback([] if error else future.result(), user_data, str(error or ""))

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
        """The present partitioning. It can change at a run that first builds an engine."""
        return explanation_of(self._state)

    def stats(self) -> Stats:
        """The counts of builds, cache hits and runs so far, and of the contexts alive now."""
        finalizers.flush()  # Contexts of threads that have ended go first.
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
        """The inputs that a feed must give, in the model's order."""
        return _node_args(self._state.signature.inputs)

    def get_outputs(self) -> list[NodeArg]:
        """The model's outputs, in the order that `run` returns them."""
        return _node_args(self._state.signature.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The initializers that are also inputs, which a feed may replace."""
        return _node_args(self._state.signature.overridable)

    def get_modelmeta(self) -> ModelMetadata:
        """A copy of the model's metadata."""
        return ModelMetadata(**copy.deepcopy(self._state.signature.metadata))

    def get_session_options(self) -> Any:
        """The options that the session was opened with, or default ones."""
        return self._sess_options or SessionOptions()

    def get_providers(self) -> list[str]:
        """The names of the providers in use, most preferred first."""
        return list(self._provider_options)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """Each provider's options in effect, in a form that `set_providers` takes back."""
        return {name: dict(given) for name, given in self._provider_options.items()}

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """Opens the model again. If that fails, the session stays as it was."""
        core, finalizer = self._state, self._finalizer
        core.check_usable()
        self._open(core.file, providers, provider_options)
        finalizer.detach()
        core.close()

    def enable_fallback(self) -> None:
        """In ONNX Runtime this lets a failed run drop TensorRT unasked. Here that never happens, so it does nothing."""

    disable_fallback = enable_fallback

    def end_profiling(self) -> str:
        """Writes the trace and returns its path, which is empty if profiling is off."""
        trace, self._state.trace = self._state.trace, None
        return trace.write() if trace else ""

    def get_profiling_start_time_ns(self) -> int:
        """When the trace began, in nanoseconds since the epoch, or 0 if profiling is off."""
        return self._profiling_started

    def _open(self, file: ModelFile, providers: Any, provider_options: Any) -> None:
        keywords = self._keywords | {**self._tool_settings}
        with forks.blocked():
            setup = resolve(self._sess_options, providers, provider_options, keywords, file)
            write_optimized_model(self._model_path or file.data, self._sess_options, setup.options.fallback_providers)
        core = SessionState(file, setup.options, setup.device)
        if setup.options.output and "output" not in self._tool_settings:
            try:
                write_compiled(core)
            except BaseException:
                core.close(abort=True)
                raise
        self._state = core
        self._provider_options, self._tensorrt_name = setup.providers, next(iter(setup.providers))
        self._gives_float8 = any(spec.type == "tensor(float8e4m3fn)" for spec in core.signature.outputs)
        self._profiling_started = core.trace.started_ns if core.trace else 0
        self._finalizer = weakref.finalize(self, finalizers.defer, core.close_unattended)
        self._finalizer.atexit = False

    def _submit(
        self,
        output_names: Names,
        feed: Feed,
        run_options: Any,
        block: bool,
        callback: Callable[[Any], None] | None = None,
    ) -> Future[list[Any]]:
        core = self._state

        def snapshot(run: Run) -> dict[str, Any]:
            copies = {
                name: core.gpu.clone(value) if core.gpu and type(value) is DeviceTensor else copy.deepcopy(value)
                for name, value in core.feeds.check(feed).items()
            }
            if core.gpu and DeviceTensor in map(type, copies.values()):
                core.gpu.synchronize()  # On the user's stream the copies are only queued, and the caller may write.
            return copies

        work = partial(self._run_snapshot, core, _names(output_names or ()), core.perform(snapshot, None), run_options)
        return core.dispatcher.submit(work, block, callback)

    def _run_snapshot(self, core: SessionState, names: tuple[str, ...], feeds: Feed, run_options: Any) -> list[Any]:
        """A method, so that queued work keeps the session open."""
        results = core.perform(core.execute, run_options, names, feeds)
        return _float8_as_bytes(results) if self._gives_float8 else results


_PARAMETERS = inspect.signature(InferenceSession.__init__).parameters
KEYWORDS = tuple(name for name, parameter in _PARAMETERS.items() if parameter.kind is parameter.KEYWORD_ONLY)


class UnknownKeyword(OptionError, TypeError):
    """A keyword that InferenceSession lacks. It is also a TypeError, as Python would raise."""


def _names(output_names: Sequence[str]) -> tuple[str, ...]:
    if isinstance(output_names, str):
        raise InvalidArgument(f"output_names must be a list, such as [{output_names!r}], or None")
    return tuple(output_names)


def _float8_as_bytes(results: list[Any]) -> list[Any]:
    """ONNX Runtime's `run` gives this one float8 type, as uint8."""
    return [each.view("uint8") if str(getattr(each, "dtype", "")) == "float8_e4m3fn" else each for each in results]


def _node_args(specs: Sequence[TensorSpec]) -> list[NodeArg]:
    return [NodeArg(spec.name, spec.type, list(spec.shape or ())) for spec in specs]
