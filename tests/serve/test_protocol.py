"""Requests and responses of the Open Inference Protocol. No cluster is started."""

import asyncio
import json
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from trt_ep import InvalidArgument

protocol = pytest.importorskip("trt_ep.serve.protocol", exc_type=ImportError)
pytestmark = pytest.mark.ray


def body(**changes):
    return json.dumps({"inputs": [{"name": "x", "datatype": "INT8", "shape": [2], "data": [1, 2]} | changes]}).encode()


def in_binary(data, size, **changes):
    text = body(parameters={"binary_data_size": size}, **changes)
    return text + data, str(len(text))


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize(
    "value",
    [
        np.array([[1.5, -2]], np.float16),
        np.array([1.5, 3], ml_dtypes.bfloat16),
        np.array(2**63 - 1),
        np.array([2**64 - 1], np.uint64),
        np.array([True, False]),
        np.array(["é", ""], object),
        np.zeros((0, 3), np.float32),
    ],
    ids=lambda value: value.dtype.name,
)
def test_what_is_written_reads_back(value, binary):
    text, data = protocol.write_response("m", protocol.InferRequest(None, {}, {}, binary), {"x": value})
    text = text.replace(b'"outputs"', b'"inputs"')
    read = protocol.read_request(text + (data or b""), str(len(text))).feeds["x"]
    np.testing.assert_array_equal(read, value, strict=True)


@pytest.mark.parametrize(
    ("data", "length", "cause"),
    [
        (b"", None, "not valid JSON"),
        (b"[" * 100_000, None, "not valid JSON"),
        (body(), "many", "stated length"),
        (b"[]", None, "must be a JSON object"),
        (b"{}", None, "needs 'inputs'"),
        (body(name=3), None, "needs 'name'"),
        (body(datatype="INT9"), None, "Did you mean 'INT8'"),
        (body(shape=[-1]), None, "none negative"),
        (body(shape=[0, 2**40]), None, "too large"),
        (body(shape=[3]), None, "has 2 values"),
        (body(data=[1, 2.5]), None, "one is a float"),
        (body(data=[1, 2.0**53], datatype="INT64"), None, "one is a float"),
        (body(shape=["2"]), None, r"not \['2'\]"),
        (body(data=[1, None]), None, "one is a NoneType"),
        (body(data=[1, 300]), None, "does not hold INT8"),
        (body(data=[1, 1e9], datatype="FP16"), None, "does not hold FP16"),
        (body(data=[1, 1e39], datatype="BF16"), None, "out of range"),
        (body(data=[1, 7], datatype="FP64").replace(b"7", b"1e999"), None, "out of range"),
        (body(data=[1, "2.5"], datatype="FP32"), None, "one is a str"),
        (body(data=["a", float("nan")], datatype="BYTES"), None, "one is a float"),
        (body(data=["a", "\ud800"], datatype="BYTES"), None, "does not hold BYTES"),
        (body().replace(b'"data"', b'"data": [3, 4], "data"'), None, "'data' twice"),
        (*in_binary(b"1", 2), "ends before its 2 bytes"),
        (*in_binary(b"123", 2), "1 bytes that belong to no input"),
        (*in_binary(b"123", 3, datatype="INT16"), "does not hold INT16"),
        (*in_binary(b"\x09\0\0\0a", 5, datatype="BYTES"), "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_request_is_refused_with_its_cause(data, length, cause):
    with pytest.raises(InvalidArgument, match=cause):
        protocol.read_request(data, length)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_numbers_that_are_not_finite_are_written_as_json_and_read_in_either_spelling(dtype):
    import tritonclient.http as triton

    value = np.array([1.5, np.nan, np.inf, -np.inf], dtype)
    text, _ = protocol.write_response("m", protocol.InferRequest(None, {}, {}, False), {"x": value})
    (written,) = json.loads(text, parse_constant=pytest.fail)["outputs"]
    assert written["data"] == [1.5, "NaN", "Infinity", "-Infinity"]
    read = [
        protocol.read_request(body(**written | {"data": data}), None).feeds["x"]
        for data in (written["data"], value.tolist())
    ]
    if dtype is not ml_dtypes.bfloat16:  # The client takes that only in binary.
        read.append(triton.InferResult.from_response_body(text).as_numpy("x"))
    for each in read:
        np.testing.assert_array_equal(each.astype(float), value.astype(float))


@pytest.mark.parametrize(
    ("path", "prefix", "status"),
    [("/v2", "", 200), ("/a/b/v2/", "/a/b", 200), ("/a/b/v2", "", 404), ("/a/b/v2", "/a", 404), ("/v2\n", "", 404)],
)
def test_a_route_is_the_whole_path_after_the_applications_prefix(path, prefix, status):
    from starlette.requests import Request

    from trt_ep.serve import routes

    request = Request({"type": "http", "method": "GET", "path": path, "root_path": prefix})
    assert asyncio.run(routes.answer(SimpleNamespace(name="m"), request)).status_code == status


def test_whole_numbers_may_have_a_point():
    read = protocol.read_request(body(shape=[2.0], data=[1.0, -3]), None).feeds["x"]
    np.testing.assert_array_equal(read, np.int8([1, -3]), strict=True)


@pytest.mark.parametrize("keyword", ["max_batch_size", "batch_wait_timeout_s", "max_request_bytes"])
def test_a_replica_refuses_nan(keyword):
    from trt_ep.serve.replica import Replica

    with pytest.raises(ValueError, match=keyword):
        Replica(b"", **{keyword: float("nan")})
