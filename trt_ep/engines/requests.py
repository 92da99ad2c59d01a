"""The slow work that an engine's manager asks its program for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from trt_ep.engines.verification import Mismatch
from trt_ep.spec.dtypes import Array
from trt_ep.spec.profiles import Shapes


@dataclass(frozen=True)
class BuildRequest:
    """Asks for an engine that holds these input shapes."""

    shapes: Shapes
    inputs: Mapping[str, Array] | None = None  # `verify` will check the new engine on these host copies.
    is_answered: bool = False  # Whether the fallback has given the run its outputs, so that it need not wait.


@dataclass(frozen=True)
class RepairRequest:
    """Asks for a partitioning without the nodes that make the engine disagree with ONNX Runtime."""

    mismatch: Mismatch
    is_answered: bool = False


Request = BuildRequest | RepairRequest
