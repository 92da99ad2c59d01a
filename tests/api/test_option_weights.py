"""Weights in ONNX Runtime's own options, which no getter shows and no engine would hold."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from support import (
    STATIC,
    WIDE,
    assert_runs_right,
    assert_same,
    floats,
    make_model,
    reference,
    rows,
    save_with_external_data,
)

import trt_ep
from trt_ep.errors import OptionError

GIVEN = floats(8, 8, seed=1)
VALUE = onnxruntime.OrtValue.ortvalue_from_numpy(GIVEN)
DATA = GIVEN.tobytes()
DATA_FOLDER = "session.model_external_initializers_file_folder_path"
OVERRIDABLE = make_model("(float[2,8] x, float[8,8] w) => (float[2,8] y) { y = MatMul(x, w) }", w=floats(8, 8))


def with_initializer(name="w"):
    options = onnxruntime.SessionOptions()
    options.add_initializer(name, VALUE)
    return options


def in_a_constant_node():
    model = make_model("(float[2,8] x) => (float[2,8] y) { y = MatMul(x, w) }")
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=STATIC.graph.initializer[0]))
    return model


def in_a_branch():
    model = make_model(
        """(float[2,8] x) => (float[2,8] y) { s = ReduceMax<keepdims=0>(x)  c = Greater(s, zero)
        y = If(c) <then_branch = a () => (float[2,8] p) { p = MatMul(x, w) },
                   else_branch = b () => (float[2,8] q) { q = Neg(x) }> }""",
        zero=np.float32(0),
    )
    model.graph.node[-1].attribute[0].g.initializer.extend(STATIC.graph.initializer)
    return model


def sparse():
    model = make_model("(float[2,8] x) => (float[2,8] y) { y = MatMul(x, w) }")
    values, indices = onnx.numpy_helper.from_array(floats(2), "w"), onnx.numpy_helper.from_array(np.array([0, 9]))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [8, 8]))
    return model


@pytest.fixture(params=["initializer", "external", "in memory"])
def replaced(request, tmp_path):
    """A model's path, and options with which ONNX Runtime gives it other weights."""
    path = save_with_external_data(STATIC, tmp_path / "model")
    options = onnxruntime.SessionOptions()
    if request.param == "initializer":
        options.add_initializer("w", VALUE)
    elif request.param == "external":
        options.add_external_initializers(["w"], [VALUE])
    elif hasattr(options, "add_external_initializers_from_files_in_memory"):
        options.add_external_initializers_from_files_in_memory(["weights.bin"], [DATA], [len(DATA)])
    else:
        pytest.skip("needs a later ONNX Runtime")
    return path, options


def test_weights_in_options_are_refused_cold_warm_and_when_compiling(open_emulated, replaced):
    path, options = replaced
    for _ in ("cold", "warm"):
        with pytest.raises(OptionError, match="would not reach TensorRT"):
            open_emulated(path, options)
        assert_runs_right(open_emulated(path), STATIC, rows(2))
    with pytest.raises(OptionError, match="would not reach TensorRT"):
        trt_ep.ModelCompiler(options, path, device="emulator").compile_to_bytes()


def test_under_a_later_patch_onnxruntime_uses_the_weights_in_options(replaced):
    path, options = replaced
    expected = reference(path, options).run(None, rows(2))
    with trt_ep.patch(device="emulator"), pytest.warns(RuntimeWarning, match="Weights in SessionOptions"):
        session = reference(path, options)
    assert_same(session.run(None, rows(2)), expected)


@pytest.mark.parametrize("model", [OVERRIDABLE, in_a_constant_node(), in_a_branch(), sparse()])
def test_a_replaced_weight_is_named_wherever_the_model_keeps_it(open_emulated, model):
    with pytest.raises(OptionError, match="add_initializer gives 'w'"):
        open_emulated(model, with_initializer())


def test_options_that_replace_nothing_are_taken_and_left_as_they_were(open_emulated, tmp_path):
    options = with_initializer("another model's")
    options.add_session_config_entry(DATA_FOLDER, str(tmp_path))
    for _ in range(2):
        assert_runs_right(open_emulated(save_with_external_data(STATIC, tmp_path), options), STATIC, rows(2))
    assert_same(reference(STATIC, options).run(None, rows(2)), reference(STATIC).run(None, rows(2)))


@pytest.mark.parametrize("form", [str, Path.read_bytes])
def test_external_data_comes_from_the_folder_in_the_options(open_emulated, tmp_path, form):
    path = save_with_external_data(STATIC, tmp_path / "model")
    assert_runs_right(open_emulated(path), STATIC, rows(2))  # The cache now has the other weights.
    (tmp_path / "weights.bin").write_bytes(DATA)
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry(DATA_FOLDER, str(tmp_path))
    session = open_emulated(form(path), options)
    expected = reference(path.read_bytes(), options)  # ONNX Runtime 1.23 ignores the folder if it is given a path.
    assert_same(session.run(None, rows(2)), expected.run(None, rows(2)))
    assert session.stats().engine_runs == 1


def test_the_folder_in_the_options_does_not_hide_a_large_fallbacks_weights(open_emulated, tmp_path, monkeypatch):
    monkeypatch.setattr("trt_ep.graph.io.serialize.PROTOBUF_LIMIT", 0)
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry(DATA_FOLDER, str(tmp_path))
    model = save_with_external_data(WIDE, tmp_path).read_bytes()
    assert_runs_right(open_emulated(model, options, exclude_ops=["MatMul"]), WIDE, rows(2))
    assert options.get_session_config_entry(DATA_FOLDER) == str(tmp_path)


def test_a_weight_that_is_added_later_reaches_neither_an_open_session_nor_the_cache(open_emulated):
    options = onnxruntime.SessionOptions()
    unchecked = open_emulated(STATIC, options, verify=False)
    checked = open_emulated(STATIC, options, verify=True)
    options.add_initializer("w", VALUE)
    assert_runs_right(unchecked, STATIC, rows(2))
    with pytest.raises(OptionError, match="gave 'w' after a session was opened"):
        checked.run(None, rows(2))
    assert_runs_right(open_emulated(STATIC, verify=True), STATIC, rows(2))


def test_an_adapter_is_refused_even_in_run_options_that_had_none(open_emulated, tmp_path):
    stored = onnxruntime.AdapterFormat()
    stored.set_parameters({"w": VALUE})
    stored.export_adapter(str(tmp_path / "adapter"))
    adapter = onnxruntime.LoraAdapter()
    adapter.Load(str(tmp_path / "adapter"))
    session = open_emulated(OVERRIDABLE)
    used, fresh = onnxruntime.RunOptions(), onnxruntime.RunOptions()
    session.run(None, rows(2), used)
    for options in (used, fresh):
        options.add_active_adapter(adapter)
    with pytest.raises(OptionError, match="LoRA adapter"):
        session.run(None, rows(2), used)
    with pytest.raises(OptionError, match="LoRA adapter"):
        open_emulated(STATIC).run(None, rows(2), fresh)
