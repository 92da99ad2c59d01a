"""Captures an enqueue as a CUDA graph and replays it, for the full edition, which does not do so itself."""

from __future__ import annotations

from trt_ep.errors import DeviceError, DeviceLost
from trt_ep.gpu import vendor_log
from trt_ep.gpu.vendor_types import IExecutionContext
from trt_ep.host.locks import process_lock
from trt_ep.runtime.engine import Engine

# CUDA forbids a wait for the whole GPU while any thread captures, so a thread holds this lock to do either.
capture_lock = process_lock()


class CudaGraph:
    """One context's graph. A graph freezes the context's shapes and addresses, so any change discards it."""

    def __init__(self, engine: Engine, stream: int) -> None:
        self._engine = engine
        self._cuda = engine.gpu.cuda
        self._stream = stream
        self._executable: object = None

    def launch(self, context: IExecutionContext, changed: bool) -> bool:
        """Launches the graph, and captures it first if need be.

        Returns False if the caller must enqueue as usual, which TensorRT needs once after each change.
        """
        if changed or self._engine.graph_problem:
            self.discard()
            return False
        if self._executable is None:
            if not capture_lock.acquire(blocking=False):  # A later run can capture.
                return False
            try:
                self._executable = self._capture(context)
            except DeviceLost:
                raise
            except DeviceError as error:
                self._engine.graph_problem = f"the capture failed: {error}"
                return False
            finally:
                capture_lock.release()
        self._cuda.call("cudaGraphLaunch", self._executable, self._stream)
        return True

    def discard(self) -> None:
        """Destroys the captured graph, if there is one."""
        executable = self._executable
        self._executable = None
        if executable is not None:
            self._cuda.clean_up("cudaGraphExecDestroy", executable)

    def _capture(self, context: IExecutionContext) -> object:
        # Any other mode would forbid other threads to allocate meanwhile.
        mode = self._cuda.api.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        self._cuda.call("cudaStreamBeginCapture", self._stream, mode)
        graph = None
        try:
            try:
                enqueued = context.execute_async_v3(self._stream)
            finally:
                graph = self._cuda.call("cudaStreamEndCapture", self._stream)
            if not enqueued:
                raise DeviceError(f"TensorRT cannot enqueue this engine under capture{vendor_log.report()}")
            return self._cuda.call("cudaGraphInstantiate", graph, 0)
        finally:
            if graph is not None:
                self._cuda.clean_up("cudaGraphDestroy", graph)
