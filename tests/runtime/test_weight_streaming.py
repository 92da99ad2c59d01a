"""Weights that are larger than the GPU."""

import pytest
from internals import engine_of, machine_of
from support import HEAVY, WEIGHT_BYTES, assert_runs_right, engines, floats, with_budget

import trt_ep
from trt_ep.emulator import Emulator
from trt_ep.emulator.engine import CudaEngine
from trt_ep.errors import OptionError, OutOfMemory
from trt_ep.spec.budget import Budget, parse_budget

FEED = {"x": floats(2, 512)}


@pytest.fixture
def small():
    device = Emulator(memory_bytes=WEIGHT_BYTES // 2, source=HEAVY)
    yield device
    assert (device.violations, device.allocated_bytes) == ([], 0)


@pytest.mark.parametrize(
    ("text", "budget"),
    [
        ("0", None),
        (-1, Budget("automatic")),
        ("1", Budget("bytes", 0)),
        ("0B", Budget("bytes", 0)),
        ("1B", Budget("bytes", 1)),
        (4096, Budget("bytes", 4096)),
        ("1.5k", Budget("bytes", 1536)),
        ("2G", Budget("bytes", 2 << 30)),
        ("0%", Budget("percent", 0)),
        ("12.5%", Budget("percent", 12.5)),
    ],
)
def test_the_units_are_nvidias(text, budget):
    assert parse_budget(text) == budget


@pytest.mark.parametrize("text", ["-2", "101%", "1KB", "nan", "M"])
def test_other_units_are_refused(open_session, text):
    with pytest.raises(OptionError, match="nv_weight_streaming_budget must be -1"):
        open_session(HEAVY, None, with_budget(text))


def test_a_model_twice_the_gpus_size_runs_within_each_budget(small, open_session):
    used, builds = {}, 0
    for budget in ("1", "512K", "25%", "-1"):
        with open_session(HEAVY, None, with_budget(budget), device=small, cuda_graph=True) as session:
            assert_runs_right(session, HEAVY, FEED, FEED, FEED)
            assert "no CUDA graph: its weights are streamed" in engines(session)[0].notes
            used[budget], builds = small.allocated_bytes, builds + session.stats().engine_builds
    assert builds == 1
    assert used["1"] < used["512K"] < used["25%"] < WEIGHT_BYTES // 2
    assert used["25%"] - used["512K"] == pytest.approx(512 << 10, rel=0.1)


@pytest.mark.parametrize(("budget", "advice"), [("0", "stream them with"), ("75%", "A lower"), ("1G", "A lower")])
def test_a_model_that_does_not_fit_is_told_of_the_option(small, open_session, budget, advice):
    with pytest.raises(OutOfMemory, match=f"{advice} .*nv_weight_streaming_budget"):
        open_session(HEAVY, None, with_budget(budget), device=small).run(None, FEED)


def test_a_compiled_file_takes_its_budget_when_it_is_opened(small, open_session, tmp_path):
    providers, path = with_budget("-1"), tmp_path / "out.onnx"
    trt_ep.ModelCompiler(None, HEAVY, providers=providers, device="emulator").compile_to_file(path)
    with open_session(path, None, with_budget("10%"), device=small) as session:
        assert_runs_right(session, HEAVY, FEED)
    with open_session(path, device=small) as session, pytest.raises(OutOfMemory, match="nv_weight_streaming_budget"):
        session.run(None, FEED)


def test_on_the_device_a_streamed_engine_gives_the_same_answers(open_session):
    assert_runs_right(open_session(HEAVY, None, with_budget("50%"), contexts=2), HEAVY, FEED, FEED)


def test_an_automatic_budget_does_not_shrink_for_the_engine_that_is_being_replaced(open_emulated, emulator):
    machine_of(emulator).memory.limit = int(2.5 * WEIGHT_BYTES)
    session = open_emulated(HEAVY, None, with_budget("-1"), profiles=[{"N": (1, 2, 2)}], cuda_graph=True)
    assert_runs_right(session, HEAVY, FEED, {"x": floats(3, 512)})
    assert (session.stats().engine_builds, engines(session)[0].notes) == (2, ["CUDA graphs are on"])


def test_an_automatic_budget_holds_weights_of_more_than_2_gib(open_emulated, emulator, monkeypatch):
    """TensorRT's binding gives its own choice as an int32."""
    create = CudaEngine.__init__
    monkeypatch.setattr(CudaEngine, "__init__", lambda *arguments: create(*arguments[:-1], 7 << 30))
    session = open_emulated(HEAVY, providers=with_budget("-1"), profiles=[{"N": (1, 1, 1)}])
    assert engine_of(session)._engine.weight_streaming_budget_v2 == 7 << 30
