"""ONNX Runtime's IOBinding: inputs and outputs that stay where they are."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from trt_ep.api.ort_value import OrtValue, checked_shape, element_dtype
from trt_ep.errors import InvalidArgument, suggest
from trt_ep.gpu import dlpack
from trt_ep.gpu.adopt import adopt, check_location, is_foreign_tensor
from trt_ep.gpu.cuda import ALIGNMENT, LEGACY_STREAM
from trt_ep.gpu.tensors import DeviceTensor, Gpu
from trt_ep.runtime.cuda_graph import capture_lock
from trt_ep.runtime.run import Run
from trt_ep.spec import dtypes

if TYPE_CHECKING:
    from trt_ep.api.session import InferenceSession


class IOBinding:
    """Everything is bound by reference, and read or written when the binding is run. One thread at a time."""

    def __init__(self, session: InferenceSession) -> None:
        self._core = session._core
        self._session = session  # Dropping it would close the core.
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, Any] = {}  # "cpu" or "cuda" for one that each run allocates.
        self._results: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self.bind_ortvalue_input(name, arr_on_cpu)

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        self.bind_ortvalue_input(
            name, self._wrap_pointer(name, device_type, device_id, element_type, shape, buffer_ptr)
        )

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        """Also takes an array, or a tensor with DLPack or `__cuda_array_interface__`."""
        self._core.feeds.spec(name)
        if isinstance(ortvalue, np.ndarray | DeviceTensor):
            self._core.feeds.convert(name, ortvalue)  # To fail here, as ONNX Runtime does.
        self._inputs[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        if buffer_ptr is None:
            self._bind_output(name, "cuda" if self._gpu_for(name, device_type, device_id) else "cpu")
        else:
            self._bind_output(name, self._wrap_pointer(name, device_type, device_id, element_type, shape, buffer_ptr))

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        """Also takes an array, or a tensor with DLPack or `__cuda_array_interface__`."""
        if not is_foreign_tensor(ortvalue):
            raise InvalidArgument(f"The output {name!r} must be bound to a tensor, not {type(ortvalue).__name__}")
        self._bind_output(name, ortvalue)

    def synchronize_inputs(self) -> None:
        """Waits for the whole GPU, as ONNX Runtime does, if an input may be written on a stream that is unknown."""
        gpu = self._core.gpu
        values = self._inputs.values()
        if gpu and any(type(v) is DeviceTensor or (isinstance(v, OrtValue) and v._is_exported()) for v in values):
            with gpu.cuda.current(), capture_lock:
                gpu.cuda.call("cudaDeviceSynchronize")

    def synchronize_outputs(self) -> None:
        if gpu := self._core.gpu:
            with gpu.cuda.current():
                gpu.synchronize()

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were bound."""
        if len(self._results) != len(self._outputs) or not self._outputs:
            raise InvalidArgument("The binding has no outputs yet: bind some, and run it")
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [value.numpy() if value._gpu else copy.deepcopy(value.numpy()) for value in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results = []

    def _bind_output(self, name: str, target: Any) -> None:
        names = [spec.name for spec in self._core.signature.outputs]
        if name not in names:
            raise InvalidArgument(f"The model has no output {name!r}. {suggest(name, names)}")
        self._outputs[name] = target

    def _gpu_for(self, name: str, device_type: str, device_id: int) -> Gpu | None:
        gpu = self._core.gpu
        if device_type == "cpu":
            return None
        if device_type not in ("cuda", "gpu") or gpu is None or device_id != gpu.cuda.ordinal:
            ours = f"is on cuda:{gpu.cuda.ordinal}" if gpu else "has no GPU"
            raise InvalidArgument(f"Cannot bind {name!r} on {device_type}:{device_id}: the session {ours}")
        return gpu

    def _wrap_pointer(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Any, address: int
    ) -> dtypes.Array | DeviceTensor:
        dtype, sizes = element_dtype(element_type), checked_shape(shape)
        if dtype.kind not in "biufV" or (not address and 0 not in sizes):
            raise InvalidArgument(f"The buffer given for {name!r} must be a pointer, not null, to numbers")
        gpu = self._gpu_for(name, device_type, device_id)
        if gpu is None:
            return dlpack.as_array(dlpack.View(address, sizes, None, dtype, None))
        tensor = DeviceTensor(address, sizes, dtype, None)
        with gpu.cuda.current():
            check_location(tensor, gpu, name)
        return tensor

    def _run(self, run: Run) -> None:
        """Called with the GPU current."""
        if not self._outputs:
            raise InvalidArgument("The binding has no outputs: call bind_output first")
        gpu, self._results = self._core.gpu, []
        bound = (*self._inputs.values(), *self._outputs.values())
        if gpu and gpu.user_stream is None and DeviceTensor in map(type, bound):
            gpu.wait_for(LEGACY_STREAM)  # A bare pointer names no stream, and most libraries work on this one.
        feeds = self._core.feeds.check(self._inputs)
        targets = {name: self._target(name, value) for name, value in self._outputs.items() if type(value) is not str}
        on_device = {name: target for name, target in targets.items() if type(target) is DeviceTensor}
        run.on_device = frozenset(name for name, value in self._outputs.items() if name in on_device or _is_cuda(value))
        in_use = [value for value in (*feeds.values(), *on_device.values()) if type(value) is DeviceTensor]
        # An engine writes straight to the caller's memory where TensorRT allows it. Elsewhere a copy follows.
        run.destinations = {
            name: target
            for name, target in on_device.items()
            if target.address % ALIGNMENT == 0 and sum(map(target.overlaps, in_use)) == 1
        }
        results = self._core.execute(run, tuple(self._outputs), feeds)
        delivered = [
            self._deliver(name, result, targets.get(name)) for name, result in zip(self._outputs, results, strict=True)
        ]
        self._results = delivered

    def _target(self, name: str, value: Any) -> Any:
        if isinstance(value, OrtValue):
            value = value._for_session(self._core.gpu, name)
        elif not isinstance(value, np.ndarray | DeviceTensor):
            value = adopt(value, self._core.gpu, name, to_write=True)
        declared = next(spec.type for spec in self._core.signature.outputs if spec.name == name)
        if declared not in dtypes.BY_NAME or value.dtype != dtypes.BY_NAME[declared].dtype:
            raise InvalidArgument(f"The output {name!r} is {declared}, but its buffer holds {value.dtype}")
        if isinstance(value, np.ndarray) and not value.flags.writeable:
            raise InvalidArgument(f"The array given for the output {name!r} is read-only")
        return value

    def _deliver(self, name: str, result: Any, target: Any) -> OrtValue:
        gpu = self._core.gpu
        if target is None:
            return OrtValue(result, gpu)
        if result.shape != target.shape:
            raise InvalidArgument(
                f"The output {name!r} has shape {list(result.shape)}, but its buffer has {list(target.shape)}"
            )
        if gpu and type(target) is DeviceTensor:
            if type(result) is not DeviceTensor or result.address != target.address:
                gpu.assign(target, result)
        else:
            target[...] = result
        return OrtValue(target, gpu)


def _is_cuda(target: Any) -> bool:
    return type(target) is str and target == "cuda"
