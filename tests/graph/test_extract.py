"""Parts of a model that ONNX Runtime must open, though a cut has hidden their inputs' shapes."""

import numpy as np
import pytest
from support import assert_runs_right, floats, make_model, ops_on

pytestmark = pytest.mark.small_engines

FEED = {"x": floats(1, 2, 4, 4), "other": floats(1, 2, 6, 9)}
# Each Resize reads a tensor of known rank, and sizes that come from beyond a cut.
RESIZES = [
    (11, "sizes = Shape(t) y = Resize(x, nothing, nothing, sizes)"),
    (13, "s = Shape(t) hw = Slice(s, two, four) sizes = Concat<axis=0>(nc, hw) y = Resize(x, , , sizes)"),
    (18, "sizes = Shape<start=2>(t) y = Resize<axes=[2,3]>(x, , , sizes)"),
]


def resizing(opset, nodes):
    text = f"""(float[1,2,4,4] x, float[1,2,H,W] other) => (float[1,2,?,?] y, float[1,2,H,W] t) {{
        t = Tanh(other) {nodes} }}"""
    return make_model(text, opset, nothing=np.float32([]), two=[2], four=[4], nc=[1, 2])


@pytest.mark.parametrize(("opset", "nodes"), RESIZES)
def test_a_resize_after_a_cut_runs_on_the_fallback(open_session, opset, nodes):
    model = resizing(opset, nodes)
    session = open_session(model, exclude_ops=["Resize"])
    assert_runs_right(session, model, FEED)
    assert "Tanh" in ops_on(session, "tensorrt")


@pytest.mark.parametrize(("opset", "nodes"), RESIZES)
def test_a_resize_after_a_cut_is_verified(open_session, opset, nodes):
    model = resizing(opset, nodes)
    session = open_session(model, exclude_ops=["Tanh"])
    assert_runs_right(session, model, FEED)
    assert session.explain().partitions[-1].verification.startswith("verified")
