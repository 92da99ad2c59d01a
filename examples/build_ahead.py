"""Builds on one machine, which needs no GPU, what another loads without ever building."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from detector import make_detector, make_image
from machine import use_emulator_if_no_gpu

import trt_ep


def trt_ep_command(line: str, folder: Path) -> None:
    print(f"$ trt-ep {line}", flush=True)
    subprocess.run([sys.executable, "-m", "trt_ep", *line.split()], cwd=folder, check=True)


use_emulator_if_no_gpu()
with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    (folder / "detector.onnx").write_bytes(make_detector())
    np.save(folder / "sample.npy", make_image(128)["image"])

    # The sample shows how many boxes to expect, which no profile can say.
    ranges = "--profile height=32:128:256,width=32:128:256 --input image=sample.npy"
    trt_ep_command(f"build detector.onnx {ranges} --cache-dir ci", folder)
    trt_ep_command("cache export engines.zip --cache-dir ci", folder)
    trt_ep_command("cache import engines.zip --cache-dir production", folder)

    with trt_ep.InferenceSession(folder / "detector.onnx", cache_dir=folder / "production", build=False) as session:
        boxes, classes = session.run(None, make_image(200))
        print(f"Found {len(boxes)} boxes with {session.stats().engine_builds} builds.")
