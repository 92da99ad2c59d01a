"""Engines, shares and build times for real models, which it downloads. TensorRT builds; the emulator runs."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from huggingface_hub import hf_hub_download

import trt_ep


class Model(NamedTuple):
    repository: str
    file: str
    make_feed: Callable[..., dict[str, Any]]

    def download(self) -> str:
        return hf_hub_download(self.repository, self.file)


def tokens(length: int, batch: int = 1, vocabulary: int = 100) -> Any:
    return np.random.default_rng([length, batch]).integers(1, vocabulary, (batch, length))


def text_feed(length: int, batch: int = 1) -> dict[str, Any]:
    ids = tokens(length, batch, vocabulary=30_000)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def piper_feed(length: int) -> dict[str, Any]:
    """These scales silence its random nodes."""
    return {"input": tokens(length), "input_lengths": np.array([length]), "scales": np.array([0, 1, 0], np.float32)}


def kokoro_feed(length: int) -> dict[str, Any]:
    style = np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype(np.float32)
    return {"input_ids": tokens(length), "style": style, "speed": np.ones(1, np.float32)}


MINILM = Model("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", text_feed)
QUANTIZED_MINILM = Model("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx", text_feed)
PIPER = Model("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx", piper_feed)
KOKORO = Model("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx", kokoro_feed)


def main() -> None:
    print(f"{'model':<18}{'nodes':>7}{'engines':>9}{'of nodes':>10}{'of arithmetic':>15}{'open and first run':>20}")
    for name, model in {
        "MiniLM": MINILM,
        "MiniLM, quantized": QUANTIZED_MINILM,
        "Piper": PIPER,
        "Kokoro": KOKORO,
    }.items():
        path, started = model.download(), time.perf_counter()
        with trt_ep.InferenceSession(path, device="emulator", cache=False) as session:
            session.run(None, model.make_feed(16))
            plan, seconds = session.explain(), time.perf_counter() - started
        engines = sum(part.backend == "tensorrt" for part in plan.partitions)
        nodes = sum(part.nodes for part in plan.partitions)
        print(f"{name:<18}{nodes:>7}{engines:>9}{plan.node_share:>10.1%}{plan.flop_share:>15.1%}{seconds:>18.0f} s")


if __name__ == "__main__":
    main()
