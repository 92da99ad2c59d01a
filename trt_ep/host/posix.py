"""The calls that differ between systems, for Linux."""

from __future__ import annotations

import sys

assert sys.platform != "win32"

import ctypes
import fcntl
import mmap
import os
import resource
import shlex
import signal
import subprocess
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from io import BufferedReader
from pathlib import Path
from typing import IO, TYPE_CHECKING, NoReturn

from trt_ep.host.child_process import ChildProcess

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

CUDNN = "libcudnn.so.9"
DRIVER = "libcuda.so"
MAPPING_LOCKS_FILE = False  # Whether a mapped file is kept from being replaced.
PYTHON_IN_PREFIX = "bin/python{}.{}".format(*sys.version_info)

_STACK_SHARE = 8  # A stack takes at most one part in this many of a limited address space.
_MIB = 1 << 20
_CRASH_SIGNALS = {signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGTRAP}
# Python's faulthandler begins its report of each signal with these words.
_REPORTED_CRASHES = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Floating": "SIGFPE",
    "Illegal instruction": "SIGILL",
}


# Forks


def after_fork(reset: Callable[[], object]) -> None:
    """Has every forked child call `reset` first."""
    os.register_at_fork(after_in_child=reset)


def around_fork(before: Callable[[], object], after: Callable[[], object]) -> None:
    """Has the thread that forks call `before` and `after`, in the parent."""
    os.register_at_fork(before=before, after_in_parent=after)


def reset_lock(lock: threading.RLock) -> None:
    """Frees a lock in a forked child, where the thread that held it does not exist. `logging` does the same."""
    lock._at_fork_reinit()  # type: ignore[attr-defined]


# Memory


def largest_stack() -> int:
    """Returns the most bytes that a thread's stack should have."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if limit == resource.RLIM_INFINITY:
        return sys.maxsize
    return limit // _STACK_SHARE // _MIB * _MIB


def allocate(size: int) -> memoryview:
    """Returns zeroed memory that costs nothing until it is written.

    It asks for huge pages, because the first write to a small page costs more than copying the page.
    """
    block = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE)
    with suppress(OSError):  # The kernel may lack huge pages.
        block.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(block)[:size]


# Files


def long_path(path: Path) -> Path:
    """Returns the path in a form that the system takes, however long it is. It is for calls, and not for messages."""
    return path


def open_to_read(path: Path) -> BufferedReader:
    """Opens a file, which others may rename or delete meanwhile."""
    return path.open("rb")


def map_file(file: IO[bytes]) -> memoryview:
    """Maps a whole file to be read, until the last view of it goes. Raises OSError if it cannot.

    Python's own mapping would hold a descriptor, and a model may have more data files than a process may open.
    """
    size = os.fstat(file.fileno()).st_size
    if not size:
        return memoryview(b"")
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_ssize_t
    length = ctypes.c_size_t(size)
    address = libc.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), ctypes.c_int64(0))
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    block = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(block, libc.munmap, ctypes.c_void_p(address), length).atexit = False
    return memoryview(block).cast("B").toreadonly()


def is_truncated(mapping: memoryview) -> bool:
    """Whether a mapped file has lost its last page. Reading that page would end the process, but a write only fails."""
    reader, writer = os.pipe()
    try:
        os.write(writer, mapping[-1:])
    except OSError:
        return True
    finally:
        os.close(reader)
        os.close(writer)
    return False


def append_privately(path: str, data: bytes) -> None:
    """Appends to a file that only this user can read. It is one write, so that several processes' data do not mix."""
    with open(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o600), "wb", 0) as file:
        file.write(data)


def replace_file(source: Path, target: Path) -> None:
    """Renames `source` to `target`. Whoever has the old file open or mapped keeps its bytes."""
    os.replace(source, target)


def remove_file(path: Path) -> bool:
    """Deletes a file, which may already be gone. Returns False if it stays because it is in use, as on Windows."""
    path.unlink(missing_ok=True)
    return True


# Libraries


def library_name(stem: str) -> str:
    """Returns a library's file name."""
    return f"lib{stem}.so"


def open_library(name: str) -> ctypes.CDLL:
    """Loads a library by its path or its name, as ONNX Runtime would. Raises OSError."""
    return ctypes.CDLL(name)


# Processes


def start_process(command: Sequence[str], environment: Mapping[str, str]) -> ChildProcess:
    """Starts a child that the terminal's Ctrl-C does not reach, and returns it. Raises OSError if it cannot.

    The child gets two more arguments: one for `connect_to_parent`, and one for `wait_for_parent_to_end`.
    """
    from multiprocessing.connection import Connection, Pipe  # A program that never builds is spared this import.

    ours, theirs = Pipe()
    with ours, theirs, ExitStack() as always, ExitStack() as on_failure:
        connection = on_failure.enter_context(Connection(_duplicate(ours.fileno())))
        child_end = _duplicate(theirs.fileno())
        always.callback(os.close, child_end)
        stderr = on_failure.enter_context(_unnamed_file())
        process = subprocess.Popen(
            [*command, str(child_end), str(os.getpid())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=stderr,
            pass_fds=[child_end],
            env=environment,
            start_new_session=True,
        )
        on_failure.pop_all()
        return ChildProcess(process, connection, stderr)


def connect_to_parent(descriptor: int) -> Connection:
    """Returns the child's end of the connection that `start_process` made."""
    from multiprocessing.connection import Connection

    os.set_inheritable(descriptor, False)
    return Connection(descriptor)


def wait_for_parent_to_end(parent: int) -> None:
    """Returns once the process with this id is no longer the parent, which also shows that it has been killed."""
    while os.getppid() == parent:
        time.sleep(0.2)


def prepare_child() -> None:
    """Turns core dumps off, since the parent handles this process's crashes, and resets the signals it inherited."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def block_sigpipe() -> None:
    """Makes this thread's writes to a closed connection raise, even if the program lets SIGPIPE kill it."""
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGPIPE})


def crash_name(status: int, report: str) -> str | None:
    """Returns the signal's name if a process died of a fault of its own, and otherwise None.

    A parent that ignores SIGCHLD gets no exit status, so faulthandler's `report` is read too.
    """
    if -status in _CRASH_SIGNALS:
        return signal.Signals(-status).name
    return next((name for words, name in _REPORTED_CRASHES.items() if report.startswith(words)), None)


def was_killed(status: int, message: str) -> bool:
    """Whether a process that did not crash, and whose last words were `message`, was ended from outside."""
    return status <= 0


def replace_process(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    """Replaces this process with the command, which keeps its id, streams and signals."""
    os.execve(command[0], list(command), environment)


def _unnamed_file() -> IO[bytes]:
    """Returns an empty file. It is in memory if possible, since a container may have no folder to write to."""
    has_memfd = hasattr(os, "memfd_create")  # A Python that was compiled against an old C library lacks it.
    with open(os.memfd_create("trt_ep"), "w+b") if has_memfd else tempfile.TemporaryFile() as file:
        return open(_duplicate(file.fileno()), "w+b")


def _duplicate(descriptor: int) -> int:
    """Returns a copy of the descriptor whose number is above 2.

    In a daemon 0 to 2 are free, so a new file can get one of them. But libraries still write to those numbers, and a
    child gets its standard streams there.
    """
    return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 3)


# Advice


def pip_commands(*commands: Sequence[str]) -> str:
    """Returns a line for the user's shell that runs this environment's pip with each list of arguments in turn."""
    return " && ".join(shlex.join([sys.executable, "-m", "pip", *words]) for words in commands)
