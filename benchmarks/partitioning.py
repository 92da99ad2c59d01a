"""Time and peak memory to open a long chain, builds aside, with an unsupported node in every 200."""

from __future__ import annotations

import resource
import subprocess
import sys
import time

import onnx


def chain(nodes: int) -> onnx.ModelProto:
    unsupported, supported = "d{0} = Det(t{0}) t{1} = Mul(t{0}, d{0})", "t{1} = Tanh(t{0})"
    lines = [(unsupported if index % 200 == 99 else supported).format(index, index + 1) for index in range(nodes)]
    graph = f"g (float[N,N] t0) => (float[N,N] t{nodes}) {{ {' '.join(lines)} }}"
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 17]> {graph}')


def report(nodes: int) -> None:
    import trt_ep

    trt_ep.InferenceSession(chain(200), device="emulator", cache=False).close()  # For the imports.
    model, before = chain(nodes), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    started = time.perf_counter()
    with trt_ep.InferenceSession(model, device="emulator", cache=False, min_engine_nodes=1) as session:
        seconds, steps = time.perf_counter() - started, len(session.explain().partitions)
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1000
    print(f"{nodes:>6} nodes {steps:>4} steps {seconds:6.1f} s {grown:6.0f} MB more")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        report(int(sys.argv[1]))
    else:
        for size in (2_000, 6_000, 20_000):
            subprocess.run([sys.executable, __file__, str(size)], check=True)
