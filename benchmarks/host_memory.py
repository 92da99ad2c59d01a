"""The private host memory that an open session keeps, as a share of its .onnx, each in a fresh process.

The builds are real, and the engine is loaded into the emulator. Nothing is run, since the emulator would then hold the
weights on the host. Give numbers of layers, of 17 MB each, to measure other sizes.
"""

from __future__ import annotations

import gc
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import psutil

import trt_ep
from trt_ep.host.finalizers import TICK_SECONDS

LAYERS = (6, 60)
WIDTH = 2048
# Each case has its file and its precision. They run in this order, and share a cache.
CASES = {
    "cold": ("model.onnx", None),
    "warm": ("model.onnx", None),
    "cold, fp16": ("model.onnx", "fp16"),
    "compiled": ("compiled.onnx", None),
}


def stack(layers: int, width: int = WIDTH) -> onnx.ModelProto:
    nodes = " ".join(f"t{index + 1} = MatMul(t{index}, w{index})" for index in range(layers))
    graph = f"g (float[1,{width}] t0) => (float[1,{width}] t{layers}) {{ {nodes} }}"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 17]> {graph}')
    random = np.random.default_rng(0)
    for index in range(layers):
        weight = random.standard_normal((width, width), np.float32) / width**0.5
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, f"w{index}"))
    return model


def private_bytes() -> int:
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def share_kept(folder: Path, case: str) -> float:
    name, precision = CASES[case]
    trt_ep.InferenceSession(stack(1, 64), device="emulator", cache=False).close()  # For the imports.
    gc.collect()
    before = private_bytes()
    with trt_ep.InferenceSession(folder / name, device="emulator", cache_dir=folder / "cache", precision=precision):
        time.sleep(2 * TICK_SECONDS)  # The graph is freed at the session's next upkeep.
        return (private_bytes() - before) / (folder / name).stat().st_size


def main(sizes: list[int]) -> None:
    for layers in sizes or LAYERS:
        with tempfile.TemporaryDirectory() as folder:
            model = Path(folder, "model.onnx")
            onnx.save(stack(layers), model)
            for case, (name, _) in CASES.items():
                if case == "compiled":
                    build = ["build", model, "--output", Path(folder, name), "--cache-dir", Path(folder, "cache")]
                    subprocess.run([sys.executable, "-m", "trt_ep", *build], check=True, capture_output=True)
                share = float(subprocess.check_output([sys.executable, __file__, "--measure", folder, case]))
                print(f"{model.stat().st_size / 1e6:5.0f} MB  {case:<12}{share:5.2f}", flush=True)
    print("Target: under 0.25.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(share_kept(Path(sys.argv[2]), sys.argv[3]))
    else:
        main(list(map(int, sys.argv[1:])))
