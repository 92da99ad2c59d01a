"""How ONNX Runtime takes a model, and the classes in which it describes one."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, TypeAlias

from trt_ep.graph.io.model_file import ModelFile
from trt_ep.spec.partitioning import Dim, TensorSpec

if TYPE_CHECKING:
    import onnx

ModelArgument: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | IO[bytes] | onnx.ModelProto | ModelFile"
"""Each form in which a session takes its model."""


@dataclass(frozen=True)
class NodeArg:
    """An input's or output's name, type and shape, as ONNX Runtime gives them."""

    name: str
    type: str
    shape: list[Dim]


@dataclass(frozen=True)
class ModelMetadata:
    """A model file's metadata, under ONNX Runtime's names."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def node_args(specs: Sequence[TensorSpec]) -> list[NodeArg]:
    """Describes tensors as ONNX Runtime does, with an empty shape where the rank is unknown."""
    return [NodeArg(spec.name, spec.type, list(spec.shape or ())) for spec in specs]
