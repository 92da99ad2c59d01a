"""Reads whole files."""

from __future__ import annotations

import os
from pathlib import Path

from trt_ep.host import system


def read_file(path: Path) -> memoryview:
    """Reads a whole file into memory from `allocate`, and returns that."""
    with system.open_to_read(path) as file:
        block = system.allocate(os.fstat(file.fileno()).st_size)
        count = file.readinto(block)
        rest = file.read()  # A pipe reports a size of 0, so all its bytes come from this read.
    if rest:
        return memoryview(bytes(block[:count]) + rest)
    return block[:count]
