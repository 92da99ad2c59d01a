"""The builder process: `python -m trt_ep.compiler.builder.child EDITION GPU CONNECTION PARENT_PID`."""

from __future__ import annotations

import faulthandler
import os
import sys
import threading
import traceback
from multiprocessing.connection import Connection

from trt_ep.compiler.builder.jobs import Toolchain
from trt_ep.compiler.builder.messages import Job, Outcome, PhaseStarted, receive_block, send_block
from trt_ep.gpu.edition import Edition, load_edition
from trt_ep.host import system
from trt_ep.host.mapped_files import map_places

_IDLE_SECONDS = 30  # After this long without a job the process ends, to give back the builder's host and GPU memory.
_STACK_BYTES = 1 << 30  # The builder recurses along the graph, and overflows a usual stack on a long one.


def serve(connection: Connection, edition: Edition, gpu: int) -> None:
    """Performs the jobs that come over the connection, until none has come for a while."""
    if edition.times_kernels or gpu:
        _select_gpu(gpu)
    sending = threading.Lock()  # TensorRT may report phases from several threads, and their bytes must not mix.

    def report_phase(phase: str) -> None:
        with sending:
            connection.send(PhaseStarted(phase))

    toolchain = Toolchain(edition, report_phase)
    while connection.poll(_IDLE_SECONDS):
        _answer_one_job(connection, toolchain)


def _answer_one_job(connection: Connection, toolchain: Toolchain) -> None:
    job: Job = connection.recv()
    weights = _weights_of(job, connection)
    if weights is None:
        connection.send(Outcome(lacks_files=True))
        return
    outcome, plan = toolchain.perform(job, weights)
    del weights  # The session is about to take as much memory again for the plan.
    outcome.plan_size = len(plan)
    connection.send(outcome)
    send_block(connection, plan)


def _weights_of(job: Job, connection: Connection) -> dict[str, memoryview] | None:
    """Returns a job's weights in their order, or None if a file that has some of them cannot be mapped."""
    sizes = job.weight_sizes
    if not job.profiles:  # A query gets zeros, which the parser does not touch and which therefore take no memory.
        return {name: system.allocate(size) for name, size in sizes.items()}
    weights = {name: receive_block(connection, size) for name, size in sizes.items() if name not in job.places}
    try:
        weights |= map_places(job.places)
    except OSError:
        return None
    return {name: weights[name] for name in sizes}


def _select_gpu(ordinal: int) -> None:
    from cuda.bindings import runtime as cudart

    (status,) = cudart.cudaSetDevice(ordinal)
    if status:
        raise RuntimeError(f"cudaSetDevice({ordinal}) failed: {status.name}")


def main(edition: str, gpu: int, descriptor: int, parent: int) -> None:
    """Serves on a thread with a large stack, and ends the process when that is done or the parent is gone."""

    def work() -> None:
        # The handler is installed from this thread, so that it can also report an overflow of this thread's stack.
        faulthandler.enable(all_threads=False)
        try:
            serve(system.connect_to_parent(descriptor), load_edition(edition), gpu)
        except (EOFError, ConnectionError):
            pass
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)

    system.prepare_child()
    threading.stack_size(min(_STACK_BYTES, system.largest_stack()))
    threading.Thread(target=work, daemon=True).start()
    system.wait_for_parent_to_end(parent)
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
