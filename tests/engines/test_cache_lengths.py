"""Which lengths of a key-value cache get engines of their own, in sessions and in compiled files."""

import numpy as np
import pytest
from click.testing import CliRunner
from decoders import ATTENTION, HEAD, Decoding, decoder
from internals import machine_of
from support import assert_same, floats, reference

import trt_ep
from trt_ep.cli import main
from trt_ep.emulator import Emulator
from trt_ep.engines import cache_lengths
from trt_ep.engines.verification import Verification
from trt_ep.store.compiled import writer

MODEL = decoder(ATTENTION, 1)


def profile(length):
    return {"batch": (1, 1, 1), "new": (1, 1, 8), "total_length": (1, 8, length), "past_length": (length,) * 3}


def copies_cache(decoding, device):
    """Whether a token, after a prompt, copies more than its inputs up and its logits down."""
    decoding.step(3)
    device.calls.clear()
    decoding.step()
    copies = device.calls["cudaMemcpyAsync"]
    decoding.assert_caches_are_right()
    return copies > 2


def warnings_of_copying(caplog):
    return [message for message in caplog.messages if "cache is copied" in message]


def test_further_lengths_share_one_engine_unless_a_profile_fixes_them(open_emulated, emulator, monkeypatch, caplog):
    monkeypatch.setattr(cache_lengths, "MAX_LENGTHS", 1)
    session = open_emulated(MODEL, profiles=[profile(40), profile(32) | {"past_length": (0, 8, 32)}])
    lengths = (8, 9, 10, 11, 40, 8)
    copied = [copies_cache(Decoding(session, MODEL, emulator, length=length), emulator) for length in lengths]
    assert copied == [False, True, True, True, False, False]
    assert (session.stats().engine_builds, session.stats().fallback_runs) == (3, 0)
    assert len(warnings_of_copying(caplog)) == 1


@pytest.mark.parametrize("runs_worth_a_load", [1000, 1])
def test_lengths_that_keep_pushing_each_other_off_the_gpu_share_one_engine(
    open_emulated, emulator, monkeypatch, caplog, runs_worth_a_load
):
    monkeypatch.setattr(cache_lengths, "_RUNS_WORTH_A_LOAD", runs_worth_a_load)
    model = decoder(ATTENTION, 1, vocabulary=4096)
    session = open_emulated(model)
    decodings = [Decoding(session, model, emulator, length=length) for length in (24, 32)]
    decodings[0].step()
    memory = machine_of(emulator).memory
    memory.limit = int(1.5 * max(size for _, size in memory.held.values())) + 40_000
    loads = []
    for _ in range(6):
        for decoding in reversed(decodings):
            decoding.step()
            decoding.assert_caches_are_right()
        loads.append(session.stats().cache_hits)
    is_thrashing = runs_worth_a_load > 1
    assert (loads[-1] - loads[-2], len(warnings_of_copying(caplog))) == ((0, 1) if is_thrashing else (2, 0))
    assert session.stats().fallback_runs == 0


def test_with_no_room_to_copy_the_caches_the_lengths_go_on_taking_turns(open_emulated, emulator, caplog):
    model = decoder(ATTENTION, 1, vocabulary=4096)
    session = open_emulated(model)
    decodings = [Decoding(session, model, emulator, length=length) for length in (4000, 4001)]
    decodings[0].step()
    memory = machine_of(emulator).memory
    memory.limit = emulator.allocated_bytes + 100_000
    for decoding in decodings * 4:
        decoding.step()
    assert [copies_cache(decoding, emulator) for decoding in decodings] == [False, False]
    assert len(warnings_of_copying(caplog)) == 1  # Copying has been tried.


def test_a_compiled_cache_of_fixed_length_can_still_grow(open_emulated):
    growing = profile(7) | {"total_length": (8, 8, 8)}
    compiled = trt_ep.ModelCompiler(None, MODEL, device="emulator", profiles=[growing]).compile_to_bytes()
    feed = {"input_ids": np.ones((1, 1), np.int64), "attention_mask": np.ones((1, 8), np.int64)}
    feed |= {"past_k0": floats(1, 1, 7, HEAD), "past_v0": floats(1, 1, 7, HEAD)}
    session = open_emulated(compiled, device=Emulator(source=MODEL))
    assert_same(session.run(None, feed), reference(MODEL).run(None, feed), 1e-3)


@pytest.mark.parametrize("limit", [writer.PROTOBUF_LIMIT, 5000], ids=["embedded", "beside"])
def test_a_compiled_file_keeps_in_place_the_lengths_that_its_profiles_fix(
    open_emulated, tmp_path, monkeypatch, caplog, limit
):
    monkeypatch.setattr(writer, "PROTOBUF_LIMIT", limit)
    path = tmp_path / "compiled" / "out.onnx"
    profiles = [profile(16), profile(32), profile(24) | {"past_length": (0, 8, 24)}]
    trt_ep.ModelCompiler(None, MODEL, device="emulator", profiles=profiles).compile_to_file(path)
    assert len(list(path.parent.iterdir())) == (4 if limit == 5000 else 1)

    device = Emulator(source=MODEL)
    session = open_emulated(path, device=device, cache=False)
    one_engine = device.allocated_bytes
    assert not copies_cache(Decoding(session, MODEL, device, length=16), device)
    assert device.allocated_bytes < 2 * one_engine
    assert not copies_cache(Decoding(session, MODEL, device, length=32), device)
    assert warnings_of_copying(caplog) == []
    assert copies_cache(Decoding(session, MODEL, device, length=20), device)
    assert "--profile" in warnings_of_copying(caplog)[0]
    assert (session.stats().engine_builds, device.violations) == (0, [])


@pytest.mark.parametrize("output", [True, False], ids=["file", "cache"])
@pytest.mark.small_engines
def test_the_command_builds_and_verifies_a_fixed_length_ahead(open_emulated, tmp_path, monkeypatch, output):
    checked, check = [], Verification.check
    monkeypatch.setattr(
        Verification, "check", lambda self, engine, *rest: checked.append(engine) or check(self, engine, *rest)
    )
    source, compiled = tmp_path / "model.onnx", tmp_path / "out.onnx"
    source.write_bytes(MODEL.SerializeToString())
    past = np.zeros((1, 1, 16, HEAD), np.float32)
    ids = np.ones((1, 2), np.int64)
    np.savez(tmp_path / "feed.npz", input_ids=ids, attention_mask=ids, past_k0=past, past_v0=past)
    ranges = "batch=1,new=1:1:8,total_length=1:8:16,past_length=16"
    arguments = [
        source,
        tmp_path / "feed.npz",
        "--verify",
        "--profile",
        ranges,
        "--device",
        "emulator",
        "--min-engine-nodes",
        1,
    ]
    arguments += ["--output", compiled] if output else []
    assert CliRunner().invoke(main, ["build", *map(str, arguments)], catch_exceptions=False).exit_code == 0
    assert [engine.inputs[-1].alias is not None for engine in dict.fromkeys(checked)] == [False, True]

    device = Emulator(source=MODEL)
    options = {} if output else {"build": False, "profiles": [profile(16)]}
    session = open_emulated(compiled if output else source, device=device, **options)
    assert not copies_cache(Decoding(session, MODEL, device, length=16), device)
