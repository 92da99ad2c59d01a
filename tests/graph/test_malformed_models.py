"""Models that break ONNX's rules."""

import numpy as np
import onnx
import pytest
from onnx.numpy_helper import from_array
from support import ONE_ENGINE, assert_same, floats, make_model, reference, rows, runs_on_onnxruntime

from trt_ep.errors import InvalidGraph


def with_nodes(nodes, inputs=""):
    return make_model(f"(float[2] x{inputs}) => (float[2] y) {{ {nodes} }}")


def sparse(indices, dims=(2,)):
    model = with_nodes("y = Add(x, s)")
    values = from_array(floats(1), "s")
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, from_array(np.array(indices)), dims))
    return model


def constant(**fields):
    model = with_nodes("c = Constant() y = Add(x, c)")
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("value", onnx.TensorProto(**fields)))
    return model


BRANCH = "{0}_branch = {0} () => (float[2] r) {{ r = Neg({1}) }}"
CASES = {
    "'s' has an index outside its shape": sparse([2]),
    "index outside its shape \\[2\\]": sparse([[-1]]),
    "more than 2 GB": sparse([0], (2**40,)),
    "does not suit its shape": constant(data_type=1, dims=[3], raw_data=bytes(8)),
    "not a valid model": constant(data_type=1, dims=[3], float_data=[1, 2]),
    "valid model: .": constant(data_type=8, dims=[3], string_data=[b"a"]),
    "'c' must have exactly one value": with_nodes("c = Constant() y = Add(x, c)"),
    r"y \(MatMul\) needs 2 or more inputs, and has 1": with_nodes("y = MatMul(x)"),
    r"y \(If\) has no graph as its else_branch": with_nodes(f"y = If(c) <{BRANCH.format('then', 'x')}>", ", bool c"),
    "nothing produces the tensor 'z'": with_nodes(
        f"y = If(c) <{BRANCH.format('then', 'x')}, {BRANCH.format('else', 'z')}>", ", bool c"
    ),
    "2 inputs named 'x'": with_nodes("y = Neg(x)", ", float[2] x"),
}


@pytest.mark.parametrize("cause", CASES)
def test_the_error_names_the_fault(open_session, cause):
    if cause.startswith("'s'") and runs_on_onnxruntime(CASES[cause]):
        pytest.skip("This ONNX Runtime tolerates the index, so the model runs as written")
    with pytest.raises(InvalidGraph, match=cause):
        open_session(CASES[cause])


def test_text_that_is_not_utf8_is_escaped(open_session):
    model = make_model("(float[QQ,8] x) => (float[QQ,8] y) { pQQ = MatMul(x, w) y = Tanh(pQQ) }", w=floats(8, 8))
    model.doc_string = "cafQQ"
    session = open_session(model.SerializeToString().replace(b"QQ", b"\xe9\xff"), strict=True)
    assert (session.get_inputs()[0].shape, session.get_modelmeta().description) == (["\\xe9\\xff", 8], "caf\\xe9\\xff")
    assert_same(session.run(None, rows(2)), reference(ONE_ENGINE).run(None, rows(2)))
