"""Python's share of one token with 60 cache tensors, in microseconds, on stand-ins that do nothing. Not a GPU's."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import onnx
import onnxruntime
from host_overhead import Case, measure
from internals import engine_of, histories_of
from stand_ins import NullDevice, OutputShape

import trt_ep

LENGTH, TOKENS = 2048, 500
IDS, MASKS = np.ones((1, 1), np.int64), [np.ones((1, total), np.int64) for total in range(8, 8 + TOKENS)]


def decoder(caches: int, in_place: bool) -> bytes:
    """Each cache takes in one new row: at a position that the mask gives, or at its end."""
    length, update = (
        (LENGTH, "TensorScatter<axis=2>(past{0}, row, at)") if in_place else ("P", "Concat<axis=2>(past{0}, row)")
    )
    pasts = "".join(f", float[1,1,{length},4] past{n}" for n in range(caches))
    presents = "".join(f", float[1,1,?,4] present{n}" for n in range(caches))
    lines = " ".join(f"present{n} = {update.format(n)}" for n in range(caches))
    text = f"""g (int64[1,1] ids, int64[1,T] mask{pasts}) => (float[1,1,4] logits{presents})
        <float[2,4] table = {{0, 1, 2, 3, 4, 5, 6, 7}}, int64[1] one = {{1}}> {{
        e = Gather(table, ids) at = ReduceSum<keepdims=0>(mask, one) f = Cast<to=1>(at) logits = Mul(e, f)
        row = Unsqueeze(e, one) {lines} }}"""
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {24 if in_place else 21}]> {text}'
    ).SerializeToString()


def output_shape(in_place: bool) -> OutputShape:
    """Every cache has the length of the last input, which is one of them."""

    def shape(name: str, shapes: dict[str, Any]) -> Any:
        past = shapes["input_5"]
        return (1, 1, 4) if name == "output_0" else (1, 1, past[2] + (not in_place), 4)

    return shape


def open_session(caches: int, in_place: bool) -> tuple[trt_ep.InferenceSession, NullDevice]:
    device = NullDevice(output_shape(in_place))
    with mock.patch("trt_ep.api.device_choice.open_gpu", return_value=device):
        return trt_ep.InferenceSession(
            decoder(caches, in_place), device="cuda:0", cache=False, strict=True, verify=False
        ), device


def in_place_case(session: trt_ep.InferenceSession, caches: int, forgets: bool = False) -> Case:
    """With `forgets`, every length is met for the first time, as in a session's first conversation."""
    binding = session.io_binding()
    binding.bind_output("logits")
    for n in range(caches):
        buffer = ("cuda", 0, np.float32, (1, 1, LENGTH, 4), (1 << 44) + (n << 20))
        binding.bind_input(f"past{n}", *buffer)
        binding.bind_output(f"present{n}", *buffer)

    def loop() -> None:
        if forgets:
            for history in histories_of(session):
                history.entries.clear()
        for mask in MASKS:
            binding.bind_cpu_input("ids", IDS)
            binding.bind_cpu_input("mask", mask)
            session.run_with_iobinding(binding)
            binding.get_outputs()[0].numpy()

    return loop, TOKENS


def bare_case(session: trt_ep.InferenceSession, device: NullDevice) -> Case:
    """The same token by hand, with the caches bound once: the checks, the new shape, three copies and a wait."""
    context, api, lock = engine_of(session).new_context(), device.cudart, threading.Lock()
    up, down = api.cudaMemcpyKind.cudaMemcpyHostToDevice, api.cudaMemcpyKind.cudaMemcpyDeviceToHost

    def token(mask: Any) -> Any:
        with lock:
            for value in (IDS, mask):
                if value.dtype != np.int64 or value.ndim != 2 or len(value) != 1 or not value.flags.c_contiguous:
                    raise ValueError
            if not context.set_input_shape("input_1", mask.shape) or context.infer_shapes():
                raise RuntimeError
            context.set_device_memory(256, context.update_device_memory_size_for_shapes())
            logits = np.empty(context.get_tensor_shape("output_0")[:], np.float32)
            failed = api.cudaMemcpyAsync(512, IDS.ctypes.data, IDS.nbytes, up, 1)[0]
            failed = failed or api.cudaMemcpyAsync(768, mask.ctypes.data, mask.nbytes, up, 1)[0]
            failed = failed or not context.execute_async_v3(1)
            failed = failed or api.cudaMemcpyAsync(logits.ctypes.data, 1024, logits.nbytes, down, 1)[0]
            if failed or api.cudaStreamSynchronize(1)[0]:
                raise RuntimeError
        return logits

    return lambda: [token(mask) for mask in MASKS], TOKENS


def growing_case(session: Any, caches: int, device: str, empty: Callable[[], Any], tokens: int = 100) -> Case:
    """Each token binds all caches anew, to the last token's outputs."""
    binding, starts = session.io_binding(), itertools.count()

    def loop() -> None:
        pasts, first = [empty() for _ in range(caches)], next(starts) % 4 * tokens
        for mask in MASKS[first : first + tokens]:
            binding.bind_cpu_input("ids", IDS)
            binding.bind_cpu_input("mask", mask)
            binding.bind_output("logits")
            for n, past in enumerate(pasts):
                binding.bind_ortvalue_input(f"past{n}", past)
                binding.bind_output(f"present{n}", device)
            session.run_with_iobinding(binding)
            _, *pasts = binding.get_outputs()

    return loop, tokens


def main() -> None:
    session, device = open_session(60, in_place=True)
    cases = {"in place": in_place_case(session, 60)}
    cases["in place"][0]()
    cases["in place, new lengths"] = in_place_case(open_session(60, in_place=True)[0], 60, forgets=True)
    cases["bare loop"] = bare_case(session, device)
    first = np.zeros((1, 1, 1, 4), np.float32)
    for caches in (60, 120):
        growing = open_session(caches, in_place=False)[0]
        cases[f"growing, {caches}"] = growing_case(
            growing, caches, "cuda", lambda: trt_ep.OrtValue.ortvalue_from_numpy(first)
        )
    theirs = onnxruntime.InferenceSession(decoder(60, in_place=False), providers=["CPUExecutionProvider"])
    cases["ONNX Runtime's CPU, 60"] = growing_case(
        theirs, 60, "cpu", lambda: onnxruntime.OrtValue.ortvalue_from_numpy(first)
    )
    times = measure(cases)
    print(__doc__)
    for name, microseconds in times.items():
        print(f"{name:<24}{microseconds:9.1f} us")
    print(f"in place / bare loop:     {times['in place'] / times['bare loop']:5.2f}  (target: at most 3)")
    print(f"new lengths / bare loop:  {times['in place, new lengths'] / times['bare loop']:5.2f}  (target: at most 3)")
    print(f"growing / ONNX Runtime:   {times['growing, 60'] / list(times.values())[-1]:5.2f}  (target: below 1)")
    print(f"120 caches / 60:          {times['growing, 120'] / times['growing, 60']:5.2f}  (target: at most 2.2)")


if __name__ == "__main__":
    main()
