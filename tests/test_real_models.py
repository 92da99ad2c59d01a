"""Models that people use, downloaded from Hugging Face and put through ONNX Runtime's own tools."""

import json
import shutil
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import pytest
from lowering_checks import assert_near, unoptimized
from support import ROOT, engines, in_threads
from tampering import like_a_gpu, tampered

from trt_ep.emulator import Emulator
from trt_ep.spec.wording import NOT_FUSED

pytest.importorskip("huggingface_hub")
from exports import exported
from huggingface_hub import hf_hub_download
from real_models import ARCHITECTURE_FEEDS, KOKORO, MINILM, MINILM_KINDS, PIPER, QUANTIZED_MINILM, decoder_feed

pytestmark = [pytest.mark.models, pytest.mark.timeout(1800)]


@pytest.fixture
def open_plain(open_session):
    """With no options but the device."""
    return lambda *arguments, **keywords: open_session(*arguments, min_engine_nodes=None, **keywords)


def assert_close(session, expected, feed, tolerance):
    assert_near(session.run(None, feed), expected.run(None, feed), tolerance)


def builds(session):
    return session.stats().engine_builds + session.stats().failed_builds


def assert_no_stand_ins(session):
    assert not any("fallback has answered" in note for part in engines(session) for note in part.notes)


def python(*words, folder=None):
    return subprocess.run([sys.executable, *words], cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.parametrize("kind", ["float", "published int8", *MINILM_KINDS])
def test_every_minilm_is_one_engine_that_builds_once_for_8_threads(open_plain, kind):
    published = {"float": MINILM, "published int8": QUANTIZED_MINILM}
    path = published[kind].download() if kind in published else exported(f"minilm-{kind}")
    session, expected = open_plain(path), unoptimized(path)

    def work(thread):
        for length in (3 + thread, 20 + 9 * thread):
            tolerance = 1e-4 if kind in ("float", "optimized", "4bit") else 3e-2
            assert_close(session, expected, MINILM.make_feed(length, batch=1 + thread % 3), tolerance)

    in_threads(8, work)
    assert (len(session.explain().partitions), builds(session), session.stats().engine_runs) == (1, 1, 16)


@pytest.mark.parametrize("kind", ["qdq", "qoperator"])
def test_tensorrt_fuses_minilms_quantized_attention_in_fp16(open_session, kind):
    """trt_ep leaves this attention as it is written, so only the scratch memory can tell."""
    batch, heads, length = 16, 12, 512
    profile = dict.fromkeys(MINILM.make_feed(1), ((1, 1), (1, 8), (batch, length)))
    (engine,) = open_session(exported(f"minilm-{kind}"), precision="fp16", profiles=[profile]).explain().partitions
    scores_in_fp32 = batch * heads * length**2 * 4
    assert engine.scratch_bytes[0] < scores_in_fp32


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
    assert 0 < np.abs(results["fp16"] - results["fp32"]).max() < 2e-2


def test_piper_builds_only_at_its_first_sentence(open_plain):
    session, expected, counts = open_plain(PIPER.download()), unoptimized(PIPER.download()), set()
    for length in (16, 3, 40, 200):
        assert_close(session, expected, PIPER.make_feed(length), 1e-3)
        counts.add(builds(session))
    assert len(counts) == 1
    assert len(engines(session)) <= 5
    assert session.explain().node_share >= 0.95
    assert_no_stand_ins(session)


@pytest.mark.parametrize(
    ("model", "keywords", "is_verified"),
    [
        (MINILM, {}, True),
        (MINILM, {"precision": "fp16"}, True),
        (QUANTIZED_MINILM, {}, False),
        (PIPER, {}, False),
        (KOKORO, {}, False),
    ],
    ids=["MiniLM", "MiniLM in fp16", "MiniLM in int8", "Piper", "Kokoro"],
)
def test_verify_raises_no_false_alarm_under_tf32(open_plain, model, keywords, is_verified, monkeypatch, caplog):
    """With a sample voice Kokoro differs from itself by tens of percent, so values are left to `verify`."""
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    session = open_plain(model.download(), device=tampered(like_a_gpu), verify=True, **keywords)
    (result,) = session.run(None, model.make_feed(12))
    assert np.isfinite(result).all()
    assert [message for message in caplog.messages if "disagrees" in message] == []
    assert (len(engines(session)) <= 5, session.explain().node_share >= 0.95) == (True, True)
    findings = [part.verification for part in engines(session)]
    assert all(finding.startswith(("verified", "not verified")[: 2 - is_verified]) for finding in findings), findings
    assert_no_stand_ins(session)


@pytest.mark.mismatch
def test_verify_repairs_flan_t5_in_fp16(open_plain):
    ids = np.array([[13959, 1566, 12, 2968, 10, 37, 629, 19, 1627, 5, 1]])  # A sentence: random tokens do not overflow.
    path, feed = exported("t5-small-encoder"), {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    for expected_builds in (2, 0):
        with open_plain(path, precision="fp16", verify=True) as session:
            assert_close(session, unoptimized(path), feed, 3e-2)
            (engine,) = session.explain().partitions
            assert builds(session) == expected_builds
        assert (engine.verification[:8], engine.notes[-1]) == ("verified", "in fp16")


@pytest.mark.parametrize(
    ("locate", "make_feed", "profile", "tolerance", "most_size"),
    [
        (MINILM.download, MINILM.make_feed, "batch_size=1:4:8,sequence_length=1:32:128", 1e-4, 1.3),
        # Four of Piper's engines have a second profile, whose kernels take 5 MB or more. The weights are 63 MB.
        (PIPER.download, PIPER.make_feed, "batch_size=1,phonemes=1:32:64", 1e-3, 2.0),
        (lambda: exported("smollm2-int4"), decoder_feed, None, 2e-2, 1.6),
    ],
    ids=["MiniLM", "Piper", "SmolLM2 in int4"],
)
def test_built_ahead_they_run_from_a_bundle_and_from_one_file(
    open_plain, on_gpu, tmp_path, locate, make_feed, profile, tolerance, most_size
):
    original, folder = Path(locate()), tmp_path / "source"
    folder.mkdir()
    source, *_ = (shutil.copy(path, folder) for path in (original, *original.parent.glob(f"{original.name}.data")))
    size, profiles = sum(path.stat().st_size for path in folder.iterdir()), ["--profile", profile] * bool(profile)
    for words in (
        ("build", source, *profiles, "--cache-dir", "ci", "--output", "compiled.onnx"),
        ("cache", "export", "bundle.zip", "--cache-dir", "ci"),
        ("cache", "import", "bundle.zip"),
    ):
        python("-m", "trt_ep", *words, folder=tmp_path)
    assert (tmp_path / "compiled.onnx").stat().st_size < most_size * size
    shutil.rmtree(folder)
    device = {} if on_gpu else {"device": Emulator(source=original)}
    for model, keywords in ((original, {"build": False}), (tmp_path / "compiled.onnx", {"cache": False, **device})):
        with open_plain(model, **keywords) as session:
            for length in (7, 60):
                assert_close(session, unoptimized(original), make_feed(length), tolerance)
            assert (builds(session), session.stats().cache_hits) == (0, len(engines(session)))
            assert_no_stand_ins(session)


def test_the_chat_example_answers_with_its_cache_in_place(monkeypatch, on_gpu):
    monkeypatch.setenv("TRT_EP_DEVICE", "cuda:0" if on_gpu else "emulator")
    folder = exported("smollm2-fp16").parent
    assert "Paris" in python(ROOT / "examples/chat.py", folder, "What is the capital of France?", "--tokens", "8")


def test_whisper_hears_what_piper_says_and_builds_each_branch_once(tmp_path):
    voice = json.loads(Path(hf_hub_download(PIPER.repository, f"{PIPER.file}.json")).read_text())
    phonemes = "^ðə wˈɛðɚ ɪz nˈaɪs tədˈeɪ.$"  # noqa: RUF001
    ids = np.array([[number for each in phonemes for number in (*voice["phoneme_id_map"][each], 0)][:-1]])
    (audio,) = unoptimized(PIPER.download()).run(None, PIPER.make_feed(ids.size) | {"input": ids})
    with wave.open(str(tmp_path / "speech.wav"), "wb") as file:
        file.setparams((1, 2, voice["audio"]["sample_rate"], 0, "NONE", ""))
        file.writeframes((audio * 30_000).astype("<i2").tobytes())
    for count in (3, 0):  # The encoder, and the decoder's two branches.
        printed = python(ROOT / "examples/transcribe.py", exported("whisper-tiny"), tmp_path / "speech.wav")
        assert printed.lower().splitlines()[-2:] == ["the weather is nice today.", f"engines built: {count}."]


@pytest.mark.parametrize("name", ARCHITECTURE_FEEDS)
def test_the_command_runs_each_architecture_in_fp16_on_a_fused_and_static_plan(name, tmp_path, on_gpu):
    words = ["run", exported(name), "--fp16", "--check", "--json", "--device", "cuda:0" if on_gpu else "emulator"]
    for input_name, array in ARCHITECTURE_FEEDS[name]().items():
        np.save(tmp_path / f"{input_name}.npy", array)
        words += ["--input", f"{input_name}={tmp_path / input_name}.npy"]
    report = json.loads(python("-m", "trt_ep", *words))
    (engine,) = report["partitions"]
    assert (engine["allocates_at_run_time"], report["stats"]["failed_builds"]) == ([False], 0)
    assert not any(NOT_FUSED in note for note in engine["notes"])
    assert (report["stats"]["engine_runs"] > 0, report["stats"]["fallback_runs"]) == (True, 0)
