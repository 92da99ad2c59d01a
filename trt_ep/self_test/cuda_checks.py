"""Checks of CUDA itself, which need no engine."""

from __future__ import annotations

import numpy as np

from trt_ep.errors import InvalidArgument
from trt_ep.gpu.imports import check_location
from trt_ep.gpu.tensors import DeviceTensor
from trt_ep.self_test.rig import Broken, Rig, expect, in_threads

_BYTE = np.dtype(np.uint8)
# These fills keep a GPU's stream busy for milliseconds, which is far longer than the host takes to queue them.
_FILLS = 32
_FILL_BYTES = 1 << 26


def order_of_an_event(rig: Rig) -> None:
    """Writes from a stream that waits for a busy one, and expects that write to come last."""
    gpu = rig.gpu
    large = gpu.empty((_FILL_BYTES,), _BYTE)
    start = DeviceTensor(large.address, (256,), _BYTE, large)
    with gpu.stream() as earlier, gpu.stream() as later:
        for _ in range(_FILLS):
            gpu.cuda.call("cudaMemsetAsync", large.address, 1, large.nbytes, earlier)
        gpu.cuda.order(later, earlier)
        gpu.cuda.call("cudaMemsetAsync", start.address, 99, start.nbytes, later)
    expect((gpu.to_host(start) == 99).all(), "the waiting stream ran first")


def had_no_context(rig: Rig) -> None:
    """Enters the GPU from a new thread, and leaves it again."""
    cuda = rig.gpu.cuda
    own_context = cuda._current_context()

    def visit(_: int) -> None:
        expect(cuda._current_context() == 0, "a new thread already has a context")
        cuda.enter()
        expect(cuda._current_context() == own_context, "two threads get different contexts for one GPU")
        cuda.leave(0)
        expect(cuda._current_context() == 0, "the thread keeps its context")

    in_threads(1, visit)


def tells_device_memory(rig: Rig) -> None:
    """Asks CUDA where a device buffer is, and then a NumPy array."""
    gpu = rig.gpu
    check_location(gpu.empty((1000,), _BYTE), gpu, "x")
    host = np.zeros(1000, _BYTE)
    try:
        check_location(DeviceTensor(host.ctypes.data, host.shape, _BYTE, host), gpu, "x")
    except InvalidArgument:
        return
    raise Broken("host memory is taken for the GPU's")
