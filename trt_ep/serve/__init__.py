"""A session as a Ray Serve deployment. Needs the extra "ray"."""

from __future__ import annotations

from typing import Any

try:
    from ray import serve
except ImportError as error:
    raise ImportError('trt_ep.serve needs Ray Serve. Install trt_ep with the extra "ray".') from error

from trt_ep.serve.cluster import private_if_new
from trt_ep.serve.replica import Replica

__all__ = ["Model", "start"]

Model: Any = serve.deployment(Replica, name="Model", ray_actor_options={"num_gpus": 1}, max_ongoing_requests=32)
"""Set Ray's own options with `Model.options(...)`, then give the session's to `.bind(...)`."""


def start(application: Any, host: str = "127.0.0.1", port: int = 8000) -> Any:
    """Serves `Model.bind(...)` over HTTP, and returns its handle once every replica is warm.

    With no cluster to join, it starts a private Ray on this machine.
    """
    with private_if_new():
        serve.start(http_options={"host": host, "port": port})
    return serve.run(application)
