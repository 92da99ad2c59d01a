"""Finds what pip has installed, and the commands that repair it. It imports none of it, since any may be broken."""

from __future__ import annotations

import os
import re
import signal
import subprocess
from collections.abc import Iterable
from importlib import metadata

from trt_ep.host import system
from trt_ep.host.interpreter import python_command, python_environment

_GPU_BUILD = "onnxruntime-gpu"
_OLDEST_ONNXRUNTIME = (1, 23, 2)
_FIRST_FOR_CUDA_13 = (1, 27)
# onnxruntime-gpu's releases for each CUDA. 1.27 is left out: its extra "cuda" names packages that do not exist.
_RELEASES = {12: ">=1.23.2,<1.27", 13: ">=1.28"}
_ONNXRUNTIME_TRIAL = """
import onnxruntime
from onnxruntime.datasets import get_example
onnxruntime.InferenceSession(get_example("sigmoid.onnx"), providers=["CPUExecutionProvider"])
print(onnxruntime.__version__)
"""


def owners(module: str) -> dict[str, str]:
    """Returns the name and version of each package that wrote to the folder that `module` is imported from."""
    names = metadata.packages_distributions().get(module, [])
    found = [metadata.distribution(name) for name in names if name]
    folders = [os.path.realpath(str(package.locate_file(module))) for package in found]
    # They come in the order of sys.path, and a folder further on is hidden by the first.
    first = [package for package, folder in zip(found, folders, strict=True) if folder == folders[0]]
    return dict(sorted((package.name.lower().replace("_", "-"), package.version) for package in first))


def try_onnxruntime() -> tuple[bool, str]:
    """Tries to open a model. Returns True and ONNX Runtime's version, or False and the cause.

    The trial has a process of its own, because a damaged library can crash whoever loads it.
    """
    command = [*python_command(), "-c", _ONNXRUNTIME_TRIAL]
    done = subprocess.run(command, env=python_environment(), capture_output=True, text=True, errors="replace")
    if done.returncode < 0:
        return False, f"it crashes ({signal.strsignal(-done.returncode)})"
    if crash := system.crash_name(done.returncode, ""):
        return False, f"it crashes ({crash})"
    last_line = (done.stderr if done.returncode else done.stdout).strip().rpartition("\n")[2]
    return not done.returncode, last_line


def cuda_versions() -> dict[str, int]:
    """Returns the major version of CUDA that each installed package was built for."""
    versions = {name: cuda for cuda in (12, 13) for name in (f"tensorrt-rtx-cu{cuda}", f"tensorrt-cu{cuda}")}
    versions = {name: cuda for name, cuda in versions.items() if _release(name)}
    bindings_release = _release("cuda-bindings")
    if bindings_release:
        versions["cuda-bindings"] = bindings_release[0]
    onnxruntime_release = _release(_GPU_BUILD)
    if onnxruntime_release:
        versions[_GPU_BUILD] = 12 if onnxruntime_release < _FIRST_FOR_CUDA_13 else 13
    return versions


def onnxruntime_repair() -> str:
    """Returns the command that makes onnxruntime-gpu the only package in its folder, at the version that it had."""
    if _release(_GPU_BUILD) >= _OLDEST_ONNXRUNTIME:
        wanted = f"{_GPU_BUILD}=={metadata.version(_GPU_BUILD)}"
    else:
        wanted = _GPU_BUILD + _RELEASES[_cuda_of_environment()]
    return reinstall(owners("onnxruntime"), wanted)


def cuda_libraries_install() -> str:
    """Returns the command that installs the libraries that the CUDA provider needs."""
    return reinstall((), f"{_GPU_BUILD}[cuda,cudnn]{_RELEASES[_cuda_of_environment()]}")


def reinstall(packages: Iterable[str], wanted: str) -> str:
    """Returns the command that replaces packages. It removes all first, since removing one takes their shared files."""
    names = list(packages)
    removal = [["uninstall", "-y", *names]] if names else []
    return system.pip_commands(*removal, ["install", wanted])


def _cuda_of_environment() -> int:
    """Returns the major version of CUDA to install packages for.

    An installed cuDNN decides. Its two builds share a folder, so installing the other would break PyTorch.
    """
    for cuda in _RELEASES:
        if _release(f"nvidia-cudnn-cu{cuda}"):
            return cuda
    versions = cuda_versions()
    return 12 if 12 in (versions.get(_GPU_BUILD), versions.get("cuda-bindings")) else 13


def _release(name: str) -> tuple[int, ...]:
    """Returns a package's major, minor and patch version, or an empty tuple if it is not installed."""
    try:
        return tuple(map(int, re.findall(r"\d+", metadata.version(name))[:3]))
    except metadata.PackageNotFoundError:
        return ()
