"""What passes between a session and its builder process."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

from trt_ep.buffers import fill
from trt_ep.layout import Bytes, Network
from trt_ep.options import BuildOptions
from trt_ep.shapes import Profile


@dataclass(frozen=True)
class Job:
    """A build is followed on the wire by each weight's bytes. A query, which has no profiles, is not."""

    edition: str
    model: bytes
    weight_sizes: Mapping[str, int]
    options: BuildOptions
    profiles: tuple[Profile, ...] = ()
    targets: tuple[str, ...] = ()
    gpu: int = 0
    timing_cache: bytes = b""
    verbose: bool = False


@dataclass(frozen=True)
class Progress:
    phase: str


@dataclass
class Outcome:
    """A successful build is followed on the wire by the plan."""

    error: str | None = None
    bad_option: bool = False
    network: Network | None = None
    inner_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    plan_size: int = 0
    timing_cache: bytes = b""
    log: list[tuple[int, str]] = field(default_factory=list)


def send_block(connection: Connection[Any, Any], data: Bytes) -> None:
    """Without the framing of `Connection.send_bytes`, whose receiver copies everything twice."""
    view = memoryview(data).cast("B")
    while view:
        view = view[os.write(connection.fileno(), view) :]


def receive_block(connection: Connection[Any, Any], block: memoryview) -> memoryview:
    return fill(block, lambda rest: os.readv(connection.fileno(), [rest]))
