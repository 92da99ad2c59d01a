"""How to start another Python that imports the same packages as this one, and inherits none of its other settings."""

from __future__ import annotations

import os
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

from trt_ep.host import system

_NEEDED_PACKAGES = ("trt_ep", "blake3", "cuda.bindings", "numpy", "onnxruntime", "tensorrt", "tensorrt_rtx")
# These variables say where things are. Python's others change how it behaves, and were meant for the user's program.
_KEPT_VARIABLES = {"PYTHONPLATLIBDIR", "PYTHONPYCACHEPREFIX", "PYTHONUSERBASE"}


def python_command() -> list[str]:
    """Returns the program and its flags. Raises FileNotFoundError if this program has no Python to run."""
    program = _find_python()
    if program is None:
        raise FileNotFoundError(f"this program is frozen or embeds Python, and sys.executable is {sys.executable!r}")
    command = [program, f"-Xutf8={sys.flags.utf8_mode}", "-P"]
    if sys.dont_write_bytecode:
        command.append("-B")
    if sys.flags.no_user_site:
        command.append("-s")
    return command


def python_environment() -> dict[str, str]:
    """Returns this process's environment, with its search path in place of Python's own variables."""
    kept = {name: text for name, text in os.environ.items() if not name.startswith("PYTHON") or name in _KEPT_VARIABLES}
    if _was_started_with_python_home():
        kept["PYTHONHOME"] = f"{sys.base_prefix}{os.pathsep}{sys.base_exec_prefix}"
    return kept | {"PYTHONPATH": os.pathsep.join(_search_path())}


def _find_python() -> str | None:
    if getattr(sys, "frozen", False):
        return None
    installed = Path(sys.exec_prefix, system.PYTHON_IN_PREFIX)
    for program in filter(None, (sys.executable, str(installed))):
        is_python = any("python" in path.name.lower() for path in (Path(program), Path(program).resolve()))
        if is_python and os.access(program, os.X_OK):
            return program
    return None


def _was_started_with_python_home() -> bool:
    """Whether PYTHONHOME names this interpreter's library. One that names another was set later, for another Python."""
    home = os.environ.get("PYTHONHOME", "").partition(os.pathsep)[0]
    return bool(home) and os.path.normpath(home) == os.path.normpath(sys.base_prefix)


def _search_path() -> list[str]:
    """Returns `sys.path` without the current folder and relative ones, unless a needed package came from them."""
    package_folders = _package_folders()
    folders = [os.path.normpath(each) for each in sys.path if isinstance(each, str) and os.path.isabs(each)]
    with suppress(OSError):  # The current folder may have been deleted.
        folders = [each for each in folders if each in package_folders or os.path.realpath(each) != os.getcwd()]
    library = sysconfig.get_path("stdlib")
    standard = [each for each in folders if each in (library, os.path.join(library, "lib-dynload"))]
    unlisted = [each for each in package_folders if each not in folders]
    return list(dict.fromkeys([*standard, *unlisted, *folders]))


def _package_folders() -> list[str]:
    """Returns the folder from which each needed package was imported, if it has been."""
    folders = []
    for name in _NEEDED_PACKAGES:
        file = Path(getattr(sys.modules.get(name), "__file__", None) or "")
        if file.is_absolute() and file.stem == "__init__":
            folders.append(str(file.parents[name.count(".") + 1]))
    return folders
