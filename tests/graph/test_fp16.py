"""precision="fp16"."""

import numpy as np
import onnx
from support import assert_runs_right, engines, floats, make_model, rows

from trt_ep.compiler.source import GraphSource
from trt_ep.host.model_file import ModelFile

MASKED = make_model(
    """(float[N,8] x, float[N,8] hidden) => (float[N,8] y) { p = MatMul(x, w) r = Relu(p) bias = Mul(hidden, lowest)
    s = Add(r, bias) a = Softmax(s) n = LayerNormalization(a, gain) y = MatMul(n, w) }""",
    w=floats(8, 8) / 3,
    lowest=np.finfo(np.float32).min,
    gain=np.ones(8, np.float32),
)


def test_products_go_to_fp16_and_masks_norms_and_the_boundary_do_not():
    piece, note = GraphSource(ModelFile(MASKED), (), None).canonical(range(7), half=True)
    model = onnx.shape_inference.infer_shapes(onnx.load_from_string(piece.for_onnxruntime().model), strict_mode=True)
    types = {value.name: value.type.tensor_type.elem_type for value in (*model.graph.value_info, *model.graph.output)}
    in_half = [node.op_type for node in model.graph.node if types[node.output[0]] == 10 and node.op_type != "Cast"]
    assert (note, in_half, types["output_0"]) == (None, ["MatMul", "Relu", "MatMul"], 1)


def test_a_row_that_is_masked_whole_stays_finite(open_session):
    hidden = np.float32([[0] * 4 + [1] * 4, [1] * 8])
    assert_runs_right(open_session(MASKED, precision="fp16"), MASKED, rows(2) | {"hidden": hidden}, tolerance=2e-2)


def test_precision_that_is_not_delivered_is_not_silent(open_session, caplog):
    session = open_session(make_model("(float[2,8] x) => (float[2,8] y) { y = Softmax(x) }"), precision="fp16")
    assert engines(session)[0].notes[0].startswith("not in fp16")
    assert "not in fp16" in caplog.text


def test_a_model_in_fp16_goes_through_as_it_is(open_session, caplog):
    model = make_model("(float16[2,8] x) => (float16[2,8] y) { y = MatMul(x, w) }", w=floats(8, 8).astype(np.float16))
    session = open_session(model, precision="fp16")
    assert_runs_right(session, model, {"x": rows(2)["x"].astype(np.float16)}, tolerance=1e-2)
    assert (engines(session)[0].notes, caplog.text) == (["in fp16"], "")
