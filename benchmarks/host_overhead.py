"""Python's share of a run, in microseconds: trt_ep, Polygraphy and a bare loop on the same do-nothing stand-ins.

No GPU is involved, and nothing here says how long an engine takes.
"""

from __future__ import annotations

import argparse
import atexit
import json
import os
import sys
import time
import types
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import numpy as np
import onnx
from internals import engine_of, manager_of
from stand_ins import NullCudaLibrary, NullDevice, NullEngine, trt

import trt_ep
from trt_ep.runtime.bare_loop import BareLoop

SHAPE, OTHER_SHAPE = (1, 16), (2, 16)
PROFILES = [{"N": (1, 1, 4)}]
Case = tuple[Callable[[], object], int]  # Something to time, and how many runs it makes.


def open_session(inputs: int = 3, partitions: int = 1, **options: Any) -> trt_ep.InferenceSession:
    """Engines alternate with fallback steps."""
    names = [f"x{index}" for index in range(inputs)]
    nodes = [f"t0 = Sum({', '.join(names)})"]
    nodes += [f"t{index} = {'Neg' if index % 2 else 'Relu'}(t{index - 1})" for index in range(1, partitions)]
    declared = ", ".join(f"float[N,16] {name}" for name in names)
    text = f"g ({declared}) => (float[N,16] t{partitions - 1}) {{ {' '.join(nodes)} }}"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 17]> {text}')
    with mock.patch("trt_ep.api.device_choice.open_gpu", return_value=NullDevice()):
        return trt_ep.InferenceSession(
            model,
            device="cuda:0",
            cache=False,
            profiles=PROFILES,
            exclude_ops=["Neg"],
            min_engine_nodes=1,
            verify=False,
            **options,
        )


def checked_case() -> Case:
    """A lookup in a table, whose indices are checked at every run. It has as many tensors as the bare loop."""
    text = """g (int64[N,16] x0, float[N,16] x1, float[N,16] x2) => (float[N,16] y) <float[2] table = {0, 1}> {
        t = Gather(table, x0) y = Sum(t, x1, x2) }"""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 17]> {text}')
    with mock.patch("trt_ep.api.device_choice.open_gpu", return_value=NullDevice()):
        session = trt_ep.InferenceSession(model, device="cuda:0", cache=False, profiles=PROFILES, verify=False)
    return repeat(session.run, None, make_feed() | {"x0": np.ones(SHAPE, np.int64)})


def make_feed(inputs: int = 3, shape: tuple[int, int] = SHAPE) -> dict[str, Any]:
    return {f"x{index}": np.ones(shape, np.float32) for index in range(inputs)}


def repeat(run: Callable[..., object], *arguments: Any, times: int = 2000) -> Case:
    def loop() -> None:
        for _ in range(times):
            run(*arguments)

    return loop, times


def polygraphy_case(engine: NullEngine) -> Case:
    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = "1"
    # With no torch imported, Polygraphy searches the path for it on every call.
    torch = types.ModuleType("torch")
    vars(torch).update(Tensor=type("Tensor", (), {}), __version__="2.0.0")
    sys.modules.setdefault("torch", torch)
    from polygraphy.backend.trt import TrtRunner
    from polygraphy.cuda import cuda

    cuda.G_CUDA = cuda.Cuda.__new__(cuda.Cuda)
    cuda.G_CUDA.handle = NullCudaLibrary()
    runner = TrtRunner(engine.create_execution_context())
    with mock.patch.object(trt, "IExecutionContext", type(engine.create_execution_context())):
        runner.activate()
    atexit.register(runner.deactivate)
    return repeat(runner.infer, {f"input_{index}": value for index, value in enumerate(make_feed().values())}, times=50)


def alternating_case(session: trt_ep.InferenceSession) -> Case:
    first, second = make_feed(), make_feed(shape=OTHER_SHAPE)
    loop, times = repeat(lambda: (session.run(None, first), session.run(None, second)), times=1000)
    return loop, 2 * times


def binding_case(session: trt_ep.InferenceSession) -> Case:
    binding = session.io_binding()
    for index in range(3):
        binding.bind_input(f"x{index}", "cuda", 0, np.float32, SHAPE, (index + 64) << 39)
    binding.bind_output("t0", "cuda", 0, np.float32, SHAPE, 1 << 44)
    return repeat(session.run_with_iobinding, binding)


def threads_case(session: trt_ep.InferenceSession, pool: ThreadPoolExecutor) -> Case:
    loop, times = repeat(session.run, None, make_feed(), times=500)
    return lambda: list(pool.map(lambda _: loop(), range(8))), 8 * times


def measure(cases: dict[str, Case], rounds: int = 15) -> dict[str, float]:
    """The best round of each. The cases take turns, so that a slow spell of the machine's hits them alike."""
    best = dict.fromkeys(cases, float("inf"))
    for _ in range(rounds):
        for name, (loop, runs) in cases.items():
            started = time.perf_counter()
            loop()
            best[name] = min(best[name], (time.perf_counter() - started) / runs * 1e6)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    as_json = parser.parse_args().json

    session = open_session()
    bare = BareLoop(engine_of(session), 0, make_feed(), session.run(None, make_feed()))
    with ThreadPoolExecutor(8) as pool:
        times = measure(
            {
                "bare_loop": repeat(bare.run, make_feed()),
                "trt_ep": repeat(session.run, None, make_feed()),
                "checked_indices": checked_case(),
                "polygraphy": polygraphy_case(NullEngine(manager_of(session).partition.network)),
                "alternating_shapes": alternating_case(session),
                "io_binding": binding_case(open_session()),
                "8_threads_shared": threads_case(session, pool),
                "8_threads_per_thread": threads_case(open_session(contexts="per_thread"), pool),
                "30_inputs": repeat(open_session(inputs=30).run, None, make_feed(30), times=500),
                "60_inputs": repeat(open_session(inputs=60).run, None, make_feed(60), times=500),
                "10_partitions": repeat(open_session(partitions=10).run, None, make_feed(), times=200),
                "20_partitions": repeat(open_session(partitions=20).run, None, make_feed(), times=200),
            }
        )
    if as_json:
        print(json.dumps(times, indent=2))
        return
    print("Host time for one run, on stand-ins that do nothing. Not a GPU's.")
    for name, microseconds in times.items():
        print(f"{name:<22}{microseconds:9.1f} us {microseconds / times['bare_loop']:8.1f} x bare loop")
    print(f"trt_ep / bare loop:    {times['trt_ep'] / times['bare_loop']:5.1f}  (target: at most 3)")
    print(f"checked / bare loop:   {times['checked_indices'] / times['bare_loop']:5.1f}  (target: at most 2.5)")
    print(f"Polygraphy / trt_ep:   {times['polygraphy'] / times['trt_ep']:5.1f}  (target: at least 25)")
    print(f"alternating / steady:  {times['alternating_shapes'] / times['trt_ep']:5.1f}  (target: at most 2)")


if __name__ == "__main__":
    main()
