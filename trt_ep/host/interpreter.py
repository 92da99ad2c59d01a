"""How to start another Python that imports what this one does, and takes on nothing else from it."""

from __future__ import annotations

import os
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

_NEEDED = ("trt_ep", "blake3", "cuda.bindings", "numpy", "onnxruntime", "tensorrt", "tensorrt_rtx")
# These say where things are. Python's other variables change how it behaves, and were meant for the host.
_KEPT_VARIABLES = {"PYTHONPLATLIBDIR", "PYTHONPYCACHEPREFIX", "PYTHONUSERBASE"}


def python_command() -> list[str]:
    """The program and its flags. Raises FileNotFoundError in a frozen or embedded host that has no Python to run."""
    if not getattr(sys, "frozen", False):
        installed = Path(sys.exec_prefix, "bin", "python{}.{}".format(*sys.version_info))
        for program in filter(None, (sys.executable, str(installed))):
            if "python" in Path(program).name + Path(program).resolve().name and os.access(program, os.X_OK):
                flags = {"-P": True, "-B": sys.dont_write_bytecode, "-s": sys.flags.no_user_site}
                return [program, f"-Xutf8={sys.flags.utf8_mode}", *(flag for flag, is_set in flags.items() if is_set)]
    raise FileNotFoundError(f"this program is frozen or embeds Python, and sys.executable is {sys.executable!r}")


def python_environment() -> dict[str, str]:
    """This process's, with its search path in place of Python's own variables."""
    kept = {name: text for name, text in os.environ.items() if not name.startswith("PYTHON") or name in _KEPT_VARIABLES}
    if not _finds_its_library():
        kept["PYTHONHOME"] = f"{sys.base_prefix}{os.pathsep}{sys.base_exec_prefix}"
    return kept | {"PYTHONPATH": os.pathsep.join(_search_path())}


def _finds_its_library() -> bool:
    """False if this interpreter was told where its library is. A PYTHONHOME that was set later is for another."""
    home = os.environ.get("PYTHONHOME", "").partition(os.pathsep)[0]
    return not home or os.path.normpath(home) != os.path.normpath(sys.base_prefix)


def _search_path() -> list[str]:
    """The current folder, and relative ones, count only if a package that is needed has come from them."""
    files = {name: getattr(sys.modules.get(name), "__file__", None) or "" for name in _NEEDED}
    homes = [str(Path(file).parents[name.count(".") + 1]) for name, file in files.items() if _is_package(file)]
    folders = [os.path.normpath(each) for each in sys.path if isinstance(each, str) and os.path.isabs(each)]
    with suppress(OSError):  # The current folder may have been deleted.
        folders = [each for each in folders if each in homes or os.path.realpath(each) != os.getcwd()]
    library = sysconfig.get_path("stdlib")
    standard = [each for each in folders if each in (library, os.path.join(library, "lib-dynload"))]
    return list(dict.fromkeys([*standard, *(home for home in homes if home not in folders), *folders]))


def _is_package(file: str) -> bool:
    return os.path.isabs(file) and Path(file).stem == "__init__"
