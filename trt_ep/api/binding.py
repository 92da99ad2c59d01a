"""ONNX Runtime's IOBinding: inputs and outputs that stay where they are."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, Protocol

import numpy as np
import onnxruntime

from trt_ep.api.arrangement import Arrangement
from trt_ep.api.ort_value import ElementTypeArgument, OrtValue, Tensor, checked_shape, element_dtype, host_array
from trt_ep.api.session_state import SessionState
from trt_ep.errors import InvalidArgument, suggest
from trt_ep.gpu import dlpack
from trt_ep.gpu import tensors as device_tensors
from trt_ep.gpu.cuda import LEGACY_STREAM
from trt_ep.gpu.imports import StreamWaits, check_location, import_tensor, is_foreign_tensor
from trt_ep.gpu.tensors import DeviceResources, DeviceTensor, check_fits
from trt_ep.runtime.run import Run
from trt_ep.spec import dtypes

_version = attrgetter("version")


class _Session(Protocol):
    """What a binding needs of its InferenceSession."""

    _state: SessionState


class IOBinding(onnxruntime.IOBinding):
    """Inputs and outputs that are bound by reference, and are read or written when the binding is run.

    Only one thread may use a binding at a time. A decoder runs one for each token, so a run checks only what has been
    bound since the last run, and the tensors that other libraries may have written.
    """

    def __init__(self, session: _Session) -> None:
        self._session = session  # The binding keeps the session alive, since a session that is dropped closes itself.
        self._state = session._state
        self._gpu = session._state.gpu
        self._rules = session._state.feeds.rules
        self._ordinal = self._gpu.cuda.ordinal if self._gpu else 0
        self._output_types = {spec.name: spec.type for spec in self._state.signature.outputs}

        # These hold the values as the caller bound them. An output that each run allocates is "cpu" or "cuda".
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, Any] = {}
        # These hold the same values as a run takes them. A stale name must be converted again before the next run.
        self._feeds: dict[str, Any] = {}
        self._targets: dict[str, Any] = {}
        self._stale_inputs: set[str] = set()
        self._stale_outputs: set[str] = set()
        self._is_complete = False  # Whether `_feeds` is known to have every required input.
        self._last_checked: object = None  # The shape, dtype and declaration of the last device input that passed.
        self._arrangement: Arrangement | None = None
        self._results: dict[str, OrtValue] | None = None

        # A watched tensor is one that an OrtValue can export to another library, which raises the tensor's version.
        # Inputs are watched by name, and outputs by position.
        self._watched: dict[str | int, DeviceTensor] = {}
        self._version_sum = 0
        self._last_change: object = None  # The value of `tensors.last_change` at the last run.
        self._consumers: set[int] = set()  # The streams that the watched tensors have been exported to.
        self._has_pointers = False

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        """Binds an array by reference: each run reads what it holds then."""
        # A decoder binds new ids and a new mask for each token, so one array replaces another with few steps.
        if type(arr_on_cpu) is type(self._inputs.get(name)) is np.ndarray and name not in self._stale_inputs:
            dtype, rank, pick_fixed, fixed_sizes = self._rules[name]
            shape = arr_on_cpu.shape
            has_shape = len(shape) == rank and (not pick_fixed or pick_fixed(shape) == fixed_sizes)
            if has_shape and arr_on_cpu.dtype is dtype:
                self._inputs[name] = arr_on_cpu
                self._feeds[name] = arr_on_cpu
                return
        self.bind_ortvalue_input(name, arr_on_cpu)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: ElementTypeArgument,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """Binds a bare pointer, whose memory the caller keeps alive."""
        earlier = self._inputs.get(name)
        self.bind_ortvalue_input(
            name, self._wrap_pointer(name, earlier, device_type, device_id, element_type, shape, buffer_ptr)
        )

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        """Binds an OrtValue, an array, or a tensor with DLPack or `__cuda_array_interface__`."""
        earlier = self._inputs.get(name)
        kind = type(ortvalue)
        checker = self._state.feeds
        if kind is np.ndarray or kind is DeviceTensor:
            converted = checker.convert(name, ortvalue)  # ONNX Runtime too refuses a wrong input when it is bound.
            replaces_array = kind is np.ndarray and type(earlier) is np.ndarray
            if replaces_array and converted is ortvalue and name not in self._stale_inputs:
                self._inputs[name] = ortvalue
                self._feeds[name] = ortvalue
                return
        elif kind is OrtValue and ortvalue._gpu is self._gpu and (watched := self._watched.get(name)) is not None:
            # This is the fast path for a decoder, which binds each run's outputs as the next run's inputs. A tensor
            # whose version is 0 has been on no other stream, so swapping two such tensors changes no wait.
            tensor = ortvalue._value
            arrangement = self._arrangement
            if arrangement and not (arrangement.has_device_targets or tensor.version or watched.version):
                # A decoder's caches are alike, so checking the first one mostly serves for the rest.
                checked = (tensor.shape, tensor.dtype, checker.declarations[name])
                if checked != self._last_checked:
                    checker.convert(name, tensor)
                    self._last_checked = checked
                self._inputs[name] = ortvalue
                self._feeds[name] = tensor
                self._watched[name] = tensor
                return
        if earlier is not ortvalue or ortvalue is None:
            checker.spec(name)  # This raises for an unknown name.
            self._inputs[name] = ortvalue
            self._stale_inputs.add(name)
            if earlier is None or ortvalue is None:
                self._is_complete = False

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: ElementTypeArgument = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Binds an output to a bare pointer. With no `buffer_ptr`, each run allocates the output on that device."""
        if buffer_ptr is None:
            if self._outputs.get(name) is device_type and device_id == self._ordinal:
                return
            self._bind_output(name, "cuda" if self._gpu_for(name, device_type, device_id) else "cpu")
        else:
            earlier = self._outputs.get(name)
            self._bind_output(
                name, self._wrap_pointer(name, earlier, device_type, device_id, element_type, shape, buffer_ptr)
            )

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        """Binds an output to an OrtValue, an array, or a tensor with DLPack or `__cuda_array_interface__`."""
        if not is_foreign_tensor(ortvalue) and host_array(ortvalue) is None:
            raise InvalidArgument(f"The output {name!r} must be bound to a tensor, not {type(ortvalue).__name__}")
        self._bind_output(name, ortvalue)

    def synchronize_inputs(self) -> None:
        """Waits for the whole GPU, as ONNX Runtime does, since any stream may be using the memory that is bound."""
        if self._gpu:
            with self._gpu.cuda.current():
                self._gpu.synchronize_device()

    def synchronize_outputs(self) -> None:
        """Waits for `user_compute_stream`. Without one, a run's outputs are ready when it returns."""
        if self._gpu:
            with self._gpu.cuda.current():
                self._gpu.synchronize()

    def get_outputs(self) -> list[OrtValue]:
        """Returns the last run's outputs, in the order in which they were bound."""
        results = self._results
        if results is None:
            raise InvalidArgument("The binding has no outputs yet: bind some, and run it")
        if len(results) == len(self._outputs):
            return list(results.values())
        # A run returns no result for an output that it updated in place, so the bound value stands for that.
        arrangement = self._arranged()
        outputs = arrangement.values.copy()
        for name, value in results.items():
            outputs[arrangement.positions[name]] = value
        return outputs

    def get_outputs_as_ortvaluevector(self) -> Any:
        """Returns the last run's outputs in ONNX Runtime's C container, which is valid until the next such call."""
        vector = onnxruntime.capi._pybind_state.OrtValueVector()
        self._lent = self.get_outputs()  # The vector shares their memory, but does not keep it alive.
        for value in self._lent:
            vector.push_back(value._ortvalue)
        return vector

    def copy_outputs_to_cpu(self) -> list[Any]:
        """Returns the last run's outputs, as arrays that belong to the caller."""
        return [value.numpy() if value._gpu else copy.deepcopy(value.numpy()) for value in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        """Unbinds every input."""
        self._inputs = {}
        self._feeds = {}
        self._stale_inputs = set()
        self._start_over()
        self._stale_outputs.update(self._outputs)  # Converting the outputs again puts them back among the watched.

    def clear_binding_outputs(self) -> None:
        """Unbinds every output, and forgets the last run's results."""
        self._outputs = {}
        self._targets = {}
        self._stale_outputs = set()
        self._results = None
        self._start_over()
        self._stale_inputs.update(self._inputs)  # Converting the inputs again puts them back among the watched.

    def _start_over(self) -> None:
        """Forgets what was worked out from the inputs and outputs together."""
        self._watched = {}
        self._arrangement = None
        self._is_complete = False

    def _bind_output(self, name: str, target: Any) -> None:
        if self._outputs.get(name) is target:
            return
        if name not in self._output_types:
            raise InvalidArgument(f"The model has no output {name!r}. {suggest(name, self._output_types)}")
        if name not in self._outputs:
            self._results = None
        elif self._results is not None:  # `get_outputs` goes on returning the last run's results, not the new target.
            self._results = dict(zip(self._outputs, self.get_outputs(), strict=True))
        self._outputs[name] = target
        self._arrangement = None
        self._stale_outputs.add(name)

    def _gpu_for(self, name: str, device_type: str, device_id: int) -> DeviceResources | None:
        """Returns the session's GPU, or None for "cpu". Raises InvalidArgument for any other device."""
        gpu = self._gpu
        if device_type == "cpu":
            return None
        if device_type not in ("cuda", "gpu") or gpu is None or device_id != gpu.cuda.ordinal:
            where = f"is on cuda:{gpu.cuda.ordinal}" if gpu else "has no GPU"
            raise InvalidArgument(f"Cannot bind {name!r} on {device_type}:{device_id}: the session {where}")
        return gpu

    def _wrap_pointer(
        self,
        name: str,
        earlier: object,
        device_type: str,
        device_id: int,
        element_type: ElementTypeArgument,
        shape: Sequence[int] | None,
        address: int,
    ) -> Tensor:
        """Returns a bare pointer as a tensor. That is the `earlier` one if nothing has changed."""
        dtype = element_dtype(element_type)
        sizes = checked_shape(shape)
        if dtype.kind not in "biufV" or (not address and 0 not in sizes):
            raise InvalidArgument(f"The buffer given for {name!r} must be a pointer, not null, to numbers")
        gpu = self._gpu_for(name, device_type, device_id)
        if gpu is None:
            return dlpack.as_array(dlpack.TensorView(address, sizes, None, dtype, None))
        tensor = DeviceTensor(address, sizes, dtype, None)
        if type(earlier) is DeviceTensor and tensor.is_same(earlier):
            return earlier
        with gpu.cuda.current():
            check_location(tensor, gpu, name)
        return tensor

    def _run(self, run: Run) -> None:
        """Runs the session on what is bound, and keeps the results. The GPU must be current."""
        if not self._outputs:
            raise InvalidArgument("The binding has no outputs: call bind_output first")
        gpu = self._gpu
        self._results = None

        # Some tensor in the process has changed its version. If it is one of these, every wait is worked out again.
        last_change = device_tensors.last_change
        if last_change is not self._last_change:
            if sum(map(_version, self._watched.values())) != self._version_sum:
                self._stale_inputs.update(self._inputs)
                self._stale_outputs.update(self._outputs)
            self._last_change = last_change
        if self._stale_inputs or self._stale_outputs or not self._is_complete:
            self._refresh()
        elif gpu and self._consumers:
            gpu.wait_for_consumers(self._consumers)
        if gpu and self._has_pointers and gpu.user_stream is None:
            gpu.wait_for(LEGACY_STREAM)  # A bare pointer names no stream, and most libraries work on this one.

        arrangement = self._arrangement or self._arranged()
        run.on_device = arrangement.on_device
        run.destinations = arrangement.destinations
        run.in_place = arrangement.in_place
        results = self._state.execute(run, arrangement.names, self._feeds, arrangement.program)

        delivered = {}
        with_targets = arrangement.with_targets
        for name, result in zip(run.delivered, results):
            if name not in with_targets:
                delivered[name] = OrtValue(result, gpu)
                continue
            target = self._targets[name]
            if gpu and type(target) is DeviceTensor:
                gpu.overwrite(target, result, name)
            else:
                check_fits(result.shape, target.shape, name)
                target[...] = result
            delivered[name] = arrangement.values[arrangement.positions[name]]
        self._results = delivered

    def _arranged(self) -> Arrangement:
        if self._arrangement is None:
            self._arrangement = Arrangement(self._state, self._feeds, self._outputs, self._targets)
        return self._arrangement

    def _refresh(self) -> None:
        """Converts and checks what is stale, and orders the run after the streams that may have written it."""
        checker = self._state.feeds
        with StreamWaits(self._gpu) as waits:
            for name in list(self._stale_inputs):
                value = self._inputs[name]
                feed = None if value is None else checker.convert(name, value, waits)
                self._store(self._feeds, name, feed)
                if _stays_valid(value, feed):
                    self._stale_inputs.discard(name)
            for name in list(self._stale_outputs):
                value = self._outputs[name]
                target = None if type(value) is str else self._to_target(name, value, waits)
                self._store(self._targets, name, target)
                if _stays_valid(value, target):
                    self._stale_outputs.discard(name)
            self._watch()
            for tensor in self._watched.values():
                if tensor.consumers:
                    waits.after_consumers(tensor)
                    self._consumers.update(tensor.consumers)
        if not self._is_complete:
            self._feeds = checker.completed(self._feeds)
            self._is_complete = True
            self._arrangement = None

    def _watch(self) -> None:
        """Lists the bound tensors that can be exported, and records their versions."""
        bound: list[tuple[str | int, Any]] = [*self._inputs.items(), *enumerate(self._outputs.values())]
        self._has_pointers = any(type(value) is DeviceTensor for _, value in bound)
        # `get_outputs` wraps the caller's own buffers in OrtValues, which can be exported too.
        targets = enumerate(map(self._targets.get, self._outputs))
        self._watched = {position: target for position, target in targets if type(target) is DeviceTensor}
        self._watched |= {key: value._value for key, value in bound if type(value) is OrtValue and value._gpu}
        self._version_sum = sum(map(_version, self._watched.values()))
        self._consumers = set()

    def _store(self, tensors: dict[str, Any], name: str, new: object) -> None:
        """Puts a converted value in `_feeds` or `_targets`, and drops the arrangement if that depends on it."""
        old = tensors.get(name)
        tensors[name] = new
        if self._arrangement is None or old is new:
            return
        if type(old) is DeviceTensor and type(new) is DeviceTensor and new.is_same(old):
            return
        # An input matters only if it is on the GPU, where it may overlap an output.
        is_on_device = type(old) is DeviceTensor or type(new) is DeviceTensor
        if tensors is self._targets or (is_on_device and self._arrangement.has_device_targets):
            self._arrangement = None

    def _to_target(self, name: str, value: object, waits: StreamWaits) -> Tensor:
        """Returns the memory that a bound output stands for. Raises InvalidArgument if a run cannot write it."""
        target: Tensor
        shared = host_array(value)
        if shared is not None:
            target = shared
        elif isinstance(value, OrtValue):
            target = value._for_session(waits, name)
        elif isinstance(value, np.ndarray | DeviceTensor):
            target = value
        else:
            target = import_tensor(value, waits, name, to_write=True)
            earlier: Any = self._targets.get(name)
            both_on_gpu = type(target) is DeviceTensor and type(earlier) is DeviceTensor
            if both_on_gpu and earlier.owner is not None and earlier.is_same(target):
                target = earlier  # The earlier tensor knows the streams that this output has been exported to.
        declared = self._output_types[name]
        if declared not in dtypes.BY_NAME or target.dtype != dtypes.BY_NAME[declared].dtype:
            raise InvalidArgument(f"The output {name!r} is {declared}, but its buffer holds {target.dtype}")
        if isinstance(target, np.ndarray) and not target.flags.writeable:
            raise InvalidArgument(f"The array given for the output {name!r} is read-only")
        return target


def _stays_valid(bound: object, converted: object) -> bool:
    """Whether later runs can use `converted` again. A copy, or another library's tensor, is converted at each run."""
    if type(bound) is OrtValue:
        return converted is bound._value
    return bound is converted or type(bound) is str
