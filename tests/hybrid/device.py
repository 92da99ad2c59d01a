"""What "cuda:N" opens under `--device hybrid`."""

from cuda.bindings import driver, runtime

from hybrid.context import HybridContext
from trt_ep.emulator.facade import EmulatedDevice, Emulator
from trt_ep.emulator.machine import Machine
from trt_ep.errors import DeviceError
from trt_ep.gpu.cuda import Cuda
from trt_ep.gpu.device import identify
from trt_ep.gpu.pool import Pool
from trt_ep.host import finalizers


def why_rehearsed():
    """Why the emulator's CUDA has to stand in for the real one, or None."""
    try:
        identify(runtime, 0)
    except DeviceError as error:
        return str(error)
    return None


class HybridDevice(EmulatedDevice):
    """Like the emulator it has no architecture, so its engines are built as they are without a GPU."""

    def __init__(self, ordinal):
        self._rehearsal = Emulator()
        super().__init__(self._rehearsal, 0)
        if not why_rehearsed():
            self.cudart, self.driver = runtime, driver
        self.ordinal, self.name = ordinal, f"{identify(self.cudart, ordinal)[0]} with emulated engines"
        self._machine = HybridMachine(Cuda(self))

    def load_engine(self, plan, plan_info):
        if engine := super().load_engine(plan, plan_info):
            engine._context_type = HybridContext
        return engine

    @property
    def violations(self):
        return self._machine.violations + self._rehearsal.violations

    def close(self):
        """Returns the bytes that engines and contexts still hold, and in a rehearsal all other memory too."""
        finalizers.flush()
        self._machine.pinned.close()
        return self._machine.memory.in_use + self._rehearsal.allocated_bytes


class HybridMachine(Machine):
    """The emulated engines' state. It asks CUDA which device is current."""

    def __init__(self, cuda):
        super().__init__(engine_latency=0.0, devices=1, exclusive_profiles=False)
        self.cuda = cuda
        self.pinned = Pool(cuda, pinned=True)  # A context's destructor must not wait, as cudaFreeHost would.

    @property
    def device(self):
        return self.cuda.call("cudaGetDevice")

    def require_device(self, device, function):
        if not self.cuda._current_context() or self.device != device:
            self.violations.append(f"{function}: this thread has not made device {device} current")
