"""Large copies between ordinary host memory and the GPU, through two pinned chunks that take turns.

While one chunk crosses the bus, the host fills or empties the other.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from trt_ep.gpu.cuda import Cuda
from trt_ep.gpu.memory import host_bytes
from trt_ep.gpu.pool import Pool
from trt_ep.spec.dtypes import Array

LARGE_BYTES = 1 << 20
"""From this size up, a tensor is copied apart from its run's small ones, and outside the engine's lock."""
_CHUNK_BYTES = 1 << 21


class _Chunk(NamedTuple):
    address: int
    memory: Array
    copied: int  # This event follows the chunk's latest copy to or from the GPU.


def upload(cuda: Cuda, pinned: Pool, target: int, source: Array, stream: int) -> None:
    """Copies a flat array of bytes to the GPU, and returns when it has arrived."""
    with _two_chunks(cuda, pinned, stream) as chunks:
        for turn, start in enumerate(range(0, source.size, _CHUNK_BYTES)):
            chunk = chunks[turn % 2]
            part = source[start : start + _CHUNK_BYTES]
            if turn >= 2:
                cuda.call("cudaEventSynchronize", chunk.copied)
            chunk.memory[: part.size] = part
            cuda.call("cudaMemcpyAsync", target + start, chunk.address, part.size, cuda.to_device, stream)
            cuda.call("cudaEventRecord", chunk.copied, stream)


def download(cuda: Cuda, pinned: Pool, target: Array, source: int, stream: int) -> None:
    """Fills a flat array of bytes from the GPU."""
    parts = [target[start : start + _CHUNK_BYTES] for start in range(0, target.size, _CHUNK_BYTES)]
    with _two_chunks(cuda, pinned, stream) as chunks:
        # Each turn queues the copy of one part, and then empties the chunk that the turn before has filled.
        for turn in range(len(parts) + 1):
            if turn < len(parts):
                chunk = chunks[turn % 2]
                address = source + turn * _CHUNK_BYTES
                cuda.call("cudaMemcpyAsync", chunk.address, address, parts[turn].size, cuda.to_host, stream)
                cuda.call("cudaEventRecord", chunk.copied, stream)
            if turn:
                chunk = chunks[(turn - 1) % 2]
                cuda.call("cudaEventSynchronize", chunk.copied)
                parts[turn - 1][:] = chunk.memory[: parts[turn - 1].size]


@contextmanager
def _two_chunks(cuda: Cuda, pinned: Pool, stream: int) -> Iterator[list[_Chunk]]:
    """Lends two chunks, and synchronizes the stream before another copy can get them."""
    buffer = pinned.take(2 * _CHUNK_BYTES)
    chunks = []
    try:
        for address in (buffer.address, buffer.address + _CHUNK_BYTES):
            chunks.append(_Chunk(address, host_bytes(address, _CHUNK_BYTES), cuda.new_event()))
        yield chunks
        cuda.call("cudaStreamSynchronize", stream)
    except BaseException:
        cuda.clean_up("cudaStreamSynchronize", stream)
        raise
    finally:
        for chunk in chunks:
            cuda.clean_up("cudaEventDestroy", chunk.copied)
        del buffer  # A traceback may keep this function's variables, and the buffer must go back to its pool.
