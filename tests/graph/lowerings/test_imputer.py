"""scikit-learn's Imputer."""

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from lowering_checks import assert_one_engine, examples, side_by_side

ML = ', "ai.onnx.ml": 1'


@pytest.mark.parametrize("declared", ["N", "N,3", "N,F", "N,3,2"])
@examples(2)
@given(st.data())
def test_missing_values_are_filled(declared, data):
    lines = [
        f"y@ = ai.onnx.ml.Imputer<{attributes}>({name})"
        for name, attributes in (
            ("x", "imputed_value_floats=[5.0, 6.0, 7.0], replaced_value_float=-1.0"),
            ("x", "imputed_value_floats=[5.0, 6.0, 7.0], replaced_value_float=-1.0"),
            ("x", "imputed_value_floats=[5.0, 6.0]"),  # With too few values, ONNX Runtime uses the first.
            ("n", "imputed_value_int64s=[4611686018427387905], replaced_value_int64=-1"),
            ("n", "imputed_value_int64s=[5, 6, 7]"),
        )
    ]
    model = side_by_side(f"float[{declared}] x, int64[{declared}] n", lines, domains=ML)
    model.graph.node[0].attribute[1].CopyFrom(onnx.helper.make_attribute("replaced_value_float", np.nan))
    feeds = []
    for free in (3, 2):
        shape = [int(size) if size.isdigit() else free for size in declared.split(",")]
        x = data.draw(
            arrays(np.float32, shape, elements=st.sampled_from([np.nan, -1, 0, 2.5, np.inf]), fill=st.nothing())
        )
        feeds.append({"x": x, "n": data.draw(arrays(np.int64, shape, elements=st.integers(-1, 1), fill=st.nothing()))})
    assert_one_engine(model, *feeds, tolerance=0)
