"""The emulator's execution context on CUDA's streams and memory.

An enqueue is copies to pinned memory, a host function that computes, and copies back, all on the caller's stream.
"""

import ctypes
import threading

import host_functions

from trt_ep.emulator.context import ExecutionContext
from trt_ep.emulator.inference import Invalid
from trt_ep.emulator.memory import Region
from trt_ep.emulator.streams import Capture
from trt_ep.gpu.cuda import aligned


class HybridContext(ExecutionContext):
    """It keeps every check of the context's rules. Races between streams are left to show as wrong values."""

    def __init__(self, plan, user_managed):
        super().__init__(plan, user_managed)
        self.buffers = []  # The largest pinned buffer is last. Graphs and queued copies may still use the others.
        self.replayed = []  # These are the keys of the host functions that graphs hold.

    def __del__(self):
        super().__del__()
        for key in self.replayed:
            host_functions.forget(key)

    def _find_stream(self, handle):
        return _Stream(self._machine, handle, self.buffers, self.replayed)

    def _enqueue(self, stream, handle):
        self._plan.computation._load()  # Loading takes locks that a thread which waits for the GPU may hold.
        super()._enqueue(stream, handle)

    def _region(self, address, size, device, what):
        cuda = self._machine.cuda
        for byte in {address, address + max(size - 1, 0)}:
            found = cuda.call("cudaPointerGetAttributes", byte)
            if (found.device if found.type == cuda.api.cudaMemoryType.cudaMemoryTypeDevice else None) != device:
                place = "host memory" if device is None else f"the memory of device {device}"
                self._machine.violations.append(f"{what} is not wholly in {place}")
                raise Invalid(f"{what} is not bound to valid memory")
        return (Region if device is None else _OnDevice)(address, size, None)


class _OnDevice(Region):
    """Device memory, which the host reads and writes through the mirror that its stream gives it in pinned memory."""

    mirror: Region

    def read(self):
        return self.mirror.read()

    def write(self, data):
        self.mirror.write(data)


class _Mark:
    """Pending until its host function has run. A destructor asks, so it makes no CUDA call."""

    def __init__(self, handle):
        self.handle = handle
        self.pending = True

    def is_pending(self):
        return self.pending


class _Stream:
    """As much of the emulator's Stream as one call of a context uses."""

    def __init__(self, machine, handle, buffers, replayed):
        self._cuda = machine.cuda
        self._pinned = machine.pinned
        self._violations = machine.violations
        self._handle = handle
        self._buffers = buffers
        self._replayed = replayed
        self.device = machine.device  # Queuing on another device's stream is CUDA's to refuse.
        status = self._cuda.call("cudaStreamIsCapturing", handle)
        is_capturing = status != self._cuda.api.cudaStreamCaptureStatus.cudaStreamCaptureStatusNone
        self.capture = Capture(threading.get_ident()) if is_capturing else None

    def follows(self, mark):
        return mark.handle == self._handle or not mark.is_pending()

    def mark(self):
        return _Mark(self._handle)

    def run_to(self, mark):
        self._cuda.call("cudaStreamSynchronize", self._handle)

    def enqueue(self, work):
        reads, writes = ([each for each in side if type(each) is _OnDevice] for side in (work.reads, work.writes))
        self._give_mirrors([*reads, *writes])
        for region in reads:
            self._copy(region.mirror.address, region.address, region.size, self._cuda.to_host)
        self._launch(work, writes)
        for region in writes:
            self._copy(region.address, region.mirror.address, region.size, self._cuda.to_device)

    def _give_mirrors(self, regions):
        """Successive enqueues share one buffer, since the stream orders them."""
        size = sum(aligned(region.size) for region in regions)
        if size > (self._buffers[-1].size if self._buffers else 0):
            if self.capture:  # It forbids this thread to allocate.
                raise Invalid("a capture must follow an ordinary enqueue with the same shapes")
            self._buffers.append(self._pinned.take(size))
        offset = 0
        for region in regions:
            region.mirror = Region(self._buffers[-1].address + offset, region.size, None)
            offset += aligned(region.size)

    def _launch(self, work, writes):
        mark, violations, in_graph = self.mark(), self._violations, self.capture is not None

        def perform():
            if in_graph:  # This is the first that is heard of a graph's launch.
                work.on_queued(mark)
            for region in writes:  # So that scratch memory, and the outputs of a failed run, hold NaN.
                ctypes.memset(region.mirror.address, 0xFF, region.size)
            try:
                work.perform()
            except Exception as error:  # A host function cannot fail its stream.
                violations.append(f"{work.name} failed: {error}")
            mark.pending = False

        key = host_functions.launch(self._cuda.api, self._handle, perform, in_graph)
        if in_graph:
            self._replayed.append(key)
        elif work.on_queued:
            work.on_queued(mark)

    def _copy(self, target, source, size, kind):
        if size:
            self._cuda.call("cudaMemcpyAsync", target, source, size, kind, self._handle)
