"""Requests and responses of the Open Inference Protocol. No cluster is started."""

import json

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
        (body(data=[1, None]), None, "one is a NoneType"),
        (body(data=[1, 300]), None, "does not hold INT8"),
        (body(data=[1, 1e9], datatype="FP16"), None, "does not hold FP16"),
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
