"""A few seeded inputs for each of the fuzzer's targets."""

import pytest
import readers
from hypothesis import given, settings
from hypothesis import strategies as st

RUNS = {"model": 60, "compiled_file": 100, "cache_entry": 60, "bundle": 100, "http_request": 500}


@pytest.fixture(autouse=True)
def stop_builder():
    yield
    readers.BUILDER.stop()


@pytest.mark.parametrize("reader", RUNS)
def test_damage_gives_a_result_or_one_clear_error(reader):
    if reader == "http_request":
        pytest.importorskip("trt_ep.serve", exc_type=ImportError)

    @settings(max_examples=RUNS[reader])
    @given(st.binary(min_size=32, max_size=32))
    def check(data):
        getattr(readers, reader)(data)

    check()
