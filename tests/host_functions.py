"""Python functions that run in a stream's order, on real CUDA or the emulator's."""

import ctypes
import itertools
import threading
from contextlib import contextmanager

from cuda.bindings import cyruntime, runtime

from trt_ep.errors import DeviceError

_functions = {}
_keys = itertools.count(1)


@ctypes.CFUNCTYPE(None, ctypes.c_void_p)
def _run(key):
    """CUDA is only ever given this function, which is never freed."""
    function, replayed = _functions[key]
    if not replayed:
        del _functions[key]
    function()


def _c_launch():
    """cudaLaunchHostFunc from the bindings' Cython layer. Called through ctypes, it releases the GIL.

    Their Python function frees its record of the call after the first run, so a graph cannot replay it.
    """
    signature = b"cudaError_t (cudaStream_t, cudaHostFn_t, void *)"
    open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    address = open_capsule(cyruntime.__pyx_capi__["cudaLaunchHostFunc"], signature)  # Raises for another signature.
    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)(address)


def launch(cudart, stream, function, replayed=False):
    """Queues `function()`, which must make no CUDA call. One that a graph replays is kept until `forget(key)`."""
    key, address = next(_keys), ctypes.cast(_run, ctypes.c_void_p).value
    _functions[key] = function, replayed
    if cudart is runtime:
        status = runtime.cudaError_t(_c_launch()(stream, address, key))
    else:
        (status,) = cudart.cudaLaunchHostFunc(stream, address, key)
    if status:
        forget(key)
        raise DeviceError(f"cudaLaunchHostFunc failed: {status.name}")
    return key


def forget(key):
    """For what `launch` returned."""
    del _functions[key]


@contextmanager
def stalled(cudart, stream, at_most=0.3):
    """Holds back what is queued on a stream from now on, until the block ends. Yields an event that says when it went.

    The stall gives way after `at_most` seconds, since the block may wait for the stream. So may any allocation, and
    any other host function: CUDA may run them one at a time. The emulator runs a stream only for one who waits.
    """
    released, ended = threading.Event(), threading.Event()
    launch(cudart, stream, lambda: (released.wait(at_most if cudart is runtime else 0), ended.set()))
    try:
        yield ended
    finally:
        released.set()
