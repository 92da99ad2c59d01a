"""Every call that only POSIX has."""

from __future__ import annotations

import errno
import fcntl
import mmap
import os
import pickle
import resource
import select
import signal
import socket
import struct
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from trt_ep.spec.digest import Bytes

_CRASHES = {signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGTRAP}
# In the words of Python's faulthandler.
_REPORTED_CRASHES = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Floating": "SIGFPE",
    "Illegal instruction": "SIGILL",
}
_PACKET_BYTES = 4096


def after_fork(reset: Callable[[], object]) -> None:
    """Has every forked child call `reset` first."""
    os.register_at_fork(after_in_child=reset)


def around_fork(before: Callable[[], object], after: Callable[[], object]) -> None:
    """Has the thread that forks call these, in the parent."""
    os.register_at_fork(before=before, after_in_parent=after)


def reset_lock(lock: Any) -> None:
    """In a forked child, frees a lock whose holder was left behind. Python's own `logging` does the same."""
    lock._at_fork_reinit()


def address_limit() -> int | None:
    """The bytes of address space that this process and its children may each use, if that is limited."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return None if limit == resource.RLIM_INFINITY else limit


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


class Channel:
    """One end of a link between two processes.

    A message is one packet, and what does not fit goes with it as a file in memory. So neither end ever waits in the
    middle of a message for one that has stopped, and a large block takes one copy where a socket would take two.
    """

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.settimeout(None)  # The program may have set a default.
        self._socket.set_inheritable(False)

    def send(self, message: object, blocks: Iterable[Bytes] = ()) -> None:
        """Sends a message and its blocks of bytes. Raises ConnectionError if the other end is closed."""
        blocks = list(blocks)
        pickled = pickle.dumps((message, list(map(len, blocks))))
        if not blocks and len(pickled) <= _PACKET_BYTES:
            self._socket.send(pickled, socket.MSG_NOSIGNAL)  # The program may have let SIGPIPE kill it.
            return
        with _unnamed_file() as file:
            for block in (pickled, *blocks):
                file.write(block)
                file.seek(-len(block) % mmap.PAGESIZE, os.SEEK_CUR)
            file.truncate()
            handle = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", file.fileno()))
            self._socket.sendmsg([str(len(pickled)).encode()], [handle], socket.MSG_NOSIGNAL)

    def wait(self, seconds: float) -> bool:
        """Whether a message, or the end of the link, has come."""
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return bool(poll.poll(seconds * 1000))

    def receive(self) -> tuple[Any, list[memoryview]]:
        """A message and its blocks. Raises EOFError or ConnectionError if the other end is closed."""
        packet, descriptors, flags, _ = socket.recv_fds(self._socket, _PACKET_BYTES, 1)
        if flags & socket.MSG_CTRUNC:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        if not packet:
            raise EOFError
        if not descriptors:
            return pickle.loads(packet)[0], []
        with open(_past_standard_streams(descriptors[0]), "r+b") as file:
            rest = memoryview(mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE))
        (message, sizes), blocks = pickle.loads(rest[: int(packet)]), []
        for size in (int(packet), *sizes):
            blocks.append(rest[:size])
            rest = rest[size + -size % mmap.PAGESIZE :]
        return message, blocks[1:]

    def close(self) -> None:
        """Closes this end. The other then gets EOFError."""
        self._socket.close()


def start_process(
    command: Sequence[str], environment: Mapping[str, str]
) -> tuple[subprocess.Popen[bytes], Channel, IO[bytes]]:
    """A child that Ctrl-C passes by, a channel to it, and the file that is its stderr.

    Its last arguments are the descriptor of its end of the channel, and our process id.
    """
    with ExitStack() as always, ExitStack() as on_failure:
        pair = [always.enter_context(end) for end in socket.socketpair(type=socket.SOCK_SEQPACKET)]
        on_failure.callback((channel := Channel(_past_standard_streams(pair[0].detach()))).close)
        always.callback(os.close, theirs := _past_standard_streams(pair[1].detach()))
        stderr = on_failure.enter_context(_unnamed_file())
        process = subprocess.Popen(
            [*command, str(theirs), str(os.getpid())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=stderr,
            pass_fds=[theirs],
            env=environment,
            start_new_session=True,
        )
        on_failure.pop_all()
        return process, channel, stderr


def replace_process(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    """Becomes the command, which keeps this process's id, streams and signals."""
    os.execve(command[0], list(command), environment)


def append_privately(path: str, data: bytes) -> None:
    """One write to the end of a file that only this user can read, so that those of several processes do not mix."""
    with open(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o600), "wb", 0) as file:
        file.write(data)


def prepare_child() -> None:
    """For a process whose crashes are expected and handled, and whose parent may have set signals in any way."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def crash_name(status: int, report: str) -> str | None:
    """The signal's name, if a process died of a fault of its own.

    A parent that ignores SIGCHLD gets no exit status, and so goes by faulthandler's `report`.
    """
    if -status in _CRASHES:
        return signal.Signals(-status).name
    return next((name for words, name in _REPORTED_CRASHES.items() if report.startswith(words)), None)


def _unnamed_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):  # A Python that was compiled against an old C library lacks it.
        return open(_past_standard_streams(os.memfd_create("trt_ep")), "w+b")
    with tempfile.TemporaryFile() as file:
        return open(_past_standard_streams(os.dup(file.fileno())), "w+b")


def _past_standard_streams(descriptor: int) -> int:
    """Moves it. In a daemon 0 to 2 are free, but libraries still write to them, and a child gets others there."""
    try:
        return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 3)
    finally:
        os.close(descriptor)
