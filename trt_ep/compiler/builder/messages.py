"""What passes between a session and its builder process."""

from __future__ import annotations

import mmap
import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing import reduction
from multiprocessing.connection import Connection
from typing import IO, Any

from trt_ep.spec.options import BuildOptions
from trt_ep.spec.partitioning import Bytes, Network
from trt_ep.spec.profiles import Profile


@dataclass(frozen=True)
class Job:
    """A build is followed on the wire by each weight's bytes. A query, which has no profiles, is not."""

    model: bytes
    weight_sizes: Mapping[str, int]
    options: BuildOptions
    profiles: tuple[Profile, ...] = ()
    targets: tuple[str, ...] = ()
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


def send_blocks(connection: Connection[Any, Any], blocks: Sequence[Bytes]) -> None:
    """As a file in memory for the receiver to map, which takes one copy where a socket takes two."""
    with _unnamed_file() as file:
        for block in blocks:
            file.write(block)
            file.seek(-len(block) % mmap.PAGESIZE, os.SEEK_CUR)
        file.truncate(file.tell() + 1)  # An empty file cannot be mapped.
        reduction.send_handle(connection, file.fileno(), 0)


def receive_blocks(connection: Connection[Any, Any], sizes: Iterable[int]) -> list[memoryview]:
    with open(reduction.recv_handle(connection), "r+b") as file:
        rest = memoryview(mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE))
    blocks = []
    for size in sizes:
        blocks.append(rest[:size])
        rest = rest[size + -size % mmap.PAGESIZE :]
    return blocks


def _unnamed_file() -> IO[bytes]:
    # A Python that was compiled against an old C library lacks the call.
    return open(os.memfd_create("trt_ep"), "w+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()
