"""A partitioned model as plain data: what the layers hand to each other, and what the cache keeps."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from trt_ep.spec.wording import counted

# A size, a formula over the model's input dimensions, or None where only a run can tell.
Dim = int | str | None
Bytes = bytes | memoryview


@dataclass(frozen=True)
class TensorSpec:
    name: str
    type: str  # As ONNX Runtime writes it: "tensor(float)", "seq(tensor(int64))". Empty if unknown.
    shape: tuple[Dim, ...] | None = None
    values: tuple[Dim, ...] | None = None  # Of a small integer tensor that is computed from shapes.

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> TensorSpec:
        shape, values = (None if stored[key] is None else tuple(stored[key]) for key in ("shape", "values"))
        return cls(stored["name"], stored["type"], shape, values)


@dataclass(frozen=True)
class Port:
    """An input or output of a network, as TensorRT's parser made it."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    is_shape_tensor: bool = False


@dataclass(frozen=True)
class Network:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Network:
        def ports(side: str) -> tuple[Port, ...]:
            return tuple(Port(**{**port, "shape": tuple(port["shape"])}) for port in stored[side])

        return cls(ports("inputs"), ports("outputs"))


@dataclass(frozen=True)
class Subgraph:
    """A serialized ONNX model. Its external initializers are in `weights` by name; the k-th has location "k"."""

    model: bytes
    weights: Mapping[str, Bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class StepSpec:
    backend: Literal["tensorrt", "fallback"]
    nodes: tuple[int, ...]  # Positions in the prepared graph.
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    op_types: Mapping[str, int]
    flops: float
    reasons: Mapping[str, list[str]]  # Why nodes are on the fallback, or an engine starts here, with node names.
    graph_digest: str = ""
    weights_digest: str = ""
    network: Network | None = None

    @property
    def extent(self) -> str:
        """For messages, as in "an engine of 3 nodes"."""
        return counted(len(self.nodes), "node")

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> StepSpec:
        converted = {
            "nodes": tuple(stored["nodes"]),
            "inputs": _specs(stored["inputs"]),
            "outputs": _specs(stored["outputs"]),
            "network": stored["network"] and Network.from_json(stored["network"]),
        }
        return cls(**{**stored, **converted})


@dataclass(frozen=True)
class Signature:
    """The model as its caller sees it."""

    inputs: tuple[TensorSpec, ...]
    overridable: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    metadata: Mapping[str, Any]

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Signature:
        inputs, overridable, outputs = (_specs(stored[key]) for key in ("inputs", "overridable", "outputs"))
        return cls(inputs, overridable, outputs, stored["metadata"])


@dataclass(frozen=True)
class Layout:
    signature: Signature
    symbols: Mapping[str, tuple[str, int]]  # The input and axis that each name in a formula stands for.
    steps: tuple[StepSpec, ...]
    fingerprint: str  # Of the prepared graph that node positions refer to.
    rejected: Mapping[int, str]  # Nodes that TensorRT failed on, with the reason.
    cuts: Mapping[tuple[int, int], str]  # Pairs of nodes that do not build in one engine.
    fallbacks: Mapping[int, Subgraph]  # By step index.


def _specs(stored: Any) -> tuple[TensorSpec, ...]:
    return tuple(map(TensorSpec.from_json, stored))
