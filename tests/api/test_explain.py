"""What explain() says first, and the graphs that it can write."""

import onnx
import pytest
from click.testing import CliRunner
from support import TWO_ENGINES, assert_same, floats, make_model, reference, rows

from trt_ep.cli import main


@pytest.mark.small_engines
def test_it_opens_with_a_summary_and_stays_short_for_181_steps(open_emulated):
    lines = " ".join(f"a{i} = Tanh(t{i}) t{i + 1} = Hardmax(a{i})" for i in range(90))
    model = make_model(f"(float[N,8] t0) => (float[N,8] y) {{ {lines} y = Neg(t90) }}")
    explanation = open_emulated(model, exclude_ops=["Hardmax"]).explain()
    text = str(explanation).splitlines()
    assert (len(explanation.partitions), explanation.crossing_bytes) == (181, 180 * 64 * 8 * 4)
    assert text[2].startswith("181 steps. About 368.6 kB cross")
    assert text[4:6] == [
        "Causes, the costliest first:",
        "   t1 (Hardmax), t2 (Hardmax), t3 (Hardmax) and 87 more: exclude_ops lists Hardmax",
    ]
    assert len(text) < 60


def test_a_session_that_ends_with_no_engine_warns(open_emulated, caplog):
    open_emulated(make_model("(float[2,2] x) => (float y) { a = Abs(x) y = Det(a) }"), min_engine_nodes=None)
    assert "wholly on the fallback, with no engine. y (Det): TensorRT refuses it" in caplog.text


def test_dump_writes_each_engine_under_the_models_own_names(tmp_path):
    onnx.save(TWO_ENGINES, tmp_path / "two.onnx")
    line = f"explain {tmp_path}/two.onnx --min-engine-nodes 1 --fp16 --dump {tmp_path}/out"
    assert CliRunner().invoke(main, line, catch_exceptions=False).exit_code == 0
    first, second = sorted((tmp_path / "out").iterdir())
    assert (first.name, second.name) == ("two_engine_1.onnx", "two_engine_3.onnx")
    onnx.checker.check_model(first, full_check=True)
    assert "Cast" in {node.op_type for node in onnx.load(first).graph.node}
    assert_same(reference(first).run(["early"], rows(2)), reference(TWO_ENGINES).run(["early"], rows(2)), 1e-2)


@pytest.mark.parametrize("option", ["trt_dump_subgraphs", "nv_dump_subgraphs"])
def test_the_provider_option_dumps_to_the_working_folder(open_emulated, tmp_path, monkeypatch, option):
    monkeypatch.chdir(tmp_path)
    model = make_model("(float[2] tensor_1) => (float[2] input_0) { a = Abs(tensor_1) input_0 = Neg(a) }")
    open_emulated(model, providers=[("TensorrtExecutionProvider", {option: True})])
    (file,) = tmp_path.glob("*.onnx")
    assert_same(reference(file).run(["input_0"], {"tensor_1": floats(2)}), [-abs(floats(2))])
