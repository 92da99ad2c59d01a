"""The builder process: `python -m trt_ep.compiler.builder.child EDITION GPU SOCKET PARENT_PID`."""

from __future__ import annotations

import os
import sys
import threading
import time
from multiprocessing.connection import Connection
from typing import Any

from trt_ep.compiler.builder.jobs import Toolchain
from trt_ep.compiler.builder.messages import Job, Progress
from trt_ep.gpu.edition import Edition, load_edition
from trt_ep.host.posix import allocate, forbid_core_dumps, receive_blocks, send_blocks

_IDLE_SECONDS = 30  # Then the process ends, to give back the builder's host and GPU memory.
_STACK_BYTES = 1 << 30  # The builder recurses along the graph, and overflows a usual stack on a long one.


def serve(connection: Connection[Any, Any], edition: Edition, gpu: int) -> None:
    sending = threading.Lock()

    def report_phase(phase: str) -> None:
        with sending:
            connection.send(Progress(phase))

    if edition.times_kernels or gpu:
        _select_gpu(gpu)
    toolchain = Toolchain(edition, report_phase)
    while connection.poll(_IDLE_SECONDS):
        job: Job = connection.recv()
        weights = _weights(connection, job)
        outcome, plan = toolchain.perform(job, weights)
        del weights  # Before the session takes as much again for the plan.
        with sending:
            connection.send(outcome)
            if plan is not None:
                send_blocks(connection, [memoryview(plan).cast("B")])
        del plan


def _weights(connection: Connection[Any, Any], job: Job) -> dict[str, memoryview]:
    """For a query, zeros that stay untouched and so cost nothing."""
    sizes = job.weight_sizes.values()
    blocks = receive_blocks(connection, sizes) if job.profiles else map(allocate, sizes)
    return dict(zip(job.weight_sizes, blocks, strict=True))


def _select_gpu(ordinal: int) -> None:
    from cuda.bindings import runtime as cudart

    (status,) = cudart.cudaSetDevice(ordinal)
    if status:
        raise RuntimeError(f"cudaSetDevice({ordinal}) failed: {status.name}")


def main(edition: str, gpu: int, descriptor: int, parent: int) -> None:
    def work() -> None:
        try:
            serve(Connection(descriptor), load_edition(edition), gpu)
        except (EOFError, ConnectionError):
            pass
        except BaseException as error:
            print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
            os._exit(1)
        os._exit(0)

    forbid_core_dumps()
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=work, daemon=True).start()
    while os.getppid() == parent:  # A parent that is killed cannot say goodbye.
        time.sleep(0.2)
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
