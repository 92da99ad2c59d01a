"""Another provider's plan, whose tensors the emulator must take from the source model."""

import onnx
import pytest
from support import assert_runs_right, floats, make_model, rows

import trt_ep
from trt_ep.emulator import Emulator

SOURCE = make_model("(float[N,8] x) => (float[N,4] y) { a = Neg(x) b = MatMul(a, w) y = Tanh(b) }", w=floats(8, 4))
PLAN = b"ftrt".ljust(16, b"\0") + (24).to_bytes(8, "little")  # The emulator reads only a plan's mark and its size.


@pytest.fixture
def compiled():
    """The source with an engine in place of its middle node. The file declares neither of that node's tensors."""
    model = onnx.ModelProto.FromString(SOURCE.SerializeToString())
    engine = onnx.helper.make_node("EPContext", ["a"], ["b"], domain="com.microsoft", ep_cache_context=PLAN)
    model.graph.node[1].CopyFrom(engine)
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


def test_an_engine_between_inner_tensors_gets_their_types_and_ranks(compiled):
    with trt_ep.InferenceSession(compiled, device=Emulator(source=SOURCE)) as session:
        assert_runs_right(session, SOURCE, rows(3), rows(70))
        assert session.stats().engine_runs == 2


@pytest.mark.parametrize(
    ("source", "message"),
    [(None, "give it the source model"), (make_model("(float[N,8] x) => (float[N,8] y) { y = Neg(x) }"), "no tensor")],
    ids=["none", "another model"],
)
def test_without_its_source_the_error_says_so(compiled, source, message):
    with pytest.raises(trt_ep.TrtEpError, match=message):
        trt_ep.InferenceSession(compiled, device=Emulator(source=source))
