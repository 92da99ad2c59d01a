"""Default plans beside those of the same models given straight to TensorRT: `python benchmarks/plans.py [NAME ...]`.

Each model is opened with no profile, and built for one sample. TensorRT alone then gets the same ranges and GPUs, and
for fp16 the model as ONNX Runtime's float16 tool converts it. Every figure is from the real builder, and needs no GPU.
Scratch memory shows which tensors a plan writes out. It is no timing.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from internals import program_of

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

from real_models import ARCHITECTURE_FEEDS, MINILM, MINILM_KINDS, QUANTIZED_MINILM, decoder_feed, text_feed

BOTH = ("fp32", "fp16")
PRECISIONS = {
    "minilm": BOTH,
    "minilm-published-int8": BOTH,
    **{f"minilm-{kind}": BOTH for kind in MINILM_KINDS},
    "smollm2-fp16": ("fp32",),  # These two are in fp16 already, so they get no option.
    "smollm2-int4": ("fp32",),
    **dict.fromkeys(ARCHITECTURE_FEEDS, BOTH),
}
SCRATCH_RATIO, SCRATCH_SLACK, COLD_RATIO = 1.1, 16e6, 2
ROUNDS = 3


def locate(name: str) -> str:
    from exports import exported

    published = {"minilm": MINILM, "minilm-published-int8": QUANTIZED_MINILM}
    return published[name].download() if name in published else str(exported(name))


def sample(name: str) -> dict[str, Any]:
    if name in ARCHITECTURE_FEEDS:
        return ARCHITECTURE_FEEDS[name]()
    return decoder_feed(16) if name.startswith("smollm2") else text_feed(16)


def through_trt_ep(name: str, path: str, precision: str) -> dict[str, Any]:
    """The time runs from opening to a loaded engine. It counts what only a cold start imports, and no run."""
    import tensorrt_rtx  # noqa: F401

    from trt_ep import InferenceSession
    from trt_ep.emulator import Emulator
    from trt_ep.spec.wording import NOT_FUSED

    feed = sample(name)
    with tempfile.TemporaryDirectory() as cache:
        started = time.perf_counter()
        with InferenceSession(path, device=Emulator(), cache_dir=cache, precision=precision) as session:
            program_of(session).build_for(feed)
            seconds = time.perf_counter() - started
            (engine,) = session.explain().partitions
            (manager,) = program_of(session).managers
            (profile,) = manager.engine.profiles
            return {
                "scratch": engine.scratch_bytes[0],
                "allocates": engine.allocates_at_run_time[0],
                "plan": sum(file.stat().st_size for file in Path(cache).rglob("*.engine")),
                "seconds": seconds,
                "failed": session.stats().failed_builds,
                "is_fused": not any(NOT_FUSED in note for note in engine.notes),
                "ranges": dict(zip(manager.inputs, profile, strict=True)),
            }


def in_fp16(path: str, folder: str) -> str:
    import onnx
    import onnx_ir as ir
    from onnxruntime.transformers.float16 import convert_float_to_float16

    model = ir.from_proto(convert_float_to_float16(onnx.load(path), keep_io_types=True))
    model.graph.sort()
    ir.save(model, f"{folder}/fp16.onnx")
    return f"{folder}/fp16.onnx"


def through_tensorrt(path: str, ranges: dict[str, Any]) -> dict[str, Any] | None:
    """Returns None for a model that TensorRT alone refuses."""
    import tensorrt_rtx as trt

    lines = []

    class Logger(trt.ILogger):
        def log(self, severity: Any, message: str) -> None:
            lines.append(message)

    started, logger = time.perf_counter(), Logger()
    builder = trt.Builder(logger)
    network, config = builder.create_network(0), builder.create_builder_config()
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(path):
        return None
    profile = builder.create_optimization_profile()
    for name, spans in ranges.items():
        profile.set_shape(name, *zip(*spans, strict=True))
    config.add_optimization_profile(profile)
    plan = builder.build_serialized_network(network, config)
    log = "\n".join(lines)
    return plan and {
        "scratch": int(re.findall(r"Total Activation Memory: (\d+)", log)[0]),
        "allocates": "Enable Runtime Tensor Allocation" in log,
        "plan": plan.nbytes,
        "seconds": time.perf_counter() - started,
    }


def in_new_process(function: Any, *arguments: Any) -> Any:
    """Each side starts cold, and a crash of TensorRT's counts as a refusal."""
    command = [sys.executable, __file__, "--call", json.dumps([function.__name__, *arguments])]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode and function is not through_tensorrt:
        raise RuntimeError(done.stderr)
    return None if done.returncode else json.loads(done.stdout.splitlines()[-1])


def both_sides(name: str, path: str, precision: str) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """Returns trt_ep's plan and TensorRT's own, from the round with the median ratio of their times."""
    rounds = []
    with tempfile.TemporaryDirectory() as folder:
        given = in_new_process(in_fp16, path, folder) if precision == "fp16" else path
        for _ in range(ROUNDS):
            ours = in_new_process(through_trt_ep, name, path, precision)
            alone = in_new_process(through_tensorrt, given, ours["ranges"])
            if alone is None:
                return ours, None
            rounds.append((ours, alone))
    return sorted(rounds, key=lambda sides: sides[0]["seconds"] / sides[1]["seconds"])[ROUNDS // 2]


def shortfalls(ours: dict[str, Any], alone: dict[str, Any] | None, is_fp16: bool) -> list[str]:
    missed = {"failed builds": ours["failed"], "run-time allocation": ours["allocates"]}
    missed["fusion"] = is_fp16 and not ours["is_fused"]
    if alone:
        # A plan that allocates at run time leaves its largest tensors out of its scratch memory.
        missed["scratch"] = (
            not alone["allocates"] and ours["scratch"] > SCRATCH_RATIO * alone["scratch"] + SCRATCH_SLACK
        )
        missed["cold start"] = ours["seconds"] > COLD_RATIO * alone["seconds"]
    return [target for target, is_missed in missed.items() if is_missed]


def cells(plan: dict[str, Any] | None) -> str:
    if plan is None:
        return f"{'refused':>34}"
    memory = "run time" if plan["allocates"] else "static"
    return f"{plan['scratch'] / 1e6:>9.0f}{memory:>10}{plan['plan'] / 1e6:>7.0f}{plan['seconds']:>8.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(PRECISIONS)} (default: all)")
    parser.add_argument("--call", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.call:
        function, *values = json.loads(arguments.call)
        print(json.dumps(globals()[function](*values)))
        return

    columns = f"{'scratch':>9}{'memory':>10}{'plan':>7}{'s':>8}"
    print(f"{'Sizes are in MB.':<28}{'trt_ep':>34}{'TensorRT alone':>34}\n{'':<28}{columns}{columns}  largest input")
    for name in arguments.names or PRECISIONS:
        path = locate(name)
        for precision in PRECISIONS[name]:
            ours, alone = both_sides(name, path, precision)
            largest = "x".join(str(most) for _, _, most in next(iter(ours["ranges"].values())))
            missed = shortfalls(ours, alone, is_fp16=precision == "fp16" or name.startswith("smollm2"))
            label = name if len(PRECISIONS[name]) == 1 else f"{name} {precision}"
            verdict = f"  MISSED: {', '.join(missed)}" if missed else ""
            print(f"{label:<28}{cells(ours)}{cells(alone)}  {largest}{verdict}", flush=True)
    print(
        f"Targets: scratch at most {SCRATCH_RATIO} times TensorRT's alone plus {SCRATCH_SLACK / 1e6:.0f} MB,"
        f" static memory, fused fp16 attention, no failed build,"
        f" and a cold start within {COLD_RATIO} times TensorRT's own build."
    )


if __name__ == "__main__":
    main()
