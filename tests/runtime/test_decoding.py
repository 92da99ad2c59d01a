"""A key-value cache that stays where it is."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from click.testing import CliRunner
from decoders import ATTENTION, LENGTH, SCATTER, Decoding, decoder
from internals import state_of
from lowering_checks import is_older
from support import assert_same, floats, make_model, reference

import trt_ep
from trt_ep.cli import main
from trt_ep.gpu.edition import Edition
from trt_ep.runtime.staging import StagingPlan


@pytest.fixture(params=["GroupQueryAttention", "TensorScatter"])
def layer(request):
    if request.param == "TensorScatter" and is_older(onnxruntime, 1, 25):
        pytest.skip("this ONNX Runtime has no TensorScatter to compare with")
    return SCATTER if request.param == "TensorScatter" else ATTENTION


@pytest.fixture
def copied(emulator, monkeypatch):
    """The size of each copy."""
    sizes, copy = [], emulator.cudart.cudaMemcpyAsync
    monkeypatch.setattr(emulator.cudart, "cudaMemcpyAsync", lambda *call: sizes.append(call[2]) or copy(*call))
    return sizes


def test_two_prompts_and_their_tokens_match_with_one_build(open_session, device, layer):
    model = decoder(layer, 2)
    decoding = Decoding(open_session(model, strict=True), model, device)
    for count in (5, 1, 1, 4, 1):
        decoding.step(count)
    decoding.assert_caches_are_right()
    assert (decoding.session.stats().engine_builds, decoding.session.stats().failed_builds) == (1, 0)


def test_a_token_makes_the_same_few_calls_at_any_depth(copied, open_emulated, emulator, layer):
    counts = []
    for layers in (1, 6):
        model = decoder(layer, layers)
        decoding = Decoding(open_emulated(model), model, emulator)
        for count in (5, 1, 1):
            decoding.step(count)
        emulator.calls.clear()
        copied.clear()
        decoding.step()
        counts.append(dict(emulator.calls))
        assert copied == [2 * 256, 256]  # The ids and the mask, and then the logits, each rounded up to 256 bytes.
    assert counts[0] == counts[1]
    assert sum(counts[0].values()) <= 20
    assert not {"cudaMalloc", "cudaHostAlloc", "cudaFree"} & counts[0].keys()


def fused_layer(heads, kind="float16"):
    graph = f"""({kind}[B,S,{heads * 64}] q, {kind}[B,S,128] k, {kind}[B,S,128] v, {kind}[B,2,P,64] past_k,
        {kind}[B,2,P,64] past_v, int32[B] last, int64[B,T] mask)
        => ({kind}[B,S,{heads * 64}] y, {kind}[B,2,?,64] present_k, {kind}[B,2,?,64] present_v) {{
        width = Shape<start=1>(mask)  total = Cast<to=6>(width)
        y, present_k, present_v = com.microsoft.GroupQueryAttention<num_heads={heads}, kv_num_heads=2>
            (q, k, v, past_k, past_v, last, total) }}"""
    return make_model(graph, 21, ', "com.microsoft": 1')


def test_fused_attention_ignores_what_lies_beyond_each_rows_length(open_emulated, emulator):
    feed = {"q": floats(2, 1, 256), "k": floats(2, 1, 128, seed=1), "v": floats(2, 1, 128, seed=2)}
    feed |= {"past_k": floats(2, 2, 16, 64, seed=3), "past_v": floats(2, 2, 16, 64, seed=4)}
    lengths = {"last": np.array([5, 2], np.int32), "mask": np.ones((2, 6), np.int64)}
    (expected,) = reference(fused_layer(4, "float")).run(["y"], feed | lengths)

    session = open_emulated(fused_layer(4), strict=True)
    binding = session.io_binding()
    binding.bind_output("y")
    for name, array in (lengths | {name: array.astype(np.float16) for name, array in feed.items()}).items():
        if name.startswith("past"):
            array[0, :, 5:] = array[1, :, 2:] = np.nan
            array = trt_ep.OrtValue.ortvalue_from_numpy(array, emulator)
            binding.bind_ortvalue_output(name.replace("past", "present"), array)
        binding.bind_ortvalue_input(name, array)
    session.run_with_iobinding(binding)
    assert_same(binding.get_outputs()[0].numpy().astype(np.float32), expected, 1e-2)
    assert session.stats().fallback_runs == 0


@pytest.mark.parametrize("heads", [2, 8])
def test_fused_attention_copies_no_more_of_a_cache_than_the_mask_is_long(open_emulated, heads):
    """The scratch memory that TensorRT's builder asks for shows what its plan copies."""
    capacity = 1 << 16
    profiles = [{"B": (1, 1, 1), "S": (1, 1, 4), "T": (1, 8, 256), "P": (capacity,) * 3}]
    state = state_of(open_emulated(fused_layer(heads), profiles=profiles))
    (manager,) = state.open_program(*state.fixed_cache_lengths()).managers
    assert len(manager.partition.network.aliases) == 2
    assert manager.engine.memory[0].scratch_bytes < 2 * capacity * 64 * 2 / 10


def test_a_mask_that_grows_is_laid_out_anew_only_when_it_outgrows_its_room(open_emulated, emulator, monkeypatch):
    plans, attach = [], StagingPlan.attach
    monkeypatch.setattr(StagingPlan, "attach", lambda plan, *rest: plans.append(plan) or attach(plan, *rest))
    model = decoder(ATTENTION, 1)
    decoding = Decoding(open_emulated(model), model, emulator, length=48)
    for start in (0, 30):  # The second conversation goes back to the first room.
        decoding.seen = start
        while decoding.seen < 40:
            decoding.step()
    assert [plan.upload_size for plan in plans] == [512, 768]


@pytest.mark.parametrize("wrong", [np.ones((1, 2), np.int32), np.ones(2, np.int64), np.ones((2, 2), np.int64)])
def test_an_array_that_replaces_another_is_checked(open_emulated, wrong):
    session = open_emulated(make_model("(int64[1,T] mask) => (int64[1,T] y) { y = Neg(mask) }"))
    binding = session.io_binding()
    binding.bind_output("y")
    binding.bind_cpu_input("mask", np.ones((1, 1), np.int64))
    session.run_with_iobinding(binding)
    with pytest.raises(trt_ep.InvalidArgument, match="'mask' must"):
        binding.bind_cpu_input("mask", wrong)


def test_an_input_that_is_not_bound_as_an_output_never_changes(open_session, device, layer):
    model = decoder(layer, 1)
    decoding = Decoding(open_session(model), model, device)
    decoding.step(3)
    before = decoding.buffers["past_v0"].numpy().copy()
    decoding.binding.bind_output("present_v0", "cuda")
    decoding.step()
    assert_same(decoding.buffers["past_v0"].numpy(), before, 0)
    assert_same(decoding.buffers["past_k0"].numpy()[:, :, :4], decoding.pasts["past_k0"][:, :, :4], 1e-3)
    assert_same(decoding.binding.get_outputs()[2].numpy()[:, :, :4], decoding.pasts["past_v0"][:, :, :4], 1e-3)


def test_a_step_whose_shapes_repeat_is_replayed(open_session, device, emulator, on_gpu, layer, monkeypatch):
    monkeypatch.setattr(Edition, "use_own_cuda_graphs", lambda *arguments: False)
    model = decoder(layer, 2)
    decoding = Decoding(open_session(model, cuda_graph=True), model, device, fixed_mask=True)
    for count in (5, 1, 1, 1):
        decoding.step(count)
    emulator.calls.clear()
    for _ in range(5):
        decoding.step()
    decoding.assert_caches_are_right()
    assert on_gpu or (emulator.calls["cudaGraphLaunch"], emulator.calls["execute_async_v3"]) == (5, 0)


@pytest.mark.small_engines
def test_where_its_engine_may_not_be_built_the_cache_is_copied(open_emulated, emulator, caplog, tmp_path):
    model = decoder(ATTENTION, 1)
    trt_ep.ModelCompiler(None, model, device=emulator, min_engine_nodes=1).compile_to_file(tmp_path / "out.onnx")
    compiled = trt_ep.emulator.Emulator(source=model)
    for device, opened in ((emulator, model), (compiled, tmp_path / "out.onnx")):
        caplog.clear()
        decoding = Decoding(open_emulated(opened, device=device, build=False), model, device)
        for count in (5, 1, 1):
            decoding.step(count)
        decoding.assert_caches_are_right()
        assert ["cache is copied" in message for message in caplog.messages] == [True]


def test_verify_checks_a_cache_in_place_without_updating_it_twice(open_session, device, layer):
    model = decoder(layer, 1)
    decoding = Decoding(open_session(model, verify=True), model, device)
    for count in (5, 1, 1):
        decoding.step(count)
    decoding.assert_caches_are_right()
    assert decoding.session.explain().partitions[0].verification.startswith("verified")


def test_a_token_that_the_cache_has_no_room_for_is_an_error_and_writes_nothing(open_session, device):
    model = decoder(ATTENTION, 1)
    decoding = Decoding(open_session(model), model, device)
    for count in (LENGTH - 2, 1):
        decoding.step(count)
    with pytest.raises(trt_ep.InvalidArgument, match=r"needs room in its cache"):
        decoding.step(2)
    decoding.step()
    with pytest.raises(trt_ep.InvalidArgument, match=r"'attention_mask' has shape \[1, 25\].* needs room"):
        decoding.step()
    decoding.assert_caches_are_right()


@pytest.mark.parametrize("layer", ["TensorScatter"], indirect=True)
def test_warmup_writes_no_sample_past_a_caches_end(open_emulated, emulator, layer):
    graph = """(float[1,1,4,16] past, float[1,1,4,16] new, int64[1] start) => (float[1,1,4,16] present) {
        present = TensorScatter<axis=2>(past, new, start) }"""
    session = open_emulated(make_model(graph, 24))
    session.warmup()
    assert (session.stats().contexts, emulator.calls["execute_async_v3"]) == (1, 0)


def test_a_cache_that_is_bound_anew_twice_between_runs_is_the_one_that_is_read(open_session, device):
    model = decoder(ATTENTION, 1)
    decoding = Decoding(open_session(model), model, device)
    decoding.step(3)
    decoding.pasts["past_k0"] = floats(1, 1, LENGTH, 16)
    for _ in range(2):
        decoding.binding.bind_cpu_input("past_k0", decoding.pasts["past_k0"].copy())
    decoding.step()
    decoding.assert_caches_are_right()


def test_bench_times_decoding(tmp_path):
    onnx.save(decoder(ATTENTION, 1), path := tmp_path / "decoder.onnx")
    arguments = ["bench", str(path), "--decode", "3", "--shape", "new=4", "--device", "emulator", "--json"]
    rows = json.loads(CliRunner().invoke(main, arguments, catch_exceptions=False).stdout)
    assert [(row["runner"], row["on"]) for row in (*rows[:2], rows[-1])] == [
        ("trt_ep, cache in place", "emulator, not a GPU"),
        ("trt_ep, cache growing", "emulator, not a GPU"),
        ("onnxruntime CPU, cache growing", "CPU, beside the emulator"),
    ]
    assert all(row["tokens_per_second"] > 0 for row in rows)
