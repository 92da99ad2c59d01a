"""Other libraries' tensors and streams: PyTorch's, CuPy's, and a stand-in's that needs only CUDA."""

from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from host_functions import stalled
from support import call

from trt_ep.emulator.streams import native
from trt_ep.gpu import dlpack
from trt_ep.gpu.memory import host_bytes

_MAX_COPIES = 8
_cupy_streams = []  # CuPy would destroy them, while memory that was exported to them may still be on its way back.


class Foreign:
    """A tensor with a stream of its own, on which its first write is still queued."""

    def __init__(self, cudart, array, offset=0):
        self.cudart, self.array = cudart, array
        self.stream = native(call(cudart.cudaStreamCreateWithFlags, cudart.cudaStreamNonBlocking))
        self.base = call(cudart.cudaMalloc, array.nbytes + offset)
        self.address = self.base + offset
        # Pinned, and ahead of time: an allocation, or a copy of ordinary memory, may wait for a stalled stream.
        self._pinned = call(cudart.cudaHostAlloc, _MAX_COPIES * array.nbytes, cudart.cudaHostAllocDefault)
        self._unused = list(
            host_bytes(self._pinned, _MAX_COPIES * array.nbytes).view(array.dtype).reshape(-1, *array.shape)
        )
        self.write(array)

    def write(self, array):
        """Only queues the write."""
        source, kind = self._unused.pop(), self.cudart.cudaMemcpyKind.cudaMemcpyHostToDevice
        source[...] = array
        call(self.cudart.cudaMemcpyAsync, self.address, source.ctypes.data, source.nbytes, kind, self.stream)

    @contextmanager
    def written_late(self, array):
        """During the block, only one who waits for the stream sees the new values."""
        with stalled(self.cudart, self.stream):
            self.write(array)
            yield

    def queue_read(self, address):
        """An array that holds what is at the address once the stream is synchronized, and until `free`."""
        target, kind = self._unused.pop(), self.cudart.cudaMemcpyKind.cudaMemcpyDeviceToHost
        call(self.cudart.cudaMemcpyAsync, target.ctypes.data, address, target.nbytes, kind, self.stream)
        return target

    def read(self, address=None):
        queued = self.queue_read(address or self.address)
        self.synchronized()
        return queued.copy()

    def synchronized(self):
        call(self.cudart.cudaStreamSynchronize, self.stream)
        return self

    def pointer(self):
        return "cuda", 0, self.array.dtype, self.array.shape, self.address

    def as_interface(self, **changes):
        interface = {"version": 3, "data": (self.address, False), "shape": self.array.shape, "stream": self.stream}
        return SimpleNamespace(__cuda_array_interface__=interface | {"typestr": self.array.dtype.str} | changes)

    def as_dlpack(self):
        def export(stream=None):  # An older producer, which takes no max_version.
            event = call(self.cudart.cudaEventCreate)
            call(self.cudart.cudaEventRecord, event, self.stream)
            call(self.cudart.cudaStreamWaitEvent, stream, event, 0)
            call(self.cudart.cudaEventDestroy, event)
            return dlpack.export(
                dlpack.TensorView(self.address, self.array.shape, None, self.array.dtype, self), (2, 0), None
            )

        return SimpleNamespace(__dlpack__=export, __dlpack_device__=lambda: (2, 0))

    def free(self):
        """Leaves the stream, which a session that is still open may use."""
        call(self.cudart.cudaFree, self.synchronized().base)
        call(self.cudart.cudaFreeHost, self._pinned)


@pytest.fixture
def foreign(cudart):
    """Makes such tensors on the device under test, and frees them."""
    made = []
    yield lambda array, offset=0: made.append(Foreign(cudart, array, offset)) or made[-1]
    for tensor in made:
        tensor.free()


@pytest.fixture(params=["torch", "cupy"])
def library(request, real_cuda):
    """PyTorch or CuPy, with a non-blocking stream that is current during the test."""
    module = pytest.importorskip(request.param)
    if request.param == "torch":
        if not module.cuda.is_available():
            pytest.skip("needs a CUDA build of PyTorch")
        stream = module.cuda.Stream()
        with module.cuda.stream(stream):
            yield SimpleNamespace(
                module=module,
                stream=stream.cuda_stream,
                upload=lambda array: module.tensor(array, device="cuda"),
                download=lambda tensor: tensor.cpu().numpy(),
                address=lambda tensor: tensor.data_ptr(),
            )
    else:
        with module.cuda.Stream(non_blocking=True) as stream:
            _cupy_streams.append(stream)
            yield SimpleNamespace(
                module=module,
                stream=stream.ptr,
                upload=module.asarray,
                download=lambda tensor: tensor.get(),
                address=lambda tensor: tensor.data.ptr,
            )


def keep_busy(library):
    """Returns a tensor that will hold 200 everywhere, once its stream has worked through 100 GB of memory traffic."""
    tensor = library.upload(np.zeros(1 << 26, np.float32))
    for _ in range(200):
        tensor += 1
    return tensor
