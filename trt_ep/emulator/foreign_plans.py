"""Works out the tensors of a plan that another provider has built. A GPU reads them from the plan, which is opaque."""

from __future__ import annotations

import dataclasses
from functools import cached_property

import onnx

from trt_ep.errors import Fail
from trt_ep.gpu.device import PlanInfo
from trt_ep.graph.io.model_file import ModelFile
from trt_ep.graph.partition.prepared import Prepared
from trt_ep.spec import dtypes
from trt_ep.spec.options import Variant
from trt_ep.spec.partitioning import Network, Port
from trt_ep.spec.profiles import LARGEST_SIZE, Span


class SourceTensors:
    """The types and shapes of the tensors in the model that a compiled file came from."""

    def __init__(self, source: ModelFile) -> None:
        self._source = source

    def complete(self, plan_info: PlanInfo, graph: bytes) -> PlanInfo:
        """Returns `plan_info` with the inputs and outputs of its serialized `graph`, and a profile for every size."""
        proto = onnx.load_model_from_string(graph).graph
        inputs = tuple(self._port(value.name) for value in proto.input)
        outputs = tuple(self._port(value.name) for value in proto.output)
        profile = tuple(tuple(map(_span, port.shape)) for port in inputs)
        return dataclasses.replace(plan_info, network=Network(inputs, outputs), profiles=(profile,))

    @cached_property
    def _prepared(self) -> Prepared:
        """The whole model. A subgraph is not enough, since it does not state the ranks of inner tensors."""
        return Prepared.load(self._source, Variant(), None, analyse=True).refined

    def _port(self, name: str) -> Port:
        try:
            spec = self._prepared.spec_named(name)
        except KeyError:
            raise Fail(f"{self._source.label} has no tensor {name!r}, which a stored engine needs") from None
        sizes = tuple(size if isinstance(size, int) else -1 for size in spec.shape or ())
        return Port(name, dtypes.tensorrt_name(spec.type) or "", sizes)


def _span(size: int) -> Span:
    return Span(0, 1, LARGEST_SIZE) if size < 0 else Span(size, size, size)
