"""How long a run with 19 MB in and out holds its context, on stand-ins whose engine and transfers take no time.

What is left is the host's own copying. To stage both tensors under the lock would add the last line's time.
"""

from __future__ import annotations

import time
from statistics import median
from unittest import mock

import numpy as np
import onnx
from stand_ins import NullDevice

import trt_ep
from trt_ep.runtime.slot import Slot

MODEL = '<ir_version: 10, opset_import: ["": 17]> g (float[1,3,1280,1280] x) => (float[1,3,1280,1280] y) { y = Neg(x) }'


def main() -> None:
    with mock.patch("trt_ep.api.device_choice.open_gpu", return_value=NullDevice()):
        session = trt_ep.InferenceSession(onnx.parser.parse_model(MODEL), device="cuda:0", cache=False, verify=False)
    x, staging, compute = np.ones((1, 3, 1280, 1280), np.float32), np.ones((2, 3, 1280, 1280), np.float32), Slot.compute
    held, whole, staged = [], [], []

    def timed(*arguments: object) -> object:
        started = time.perf_counter()
        outputs = compute(*arguments)
        held.append(time.perf_counter() - started)
        return outputs

    with mock.patch.object(Slot, "compute", timed):
        for _ in range(41):
            started = time.perf_counter()
            session.run(None, {"x": x})
            between = time.perf_counter()
            staging[:1] = x
            staging[1:].copy()
            whole.append(between - started)
            staged.append(time.perf_counter() - between)
    print("Not a GPU's times.")
    for name, seconds in {"whole run": whole, "context held": held, "staging both by hand": staged}.items():
        print(f"{name:<22}{median(seconds) * 1000:8.3f} ms")
    print(f"held / staging: {median(held) / median(staged):.4f}  (target: below 0.1)")


if __name__ == "__main__":
    main()
