"""Engines, shares and build times for real models, which it downloads. TensorRT builds; the emulator runs."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from exports import exported
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import trt_ep

PROSE = (
    "The river rises in the hills to the north of the town, and flows south through farms and woods until it meets "
    "the sea. In spring the snow melts, the water is high, and the old stone bridge is often closed for a week or "
    "more. People then cross by boat, as they did long ago."
)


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
MINILM_KINDS = ("optimized", "dynamic", "qdq", "qoperator", "4bit")  # What exports.py makes of it.


def decoder_feed(length: int) -> dict[str, Any]:
    """SmolLM2's first step. It takes prose, since on random tokens the model magnifies rounding twentyfold."""
    pasts = (f"past_key_values.{layer}.{kind}" for layer in range(30) for kind in ("key", "value"))
    tokenizer = Tokenizer.from_file(str(exported("smollm2-int4").with_name("tokenizer.json"))).compile()
    ids = np.array([list(tokenizer.encode(PROSE).ids)[:length]], np.int64)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)} | dict.fromkeys(
        pasts, np.zeros((1, 3, 0, 64), np.float16)
    )


def pixels(*shape: int) -> Any:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def padded_text() -> dict[str, Any]:
    """The second row is padded on the left, so that under a causal mask its first queries see no key."""
    mask = np.ones((2, 16), np.int64)
    mask[1, :5] = 0
    return {"input_ids": tokens(16, batch=2), "attention_mask": mask}


def padded_image() -> dict[str, Any]:
    mask = np.ones((1, 480, 640), np.int64)
    mask[:, 400:] = 0
    return {"pixel_values": pixels(1, 3, 480, 640), "pixel_mask": mask}


# For what exports.py makes of architectures.py.
ARCHITECTURE_FEEDS: dict[str, Callable[[], dict[str, Any]]] = {
    "resnet": lambda: {"pixel_values": pixels(1, 3, 224, 224)},
    "bart": lambda: padded_text() | {"decoder_input_ids": tokens(7, batch=2)},
    "bart-traced": lambda: padded_text() | {"decoder_input_ids": tokens(7, batch=2)},
    "qwen3": padded_text,
    "qwen3-traced": padded_text,
    "dinov2": lambda: {"pixel_values": pixels(1, 3, 224, 224)},
    "detr": padded_image,
    "unet": lambda: {"sample": pixels(2, 4, 32, 32), "timestep": np.float32([981, 981]), "text": pixels(2, 77, 64)},
}


def main() -> None:
    models = {
        "MiniLM": (MINILM.download(), text_feed),
        "minilm-published-int8": (QUANTIZED_MINILM.download(), text_feed),
        **{f"minilm-{kind}": (exported(f"minilm-{kind}"), text_feed) for kind in MINILM_KINDS},
        **{f"smollm2-{kind}": (exported(f"smollm2-{kind}"), decoder_feed) for kind in ("fp16", "int4")},
        "Piper": (PIPER.download(), piper_feed),
        "Kokoro": (KOKORO.download(), kokoro_feed),
    }
    print(
        f"{'model':<24}{'nodes':>7}{'engines':>9}{'fallback':>10}{'of nodes':>10}{'of arithmetic':>15}{'opening':>10}"
    )
    for name, (path, make_feed) in models.items():
        started = time.perf_counter()
        with trt_ep.InferenceSession(path, device="emulator", cache=False) as session:
            session.run(None, make_feed(16))
            shown, seconds = session.explain(), time.perf_counter() - started
        engines = sum(part.backend == "tensorrt" for part in shown.partitions)
        counts = f"{sum(part.nodes for part in shown.partitions):>7}{engines:>9}{len(shown.partitions) - engines:>10}"
        print(f"{name:<24}{counts}{shown.node_share:>10.1%}{shown.flop_share:>15.1%}{seconds:>8.0f} s")


if __name__ == "__main__":
    main()
