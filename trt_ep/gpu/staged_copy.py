"""Large copies between ordinary host memory and the GPU, through two pinned chunks that take turns.

While one chunk crosses the bus, the host fills or empties the other.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from trt_ep.gpu.cuda import Cuda
from trt_ep.gpu.memory import host_bytes
from trt_ep.gpu.pool import Pool
from trt_ep.spec.dtypes import Array

LARGE_BYTES = 1 << 20
"""From this size up, a tensor is copied apart from its run's small ones, and outside the engine's lock."""
_CHUNK_BYTES = 1 << 21


def upload(cuda: Cuda, pinned: Pool, target: int, source: Array, stream: int) -> None:
    """Copies a flat array of bytes to the GPU, and returns when it has arrived."""
    with _chunks(cuda, pinned, stream) as chunks:
        for turn, start in enumerate(range(0, source.size, _CHUNK_BYTES)):
            (address, chunk, crossed), part = chunks[turn % 2], source[start : start + _CHUNK_BYTES]
            if turn >= 2:
                cuda.call("cudaEventSynchronize", crossed)
            chunk[: part.size] = part
            cuda.call("cudaMemcpyAsync", target + start, address, part.size, cuda.to_device, stream)
            cuda.call("cudaEventRecord", crossed, stream)


def download(cuda: Cuda, pinned: Pool, target: Array, source: int, stream: int) -> None:
    """Fills a flat array of bytes from the GPU."""
    parts = [target[start : start + _CHUNK_BYTES] for start in range(0, target.size, _CHUNK_BYTES)]
    with _chunks(cuda, pinned, stream) as chunks:
        for turn in range(len(parts) + 1):
            if turn < len(parts):
                address, _, crossed = chunks[turn % 2]
                cuda.call(
                    "cudaMemcpyAsync", address, source + turn * _CHUNK_BYTES, parts[turn].size, cuda.to_host, stream
                )
                cuda.call("cudaEventRecord", crossed, stream)
            if turn:
                _, chunk, crossed = chunks[(turn - 1) % 2]
                cuda.call("cudaEventSynchronize", crossed)
                parts[turn - 1][:] = chunk[: parts[turn - 1].size]


@contextmanager
def _chunks(cuda: Cuda, pinned: Pool, stream: int) -> Iterator[list[tuple[int, Array, int]]]:
    """Each has its address, its bytes and an event. The stream is drained before another copy can get them."""
    buffer, chunks = pinned.take(2 * _CHUNK_BYTES), []
    try:
        for address in (buffer.address, buffer.address + _CHUNK_BYTES):
            chunks.append((address, host_bytes(address, _CHUNK_BYTES), cuda.new_event()))
        yield chunks
        cuda.call("cudaStreamSynchronize", stream)
    except BaseException:
        cuda.clean_up("cudaStreamSynchronize", stream)
        raise
    finally:
        for _, _, event in chunks:
            cuda.clean_up("cudaEventDestroy", event)
        del buffer  # A traceback may keep this frame.
