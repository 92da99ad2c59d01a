"""A step that ONNX Runtime runs."""

from __future__ import annotations

import dataclasses

from trt_ep.errors import from_onnxruntime
from trt_ep.fallback.ort_model import CUDA, OrtModel, thread_count, unwrap
from trt_ep.gpu.tensors import AnyTensor, DeviceResources, DeviceTensor
from trt_ep.runtime.io_layout import IoLayout, ShapeHistory
from trt_ep.runtime.run import DEVICE, Places, Run, RunOptions, Task, Values
from trt_ep.spec import dtypes
from trt_ep.spec.options import Options
from trt_ep.spec.partitioning import Network, Partition, Port, Subgraph
from trt_ep.spec.profiles import Shapes

_NO_SYNC = "disable_synchronize_execution_providers"
# A step with fewer operations than this gets one thread, since each session with more starts a pool of its own.
_MIN_FLOPS_FOR_THREADS = 1e6


class FallbackStep:
    """Runs a partition in a session of ONNX Runtime's. `alone` says that the partition is the whole model."""

    def __init__(
        self, partition: Partition, subgraph: Subgraph, gpu: DeviceResources | None, options: Options, alone: bool
    ) -> None:
        self.partition = partition
        self.inputs, self.outputs = partition.boundary
        self.runs = 0
        # The shapes of the inputs are recorded as an engine's are, so that `explain()` can suggest profiles.
        tensors = [spec for spec in partition.inputs if spec.shape and spec.type in dtypes.BY_NAME and not alone]
        self.observed = [(spec.name, Port(spec.name, "BOOL", (-1,) * len(spec.shape or ()))) for spec in tensors]
        network = Network(tuple(port for _, port in self.observed))
        layout = IoLayout(dataclasses.replace(partition, inputs=tuple(tensors), network=network), aliased={})
        self._history = ShapeHistory(layout)
        self._gpu = gpu
        is_small = not alone and partition.flops < _MIN_FLOPS_FOR_THREADS and not thread_count(options.session_options)
        overrides = {"intra_op_num_threads": 1} if is_small else {}
        self._model = OrtModel(
            subgraph, options.session_options, options.fallback_providers, options.disabled_optimizers, **overrides
        )
        is_numeric = all(
            t.type in dtypes.BY_NAME and t.type != dtypes.STRING for t in (*partition.inputs, *partition.outputs)
        )
        self._on_gpu = gpu is not None and is_numeric and CUDA in self._model.session.get_providers()
        self.device_inputs = set(self.inputs) if self._on_gpu else set()

    def run(self, values: Values, task: Task, run: Run) -> None:
        """Reads its inputs from `values`, and adds its outputs."""
        feeds = {name: values[name] for name in self.inputs}
        if self._gpu and self._on_gpu:
            results = self._run_on_gpu(self._gpu, feeds, task.places, run)
        else:
            if self._gpu:
                feeds = {name: self._gpu.to_host(value) for name, value in feeds.items()}
            results = self._model.run(self.outputs, feeds, run.options)
        values.update(zip(self.outputs, results, strict=True))
        shapes = tuple([feeds[name].shape for name in self._history.layout.inputs])
        run.shape_entries.append(self._history.entries.get(shapes) or self._history.add(shapes))
        if self.partition.nodes:
            self.runs += 1  # This needs no lock, because Python switches threads only at calls and jumps.
        if run.laps:
            run.laps.lap("fallback", f"fallback: {', '.join(list(self.partition.op_types)[:4])}")

    def history(self) -> list[tuple[Shapes, int]]:
        """Returns the shapes of `observed` in the runs that have succeeded, with how often each came."""
        return self._history.counts()

    def close(self) -> None:
        """Frees ONNX Runtime's session. No run may be under way."""
        self.__dict__.pop("_model", None)

    def _run_on_gpu(self, gpu: DeviceResources, feeds: Values, places: Places, run: Run) -> list[AnyTensor]:
        """Runs on ONNX Runtime's CUDA provider, which has a stream of its own and synchronizes it before it returns."""
        tensors = {
            name: value if type(value) is DeviceTensor and value.address else gpu.clone(value)
            for name, value in feeds.items()
        }
        gpu.synchronize()
        try:
            binding = self._model.session.io_binding()
            for name, tensor in tensors.items():
                element = dtypes.BY_NUMPY[tensor.dtype.name].onnx
                binding.bind_input(name, "cuda", gpu.cuda.ordinal, element, list(tensor.shape), tensor.address)
            for name, place in zip(self.outputs, places, strict=True):
                if place & DEVICE:
                    binding.bind_output(name, "cuda", gpu.cuda.ordinal)
                else:
                    binding.bind_output(name, "cpu", 0)
            self._model.session.run_with_iobinding(binding, run.options)
            if _skips_synchronizing(run.options):
                binding.synchronize_outputs()
            results = binding.get_outputs()
        except Exception as error:
            raise from_onnxruntime(error) from None
        outputs: list[AnyTensor] = []
        for value, place in zip(results, places, strict=True):
            if place & DEVICE:
                dtype = dtypes.BY_NAME[value.data_type()].dtype
                outputs.append(DeviceTensor(value.data_ptr(), tuple(value.shape()), dtype, owner=(value, binding)))
            else:
                outputs.append(unwrap(value).copy())
        return outputs


def _skips_synchronizing(run_options: RunOptions | None) -> bool:
    try:
        return run_options is not None and run_options.get_run_config_entry(_NO_SYNC) == "1"
    except RuntimeError:  # ONNX Runtime raises for an entry that is not set.
        return False
