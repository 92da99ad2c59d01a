"""Models that people use, downloaded from Hugging Face."""

import subprocess
import sys

import numpy as np
import pytest
from lowering_checks import assert_one_engine, unoptimized
from support import engines, in_threads, reference

pytest.importorskip("huggingface_hub")
from exports import exported
from real_models import KOKORO, MINILM, PIPER, QUANTIZED_MINILM

pytestmark = [pytest.mark.models, pytest.mark.timeout(1800)]


def assert_close(session, expected, feed, tolerance):
    (got,), (want,) = session.run(None, feed), expected.run(None, feed)
    assert got.shape == want.shape
    assert np.abs(got - want).max() <= tolerance * np.abs(want).max()


def assert_no_stand_ins(session):
    assert not any("fallback has answered" in note for part in engines(session) for note in part.notes)


@pytest.mark.parametrize(("model", "tolerance"), [(MINILM, 1e-4), (QUANTIZED_MINILM, 3e-2)], ids=["float", "quantized"])
def test_minilm_from_8_threads(open_session, model, tolerance):
    session, expected = open_session(model.download(), min_engine_nodes=None), unoptimized(model.download())

    def work(thread):
        for length in (3 + thread, 20 + 3 * thread, 9):
            assert_close(session, expected, model.make_feed(length, batch=1 + thread % 3), tolerance)

    in_threads(8, work)
    assert (len(engines(session)), session.explain().node_share) == (1, 1)
    assert_no_stand_ins(session)


@pytest.mark.parametrize(("form", "tolerance"), [("4bit", 1e-4), ("dynamic", 1e-4), ("qdq", 1e-4), ("qoperator", 3e-2)])
def test_minilm_from_each_quantizer_is_one_engine(form, tolerance):
    feed = MINILM.make_feed(16, batch=2)
    feed["attention_mask"][0, 9:] = 0
    assert_one_engine(exported(f"minilm-{form}"), feed, tolerance=tolerance)


def test_minilm_in_fp16_with_a_padded_batch(open_session, tmp_path):
    feed, sizes, results = MINILM.make_feed(24, batch=3), {}, {}
    feed["attention_mask"][0, 5:] = feed["attention_mask"][1, 17:] = 0
    for precision in ("fp32", "fp16"):
        with open_session(MINILM.download(), precision=precision, cache_dir=tmp_path / precision) as session:
            (results[precision],) = session.run(None, feed)
            assert session.explain().node_share == 1
        (engine,) = (tmp_path / precision).rglob("*.engine")
        sizes[precision] = engine.stat().st_size
    assert 0.45 < sizes["fp16"] / sizes["fp32"] < 0.55
    assert 0 < np.abs(results["fp16"] - results["fp32"]).max() < 1e-2


def test_piper(open_session):
    session, expected = open_session(PIPER.download(), min_engine_nodes=None), reference(PIPER.download())
    for length in (16, 5, 40, 90):
        assert_close(session, expected, PIPER.make_feed(length), 1e-3)
        assert len(engines(session)) <= 8
        assert session.explain().node_share >= 0.95
    assert_no_stand_ins(session)


def test_kokoro(open_session):
    """With a made-up voice ONNX Runtime differs from itself by tens of percent, so values are not compared."""
    session, expected = open_session(KOKORO.download(), min_engine_nodes=None), reference(KOKORO.download())
    for length in (8, 5, 20):
        (audio,) = session.run(None, KOKORO.make_feed(length))
        assert audio.shape == expected.run(None, KOKORO.make_feed(length))[0].shape
        assert np.isfinite(audio).all()
        assert len(engines(session)) <= 5
        assert session.explain().node_share >= 0.95
    assert_no_stand_ins(session)


@pytest.mark.parametrize(
    ("model", "profile", "tolerance"),
    [(MINILM, "batch_size=1:4:8,sequence_length=1:32:128", 1e-4), (PIPER, "batch_size=1,phonemes=1:32:64", 1e-3)],
    ids=["MiniLM", "Piper"],
)
def test_built_exported_and_imported_they_run_with_build_off(open_session, tmp_path, model, profile, tolerance):
    def command(*words):
        subprocess.run([sys.executable, "-m", "trt_ep", *words], cwd=tmp_path, check=True)

    samples = model.make_feed(32) if model is PIPER else {}
    for name, value in samples.items():
        np.save(tmp_path / name, value)
    inputs = [f"--input={name}={name}.npy" for name in samples]
    command("build", model.download(), "--profile", profile, *inputs, "--cache-dir", "ci")
    command("cache", "export", "bundle.zip", "--cache-dir", "ci")
    command("cache", "import", "bundle.zip")
    session, expected = open_session(model.download(), build=False, min_engine_nodes=None), reference(model.download())
    for length in (32, 7, 60):
        assert_close(session, expected, model.make_feed(length), tolerance)
    assert (session.stats().engine_builds, session.stats().cache_hits) == (0, len(engines(session)))
    assert_no_stand_ins(session)
