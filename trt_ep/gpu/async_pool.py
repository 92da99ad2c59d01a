"""CUDA's own memory pool, from which TensorRT allocates inside each run of a profile too wide for static memory.

The pool gives all its memory back at every synchronization unless it is told to keep some, and each run would then
wait for the driver to map it again.
"""

from __future__ import annotations

import logging
from typing import Any, Protocol

from trt_ep.errors import DeviceError, DeviceLost

log = logging.getLogger("trt_ep")

_KEPT_SHARE = 4  # The pool keeps one part in this many of the GPU's memory. With no bound it would starve other users.


class _Cuda(Protocol):
    api: Any
    ordinal: int

    def call(self, function: str, *arguments: Any) -> Any: ...

    def clean_up(self, function: str, *arguments: Any) -> None: ...


class AsyncPool:
    """The pool of one device, which the whole process shares. The device must be current."""

    def __init__(self, cuda: _Cuda) -> None:
        self._cuda = cuda
        self._handle: Any = None

    def keep_memory(self) -> None:
        """Raises the pool's release threshold, unless the program has set a higher one."""
        from cuda.bindings.driver import cuuint64_t

        cuda = self._cuda
        threshold = cuda.api.cudaMemPoolAttr.cudaMemPoolAttrReleaseThreshold
        try:
            self._handle = cuda.call("cudaDeviceGetMemPool", cuda.ordinal)
            wanted = cuda.call("cudaMemGetInfo") // _KEPT_SHARE
            if int(cuda.call("cudaMemPoolGetAttribute", self._handle, threshold)) < wanted:
                cuda.call("cudaMemPoolSetAttribute", self._handle, threshold, cuuint64_t(wanted))
        except DeviceLost:
            raise
        except DeviceError as error:  # Some virtual GPUs have no pools, and TensorRT then does without.
            log.debug("CUDA's memory pool is left as it is: %s", error)

    def trim(self) -> bool:
        """Gives back what the pool keeps and no run is using. Returns False if it was never told to keep any."""
        if self._handle is None:
            return False
        self._cuda.clean_up("cudaMemPoolTrimTo", self._handle, 0)
        return True
