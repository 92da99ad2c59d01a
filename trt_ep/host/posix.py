"""Every call that only POSIX has."""

from __future__ import annotations

import mmap
import os
import resource
import signal
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NoReturn

from trt_ep.spec.digest import Bytes

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

_CRASHES = {signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGTRAP}


def after_fork(reset: Callable[[], object]) -> None:
    """Has every forked child call `reset` first."""
    os.register_at_fork(after_in_child=reset)


def allocate(size: int) -> memoryview:
    """Zeroed memory that costs nothing until written. Pages are huge, since touching one costs more than copying it."""
    block = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE)
    with suppress(OSError):  # The kernel may lack huge pages.
        block.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(block)[:size]


def read_file(path: Path) -> memoryview:
    """A whole file, in memory from `allocate`."""
    with path.open("rb") as file:
        block = allocate(os.fstat(file.fileno()).st_size)
        count, rest = file.readinto(block), file.read()  # A pipe has no size.
    return memoryview(bytes(block[:count]) + rest) if rest else block[:count]


def start_process(command: Sequence[str], environment: Mapping[str, str]) -> tuple[subprocess.Popen[bytes], int]:
    """A child that Ctrl-C passes by, and a socket to it. Its last arguments are its end of that, and our process id."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        process = subprocess.Popen(
            [*command, str(theirs.fileno()), str(os.getpid())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            pass_fds=[theirs.fileno()],
            env=environment,
            start_new_session=True,
        )
        return process, ours.detach()


def replace_process(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    """Becomes the command, which keeps this process's id, streams and signals."""
    os.execve(command[0], list(command), environment)


def append_privately(path: str, data: bytes) -> None:
    """One write to the end of a file that only this user can read, so that those of several processes do not mix."""
    with open(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o600), "wb", 0) as file:
        file.write(data)


def crash_name(status: int) -> str | None:
    """The signal's name, if a process with this exit status died of a fault of its own."""
    return signal.Signals(-status).name if -status in _CRASHES else None


def forbid_core_dumps() -> None:
    """For a process whose crashes are expected, and handled."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def send_blocks(connection: Connection[Any, Any], blocks: Iterable[Bytes]) -> None:
    """Sends a file in memory for the receiver to map, which takes one copy where a socket takes two."""
    from multiprocessing import reduction

    with _unnamed_file() as file:
        for block in blocks:
            file.write(block)
            file.seek(-len(block) % mmap.PAGESIZE, os.SEEK_CUR)
        file.truncate(file.tell() + 1)  # An empty file cannot be mapped.
        reduction.send_handle(connection, file.fileno(), 0)


def receive_blocks(connection: Connection[Any, Any], sizes: Iterable[int]) -> list[memoryview]:
    """What `send_blocks` sent."""
    from multiprocessing import reduction

    with open(reduction.recv_handle(connection), "r+b") as file:
        rest = memoryview(mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE))
    blocks = []
    for size in sizes:
        blocks.append(rest[:size])
        rest = rest[size + -size % mmap.PAGESIZE :]
    return blocks


def _unnamed_file() -> IO[bytes]:
    # A Python that was compiled against an old C library lacks memfd_create.
    return open(os.memfd_create("trt_ep"), "w+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()
