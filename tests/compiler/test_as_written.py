"""Whatever ONNX Runtime opens, opens."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.numpy_helper import from_array
from support import ONE_ENGINE, assert_runs_right, floats, make_model, ops_on, reference, rows, save_with_external_data

import trt_ep
from trt_ep.emulator import Emulator
from trt_ep.errors import InvalidGraph, StrictError
from trt_ep.fallback.ort_model import DATA_FOLDER


def with_constants(first, second):
    constants = [f"c = Constant<value=float {{{value}}}>()" for value in (first, second)]
    nodes = "{} a = Add(x, c)  b = MatMul(a, w)  {} y = Mul(b, c)".format(*constants)
    return make_model(f"(float[N,8] x, float[8,8] w) => (float[N,8] y) {{ {nodes} }}", w=floats(8, 8))


def with_nameless_weight():
    model = onnx.ModelProto.FromString(ONE_ENGINE.SerializeToString())
    model.graph.initializer.append(from_array(floats(2), ""))
    return model


REDEFINED = with_constants(1, 3)
HIDDEN_WEIGHT = make_model(
    "(float[N,8] x) => (float[N,8] y) { w = Constant<value=float {2}>() y = Add(x, w) }", w=np.float32(5)
)


@pytest.mark.parametrize("model", [REDEFINED, HIDDEN_WEIGHT])
def test_a_breach_that_onnxruntime_tolerates_runs_with_one_warning(open_session, run_as_written, caplog, model):
    for build in (True, False):
        caplog.clear()
        session = open_session(model, build=build)
        assert_runs_right(session, model, rows(2))
        [warning] = caplog.messages
        assert "wholly on the fallback" in warning
        assert "not a valid model" in " ".join(str(session.explain()).split())
        assert [(each.name, each.shape) for each in session.get_inputs()] == [("x", ["N", 8])]
        assert [each.ep_name for each in session.get_provider_graph_assignment_info()] == session.get_providers()[1:2]
    assert len(run_as_written) == 1


def test_it_runs_without_tensorrt_and_with_an_overridden_weight(open_session, run_as_written):
    for providers in (None, ["CPUExecutionProvider"]):
        session = open_session(REDEFINED, providers=providers)
        assert_runs_right(session, REDEFINED, rows(2), rows(2) | {"w": floats(8, 8, seed=1)})


def test_it_is_neither_strict_nor_compiled(open_session, run_as_written):
    with pytest.raises(StrictError, match="as it is written"):
        open_session(REDEFINED, strict=True)
    with pytest.raises(InvalidGraph, match=r"cannot be compiled.*'c'"):
        trt_ep.ModelCompiler(None, REDEFINED, device="emulator").compile_to_bytes()


def test_its_external_data_must_still_lie_in_its_folder(open_session, run_as_written, tmp_path):
    path = save_with_external_data(REDEFINED, tmp_path / "model")
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry(DATA_FOLDER, str(path.parent))
    for arguments in ((path,), (path.read_bytes(), options)):
        assert_runs_right(open_session(*arguments, cache=False), REDEFINED, rows(2))
    path.with_name("weights.bin").rename(tmp_path / "data.bin")
    path.write_bytes(path.read_bytes().replace(b"weights.bin", b"../data.bin"))
    with pytest.raises(trt_ep.TrtEpError, match="outside its folder"):
        open_session(path)


def test_onnxruntimes_own_format_opens(open_session, run_as_written, tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "model.ort")
    reference(ONE_ENGINE, options)
    assert_runs_right(open_session(tmp_path / "model.ort"), ONE_ENGINE, rows(2))


@pytest.mark.parametrize("model", [with_constants(2, 2), with_nameless_weight()])
def test_a_harmless_breach_stays_on_tensorrt(open_session, model):
    assert_runs_right(open_session(model, strict=True), model, rows(2))


def test_an_unused_weight_needs_no_data(open_session):
    model = onnx.ModelProto.FromString(ONE_ENGINE.SerializeToString())
    unused = model.graph.initializer.add(name="unused", data_type=1, dims=[3], data_location=1)
    unused.external_data.add(key="location", value="absent.bin")
    assert_runs_right(open_session(model, strict=True), ONE_ENGINE, rows(2))


def searching(operator, inputs):
    """The outer graph has a tensor with the name by which the operator finds its decoder's input."""
    return make_model(
        f"""(int32[B,S] ids) => (int32[] sequences) {{
            input_ids = Add(ids, one)
            sequences = com.microsoft.{operator}<eos_token_id=1, pad_token_id=0, model_type=0, decoder = decoder (
                int32[batch,new] input_ids, int32[batch,new] position_ids, int32[batch,total] attention_mask,
                float[2,batch,2,past,4] past_0) => (float[batch,new,20] logits, float[2,batch,2,total,4] present_0)
                <float[20,8] table, float[8,20] head, int64[4] split, int64[1] first> {{
                    hidden = Gather(table, input_ids)  logits = MatMul(hidden, head)  heads = Reshape(hidden, split)
                    key = Transpose<perm=[0,2,1,3]>(heads)  half = Unsqueeze(key, first)
                    both = Concat<axis=0>(half, half)  present_0 = Concat<axis=3>(past_0, both) }}
            >(input_ids, {inputs}) }}""",
        domains=', "com.microsoft": 1',
        table=floats(20, 8),
        head=floats(8, 20) * 100,  # The likeliest token is then all but certain.
        split=[0, 0, 2, 4],
        first=[0],
        one=np.int32([1]),
        two=np.int32([2]),
        penalty=np.float32([1]),
        eight=np.int32([8]),
    )


@pytest.mark.parametrize(
    "model",
    [
        searching("BeamSearch", "eight, two, two, one, penalty"),
        searching("GreedySearch", "eight, eight"),
        searching("Sampling", "eight, eight"),
    ],
)
@pytest.mark.small_engines
def test_a_search_finds_its_decoders_inputs_by_name(open_session, model):
    feed = {"ids": np.int32([[3, 7, 9]])}
    session = open_session(model)
    assert_runs_right(session, model, feed)
    assert ops_on(session, "tensorrt") == {"Add"}
    compiled = trt_ep.ModelCompiler(None, model, device="emulator", min_engine_nodes=1).compile_to_bytes()
    with trt_ep.InferenceSession(compiled, device=Emulator(source=model)) as session:
        assert_runs_right(session, model, feed)
