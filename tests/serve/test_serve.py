"""A local Ray cluster. `make test-ray` gives it a network with nothing but loopback."""

import json
import os
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import internals
import numpy as np
import pytest
from support import ONE_ENGINE, PATIENCE, assert_same, floats, make_model, reference, rows

from trt_ep import DeviceLost, InvalidArgument

pytestmark = pytest.mark.ray
ADDRESS = "127.0.0.1:8000"
PROFILES = [{"N": (1, 4, 64)}]
EXPECTED = reference(ONE_ENGINE)


@pytest.fixture(scope="module")
def ray():
    import ray

    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    ray.cloudpickle.register_pickle_by_value(internals)  # A replica's process cannot import that module.
    ray.init(address="local", num_cpus=8, include_dashboard=False, log_to_driver=False)
    yield ray
    ray.serve.shutdown()
    ray.shutdown()


@pytest.fixture
def deploy(ray, on_gpu, tmp_path):
    from trt_ep import serve
    from trt_ep.serve.replica import Replica

    class Watched(Replica):
        def identify(self):
            return os.getpid(), self.stats()

        def lose_the_gpu(self):
            internals.gpu_of(self.session).cuda.device._machine.fail_next("cudaStreamSynchronize", 700)

    def deployer(model, replicas=1, **options):
        deployment = serve.Model.options(
            Watched,
            num_replicas=replicas,
            ray_actor_options={"num_gpus": 0.25 * on_gpu},
            health_check_period_s=0.5,
            graceful_shutdown_wait_loop_s=0.1,
        )
        options = {"device": "cuda:0" if on_gpu else "emulator", "profiles": PROFILES} | options
        return serve.start(deployment.bind(model.SerializeToString(), name="m", cache_dir=tmp_path, **options))

    yield deployer
    ray.serve.delete("default")


def replicas_of(handle, count, other_than=()):
    """Each replica's statistics by process id, once that many answer."""
    found = {}
    while len(found) < count:
        pid, stats = handle.identify.remote().result(timeout_s=PATIENCE)
        if pid not in other_than:
            found[pid] = stats
    return found


def request(path, body=None, **headers):
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    try:
        response = urllib.request.urlopen(urllib.request.Request(f"http://{ADDRESS}{path}", data, headers))
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.read().decode()


def as_json(x, name="x", datatype="FP32"):
    return {"inputs": [{"name": name, "datatype": datatype, "shape": list(x.shape), "data": x.tolist()}]}


def output_of(text):
    (output,) = json.loads(text)["outputs"]
    return np.array(output["data"], np.float32).reshape(output["shape"])


def test_tritonclient_gets_right_answers_and_bad_requests_get_their_cause(deploy):
    import tritonclient.http as triton

    handle = deploy(ONE_ENGINE, max_request_bytes=10_000)
    with triton.InferenceServerClient(ADDRESS) as client:
        assert client.is_server_live()
        assert client.is_server_ready()
        assert client.is_model_ready("m")
        assert not client.is_model_ready("other")
        assert client.get_server_metadata()["name"] == "trt_ep"
        assert client.get_model_metadata("m")["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 8]}]
        for binary in (True, False):
            feed = rows(3, seed=binary)
            x = triton.InferInput("x", [3, 8], "FP32").set_data_from_numpy(feed["x"], binary_data=binary)
            result = client.infer("m", [x], outputs=[triton.InferRequestedOutput("y", binary)], request_id="7")
            assert_same(result.as_numpy("y"), EXPECTED.run(None, feed)[0])
            assert result.get_response()["id"] == "7"

    infer = "/v2/models/m/infer"
    for arguments, status, cause in (
        ((infer, b"{"), 400, "not valid JSON"),
        ((infer, as_json(floats(2, 7))), 400, "must have shape [N, 8]"),
        ((infer, as_json(floats(2, 8), datatype="FP64")), 400, "must be tensor(float)"),
        ((infer, as_json(floats(2, 8), name="z")), 400, "['x']) are missing"),
        ((infer, as_json(floats(2, 8)) | {"outputs": [{"name": "yy"}]}), 400, "Did you mean 'y'"),
        ((infer, as_json(floats(200, 8))), 413, "max_request_bytes"),
        ((infer,), 405, "POST"),
        (("/v2/models/other/infer", b"{}"), 404, "only the model 'm'"),
        (("/v1",), 404, "no route"),
        (("/a/b/v2",), 404, "no route"),
    ):
        got, text = request(*arguments)
        assert (got, cause in json.loads(text)["error"]) == (status, True), text

    assert_same(handle.infer.remote(rows(2)).result()["y"], EXPECTED.run(None, rows(2))[0])
    with pytest.raises(InvalidArgument, match="must have shape"):
        handle.infer.remote({"x": floats(2, 7)}).result()


def test_an_application_may_have_a_route_prefix(ray, deploy):
    from trt_ep import serve

    deployment = serve.Model.options(ray_actor_options={"num_gpus": 0})
    ray.serve.start(http_options={"host": "127.0.0.1", "port": 8000})
    ray.serve.run(
        deployment.bind(ONE_ENGINE.SerializeToString(), device="emulator", profiles=PROFILES), route_prefix="/a"
    )
    assert [request(path)[0] for path in ("/a/v2", "/a/v2/models/model", "/a/b/v2")] == [200, 200, 404]


def test_two_replicas_build_once_and_outlive_the_death_of_one(deploy):
    handle = deploy(ONE_ENGINE, replicas=2)
    before = replicas_of(handle, 2)
    assert sorted((stats.engine_builds, stats.cache_hits, stats.contexts) for stats in before.values()) == [
        (0, 1, 1),
        (1, 0, 1),
    ]
    answered, stop = threading.Semaphore(0), threading.Event()

    def load(thread):
        seed = thread
        while not stop.is_set():
            feed = rows(1 + (seed := seed + 4) % 7, seed)
            status, text = request("/v2/models/m/infer", as_json(feed["x"]))
            if status != 500:  # The answer to a request that was inside the dying replica.
                assert_same(output_of(text), EXPECTED.run(None, feed)[0])
                answered.release()

    def await_answers():
        while answered.acquire(blocking=False):
            pass
        assert all(answered.acquire(timeout=PATIENCE) for _ in range(40))

    with ThreadPoolExecutor(4) as pool:
        clients = pool.map(load, range(4))
        try:
            await_answers()
            os.kill(min(before), 9)
            await_answers()
            (replacement,) = replicas_of(handle, 1, other_than=before).values()
            await_answers()
        finally:
            stop.set()
        list(clients)
    assert (replacement.engine_builds, replacement.cache_hits) == (0, 1)


def test_a_bad_request_fails_no_other_in_its_batch(deploy):
    model = make_model("(int64[N] i) => (float[N,8] y) { y = Gather(table, i) }", table=floats(10, 8))
    handle = deploy(model, exclude_ops=["Gather"], max_batch_size=4, batch_wait_timeout_s=PATIENCE)

    def send_together(*indices):
        return [handle.infer.remote({"i": np.array(each)}) for each in indices]

    for each, answer in zip(indices := ([1], [2, 3], [4], [5, 6, 7]), send_together(*indices), strict=True):
        assert_same(answer.result()["y"], floats(10, 8)[each])
    assert handle.stats.remote().result().fallback_runs == 1

    malformed, out_of_range, *good = send_together([[1]], [99], [0], [8], [9])
    for index, answer in zip((0, 8, 9), good, strict=True):
        assert_same(answer.result()["y"], floats(10, 8)[[index]])
    with pytest.raises(InvalidArgument, match="must have shape"):
        malformed.result()
    with pytest.raises(InvalidArgument, match="out of data bounds"):
        out_of_range.result()


def test_a_replica_with_a_sticky_error_is_replaced(deploy):
    handle = deploy(ONE_ENGINE, device="emulator")
    before = replicas_of(handle, 1)
    handle.lose_the_gpu.remote().result()
    with pytest.raises(DeviceLost, match="restart the process"):
        handle.infer.remote(rows(2)).result()
    replicas_of(handle, 1, other_than=before)
    assert_same(handle.infer.remote(rows(2)).result()["y"], EXPECTED.run(None, rows(2))[0])
