"""A key-value cache that stays where it is."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from click.testing import CliRunner
from lowering_checks import is_older
from support import assert_same, floats, make_model, reference

import trt_ep
from trt_ep.cli import main
from trt_ep.gpu.edition import Edition

LENGTH, HEAD, VOCABULARY = 24, 16, 50
CACHE = (1, 1, LENGTH, HEAD)
ATTENTION = """q{n} = MatMul(x{n}, w{n}) a{n}, present_k{n}, present_v{n} = com.microsoft.GroupQueryAttention
    <num_heads=2, kv_num_heads=1, do_rotary=1>(q{n}, , , past_k{n}, past_v{n}, last, total, cos, sin)
    x{next} = Add(x{n}, a{n})"""
SCATTER = """q{n} = MatMul(x{n}, w{n}) k{n}, v{n}, r{n}, s{n} = Split<axis=2, num_outputs=4>(q{n})
    kk{n} = Unsqueeze(k{n}, one) present_k{n} = TensorScatter<axis=2>(past_k{n}, kk{n}, start)
    vv{n} = Unsqueeze(v{n}, one) present_v{n} = TensorScatter<axis=2>(past_v{n}, vv{n}, start)
    both{n} = Concat<axis=3>(present_k{n}, present_v{n}) a{n} = ReduceMean<keepdims=0>(both{n}, two)
    x{next} = Add(x{n}, a{n})"""


def decoder(layer, layers):
    names = [f"{kind}{n}" for n in range(layers) for kind in "kv"]
    pasts = "".join(f", float[batch,1,past_length,{HEAD}] past_{name}" for name in names)
    presents = "".join(f", float[batch,1,total_length,{HEAD}] present_{name}" for name in names)
    angles = np.arange(LENGTH * 4, dtype=np.float32)[:, None] / np.arange(1, 9, dtype=np.float32)
    return make_model(
        f"""(int64[batch,new] input_ids, int64[batch,total_length] attention_mask{pasts})
        => (float[batch,new,{VOCABULARY}] logits{presents}) {{
            seen = ReduceSum<keepdims=0>(attention_mask, one)  index = Sub(seen, one)  last = Cast<to=6>(index)
            width = Shape<start=1>(attention_mask)  total = Cast<to=6>(width)
            count = Shape<start=1>(input_ids)  start = Sub(seen, count)  x0 = Gather(table, input_ids)
            {" ".join(layer.format(n=n, next=n + 1) for n in range(layers))}  logits = MatMul(x{layers}, head) }}""",
        24 if layer is SCATTER else 21,
        ', "com.microsoft": 1',
        table=floats(VOCABULARY, 2 * HEAD),
        head=floats(2 * HEAD, VOCABULARY),
        one=[1],
        two=[2],
        cos=np.cos(angles),
        sin=np.sin(angles),
        **{f"w{n}": floats(2 * HEAD, 4 * HEAD, seed=n) / 6 for n in range(layers)},
    )


class Decoding:
    """Feeds a session and ONNX Runtime the same tokens. The mask grows, or has the cache's length."""

    def __init__(self, session, model, device, fixed_mask=False):
        self.session, self.binding, self.seen, self.fixed_mask = session, session.io_binding(), 0, fixed_mask
        self.expected = reference(model)
        self.pasts = {arg.name: np.zeros(CACHE, np.float32) for arg in session.get_inputs()[2:]}
        place = "cuda" if isinstance(device, str) else device
        self.buffers = {
            name: trt_ep.OrtValue.ortvalue_from_shape_and_type(CACHE, np.float32, place) for name in self.pasts
        }
        self.binding.bind_output("logits")
        for name, buffer in self.buffers.items():
            self.binding.bind_ortvalue_input(name, buffer)
            self.binding.bind_ortvalue_output(name.replace("past", "present"), buffer)

    def step(self, count=1):
        self.seen += count
        ids = np.random.default_rng(self.seen).integers(0, VOCABULARY, (1, count))
        mask = (np.arange(LENGTH if self.fixed_mask else self.seen) < self.seen).astype(np.int64)[None]
        self.binding.bind_cpu_input("input_ids", ids)
        self.binding.bind_cpu_input("attention_mask", mask)
        self.session.run_with_iobinding(self.binding)
        feed = {"input_ids": ids, "attention_mask": mask[:, : self.seen]}
        logits, *presents = self.expected.run(None, feed | self.pasts)
        self.pasts = dict(zip(self.pasts, presents, strict=True))
        assert_same(self.binding.get_outputs()[0].numpy(), logits, 1e-3)

    def assert_caches_are_right(self):
        for name, buffer in self.buffers.items():
            assert_same(buffer.numpy()[:, :, : self.seen], self.pasts[name][:, :, : self.seen], 1e-3)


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
