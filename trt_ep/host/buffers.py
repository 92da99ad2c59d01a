"""Large blocks of host memory. Touching a page for the first time costs more than copying it, so pages are huge."""

from __future__ import annotations

import mmap
import os
from contextlib import suppress
from pathlib import Path


def allocate(size: int) -> memoryview:
    """Zeroed and page-aligned. It takes no memory until it is written."""
    block = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE)
    with suppress(OSError):  # The kernel may lack them.
        block.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(block)[:size]


def read_file(path: Path) -> memoryview:
    with path.open("rb") as file:
        block = allocate(os.fstat(file.fileno()).st_size)
        count, rest = file.readinto(block), file.read()  # A pipe has no size.
    return memoryview(bytes(block[:count]) + rest) if rest else block[:count]
