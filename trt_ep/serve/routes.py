"""The health, metadata and infer routes of the Open Inference Protocol."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from trt_ep import __version__
from trt_ep.errors import BuildError, DeviceError, DeviceLost, SessionClosed, TrtEpError
from trt_ep.serve import protocol

if TYPE_CHECKING:
    from trt_ep.serve.replica import Replica

_ROUTE = re.compile(
    r"/v2(?:/health/(?P<health>live|ready)|/models/(?P<model>[^/]+)(?:/versions/(?P<version>[^/]+))?"
    r"(?:/(?P<action>ready|infer))?)?/?"
)
_JSON_LENGTH = "Inference-Header-Content-Length"


class _Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


async def answer(replica: Replica, request: Request) -> Response:
    """The response to one HTTP request. trt_ep's errors become JSON, with a status that says whose fault it is."""
    try:
        return await _route(replica, request)
    except _Refusal as refusal:
        status, message = refusal.status, str(refusal)
    except TrtEpError as error:
        ours = isinstance(error, DeviceError | BuildError | SessionClosed)
        status, message = 503 if isinstance(error, DeviceLost) else 500 if ours else 400, str(error)
    return JSONResponse({"error": message.encode(errors="replace").decode()}, status)


async def _route(replica: Replica, request: Request) -> Response:
    prefix = request.scope.get("root_path", "").rstrip("/")  # Ray puts the application's route_prefix there.
    route = _ROUTE.fullmatch(request.scope["path"].removeprefix(prefix))
    if not route:
        raise _Refusal(404, f"There is no route {request.scope['path']}. Try {prefix}/v2/models/{replica.name}")
    if route["model"] not in (None, replica.name) or route["version"] not in (None, "1"):
        raise _Refusal(404, f"This server has only the model {replica.name!r}, in version 1")
    if request.method != (method := "POST" if route["action"] == "infer" else "GET"):
        raise _Refusal(405, f"This route takes {method}")
    if route["action"] == "infer":
        return await _infer(replica, request)
    if route["health"] or route["action"]:
        replica.check_health()
        return JSONResponse({route["health"] or "ready": True} | ({"name": replica.name} if route["model"] else {}))
    if not route["model"]:
        return JSONResponse({"name": "trt_ep", "version": __version__, "extensions": ["binary_tensor_data"]})
    inputs, outputs = map(protocol.describe, (replica.session.get_inputs(), replica.session.get_outputs()))
    about: dict[str, Any] = {"name": replica.name, "versions": ["1"], "platform": "onnx"}
    return JSONResponse(about | {"inputs": inputs, "outputs": outputs})


async def _infer(replica: Replica, request: Request) -> Response:
    if request.headers.get("Content-Encoding", "identity") != "identity":
        raise _Refusal(415, "Compressed requests are not accepted")
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > replica.max_request_bytes:
            raise _Refusal(413, f"The request is larger than max_request_bytes, {replica.max_request_bytes}")
    asked = protocol.read_request(bytes(body), request.headers.get(_JSON_LENGTH))
    outputs = await replica.infer(asked.feeds, list(asked.outputs))
    text, binary = protocol.write_response(replica.name, asked, outputs)
    if binary is None:
        return Response(text, media_type="application/json")
    return Response(text + binary, headers={_JSON_LENGTH: str(len(text))}, media_type="application/octet-stream")
