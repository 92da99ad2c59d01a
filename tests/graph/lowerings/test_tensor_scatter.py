"""TensorScatter, in TensorRT's own form and in every other."""

import numpy as np
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lowering_checks import assert_one_engine, examples, is_older
from support import floats, lower, make_model

pytestmark = pytest.mark.skipif(is_older(onnxruntime, 1, 25), reason="it has no TensorScatter to compare with")


@examples(6)
@given(st.integers(3, 4), st.sampled_from(["linear", "circular"]), st.booleans(), st.booleans(), st.data())
def test_every_setting_matches_the_kernel(rank, mode, has_starts, is_fixed, data):
    axis = data.draw(st.sampled_from([*range(1, rank), -2]))
    whole, part = ([size if at == axis % rank else 2 for at in range(rank)] for size in (6, 3))
    cache, update = (",".join(map(str, shape if is_fixed else ["?"] * rank)) for shape in (whole, part))
    line = f'y = TensorScatter<axis={axis}, mode="{mode}">(cache, update{", starts" * has_starts})'
    model = make_model(f"(float[{cache}] cache, float[{update}] update, int64[2] starts) => (y) {{ {line} }}", 24)
    starts = np.array([1, 11 if mode == "circular" else 3])
    assert_one_engine(model, {"cache": floats(*whole), "update": floats(*part), "starts": starts})


@pytest.mark.parametrize(("other", "stays"), [("z = Neg(y)", True), ("z = Neg(cache)", False)])
def test_it_stays_in_place_only_if_no_other_node_reads_the_cache(other, stays):
    inputs = "float[N,2,6,4] cache, float[N,2,L,4] update, int64[N] starts"
    model = make_model(f"({inputs}) => (y, z) {{ y = TensorScatter(cache, update, starts) {other} }}", 24)
    assert (b"TensorScatter" in lower(model).subgraph().model) == stays
    assert_one_engine(model, {"cache": floats(1, 2, 6, 4), "update": floats(1, 2, 2, 4), "starts": np.array([3])})
