"""What each system's `start_process` returns."""

from __future__ import annotations

import subprocess
from typing import IO, TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from multiprocessing.connection import Connection


class ChildProcess(NamedTuple):
    """A process, with the connection to it and the file that is its stderr."""

    process: subprocess.Popen[bytes]
    connection: Connection
    stderr: IO[bytes]
