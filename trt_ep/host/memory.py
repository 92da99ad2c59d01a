"""How much of the host's memory this process may still take."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

import psutil

# For cgroups 2 and 1: the folder, the limit's file, the usage's file, and the statistic of cache that can be dropped.
_CGROUPS = (
    ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def free_bytes() -> int:
    """Returns what is available without swapping. A container's limit counts, since passing it kills the process."""
    free = psutil.virtual_memory().available
    for folder, limit_file, usage_file, droppable in _CGROUPS:
        with suppress(OSError, ValueError):  # There is no such cgroup, or its limit is "max".
            limit = int(Path(folder, limit_file).read_bytes())
            usage = int(Path(folder, usage_file).read_bytes())
            statistics = dict(line.split() for line in Path(folder, "memory.stat").read_text("ascii").splitlines())
            free = min(free, limit - usage + int(statistics.get(droppable, 0)))
    return free
