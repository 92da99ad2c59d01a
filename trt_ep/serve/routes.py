"""The health, metadata and infer routes of the Open Inference Protocol."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from trt_ep import __version__
from trt_ep.api.session import InferenceSession
from trt_ep.errors import BuildError, DeviceError, DeviceLost, SessionClosed, TrtEpError
from trt_ep.serve import protocol
from trt_ep.spec.dtypes import Array

_ROUTE = re.compile(
    r"/v2(?:/health/(?P<health>live|ready)|/models/(?P<model>[^/]+)(?:/versions/(?P<version>[^/]+))?"
    r"(?:/(?P<action>ready|infer))?)?/?"
)
_JSON_LENGTH = "Inference-Header-Content-Length"


class ServedModel(Protocol):
    """What the routes need of a replica."""

    name: str
    max_request_bytes: int

    @property
    def session(self) -> InferenceSession: ...

    async def infer(self, feeds: Mapping[str, Array], output_names: Sequence[str]) -> dict[str, Any]: ...

    def check_health(self) -> None: ...


class _HttpError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


async def answer(model: ServedModel, request: Request) -> Response:
    """Answers one HTTP request. trt_ep's errors become JSON, with a status that says who is at fault."""
    try:
        return await _route(model, request)
    except _HttpError as error:
        return _error_response(error, error.status)
    except DeviceLost as error:
        return _error_response(error, 503)
    except (DeviceError, BuildError, SessionClosed) as error:
        return _error_response(error, 500)
    except TrtEpError as error:
        return _error_response(error, 400)


def _error_response(error: Exception, status: int) -> Response:
    message = str(error).encode(errors="replace").decode()  # It may quote a lone surrogate from the request.
    return JSONResponse({"error": message}, status)


async def _route(model: ServedModel, request: Request) -> Response:
    prefix = request.scope.get("root_path", "").rstrip("/")  # Ray puts the application's route_prefix there.
    route = _ROUTE.fullmatch(request.scope["path"].removeprefix(prefix))
    if not route:
        raise _HttpError(404, f"There is no route {request.scope['path']}. Try {prefix}/v2/models/{model.name}")
    if route["model"] not in (None, model.name) or route["version"] not in (None, "1"):
        raise _HttpError(404, f"This server has only the model {model.name!r}, in version 1")
    method = "POST" if route["action"] == "infer" else "GET"
    if request.method != method:
        raise _HttpError(405, f"This route takes {method}")
    if route["action"] == "infer":
        return await _infer(model, request)
    if route["health"] or route["action"]:
        model.check_health()
        if route["health"]:
            return JSONResponse({route["health"]: True})
        return JSONResponse({"ready": True, "name": model.name})
    if not route["model"]:
        return JSONResponse({"name": "trt_ep", "version": __version__, "extensions": ["binary_tensor_data"]})
    inputs = protocol.describe(model.session.get_inputs())
    outputs = protocol.describe(model.session.get_outputs())
    return JSONResponse(
        {"name": model.name, "versions": ["1"], "platform": "onnx", "inputs": inputs, "outputs": outputs}
    )


async def _infer(model: ServedModel, request: Request) -> Response:
    if request.headers.get("Content-Encoding", "identity") != "identity":
        raise _HttpError(415, "Compressed requests are not accepted")
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > model.max_request_bytes:
            raise _HttpError(413, f"The request is larger than max_request_bytes, {model.max_request_bytes}")
    asked = protocol.read_request(bytes(body), request.headers.get(_JSON_LENGTH))
    outputs = await model.infer(asked.feeds, list(asked.outputs))
    text, binary = protocol.write_response(model.name, asked, outputs)
    if binary is None:
        return Response(text, media_type="application/json")
    return Response(text + binary, headers={_JSON_LENGTH: str(len(text))}, media_type="application/octet-stream")
