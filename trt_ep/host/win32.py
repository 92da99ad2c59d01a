"""The few functions of Windows' API that Python's library does not offer."""

from __future__ import annotations

import sys

assert sys.platform == "win32"

import ctypes
import os
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, LPVOID
from pathlib import Path

ERROR_SHARING_VIOLATION = 32
FILE_APPEND_DATA = 0x4
GENERIC_READ = 0x80000000
LOAD_WITH_ALTERED_SEARCH_PATH = 0x8
OPEN_EXISTING = 3
OPEN_ALWAYS = 4

_SHARE_READ_WRITE_DELETE = 0x7
_INVALID_HANDLE = HANDLE(-1).value
_PROCESS_SET_QUOTA_AND_TERMINATE = 0x101
_EXTENDED_LIMIT_INFORMATION = 9
_SILENT_BREAKAWAY_OK = 0x1000
_KILL_ON_JOB_CLOSE = 0x2000

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.CreateFileW.argtypes = (LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE)
_kernel.CreateFileW.restype = HANDLE
_kernel.CreateJobObjectW.argtypes = (LPVOID, LPCWSTR)
_kernel.CreateJobObjectW.restype = HANDLE
_kernel.OpenProcess.argtypes = (DWORD, BOOL, DWORD)
_kernel.OpenProcess.restype = HANDLE
_kernel.SetInformationJobObject.argtypes = (HANDLE, ctypes.c_int, LPVOID, DWORD)
_kernel.AssignProcessToJobObject.argtypes = (HANDLE, HANDLE)


class _JobLimits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION on a 64-bit system, of which only the flags are set."""

    _fields_ = (("time_limits", ctypes.c_int64 * 2), ("flags", DWORD), ("other_limits", ctypes.c_int64 * 15))


def open_shared(path: Path, access: int, disposition: int) -> int:
    """Returns the handle of a file that others may read, write, rename and delete meanwhile. Raises OSError."""
    if "\0" in str(path):
        raise ValueError("embedded null character")
    handle: int = _kernel.CreateFileW(str(path), access, _SHARE_READ_WRITE_DELETE, None, disposition, 0, None)
    if handle == _INVALID_HANDLE:
        number = ctypes.WinError(ctypes.get_last_error()).errno or 0
        raise OSError(number, os.strerror(number), str(path))  # Python's own `open` words it so.
    return handle


def end_with_this_process(pid: int) -> None:
    """Has Windows end another process, but not its children, when this one ends.

    Windows does so as it closes the job's handle. A failure is ignored, since the process may have ended already.
    """
    job = _kernel.CreateJobObjectW(None, None)
    limits = _JobLimits(flags=_KILL_ON_JOB_CLOSE | _SILENT_BREAKAWAY_OK)
    _kernel.SetInformationJobObject(job, _EXTENDED_LIMIT_INFORMATION, ctypes.byref(limits), ctypes.sizeof(limits))
    _kernel.AssignProcessToJobObject(job, _kernel.OpenProcess(_PROCESS_SET_QUOTA_AND_TERMINATE, False, pid))
