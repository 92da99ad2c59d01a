"""What passes between a session and its builder process."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

from trt_ep.host import system
from trt_ep.host.mapped_files import Place
from trt_ep.spec.digest import Bytes
from trt_ep.spec.growth import Growth
from trt_ep.spec.options import BuildOptions
from trt_ep.spec.partitioning import BuildRecord, Network
from trt_ep.spec.profiles import Profile, Shapes, Ties

# A connection buffers each message whole. Pieces of this size keep that buffer small, and in the CPU's cache.
_PIECE_BYTES = 1 << 16


@dataclass(frozen=True)
class Job:
    """A request to the builder.

    A job with profiles is a build, and the bytes of each weight that has no place follow it. One without is a query,
    which only parses.
    """

    model: bytes
    weight_sizes: Mapping[str, int]
    options: BuildOptions
    profiles: tuple[Profile, ...] = ()
    targets: tuple[str, ...] = ()
    timing_cache: bytes = b""
    verbose: bool = False
    ties: Ties = ()
    places: Mapping[str, Place] = field(default_factory=dict)  # The builder maps these weights from the model's files.
    growth: Growth | None = None  # If this is given, a query looks for the largest shapes that a profile should have.


@dataclass(frozen=True)
class PhaseStarted:
    """The builder's report that TensorRT has begun a phase of the build."""

    phase: str


@dataclass
class Outcome:
    """The builder's answer to a job. After a successful build, the plan's bytes follow it."""

    error: str | None = None
    bad_option: bool = False  # Whether the error is the fault of an option, and not of the model.
    lacks_files: bool = False  # If so, nothing was done, and the job must come again with no places.
    network: Network = field(default_factory=Network)
    inner_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    limits: Shapes | None = None
    record: BuildRecord | None = None
    plan_size: int = 0
    plan: Bytes = b""  # The session fills this in, from the bytes that follow.
    timing_cache: bytes = b""
    log: list[tuple[int, str]] = field(default_factory=list)


def send_block(connection: Connection, block: Bytes) -> None:
    """Sends a weight or a plan without copying it. The other end must know its size."""
    view = memoryview(block).cast("B") if len(block) else b""
    for start in range(0, len(view), _PIECE_BYTES):
        connection.send_bytes(view[start : start + _PIECE_BYTES])


def receive_block(connection: Connection, size: int) -> memoryview:
    """Receives what `send_block` sent, and returns it in writable memory."""
    block = system.allocate(size)
    for start in range(0, size, _PIECE_BYTES):
        connection.recv_bytes_into(block, start)
    return block
