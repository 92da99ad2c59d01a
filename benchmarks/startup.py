"""MiniLM's cold and warm start beside TensorRT's own parse and build, each in a fresh process, imports aside.

The builds are real. The engine is loaded into the emulator, so a GPU's time to deserialize it is not included.
"""

from __future__ import annotations

import json
import resource
import subprocess
import sys
import tempfile
import time
from statistics import median

ROUNDS = 15
RANGES = {"batch_size": (1, 8, 32), "sequence_length": (1, 128, 512)}


def tensorrt_alone(model: str, cache: str) -> float:
    import tensorrt_rtx as trt

    started, logger = time.perf_counter(), trt.Logger(trt.Logger.INTERNAL_ERROR)
    builder = trt.Builder(logger)
    network, config, profile = (
        builder.create_network(0),
        builder.create_builder_config(),
        builder.create_optimization_profile(),
    )
    parser = trt.OnnxParser(network, logger)
    assert parser.parse_from_file(model)
    for index in range(network.num_inputs):
        profile.set_shape(network.get_input(index).name, *zip(*RANGES.values(), strict=True))
    config.add_optimization_profile(profile)
    assert builder.build_serialized_network(network, config) is not None
    return time.perf_counter() - started


def cold(model: str, cache: str) -> float:
    import trt_ep.compiler.partitioner
    import trt_ep.graph.partition.prepared  # noqa: F401

    return warm(model, cache)


def compiled(model: str, cache: str) -> float:
    return warm(f"{cache}/compiled.onnx", cache)


def warm(model: str, cache: str) -> float:
    import tensorrt_rtx  # noqa: F401

    from trt_ep import InferenceSession
    from trt_ep.emulator import Emulator

    started = time.perf_counter()
    with InferenceSession(model, device=Emulator(), cache_dir=cache, profiles=[RANGES]):
        return time.perf_counter() - started


def import_seconds(module: str) -> float:
    code = f"import time; t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
    return min(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(ROUNDS))


def touch_free_memory() -> None:
    """A virtual machine hands idle memory back to its host, and whoever needs it next pays. So all start alike."""
    subprocess.run([sys.executable, "-c", "b'x' * (2 << 30)"], check=True)


def main() -> None:
    from real_models import MINILM

    model, results = MINILM.download(), {"tensorrt_alone": [], "cold": [], "warm": [], "compiled": []}
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as cache:
            for name, rounds in results.items():
                if name == "compiled":
                    build = ["-m", "trt_ep", "build", model, "--output", f"{cache}/compiled.onnx", "--cache-dir", cache]
                    profile = ",".join(f"{dim}={':'.join(map(str, sizes))}" for dim, sizes in RANGES.items())
                    subprocess.run([sys.executable, *build, "--profile", profile], check=True, capture_output=True)
                touch_free_memory()
                rounds.append(json.loads(subprocess.check_output([sys.executable, __file__, name, model, cache])))
    print(f"Medians of {ROUNDS} rounds, with the least and greatest ratio.")
    for name, rounds in results.items():
        seconds, own, builder = map(median, zip(*rounds, strict=True))
        builder *= name == "cold"  # Any other child process is one that an import started.
        # Within a round, as a shared machine's speed drifts from one to the next.
        ratios = [ours[0] / alone[0] for ours, alone in zip(rounds, results["tensorrt_alone"], strict=True)]
        ratio = f"{median(ratios):.2f} x ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{name:<16}{seconds:6.2f} s   {ratio}   peak {own:4.0f} MB, builder {builder:4.0f} MB")
    print("Targets: cold at most 1.5 x, warm and compiled at most 0.1 x.")
    print(
        ", ".join(
            f"import {name} {import_seconds(name) * 1000:.0f} ms" for name in ("numpy", "trt_ep", "trt_ep.api.session")
        )
    )


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        seconds = globals()[sys.argv[1]](*sys.argv[2:])
        peaks = (resource.getrusage(who).ru_maxrss / 1000 for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        print(json.dumps([seconds, *peaks]))
