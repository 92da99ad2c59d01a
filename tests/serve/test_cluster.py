"""The Ray that `serve.start` starts or joins. Each program gets a network of its own, with no way out."""

import json
import os
import subprocess
import sys
import tempfile

import pytest
from support import ROOT, python_path

pytestmark = pytest.mark.ray

# Ray would stay on loopback anyway if the machine had no other address.
OUTSIDE = "192.0.2.1"
NETWORK = f"ip link set lo up && ip addr add {OUTSIDE}/32 dev lo && ip route add default dev lo src {OUTSIDE}"
SERVE = """
import json, os, urllib.request
import grpc, ray
import psutil  # Ray brings it.
import trt_ep.serve
from support import STATIC, assert_same, reference, rows

environment = dict(os.environ)
deployment = trt_ep.serve.Model.options(ray_actor_options={"num_gpus": 0, "num_cpus": 0})
handle = trt_ep.serve.start(deployment.bind(STATIC.SerializeToString(), device="emulator"), host=HOST)
assert_same(handle.infer.remote(rows(2)).result()["y"], reference(STATIC).run(None, rows(2))[0])
urllib.request.build_opener(urllib.request.ProxyHandler({})).open("http://127.0.0.1:8000/v2")

def answer_without_token(port):
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        return channel.unary_unary("/ray.serve.ASGIService/HandleRequest").future(b"").code().name

sockets = [each for each in psutil.net_connections() if each.status == "LISTEN"]
exposed = [each for each in sockets if not each.laddr.ip.endswith(("127.0.0.1", "::1"))]
replicas = [each for each in exposed if "ServeReplica" in psutil.Process(each.pid).cmdline()[0]]
print("\\n" + json.dumps({
    "node": ray.nodes()[0]["NodeManagerAddress"],
    "exposed": [each.laddr.port for each in exposed if each not in replicas],
    "replicas": [answer_without_token(each.laddr.port) for each in replicas],
    "changed": [name for name in ("RAY_AUTH_MODE", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")
                if os.environ.get(name) != environment.get(name)],
}))
"""
BEHIND_A_CLUSTER = """
import os, subprocess, sys, ray
os.environ["RAY_ADDRESS"] = ray.init(address="local", include_dashboard=False).address_info["gcs_address"]
subprocess.run([sys.executable, "-c", sys.argv[1]], check=True)
"""


def serve(tmp_path, *launcher, host="127.0.0.1", **variables):
    """What the serving program finds."""
    program = SERVE.replace("HOST", repr(host))
    command = ["unshare", "--net", "--map-root-user", "sh", "-c", f'{NETWORK} && exec "$@"', "sh"]
    with tempfile.TemporaryDirectory() as folder:  # Ray's sockets need a short path.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        environment |= {"HOME": str(tmp_path), "RAY_TMPDIR": folder, "RAY_USAGE_STATS_ENABLED": "0", **variables}
        environment["PYTHONPATH"] = python_path(ROOT, ROOT / "tests")
        command += [sys.executable, "-c", *launcher, program]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return next(json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"node"'))


def test_a_new_ray_exposes_only_the_replicas_socket_which_wants_a_token(tmp_path):
    found = serve(tmp_path)
    assert found == {"node": "127.0.0.1", "exposed": [], "replicas": ["UNAUTHENTICATED"], "changed": []}


def test_it_stays_private_behind_a_public_http_port_whatever_the_environment_says(tmp_path):
    lax = {"RAY_ADDRESS": "local", "RAY_AUTH_MODE": "disabled", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
    found = serve(tmp_path, host="0.0.0.0", **lax)
    assert found == {"node": "127.0.0.1", "exposed": [8000], "replicas": ["UNAUTHENTICATED"], "changed": []}


def test_a_cluster_is_joined_as_it_is(tmp_path):
    found = serve(tmp_path, BEHIND_A_CLUSTER, RAY_AUTH_MODE="disabled")
    assert found["node"] == OUTSIDE
    assert "UNAUTHENTICATED" not in found["replicas"]


def test_usage_statistics_are_off_while_ray_starts(monkeypatch):
    from trt_ep.serve.cluster import private_if_new

    monkeypatch.setattr("ray.is_initialized", lambda: False)
    monkeypatch.setenv("RAY_ADDRESS", "local")
    monkeypatch.delenv("RAY_USAGE_STATS_ENABLED", raising=False)
    with private_if_new():
        assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"


def test_an_older_ray_is_not_started(monkeypatch):
    import trt_ep.serve

    monkeypatch.setattr("ray.is_initialized", lambda: False)
    monkeypatch.setattr("ray.__version__", "2.50.0")
    monkeypatch.setenv("RAY_ADDRESS", "local")
    with pytest.raises(trt_ep.TrtEpError, match=r"needs Ray 2\.61 or later, and this is 2\.50\.0"):
        trt_ep.serve.start(None)
