"""The builder process: `python -m trt_ep.compiler.builder.child EDITION GPU SOCKET PARENT_PID`."""

from __future__ import annotations

import faulthandler
import os
import sys
import threading
import time
import traceback

from trt_ep.compiler.builder.jobs import Toolchain
from trt_ep.compiler.builder.messages import Progress
from trt_ep.gpu.edition import Edition, load_edition
from trt_ep.host.posix import Channel, address_limit, allocate, prepare_child

_IDLE_SECONDS = 30  # Then the process ends, to give back the builder's host and GPU memory.
_STACK_BYTES = 1 << 30  # The builder recurses along the graph, and overflows a usual stack on a long one.
_STACK_SHARE = 8  # The stack takes at most one part in this many of a limited address space.


def serve(channel: Channel, edition: Edition, gpu: int) -> None:
    """Performs the jobs that come over the channel, until none has come for a while."""
    if edition.times_kernels or gpu:
        _select_gpu(gpu)
    toolchain = Toolchain(edition, lambda phase: channel.send(Progress(phase)))
    while channel.wait(_IDLE_SECONDS):
        job, blocks = channel.receive()
        if not job.profiles:  # A query gets zeros, which stay untouched and so cost nothing.
            blocks = list(map(allocate, job.weight_sizes.values()))
        outcome, plan = toolchain.perform(job, dict(zip(job.weight_sizes, blocks, strict=True)))
        del blocks  # The weights go before the session takes as much memory again for the plan.
        channel.send(outcome, [] if plan is None else [memoryview(plan).cast("B")])
        del plan


def _select_gpu(ordinal: int) -> None:
    from cuda.bindings import runtime as cudart

    (status,) = cudart.cudaSetDevice(ordinal)
    if status:
        raise RuntimeError(f"cudaSetDevice({ordinal}) failed: {status.name}")


def main(edition: str, gpu: int, descriptor: int, parent: int) -> None:
    """Serves on a thread with a large stack, and ends the process when that is done or the parent is gone."""

    def work() -> None:
        faulthandler.enable(all_threads=False)  # On this thread, so that it also reports an overflow of this stack.
        try:
            serve(Channel(descriptor), load_edition(edition), gpu)
        except (EOFError, ConnectionError):
            pass
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)

    prepare_child()
    share = (address_limit() or sys.maxsize) // _STACK_SHARE >> 20 << 20
    threading.stack_size(min(_STACK_BYTES, share))
    threading.Thread(target=work, daemon=True).start()
    while os.getppid() == parent:  # A parent that is killed cannot say goodbye.
        time.sleep(0.2)
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
