"""A few seeded inputs for each of the fuzzer's targets."""

from collections import Counter

import pytest
import readers
from hypothesis import given, settings
from hypothesis import strategies as st

RUNS = {"model": 60, "compiled_file": 100, "cache_entry": 90, "bundle": 100, "http_request": 500}
# Some damage is harmless, and a reader that refused everything would test nothing past its first check.
MIN_WORKING = {"model": 5, "compiled_file": 15, "cache_entry": 3, "bundle": 1, "http_request": 15}


@pytest.fixture(autouse=True)
def stop_builder():
    yield
    readers.BUILDER.stop()


@pytest.mark.parametrize("reader", RUNS)
def test_damage_gives_a_result_or_one_clear_error(reader):
    if reader == "http_request":
        pytest.importorskip("trt_ep.serve", exc_type=ImportError)

    outcomes = Counter()

    @settings(max_examples=RUNS[reader])
    @given(st.binary(min_size=32, max_size=32))
    def check(data):
        outcomes[getattr(readers, reader)(data)] += 1

    check()
    assert outcomes["refused"] > 0
    assert outcomes["worked"] >= MIN_WORKING[reader], outcomes
