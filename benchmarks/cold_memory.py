"""The host memory of a cold start over all its processes, as multiples of the weights. It needs Linux, and 9 GB free.

The builds are real. Each peak is taken until the engine is loaded, since the emulator then keeps on the host what a GPU
would hold. Mapped pages of files count once, though two processes may share them, and the system can take them back.
"""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

WIDTH = 2048
LAYER_BYTES = 4 * WIDTH * WIDTH
CASES = ("TensorRT alone", "verify=False", "default")


def save_model(path: Path, layers: int) -> None:
    import numpy as np
    import onnx

    nodes = " ".join(f"p{n} = MatMul(x{n}, w{n}) x{n + 1} = Tanh(p{n})" for n in range(layers))
    graph = f"g (float[N,{WIDTH}] x0) => (float[N,{WIDTH}] x{layers}) {{ {nodes} }}"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}')
    weight = np.random.default_rng(0).standard_normal((WIDTH, WIDTH), np.float32) / WIDTH**0.5
    with path.with_suffix(".data").open("wb") as file:
        for n in range(layers):
            tensor = model.graph.initializer.add(name=f"w{n}", data_type=onnx.TensorProto.FLOAT, dims=weight.shape)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in (("location", Path(file.name).name), ("offset", file.tell()), ("length", LAYER_BYTES)):
                tensor.external_data.add(key=key, value=str(value))
            file.write(np.roll(weight, n).data)  # TensorRT would keep equal weights only once.
    onnx.save(model, path)


def tensorrt_alone(model: str) -> None:
    import tensorrt_rtx as trt

    logger = trt.Logger(trt.Logger.INTERNAL_ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, logger)
    assert parser.parse_from_file(model)
    profile = builder.create_optimization_profile()
    profile.set_shape("x0", (1, WIDTH), (2, WIDTH), (64, WIDTH))
    config = builder.create_builder_config()
    config.add_optimization_profile(profile)
    assert builder.build_serialized_network(network, config) is not None


def cold_start(model: str, case: str) -> None:
    from unittest import mock

    import numpy as np

    import trt_ep
    from trt_ep.runtime.slot import Slot
    from trt_ep.verify.reference import Reference

    keywords = {} if case == "default" else {"verify": False}
    with (
        tempfile.TemporaryDirectory() as cache,
        trt_ep.InferenceSession(model, device="emulator", cache_dir=cache, **keywords) as session,
        mock.patch.object(Slot, "compute", side_effect=InterruptedError),
        mock.patch.object(Reference, "run", autospec=True, side_effect=Reference.run) as reference,
        mock.patch("trt_ep.verify.comparison.free_bytes", return_value=1 << 40),  # Else it may put the reference off.
        suppress(InterruptedError),
    ):
        session.run(None, {"x0": np.ones((2, WIDTH), np.float32)})
    assert reference.called == (case == "default")


def memory_of(pid: int | str) -> tuple[int, int]:
    """Returns the private and the whole memory of a process and its children, in bytes."""
    sizes = dict(re.findall(r"(\w+): +(\d+) kB", Path(f"/proc/{pid}/smaps_rollup").read_text()))
    private = int(sizes.get("Anonymous", 0)) << 10
    whole = int(sizes.get("Pss", 0)) << 10
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        for child_private, child_whole in map(memory_of, children.read_text().split()):
            private += child_private
            whole += child_whole
    return private, whole


def peaks(model: Path, case: str) -> tuple[int, int]:
    samples = []
    with subprocess.Popen([sys.executable, __file__, "--run", str(model), case]) as process:
        while process.poll() is None:
            with suppress(OSError):  # A process or a thread has just ended.
                samples.append(memory_of(process.pid))
            time.sleep(0.05)
    if process.returncode:
        raise SystemExit(f"{case} failed")
    return max(private for private, _ in samples), max(whole for _, whole in samples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[13, 48, 132], help="Each has 17 MB of weights.")
    parser.add_argument("--run", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.run:
        model, case = arguments.run
        return tensorrt_alone(model) if case == CASES[0] else cold_start(model, case)

    print(__doc__)
    print(f"{'weights':>9}  {'':<16}{'private':>9}{'with mapped':>13}{'/ TensorRT':>12}")
    for layers in arguments.layers:
        weights = layers * LAYER_BYTES
        with tempfile.TemporaryDirectory() as folder:
            save_model(Path(folder, "model.onnx"), layers)
            results = {case: peaks(Path(folder, "model.onnx"), case) for case in CASES}
        for case, (private, whole) in results.items():
            ratios = f"{private / weights:9.2f}{whole / weights:13.2f}{whole / results[CASES[0]][1]:12.2f}"
            print(f"{weights / 1e9:6.2f} GB  {case:<16}{ratios}", flush=True)
    print("Target for 2.2 GB: private memory at most 2.5 times the weights.")
    return None


if __name__ == "__main__":
    main()
