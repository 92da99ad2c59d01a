"""Runs a subgraph on ONNX Runtime."""

from __future__ import annotations

import ctypes
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from trt_ep.errors import from_onnxruntime
from trt_ep.fallback import given_weights
from trt_ep.host import forks
from trt_ep.host.locks import process_lock
from trt_ep.spec import dtypes
from trt_ep.spec.digest import Bytes
from trt_ep.spec.options import Provider, SessionOptions
from trt_ep.spec.partitioning import Subgraph

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"

DATA_FOLDER = "session.model_external_initializers_file_folder_path"

_COMPILE = "ep.context_enable"
_borrowing_options = process_lock()  # This is held to read a user's session options, or to change them for a while.


class OrtModel:
    """An ONNX Runtime session that raises trt_ep's errors, and takes and gives bfloat16 and float8 arrays too."""

    def __init__(
        self,
        subgraph: Subgraph,
        session_options: SessionOptions,
        providers: Sequence[Provider] = ((CPU, {}),),
        disabled_optimizers: Sequence[str] = (),
        **overrides: object,
    ) -> None:
        """`overrides` are attributes of the session options, for this session alone."""
        # The subgraph's weights lie beside it, wherever the user has put those of the model.
        entries = {DATA_FOLDER: ""} if subgraph.weights else {}
        with _borrow(session_options, overrides, entries) as options, _on_disk_if_large(subgraph) as model:
            try:
                self.session = ort.InferenceSession(
                    model, options, list(providers), enable_fallback=False, disabled_optimizers=disabled_optimizers
                )
            except Exception as error:
                raise from_onnxruntime(error) from None
        given_weights.check_none_added(self.session, session_options)
        self._wrapped_inputs = [arg.name for arg in self.session.get_inputs() if arg.type in dtypes.NOT_IN_NUMPY]
        self._wrapped_outputs = any(arg.type in dtypes.NOT_IN_NUMPY for arg in self.session.get_outputs())

    def run(
        self, names: Sequence[str] | None, feeds: Mapping[str, Any], run_options: ort.RunOptions | None = None
    ) -> list[Any]:
        """Returns the named outputs, or all of them if `names` is None."""
        try:
            if self._wrapped_outputs:  # ONNX Runtime's `run` cannot convert them.
                wrapped = {name: wrap(value) for name, value in feeds.items()}
                return list(map(unwrap, self.session.run_with_ort_values(names, wrapped, run_options)))
            if self._wrapped_inputs:
                feeds = {**feeds, **{name: wrap(feeds[name]) for name in self._wrapped_inputs}}
            return self.session.run(names, feeds, run_options)  # type: ignore[no-any-return]
        except Exception as error:
            raise from_onnxruntime(error) from None


@forks.blocked()
def one_off(subgraph: Subgraph, session_options: SessionOptions = None, threads: int = 0) -> OrtModel:
    """Returns a session that runs the nodes as they are written, and leaves failures to its caller to report."""
    unoptimized = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings = {"graph_optimization_level": unoptimized, "log_severity_level": 4, "intra_op_num_threads": threads}
    return OrtModel(subgraph, session_options, **settings)


def wrap(array: dtypes.Array) -> ort.OrtValue:
    """Returns an array as ONNX Runtime's own OrtValue, also for the types that NumPy lacks."""
    array = np.asarray(array, order="C")
    element = dtypes.BY_NUMPY.get(array.dtype.name)
    if element and element.name in dtypes.NOT_IN_NUMPY:
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(f"u{array.itemsize}"), element.onnx)
    return ort.OrtValue.ortvalue_from_numpy(array)


def unwrap(value: ort.OrtValue) -> dtypes.Array:
    """Returns a host OrtValue as an array, also for the types that NumPy lacks."""
    if value.data_type() not in dtypes.NOT_IN_NUMPY:
        return value.numpy()  # type: ignore[no-any-return]
    array = np.empty(value.shape(), dtypes.BY_NAME[value.data_type()].dtype)
    ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array


@contextmanager
def _borrow(
    options: SessionOptions, overrides: Mapping[str, object], entries: Mapping[str, str]
) -> Iterator[ort.SessionOptions]:
    """Lends session options with the overrides, and with `entries` in place of those that the caller has set.

    Options cannot be copied, so the caller's are changed meanwhile.
    """
    if options is None:
        options = ort.SessionOptions()
        options.log_severity_level = 4  # Each failure comes back as an exception.
        # Threads that spin after one step would starve the next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        for name, value in overrides.items():
            setattr(options, name, value)
        yield options
        return
    # Profiling and an optimized model's path would each write one file for each step.
    changes = {"enable_profiling": False, "optimized_model_filepath": "", **overrides}
    with _borrowing_options, _without_warning_of_providers(options):
        before = {name: getattr(options, name) for name in changes}
        # Compiling would also write a file for each step, or fail because a step has no path.
        entries = {_COMPILE: "0", **entries}
        given = {name: config_entry(options, name) for name in entries}
        replaced = {name: value for name, value in given.items() if value not in ("", entries[name])}
        try:
            for name, value in changes.items():
                setattr(options, name, value)
            for name in replaced:
                options.add_session_config_entry(name, entries[name])
            yield options
        finally:
            for name, value in before.items():
                setattr(options, name, value)
            for name, value in replaced.items():
                options.add_session_config_entry(name, value)


def config_entry(options: SessionOptions, name: str) -> str:
    """Returns a session entry's value, which is empty if it is not set."""
    with _borrowing_options, suppress(RuntimeError):  # ONNX Runtime raises for an entry that is not set.
        return str(options.get_session_config_entry(name)) if options is not None else ""
    return ""


@contextmanager
def _without_warning_of_providers(options: SessionOptions) -> Iterator[None]:
    """Hides ONNX Runtime's warning that both the options and the argument name providers, since they agree."""
    if not options.has_providers():
        yield
        return
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Specified 'providers'/'provider_options' when creating")
        yield


def optimized_model_path(options: SessionOptions) -> str:
    """Returns where the caller wants ONNX Runtime's optimized model written, which is empty for nowhere."""
    with _borrowing_options:
        return str(options.optimized_model_filepath)


def write_optimized_model(model: str | Bytes, options: SessionOptions, providers: Sequence[Provider]) -> None:
    """Has ONNX Runtime write the whole model as it would run it, if the options ask for that."""
    if options is None:
        return
    path = optimized_model_path(options)
    if not path:
        return
    with _borrow(options, {"optimized_model_filepath": path}, {}):
        try:
            ort.InferenceSession(model, options, list(providers), enable_fallback=False)
        except Exception as error:
            failure = from_onnxruntime(error)  # For a missing folder, ONNX Runtime says only "SystemError : 2".
            raise type(failure)(f"Loading the model or saving it optimized as {path!r} failed: {failure}") from None


def thread_count(options: SessionOptions) -> int:
    """Returns how many threads the caller wants for an operator, or 0 if that is left to ONNX Runtime."""
    with _borrowing_options:
        return int(options.intra_op_num_threads) if options is not None else 0


def profile_prefix(options: SessionOptions) -> str | None:
    """Returns the start of the path at which the caller wants a trace, or None if profiling is off."""
    with _borrowing_options:
        return options.profile_file_prefix if options is not None and options.enable_profiling else None


@contextmanager
def _on_disk_if_large(subgraph: Subgraph) -> Iterator[bytes | str]:
    """Gives the model's bytes, or a temporary file's path if its weights are too large for one protobuf message."""
    if not subgraph.weights:
        yield subgraph.model
        return
    with tempfile.TemporaryDirectory(prefix="trt_ep-", ignore_cleanup_errors=True) as folder:
        for index, data in enumerate(subgraph.weights.values()):
            Path(folder, str(index)).write_bytes(data)
        Path(folder, "model.onnx").write_bytes(subgraph.model)
        yield str(Path(folder, "model.onnx"))
