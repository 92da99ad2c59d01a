"""Time and peak memory to open a long chain with an unsupported node in every 200, beside the first release's.

Nothing is built. Times are those of the CPU, over the session's process and the builder's. It needs the git history.
Give numbers of nodes to measure other sizes, such as 200000.
"""

from __future__ import annotations

import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from statistics import median

import onnx
import psutil

ROOT = Path(__file__).parents[1]
FIRST_RELEASE = "4ab260b"
SIZES = (2_000, 6_000, 20_000)
ROUNDS = 3


def chain(nodes: int) -> onnx.ModelProto:
    unsupported, supported = "d{0} = Det(t{0}) t{1} = Mul(t{0}, d{0})", "t{1} = Tanh(t{0})"
    lines = [(unsupported if index % 200 == 99 else supported).format(index, index + 1) for index in range(nodes)]
    graph = f"g (float[N,N] t0) => (float[N,N] t{nodes}) {{ {' '.join(lines)} }}"
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 17]> {graph}')


def cpu_seconds() -> float:
    """Counts this process, and its children whether they have ended or not."""
    own = psutil.Process()
    return sum(sum(process.cpu_times()[:4]) for process in (own, *own.children()))


def measure(nodes: int) -> tuple[float, float]:
    """Returns the seconds to open the chain, and the MB that this adds to the peak."""
    import resource  # Windows lacks it, and the tests import this file there.

    import trt_ep

    trt_ep.InferenceSession(chain(200), device="emulator", cache=False).close()  # For the imports.
    model = chain(nodes)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    started = cpu_seconds()
    with trt_ep.InferenceSession(model, device="emulator", cache=False, min_engine_nodes=1):
        return cpu_seconds() - started, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak) / 1000


def measure_in(checkout: str | Path, nodes: int) -> list[float]:
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    command = [sys.executable, __file__, "--measure", str(nodes)]
    return json.loads(subprocess.check_output(command, cwd=checkout, env=environment))


def main(sizes: list[int]) -> None:
    archive = subprocess.check_output(["git", "archive", FIRST_RELEASE, "trt_ep"], cwd=ROOT)
    with tempfile.TemporaryDirectory() as first, tarfile.open(fileobj=io.BytesIO(archive)) as tree:
        tree.extractall(first, filter="data")
        for nodes in sizes or SIZES:
            rounds = [(*measure_in(ROOT, nodes), measure_in(first, nodes)[0]) for _ in range(ROUNDS)]
            seconds, grown, _ = map(median, zip(*rounds, strict=True))
            ratios = [now / then for now, _, then in rounds]
            ratio = f"{median(ratios):.2f} x ({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"{nodes:>7} nodes {seconds:6.1f} s   {ratio} the first release's {grown:6.0f} MB more", flush=True)
    print("Target: at most 1.2 x at 20,000 nodes.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(measure(int(sys.argv[2]))))
    else:
        main(list(map(int, sys.argv[1:])))
