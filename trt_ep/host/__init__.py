"""The operating system: threads, forks, files and child processes.

`system` has every call that differs between systems. It is `posix` or `windows`, which offer the same names.
"""

import sys

if sys.platform == "win32":
    from trt_ep.host import windows as system
else:
    from trt_ep.host import posix as system

__all__ = ["system"]
