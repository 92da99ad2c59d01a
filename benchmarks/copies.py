"""How fast the runtime moves a tensor between the host and a GPU, by each of its routes. It needs no engine.

pageable  One copy from or to ordinary memory, as the runtime makes for small tensors outside a run.
arena     Through a pinned arena, all at once, as a run does for its small tensors.
staged    Through two pinned chunks that take turns, as the runtime does from 1 MiB up.
pinned    One copy from or to memory that is already pinned. The runtime does this for inputs only.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

import numpy as np

from trt_ep.api.device_choice import choose_device
from trt_ep.errors import TrtEpError
from trt_ep.gpu import staged_copy
from trt_ep.gpu.memory import Arena
from trt_ep.gpu.tensors import DeviceResources

SIZES = (1 << 16, 1 << 20, 1 << 24, 1 << 28)
ROUNDS = 11


def seconds(action: Callable[[], object]) -> float:
    times = []
    for _ in range(ROUNDS + 1):
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return median(times[1:])


def measure(gpu: DeviceResources, size: int) -> Iterator[tuple[str, float, float]]:
    """Each route's seconds to the GPU and back. Every byte must survive the round trip."""
    cuda, arena, tensor = gpu.cuda, Arena(gpu.cuda, pinned=True), gpu.empty((size,), np.dtype(np.uint8))
    arena.reserve(size)
    pinned, pageable, random = arena.memory[:size], np.empty(size, np.uint8), np.random.default_rng(0)

    def send(array: np.ndarray) -> None:
        gpu._copy(tensor.address, array.ctypes.data, size, cuda.to_device)

    def fetch(array: np.ndarray) -> None:
        gpu._copy(array.ctypes.data, tensor.address, size, cuda.to_host)

    def staged(copy: Callable[..., None], *ends: object) -> None:
        with gpu.stream() as stream:
            copy(cuda, gpu._pinned, *ends, stream)

    routes = {
        "pageable": (pageable, partial(send, pageable), partial(fetch, pageable)),
        "arena": (
            pageable,
            lambda: (np.copyto(pinned, pageable), send(pinned)),
            lambda: (fetch(pinned), np.copyto(pageable, pinned)),
        ),
        "staged": (
            pageable,
            partial(staged, staged_copy.upload, tensor.address, pageable),
            partial(staged, staged_copy.download, pageable, tensor.address),
        ),
        "pinned": (pinned, partial(gpu.assign, tensor, pinned), partial(fetch, pinned)),
    }
    try:
        for name, (host, upload, download) in routes.items():
            host[:] = data = random.integers(256, size=size, dtype=np.uint8)
            there = seconds(upload)
            host[:] = 0
            back = seconds(download)
            if not np.array_equal(host, data):
                raise SystemExit(f"The {name} route changed the data")
            yield name, there, back
    finally:
        arena.free()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda:0", help="cuda:N, whether or not TensorRT supports it, or emulator")
    try:
        device, _ = choose_device(parser.parse_args().device, None)
    except TrtEpError as error:
        raise SystemExit(str(error)) from None
    if device is None:
        raise SystemExit("CUDA finds no GPU")
    print("On the emulator: not a GPU's times." if device.name.startswith("emulator") else f"On the {device.name}.")
    print(f"Medians of {ROUNDS}, with the host's copying and waiting included.")
    print(f"{'bytes':>12}  {'route':<9}{'to GPU, ms':>12}{'GB/s':>8}{'to host, ms':>13}{'GB/s':>8}")
    gpu = DeviceResources(device)
    with gpu.cuda.current():
        for size in SIZES:
            for name, there, back in measure(gpu, size):
                up, down = size / there / 1e9, size / back / 1e9
                print(f"{size:>12,}  {name:<9}{there * 1e3:>12.3f}{up:>8.2f}{back * 1e3:>13.3f}{down:>8.2f}")
    gpu.close()


if __name__ == "__main__":
    main()
