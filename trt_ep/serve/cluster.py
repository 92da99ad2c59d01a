"""Keeps a Ray that trt_ep starts private. A cluster that someone else has started is joined as it is."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

import ray
from ray._private import ray_constants, utils

from trt_ep.errors import TrtEpError

_OLDEST_RAY = (2, 61)
_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this keeps Ray to loopback on Linux too.
    "RAY_AUTH_MODE": "token",  # Ray has no setting that keeps a replica's own gRPC socket off the network.
    "RAY_USAGE_STATS_ENABLED": "0",
}


@contextmanager
def private_if_new() -> Iterator[None]:
    """Within the block, a new Ray starts on loopback, with token authentication and without usage statistics.

    The settings end with the block, so that the program or its children can still join another cluster.
    """
    if _has_cluster():
        yield
        return
    if tuple(map(int, ray.__version__.split(".")[:2])) < _OLDEST_RAY:
        needed = "{}.{}".format(*_OLDEST_RAY)
        raise TrtEpError(
            f"Starting Ray privately needs Ray {needed} or later, and this is {ray.__version__}. "
            f'Run: pip install "ray[serve]>={needed}"'
        )
    before = {name: os.environ.get(name) for name in _PRIVATE}
    joins_others = ray_constants.ENABLE_RAY_CLUSTER
    try:
        os.environ.update(_PRIVATE)
        # Ray's new processes read the variables, but this one read them when it imported Ray.
        ray_constants.ENABLE_RAY_CLUSTER = False
        ray._config.initialize("")
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = joins_others
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _has_cluster() -> bool:
    """Whether Ray is connected, or would find a cluster to join."""
    if ray.is_initialized():
        return True
    address = os.environ.get("RAY_ADDRESS") or utils.read_ray_address()  # `ray start` leaves its address in a file.
    return address not in (None, "local")
