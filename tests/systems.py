"""What the tests do in one way on Linux and in another on Windows."""

import ctypes
import os
import signal
import subprocess
import sys

import psutil
import pytest

IS_WINDOWS = sys.platform == "win32"
IS_WINE = IS_WINDOWS and hasattr(ctypes.windll.ntdll, "wine_get_version")
CTRL_C_STATUS = 0xC000013A if IS_WINDOWS else -signal.SIGINT
# On Windows, Ctrl-C goes to every process on a console. So a process that is to get it needs a console of its own.
OWN_CONSOLE = {"creationflags": subprocess.CREATE_NO_WINDOW} if IS_WINDOWS else {}

_PRESS_CTRL_C = """
import ctypes, sys
kernel = ctypes.windll.kernel32
kernel.FreeConsole()
assert kernel.AttachConsole(int(sys.argv[1]))
assert kernel.SetConsoleCtrlHandler(None, True)
assert kernel.GenerateConsoleCtrlEvent(0, 0)
"""


def linux_only(subject):
    """Marks a test whose subject does not exist on Windows."""
    return pytest.mark.skipif(IS_WINDOWS, reason=f"Windows has no {subject}")


def windows_only(subject):
    return pytest.mark.skipif(not IS_WINDOWS, reason=f"only Windows has {subject}")


crashes_under_wine = pytest.mark.xfail(IS_WINE, reason="under Wine, TensorRT crashes as it refuses this", strict=True)


def without_wines_noise(stderr):
    """ONNX Runtime prints this line as it is imported under Wine, which has no display."""
    return stderr.replace("Failed to create DXGI factory.\n", "")


def press_ctrl_c(process):
    """The process must have been started with OWN_CONSOLE."""
    if IS_WINDOWS:
        subprocess.run([sys.executable, "-I", "-c", _PRESS_CTRL_C, str(process.pid)], check=True)
    else:
        process.send_signal(signal.SIGINT)


def freeze(pid):
    psutil.Process(pid).suspend()


def kill(pid):
    psutil.Process(pid).kill()


def environment_of(pid):
    return psutil.Process(pid).environ()


def peak_memory():
    """The most bytes of RAM that this process has had."""
    if IS_WINDOWS:
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def link(path, target):
    """Makes a symbolic link, or skips the test. Windows allows them to some users only, and Wine makes none."""
    try:
        path.symlink_to(target)
    except OSError:
        if not IS_WINDOWS:
            raise
    if not os.path.islink(path):
        pytest.skip("needs symbolic links")
