"""The methods and private attributes of ONNX Runtime's session that few programs use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from trt_ep.api.ort_value import OrtValue, zeros_on
from trt_ep.api.session_state import SessionState
from trt_ep.compat.ep_devices import ep_device, memory_info
from trt_ep.errors import InvalidArgument, OptionError
from trt_ep.fallback.ort_model import CUDA


@dataclass(frozen=True)
class AssignedNode:
    """As ONNX Runtime's OrtEpAssignedNode."""

    name: str
    domain: str
    op_type: str


@dataclass(frozen=True)
class AssignedSubgraph:
    """As ONNX Runtime's OrtEpAssignedSubgraph."""

    ep_name: str
    nodes: tuple[AssignedNode, ...]

    def get_nodes(self) -> list[AssignedNode]:
        return list(self.nodes)


class RareMethods:
    """The base that gives InferenceSession its seldom-used ONNX Runtime methods."""

    _state: SessionState
    _tensorrt_name: str

    def create_ortvalue_from_shape_and_type(
        self, shape: Sequence[int], element_type: Any, device_type: str, device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """A new OrtValue on the host or on a GPU."""
        gpu = self._state.gpu
        if gpu and device_type in ("cuda", "gpu") and device_id == gpu.cuda.ordinal:
            return zeros_on(gpu.cuda.device, shape, element_type)
        return OrtValue.ortvalue_from_shape_and_type(shape, element_type, device_type, device_id)

    def get_input_memory_infos(self) -> list[Any]:
        """Each input's OrtMemoryInfo: the GPU's if an engine reads it, and else the host's."""
        return [self._memory_info(spec.name, side=0) for spec in self._state.signature.inputs]

    def get_output_memory_infos(self) -> list[Any]:
        """Each output's OrtMemoryInfo: the GPU's if an engine writes it, and else the host's."""
        return [self._memory_info(spec.name, side=1) for spec in self._state.signature.outputs]

    def get_input_epdevices(self) -> list[Any]:
        """Each input's device, or None for one that no engine reads."""
        gpu = self._state.gpu
        device = ep_device(gpu.cuda.device, self._provider_of("tensorrt")) if gpu else None
        return [device if self._on_engine(spec.name, side=0) else None for spec in self._state.signature.inputs]

    def get_provider_graph_assignment_info(self) -> list[AssignedSubgraph]:
        """Each step's provider and nodes. A fallback step is listed under the fallback's first provider."""
        program = self._state.program
        partitioning = program.executor.partitioning
        prepared = program.source.prepared(analysed=False).opening(partitioning.constraints.opened)
        steps = [(each.backend, program.source.nodes_of(prepared, each)) for each in partitioning.partitions]
        return [
            AssignedSubgraph(
                self._provider_of(backend), tuple(AssignedNode(n.name or "", n.domain, n.op_type) for n in nodes)
            )
            for backend, nodes in steps
            if nodes
        ]

    def get_tuning_results(self) -> list[Any]:
        """Always empty: TensorRT's timings are kept in the cache."""
        return []

    def set_tuning_results(self, results: Sequence[Any], *, error_on_invalid: bool = False) -> None:
        """As in ONNX Runtime, results that cannot be used are dropped, unless `error_on_invalid`."""
        if results and error_on_invalid:
            raise OptionError(f"Tuning results for {CUDA} cannot be loaded: TensorRT's timings are kept in the cache")

    def release_captured_graph(self, graph_annotation_id: int = 0) -> None:
        """Does nothing: a CUDA graph here holds none of the caller's buffers, and is dropped when shapes change."""

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """Takes only the hint `ep.dynamic.workload_type`, which means nothing to TensorRT."""
        if fixed := options.keys() - {"ep.dynamic.workload_type"}:
            raise OptionError(f"{min(fixed)} cannot change in an open session. Give it to set_providers.")

    def run_with_ortvaluevector(self, *arguments: Any) -> NoReturn:
        """Always raises, and names the method to use instead."""
        raise InvalidArgument("run_with_ortvaluevector is not supported. Use run_with_iobinding.")

    def _on_engine(self, name: str, side: int) -> bool:
        return any(name in each.partition.boundary[side] for each in self._state.program.managers)

    def _memory_info(self, name: str, side: int) -> Any:
        gpu = self._state.gpu
        return memory_info(gpu.cuda.ordinal if gpu and self._on_engine(name, side) else None)

    def _provider_of(self, backend: str) -> str:
        return self._tensorrt_name if backend == "tensorrt" else self._state.options.fallback_providers[0][0]
