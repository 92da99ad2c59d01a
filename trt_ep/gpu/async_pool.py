"""CUDA's own memory pool, from which TensorRT allocates inside each run of a profile too wide for static memory.

The pool gives all its memory back at every synchronization unless it is told to keep some, and each run would then
wait for the driver to map it again. The whole process shares each device's pool. The device must be current.
"""

from __future__ import annotations

import logging

from trt_ep.errors import DeviceError, DeviceLost
from trt_ep.gpu.cuda import Cuda

log = logging.getLogger("trt_ep")

_KEPT_SHARE = 4  # The pool keeps one part in this many of the GPU's memory. With no bound it would starve other users.


def keep_memory(cuda: Cuda) -> None:
    """Raises the pool's release threshold, unless the program has set a higher one."""
    from cuda.bindings.driver import cuuint64_t

    threshold = cuda.api.cudaMemPoolAttr.cudaMemPoolAttrReleaseThreshold
    try:
        cuda.async_pool = cuda.call("cudaDeviceGetMemPool", cuda.ordinal)
        wanted = cuda.call("cudaMemGetInfo") // _KEPT_SHARE
        if int(cuda.call("cudaMemPoolGetAttribute", cuda.async_pool, threshold)) < wanted:
            cuda.call("cudaMemPoolSetAttribute", cuda.async_pool, threshold, cuuint64_t(wanted))
    except DeviceLost:
        raise
    except DeviceError as error:  # Some virtual GPUs have no pools, and TensorRT then does without.
        log.debug("CUDA's memory pool is left as it is: %s", error)


def trim(cuda: Cuda) -> bool:
    """Gives back what the pool keeps and no run is using. Returns False if it was never told to keep any."""
    if cuda.async_pool is None:
        return False
    cuda.clean_up("cudaMemPoolTrimTo", cuda.async_pool, 0)
    return True
