"""ONNX Runtime's IOBinding: inputs and outputs that stay where they are."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np
import onnxruntime

from trt_ep.api.arrangement import Arrangement
from trt_ep.api.ort_value import OrtValue, checked_shape, element_dtype, host_array
from trt_ep.errors import InvalidArgument, suggest
from trt_ep.gpu import dlpack
from trt_ep.gpu import tensors as device_tensors
from trt_ep.gpu.cuda import LEGACY_STREAM
from trt_ep.gpu.imports import Waits, adopt, check_location, is_foreign_tensor
from trt_ep.gpu.tensors import DeviceResources, DeviceTensor, check_fits
from trt_ep.runtime.run import Run
from trt_ep.spec import dtypes

if TYPE_CHECKING:
    from trt_ep.api.session import InferenceSession

_version = attrgetter("version")


class IOBinding(onnxruntime.IOBinding):
    """Everything is bound by reference, and read or written when the binding is run. One thread at a time.

    A run looks only at what has been bound since the last, and at tensors that other libraries may have written.
    """

    def __init__(self, session: InferenceSession) -> None:
        self._state = session._state
        self._gpu = session._state.gpu
        self._ordinal = self._gpu.cuda.ordinal if self._gpu else 0
        self._session = session  # Dropping it would close the core.
        self._output_types = {spec.name: spec.type for spec in self._state.signature.outputs}
        # As the caller bound them. An output that each run allocates is "cpu" or "cuda".
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, Any] = {}
        # As a run takes them, and the names for which that must first be worked out again.
        self._feeds: dict[str, Any] = {}
        self._targets: dict[str, Any] = {}
        self._stale_inputs: set[str] = set()
        self._stale_outputs: set[str] = set()
        self._arrangement: Arrangement | None = None
        # The bound tensors that an OrtValue can export, whose versions add up to `_versions`.
        self._watched: dict[object, DeviceTensor] = {}
        self._versions = 0
        self._last_change: object = None
        self._last_checked: object = None
        self._consumers: set[int] = set()  # The streams that they have been exported to.
        self._has_pointers = False
        self._is_complete = False
        self._results: dict[str, Any] | None = None

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        """Binds an array by reference: each run reads what it holds then."""
        self.bind_ortvalue_input(name, arr_on_cpu)

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        """Binds a bare pointer, whose memory the caller keeps alive."""
        earlier = self._inputs.get(name)
        self.bind_ortvalue_input(
            name, self._wrap(name, earlier, device_type, device_id, element_type, shape, buffer_ptr)
        )

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        """Also takes an array, or a tensor with DLPack or `__cuda_array_interface__`."""
        earlier, kind, feeds = self._inputs.get(name), type(ortvalue), self._state.feeds
        if kind is np.ndarray or kind is DeviceTensor:
            converted = feeds.convert(name, ortvalue)  # To fail here, as ONNX Runtime does.
            if converted is ortvalue and kind is np.ndarray is type(earlier) and name not in self._stale_inputs:
                self._inputs[name] = self._feeds[name] = ortvalue
                return
        elif kind is OrtValue and ortvalue._gpu is self._gpu and (watched := self._watched.get(name)) is not None:
            # One run's output as the next one's input. With both versions 0, no other stream has had either.
            tensor, arrangement = ortvalue._value, self._arrangement
            if arrangement and not (tensor.version or watched.version or arrangement.has_device_targets):
                # A decoder's caches are alike, so the first one's check mostly serves for the rest.
                kinds = tensor.shape, tensor.dtype, feeds.kinds[name]
                if kinds != self._last_checked:
                    feeds.convert(name, tensor)
                    self._last_checked = kinds
                self._feeds[name] = self._watched[name] = tensor
                self._inputs[name] = ortvalue
                return
        if earlier is not ortvalue or ortvalue is None:
            feeds.spec(name)
            self._inputs[name] = ortvalue
            self._stale_inputs.add(name)
            self._is_complete = self._is_complete and earlier is not None and ortvalue is not None

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """With no `buffer_ptr`, each run allocates the output on that device."""
        if buffer_ptr is None:
            if self._outputs.get(name) is device_type and device_id == self._ordinal:
                return
            self._bind_output(name, "cuda" if self._gpu_for(name, device_type, device_id) else "cpu")
        else:
            earlier = self._outputs.get(name)
            self._bind_output(name, self._wrap(name, earlier, device_type, device_id, element_type, shape, buffer_ptr))

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        """Also takes an array, or a tensor with DLPack or `__cuda_array_interface__`."""
        if not is_foreign_tensor(ortvalue) and host_array(ortvalue) is None:
            raise InvalidArgument(f"The output {name!r} must be bound to a tensor, not {type(ortvalue).__name__}")
        self._bind_output(name, ortvalue)

    def synchronize_inputs(self) -> None:
        """Waits for the whole GPU, as ONNX Runtime does, since any stream may be using the memory that is bound."""
        if gpu := self._gpu:
            with gpu.cuda.current():
                gpu.synchronize_device()

    def synchronize_outputs(self) -> None:
        """Waits for `user_compute_stream`. Without one, a run's outputs are ready when it returns."""
        if gpu := self._gpu:
            with gpu.cuda.current():
                gpu.synchronize()

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were bound."""
        results = self._results
        if results is None:
            raise InvalidArgument("The binding has no outputs yet: bind some, and run it")
        if len(results) == len(self._outputs):
            return list(results.values())
        arrangement = self._arranged()
        outputs = arrangement.values.copy()
        for name, value in results.items():
            outputs[arrangement.positions[name]] = value
        return outputs

    def get_outputs_as_ortvaluevector(self) -> Any:
        """The last run's outputs in ONNX Runtime's C container, valid until the next such call."""
        vector = onnxruntime.capi._pybind_state.OrtValueVector()
        self._lent = self.get_outputs()  # The vector shares their memory, but does not keep it alive.
        for value in self._lent:
            vector.push_back(value._ortvalue)
        return vector

    def copy_outputs_to_cpu(self) -> list[Any]:
        """The last run's outputs, as arrays that belong to the caller."""
        return [value.numpy() if value._gpu else copy.deepcopy(value.numpy()) for value in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        """Unbinds every input."""
        self._inputs, self._feeds, self._stale_inputs, self._watched = {}, {}, set(), {}
        self._arrangement, self._is_complete = None, False
        self._stale_outputs.update(self._outputs)  # Nothing watches them now.

    def clear_binding_outputs(self) -> None:
        """Unbinds every output, and forgets the last run's results."""
        self._outputs, self._targets, self._stale_outputs = {}, {}, set()
        self._arrangement = self._results = None
        self._watched, self._is_complete = {}, False
        self._stale_inputs.update(self._inputs)  # Nothing watches them now.

    def _bind_output(self, name: str, target: Any) -> None:
        if self._outputs.get(name) is target:
            return
        if name not in self._output_types:
            raise InvalidArgument(f"The model has no output {name!r}. {suggest(name, self._output_types)}")
        if self._results is not None:  # The last run's results stay what they were.
            self._results = dict(zip(self._outputs, self.get_outputs(), strict=True)) if name in self._outputs else None
        self._outputs[name], self._arrangement = target, None
        self._stale_outputs.add(name)

    def _gpu_for(self, name: str, device_type: str, device_id: int) -> DeviceResources | None:
        gpu = self._gpu
        if device_type == "cpu":
            return None
        if device_type not in ("cuda", "gpu") or gpu is None or device_id != gpu.cuda.ordinal:
            ours = f"is on cuda:{gpu.cuda.ordinal}" if gpu else "has no GPU"
            raise InvalidArgument(f"Cannot bind {name!r} on {device_type}:{device_id}: the session {ours}")
        return gpu

    def _wrap(
        self, name: str, earlier: Any, device_type: str, device_id: int, element_type: Any, shape: Any, address: int
    ) -> dtypes.Array | DeviceTensor:
        """A bare pointer as a tensor, which is the `earlier` one if nothing has changed."""
        dtype, sizes = element_dtype(element_type), checked_shape(shape)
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
        """Called with the GPU current."""
        if not self._outputs:
            raise InvalidArgument("The binding has no outputs: call bind_output first")
        core, gpu, self._results = self._state, self._gpu, None
        last_change = device_tensors.last_change
        if last_change is not self._last_change:
            if sum(map(_version, self._watched.values())) != self._versions:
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
        run.on_device, run.destinations, run.in_place = (
            arrangement.on_device,
            arrangement.destinations,
            arrangement.in_place,
        )
        results = core.execute(run, arrangement.names, self._feeds, arrangement.program)
        delivered, targeted = {}, arrangement.targeted
        for name, result in zip(run.delivered, results, strict=False):
            if name not in targeted:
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
        with Waits(self._gpu) as waits:
            for name in list(self._stale_inputs):
                value = self._inputs[name]
                self._store(self._feeds, name, None if value is None else checker.convert(name, value, waits))
                if _is_settled(value, self._feeds[name]):
                    self._stale_inputs.discard(name)
            for name in list(self._stale_outputs):
                value = self._outputs[name]
                self._store(self._targets, name, None if type(value) is str else self._target(name, value, waits))
                if _is_settled(value, self._targets[name]):
                    self._stale_outputs.discard(name)
            self._watch()
            for tensor in self._watched.values():
                if tensor.consumers:
                    waits.after_consumers(tensor)
                    self._consumers.update(tensor.consumers)
        if not self._is_complete:
            self._feeds, self._is_complete, self._arrangement = checker.completed(self._feeds), True, None

    def _watch(self) -> None:
        bound = [*self._inputs.items(), *enumerate(self._outputs.values())]
        self._has_pointers = any(type(value) is DeviceTensor for _, value in bound)
        # `get_outputs` wraps the caller's own buffers in OrtValues, which can be exported too.
        targets = enumerate(map(self._targets.get, self._outputs))
        self._watched = {position: target for position, target in targets if type(target) is DeviceTensor}
        self._watched |= {key: value._value for key, value in bound if type(value) is OrtValue and value._gpu}
        self._versions = sum(map(_version, self._watched.values()))
        self._consumers = set()

    def _store(self, tensors: dict[str, Any], name: str, new: Any) -> None:
        old, tensors[name] = tensors.get(name), new
        is_same = old is new or (type(old) is DeviceTensor and type(new) is DeviceTensor and new.is_same(old))
        on_device = type(old) is DeviceTensor or type(new) is DeviceTensor
        arrangement = self._arrangement
        if arrangement and not is_same and (tensors is self._targets or (on_device and arrangement.has_device_targets)):
            self._arrangement = None

    def _target(self, name: str, value: Any, waits: Waits) -> Any:
        if isinstance(value, OrtValue):
            value = value._for_session(waits, name)
        elif (shared := host_array(value)) is not None:
            value = shared
        elif not isinstance(value, np.ndarray | DeviceTensor):
            value = adopt(value, waits, name, to_write=True)
            earlier = self._targets.get(name)
            if type(value) is DeviceTensor is type(earlier) and earlier.owner is not None and value.is_same(earlier):
                value = earlier  # The earlier tensor knows the streams that this output has been exported to.
        declared = self._output_types[name]
        if declared not in dtypes.BY_NAME or value.dtype != dtypes.BY_NAME[declared].dtype:
            raise InvalidArgument(f"The output {name!r} is {declared}, but its buffer holds {value.dtype}")
        if isinstance(value, np.ndarray) and not value.flags.writeable:
            raise InvalidArgument(f"The array given for the output {name!r} is read-only")
        return value


def _is_settled(bound: Any, converted: Any) -> bool:
    """Whether later runs can take `converted` as it is: it is no copy, and has no producer to be asked again."""
    if type(bound) is OrtValue:
        return converted is bound._value
    return bound is converted or type(bound) is str
