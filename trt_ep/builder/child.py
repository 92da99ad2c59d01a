"""The builder process: `python -m trt_ep.builder.child SOCKET PARENT_PID`."""

from __future__ import annotations

import os
import resource
import sys
import threading
import time
from multiprocessing.connection import Connection
from typing import Any

from trt_ep.buffers import allocate
from trt_ep.builder.jobs import Toolchain
from trt_ep.builder.messages import Job, Progress, receive_block, send_block
from trt_ep.edition import load_edition

_IDLE_SECONDS = 30  # Then the process ends, to give back the builder's host and GPU memory.
_STACK_BYTES = 1 << 30  # The builder recurses along the graph, and overflows a usual stack on a long one.


def serve(connection: Connection[Any, Any]) -> None:
    sending = threading.Lock()

    def report_phase(phase: str) -> None:
        with sending:
            connection.send(Progress(phase))

    toolchain = None
    while connection.poll(_IDLE_SECONDS):
        job: Job = connection.recv()
        # For a query the pages stay untouched, so they cost nothing.
        weights = {name: allocate(size) for name, size in job.weight_sizes.items()}
        if job.profiles:
            for data in weights.values():
                receive_block(connection, data)
        if toolchain is None:
            if load_edition(job.edition).times_kernels or job.gpu:
                _select_gpu(job.gpu)
            toolchain = Toolchain(load_edition(job.edition), report_phase)
        outcome, plan = toolchain.perform(job, weights)
        with sending:
            connection.send(outcome)
            if plan is not None:
                send_block(connection, plan)
        del weights, plan


def _select_gpu(ordinal: int) -> None:
    from cuda.bindings import runtime as cudart

    (status,) = cudart.cudaSetDevice(ordinal)
    if status:
        raise RuntimeError(f"cudaSetDevice({ordinal}) failed: {status.name}")


def main(descriptor: int, parent: int) -> None:
    def work() -> None:
        try:
            serve(Connection(descriptor))
        except (EOFError, ConnectionError):
            pass
        except BaseException as error:
            print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
            os._exit(1)
        os._exit(0)

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Crashes are expected, and handled.
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=work, daemon=True).start()
    while os.getppid() == parent:  # A parent that is killed cannot say goodbye.
        time.sleep(0.2)
    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
