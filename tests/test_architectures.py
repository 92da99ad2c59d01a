"""Tiny architectures of many kinds, as PyTorch's dynamo exporter writes them. Each must be one engine."""

import numpy as np
import pytest
from exports import SMALL_ARCHITECTURES, exported
from lowering_checks import assert_near
from support import floats, reference

import trt_ep

pytestmark = [pytest.mark.models, pytest.mark.timeout(1800)]


def integers(limit, *shape):
    return np.random.default_rng(shape).integers(0, limit, shape)


def padded(batch, length):
    mask = np.ones((batch, length), np.int64)
    mask[-1, length * 2 // 3 :] = 0
    return mask


def text(size):
    return {"input_ids": integers(1000, size, 7 * size), "attention_mask": padded(size, 7 * size)}


def text_with_images(size):
    feed = text(size) | {"pixel_values": floats(size, 3, 16, 16)}
    feed["input_ids"] = feed["input_ids"].clip(1)
    feed["input_ids"][:, size : size + 4] = 0
    return feed


def flux(size):
    return {
        "patches": floats(size, 8 * size, 16),
        "text": floats(size, 3 + size, 32),
        "pooled": floats(size, 32),
        "timestep": np.linspace(0.1, 0.9, size, dtype=np.float32),
        "patch_ids": integers(64, 8 * size, 3).astype(np.float32),
        "text_ids": np.zeros((3 + size, 3), np.float32),
    }


# Each takes a small number, with which all the free axes grow.
FEEDS = {
    "bloom": text,
    "crnn": lambda size: {"line": floats(size, 1, 16, 32)},
    "deberta": text,
    "dlrm": lambda size: {"dense": floats(size, 13), "ids": integers(1000, 5 * size), "offsets": np.arange(size) ** 2},
    "flux": flux,
    "hifigan": lambda size: {"spectrogram": floats(size, 10 * size, 16)},
    "llava": text_with_images,
    "mamba": lambda size: {"input_ids": integers(1000, size, 6)},
    "mixtral": text,
    "segformer": lambda size: {"pixel_values": floats(size, 3, 32 * size, 16 + 16 * size)},
    "swin": lambda size: {"pixel_values": floats(size, 3, 32, 32)},
    "wav2vec2": lambda size: {"audio": floats(size, 300 * size), "attention_mask": padded(size, 300 * size)},
}


@pytest.mark.parametrize(
    ("name", "precision"),
    [(name, precision) for name in SMALL_ARCHITECTURES for precision in (None, "fp16") if precision or name != "flux"],
)
def test_it_is_one_engine_that_builds_at_once_and_is_right(open_session, name, precision):
    """Flux has float64 in it, which only fp16 puts on TensorRT."""
    path = exported("small-architectures") / f"{name}.onnx"
    session = open_session(path, precision=precision, min_engine_nodes=None)
    expected = reference(path)
    for feed in map(FEEDS[name], (2, 3)):
        assert_near(session.run(None, feed), expected.run(None, feed), 1e-2 if precision else 1e-4)
    assert [partition.backend for partition in session.explain().partitions] == ["tensorrt"]
    stats = session.stats()
    assert (stats.engine_builds, stats.failed_builds, stats.fallback_runs) == (1, 0, 0)


def test_an_image_token_without_features_is_refused(open_session):
    session = open_session(exported("small-architectures") / "llava.onnx")
    feed = text_with_images(2)
    session.run(None, feed)
    feed["input_ids"][0, -1] = 0
    with pytest.raises(trt_ep.errors.InvalidArgument, match="an update for each true entry"):
        session.run(None, feed)
