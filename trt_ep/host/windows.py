"""The calls that differ between systems, for Windows. `posix.py` says what each one promises."""

from __future__ import annotations

import sys

assert sys.platform == "win32"

import ctypes
import mmap
import msvcrt
import os
import re
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from io import BufferedReader
from pathlib import Path
from typing import IO, TYPE_CHECKING, NoReturn, cast

from trt_ep.host import win32
from trt_ep.host.child_process import ChildProcess

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

CUDNN = "cudnn64_9.dll"
DRIVER = "nvcuda.dll"
MAPPING_LOCKS_FILE = True
PYTHON_IN_PREFIX = "python.exe" if sys.prefix == sys.base_prefix else "Scripts/python.exe"

_BUSY_SECONDS = 1  # A reader or a virus scanner is given this long to close a file that is in the way.
_LARGEST_STACK_BYTES = 255 << 20  # Python refuses a larger one.
_CRASH_STATUSES = {
    0x80000003: "breakpoint",
    0xC0000005: "access violation",
    0xC000001D: "illegal instruction",
    0xC0000094: "division by zero",
    0xC0000095: "integer overflow",
    0xC0000096: "privileged instruction",
    0xC00000FD: "stack overflow",
    0xC0000374: "heap corruption",
    0xC0000409: "abort",
    0xE06D7363: "uncaught C++ exception",
}
# The C runtime turns some faults into signals, and then exits with 3. faulthandler's report begins with these words.
_REPORTED_CRASHES = {
    "Segmentation fault": "access violation",
    "Aborted": "abort",
    "Floating": "division by zero",
    "Illegal instruction": "illegal instruction",
}
_PLAIN_WORD = re.compile(r"[\w.:\\-]+")


# Forks, which Windows does not have


def after_fork(reset: Callable[[], object]) -> None:
    """Does nothing."""


def around_fork(before: Callable[[], object], after: Callable[[], object]) -> None:
    """Does nothing."""


def reset_lock(lock: threading.RLock) -> None:
    """Does nothing."""


# Memory


def largest_stack() -> int:
    """Returns the most bytes that a thread's stack may have."""
    return _LARGEST_STACK_BYTES


def allocate(size: int) -> memoryview:
    """Returns zeroed memory. It takes no RAM until it is touched, but counts against the page file's limit."""
    return memoryview(mmap.mmap(-1, max(size, 1)))[:size]


# Files


def long_path(path: Path) -> Path:
    """Returns the path in the form to which the limit of 260 characters does not apply."""
    text = os.path.abspath(path)
    if text.startswith(("\\\\?\\", "\\\\.\\")):
        return Path(text)
    if text.startswith("\\\\"):
        return Path("\\\\?\\UNC" + text[1:])
    return Path("\\\\?\\" + text)


def open_to_read(path: Path) -> BufferedReader:
    """Opens a file that others may still rename or delete, which Python's own `open` would forbid."""
    handle = win32.open_shared(long_path(path), win32.GENERIC_READ, win32.OPEN_EXISTING)
    return open(msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT), "rb")


def map_file(file: IO[bytes]) -> memoryview:
    """Maps a whole file to be read, until the last view of it goes. Raises OSError if it cannot."""
    if not os.fstat(file.fileno()).st_size:
        return memoryview(b"")
    return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def is_truncated(mapping: memoryview) -> bool:
    """Returns False, since Windows refuses to shorten a file that is mapped."""
    return False


def append_privately(path: str, data: bytes) -> None:
    """Appends in one step, where O_APPEND would seek and then write. The user's temporary folder is private already."""
    handle = win32.open_shared(long_path(Path(path)), win32.FILE_APPEND_DATA, win32.OPEN_ALWAYS)
    with open(msvcrt.open_osfhandle(handle, os.O_WRONLY | os.O_NOINHERIT), "wb", 0) as file:
        file.write(data)


def replace_file(source: Path, target: Path) -> None:
    """Renames `source` to `target`. If that fails, `target` is as it was.

    Windows does not replace a file that is open. One that stays open, as a session's weights do, is renamed out of the
    way, and whoever has it open keeps its bytes.
    """
    if _is_done_in_time(lambda: os.replace(source, target)):
        return
    aside = target.with_name(f"{target.name}.{os.urandom(8).hex()}.tmp")
    with suppress(FileNotFoundError):
        os.rename(target, aside)
    try:
        os.replace(source, target)
    except BaseException:
        with suppress(OSError):
            os.rename(aside, target)
        raise
    with suppress(OSError):
        aside.unlink()


def remove_file(path: Path) -> bool:
    """Deletes a file, which may already be gone. Returns False if another program has it open and forbids that."""
    try:
        if not _is_done_in_time(path.unlink):
            path.unlink()
    except FileNotFoundError:
        return True
    except PermissionError as error:
        if error.winerror != win32.ERROR_SHARING_VIOLATION:
            raise
        return False
    return True


def _is_done_in_time(change: Callable[[], object]) -> bool:
    """Tries a change to a file until Windows stops refusing it, and returns whether that happened soon enough."""
    deadline = time.monotonic() + _BUSY_SECONDS
    while time.monotonic() < deadline:
        with suppress(PermissionError):
            change()
            return True
        time.sleep(0.005)
    return False


# Libraries


def library_name(stem: str) -> str:
    """Returns a library's file name."""
    return f"{stem}.dll"


def open_library(name: str) -> ctypes.CDLL:
    """Loads a library as ONNX Runtime does. Unlike ctypes, that searches PATH, where CUDA's installer puts its own."""
    try:
        return ctypes.CDLL(name, winmode=win32.LOAD_WITH_ALTERED_SEARCH_PATH if os.path.isabs(name) else 0)
    except FileNotFoundError:  # Windows does not say which library it missed.
        raise OSError(f"{os.path.basename(name)}, or a DLL that it needs, is missing") from None


# Processes


def start_process(command: Sequence[str], environment: Mapping[str, str]) -> ChildProcess:
    """Starts a child on a console of its own, which has no window and which the user's Ctrl-C does not reach."""
    from multiprocessing.connection import Pipe  # A program that never builds is spared this import.

    program, *arguments = command
    # A virtual environment's python.exe starts the real one as a second process, which a kill would not wait for.
    # So the real one is started directly, and is told its environment as `multiprocessing` tells it.
    base = getattr(sys, "_base_executable", program)
    if Path(program).parent == Path(sys.prefix, "Scripts") and Path(base).name.lower().startswith("python"):
        environment = {**environment, "__PYVENV_LAUNCHER__": program}
        program = base
    ours, theirs = Pipe()
    with theirs, ExitStack() as on_failure:
        on_failure.enter_context(ours)
        stderr = on_failure.enter_context(tempfile.TemporaryFile())
        os.set_handle_inheritable(theirs.fileno(), True)
        process = subprocess.Popen(
            [program, *arguments, str(theirs.fileno()), str(os.getpid())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=stderr,
            env=environment,
            startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": [theirs.fileno()]}),
            creationflags=subprocess.CREATE_NO_WINDOW,
        )
        on_failure.pop_all()
        return ChildProcess(process, cast("Connection", ours), stderr)


def connect_to_parent(descriptor: int) -> Connection:
    """Returns the child's end of the pipe that `start_process` made."""
    from multiprocessing.connection import PipeConnection

    os.set_handle_inheritable(descriptor, False)
    return cast("Connection", PipeConnection(descriptor))


def wait_for_parent_to_end(parent: int) -> None:
    """Returns once the process with this id has ended."""
    import psutil  # Only the builder needs this import.

    with suppress(psutil.NoSuchProcess):
        psutil.Process(parent).wait()


def prepare_child() -> None:
    """Turns Windows' error dialogs off, since the parent handles this process's crashes."""
    msvcrt.SetErrorMode(msvcrt.SEM_FAILCRITICALERRORS | msvcrt.SEM_NOGPFAULTERRORBOX | msvcrt.SEM_NOOPENFILEERRORBOX)


def block_sigpipe() -> None:
    """Does nothing, since a write to a closed pipe always raises."""


def crash_name(status: int, report: str) -> str | None:
    """Returns the fault's name if a process died of one of its own, and otherwise None."""
    reported = (name for words, name in _REPORTED_CRASHES.items() if report.startswith(words))
    return _CRASH_STATUSES.get(status) or next(reported, None)


def was_killed(status: int, message: str) -> bool:
    """Whether a process that did not crash was ended from outside.

    The killer chooses the status, so the sign is a process that said nothing, with none of the loader's statuses.
    """
    return not message and status & 0xF0000000 != 0xC0000000


def replace_process(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    """Runs the command on this console, and exits as it does. It is ended if this process is killed."""
    for number in (signal.SIGINT, signal.SIGBREAK):  # The console sends these to the command as well.
        signal.signal(number, signal.SIG_IGN)
    process = subprocess.Popen(command, env=environment, close_fds=False)
    win32.end_with_this_process(process.pid)
    os._exit(ctypes.c_int32(process.wait()).value)  # A status has 32 bits, and Python takes them as signed.


# Advice


def pip_commands(*commands: Sequence[str]) -> str:
    """Returns pip's commands for this environment, in words that both cmd and PowerShell accept.

    The two share no way to chain commands, nor to run a program whose path is in quotes.
    """
    pip = [sys.executable, "-m", "pip"]
    if not _PLAIN_WORD.fullmatch(sys.executable):
        pip = ["python", "-m", "pip", "--python", sys.executable]
    return " and then: ".join(" ".join(map(_quoted, [*pip, *words])) for words in commands)


def _quoted(word: str) -> str:
    return word if _PLAIN_WORD.fullmatch(word) else f'"{word}"'
