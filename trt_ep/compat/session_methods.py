"""The methods of ONNX Runtime's session that few programs use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn, Protocol

import onnxruntime

from trt_ep.compat.ep_devices import EpDevice, ep_device, memory_info
from trt_ep.engines.program import Program
from trt_ep.errors import InvalidArgument, OptionError
from trt_ep.fallback.ort_model import CUDA
from trt_ep.runtime.resources import SessionResources
from trt_ep.spec.options import Options
from trt_ep.spec.partitioning import Signature


@dataclass(frozen=True)
class AssignedNode:
    """A node, with the attributes of ONNX Runtime's OrtEpAssignedNode."""

    name: str
    domain: str
    op_type: str


@dataclass(frozen=True)
class AssignedSubgraph:
    """A step's provider and nodes, with the attributes of ONNX Runtime's OrtEpAssignedSubgraph."""

    ep_name: str
    nodes: tuple[AssignedNode, ...]

    def get_nodes(self) -> list[AssignedNode]:
        return list(self.nodes)


class OpenSession(Protocol):
    """The part of a session's state that these methods read."""

    gpu: SessionResources | None
    options: Options
    program: Program
    signature: Signature


class OrtCompatMethods:
    """The base class that gives InferenceSession the less common methods of ONNX Runtime's session."""

    _state: OpenSession
    _tensorrt_name: str  # TensorRT has two provider names, and this is the one that the session was opened with.

    def get_input_memory_infos(self) -> list[onnxruntime.OrtMemoryInfo]:
        """Returns each input's OrtMemoryInfo: the GPU's if an engine reads the input, and else the host's."""
        on_gpu = self._engine_inputs()
        return [self._memory_info(spec.name in on_gpu) for spec in self._state.signature.inputs]

    def get_output_memory_infos(self) -> list[onnxruntime.OrtMemoryInfo]:
        """Returns each output's OrtMemoryInfo: the GPU's if an engine writes the output, and else the host's."""
        on_gpu = {spec.name for manager in self._state.program.managers for spec in manager.partition.outputs}
        return [self._memory_info(spec.name in on_gpu) for spec in self._state.signature.outputs]

    def get_input_epdevices(self) -> list[EpDevice | None]:
        """Returns each input's device, or None for an input that no engine reads."""
        gpu = self._state.gpu
        device = ep_device(gpu.cuda.device, self._tensorrt_name) if gpu else None
        on_gpu = self._engine_inputs()
        return [device if spec.name in on_gpu else None for spec in self._state.signature.inputs]

    def get_provider_graph_assignment_info(self) -> list[AssignedSubgraph]:
        """Returns each step's provider and nodes. A fallback step is listed under the fallback's first provider."""
        source = self._state.program.source
        partitioning = self._state.program.executor.partitioning
        fallback_name, _ = self._state.options.fallback_providers[0]
        if partitioning.is_as_written:  # Only ONNX Runtime has read such a model, so its nodes are not known.
            return [AssignedSubgraph(fallback_name, ())]
        prepared = source.prepared(analysed=False).opening(partitioning.constraints.opened)
        subgraphs = []
        for partition in partitioning.partitions:
            provider = self._tensorrt_name if partition.backend == "tensorrt" else fallback_name
            nodes = source.nodes_of(prepared, partition)
            if nodes:
                assigned = tuple(AssignedNode(node.name or "", node.domain, node.op_type) for node in nodes)
                subgraphs.append(AssignedSubgraph(provider, assigned))
        return subgraphs

    def enable_fallback(self) -> None:
        """Does nothing. In ONNX Runtime it lets a failed run drop TensorRT and try again, which trt_ep never does."""

    disable_fallback = enable_fallback

    def get_tuning_results(self) -> list[object]:
        """Returns an empty list, because TensorRT's timings are kept in the cache."""
        return []

    def set_tuning_results(self, results: Sequence[object], *, error_on_invalid: bool = False) -> None:
        """Drops the results, as ONNX Runtime drops those that it cannot use. With `error_on_invalid` it raises."""
        if results and error_on_invalid:
            raise OptionError(f"Tuning results for {CUDA} cannot be loaded: TensorRT's timings are kept in the cache")

    def release_captured_graph(self, graph_annotation_id: int = 0) -> None:
        """Does nothing: a CUDA graph here holds none of the caller's buffers, and is dropped when shapes change."""

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """Ignores the hint `ep.dynamic.workload_type`, and raises OptionError for any other option."""
        refused = options.keys() - {"ep.dynamic.workload_type"}
        if refused:
            raise OptionError(f"{min(refused)} cannot change in an open session. Give it to set_providers.")

    def run_with_ortvaluevector(self, *arguments: object) -> NoReturn:
        """Always raises, and names the method to use instead."""
        raise InvalidArgument("run_with_ortvaluevector is not supported. Use run_with_iobinding.")

    def _engine_inputs(self) -> set[str]:
        return {spec.name for manager in self._state.program.managers for spec in manager.partition.inputs}

    def _memory_info(self, is_on_gpu: bool) -> onnxruntime.OrtMemoryInfo:
        gpu = self._state.gpu
        return memory_info(gpu.cuda.ordinal if gpu and is_on_gpu else None)
