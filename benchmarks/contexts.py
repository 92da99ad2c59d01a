"""A simulation: 8 threads share an emulated engine that takes 20 ms. A GPU overlaps only what it has room for."""

from __future__ import annotations

import time
from functools import partial
from typing import Any

import numpy as np
import onnx

import trt_ep
from trt_ep.cli.bench import measure
from trt_ep.emulator import Emulator

MODEL = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 17]> g (float[N] x) => (float[N] y) {y = Tanh(x)}')


def open_session(**options: Any) -> trt_ep.InferenceSession:
    return trt_ep.InferenceSession(MODEL, device=Emulator(engine_latency=0.02), cache=False, **options)


def throughput(contexts: str) -> float:
    with open_session(contexts=contexts) as session:
        return measure(partial(session.run, None, {"x": np.ones(8, np.float32)}), threads=8, seconds=3)[
            "runs_per_second"
        ]


def growing_shapes(on_new_shape: str) -> tuple[float, int]:
    """The slowest request in milliseconds, and the number of builds, while lengths outgrow a profile."""
    latencies = []
    with open_session(contexts="per_thread", on_new_shape=on_new_shape, profiles=[{"N": (1, 1, 16)}]) as session:
        session.warmup({"x": np.ones(1, np.float32)})
        origin = time.perf_counter()

        def request() -> None:
            started = time.perf_counter()
            session.run(None, {"x": np.ones(int(20 ** min(started - origin, 3)), np.float32)})
            latencies.append(time.perf_counter() - started)

        measure(request, threads=8, seconds=3)
        return max(latencies) * 1000, session.stats().engine_builds


def main() -> None:
    print("Simulation on the emulator, with a 20 ms engine and 8 threads. The builds are real. Not a GPU's figures.")
    shared, per_thread = throughput("shared"), throughput("per_thread")
    print(f"simulated, shared:      {shared:6.0f} runs/s")
    print(f"simulated, per_thread:  {per_thread:6.0f} runs/s, {per_thread / shared:.1f} x (target: at least 7)")
    for policy in ("build", "background"):
        slowest, builds = growing_shapes(policy)
        print(f"simulated, on_new_shape={policy!r}: slowest request {slowest:.0f} ms, through {builds} builds")


if __name__ == "__main__":
    main()
