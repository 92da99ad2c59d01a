"""The table of `trt-ep doctor --self-test`, which a user can paste into a bug report."""

from __future__ import annotations

import os
import platform
import re
import sys
import tempfile
from collections import Counter
from typing import TYPE_CHECKING, Any

from trt_ep import __version__
from trt_ep.cli.output import echo
from trt_ep.host import system

if TYPE_CHECKING:
    from trt_ep.self_test.suite import Result

_HIDDEN = "<path>"
_ROOTS = (r"~?/[\w.]", r"[A-Za-z]:[\\/]", r"\\\\\w")
_IN_NAME = r"""[^\s'"(),:;]"""
_REST_OF_PATH = rf"(?:{_IN_NAME}| (?={_IN_NAME}+[\\/]))*"  # A space belongs to the path if a folder's name goes on.
_ON_EMULATOR = "the EMULATOR, NOT A GPU. This shows that the installation works, and nothing about any GPU."


def without_paths(text: str, *folders: object) -> str:
    """Returns the text with each path hidden. `folders` are found whole, even if they are relative or hold spaces."""
    text = text.replace(system.pip_commands([]), "python -m pip")
    known = {*map(str, folders), os.path.expanduser("~"), sys.prefix, tempfile.gettempdir()}
    starts = [re.escape(folder) for folder in sorted(known, key=len, reverse=True) if len(folder) > 1]
    return re.sub(rf"(?<![\w.<>/-])(?:{'|'.join([*starts, *_ROOTS])}){_REST_OF_PATH}", _HIDDEN, text)


def self_test(on_gpu: bool, prints: bool) -> dict[str, Any]:
    """Runs the checks on GPU 0 or the emulator, and returns what they found, for JSON.

    With `prints`, each row appears as its check ends, so that a crash in the driver leaves the rows before it.
    """
    from trt_ep.self_test.suite import CHECKS, run_checks  # It imports ONNX Runtime, which `doctor` must do without.

    say = echo if prints else lambda line: None
    software = f"trt_ep {__version__}, Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    say("")
    say(f"{software}. Checking on {'GPU 0.' if on_gpu else _ON_EMULATOR}")
    say("")
    width = max(len(check.name) for check in CHECKS) + 2
    say(f"{'result':<9}{'check':<{width}}assumption")
    rows = []
    for row in map(_row, run_checks("cuda:0" if on_gpu else "emulator")):
        rows.append(row)
        status = "FAILED" if row["status"] == "failed" else row["status"]
        say(f"{status:<9}{row['name']:<{width}}{row['assumption']}")
        for line in filter(None, (row["detail"], row["remedy"])):
            say(f"{'':<{9 + width}}- {line}")
    counts = Counter(row["status"] for row in rows)
    say("")
    totals = ", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "skipped"))
    say(f"{totals}, on {'GPU 0' if on_gpu else 'the emulator and not a GPU'}.")
    return {"software": software, "emulated": not on_gpu, "failed": counts["failed"], "checks": rows}


def _row(result: Result) -> dict[str, str]:
    check = result.check
    return {
        "name": check.name,
        "assumption": check.assumption,
        "status": result.status,
        "detail": without_paths(" ".join(result.detail.split())),
        "remedy": check.remedy if result.status == "failed" else "",
    }
