"""What the cache hits and misses, and how it bears damage, crowds and a full disk."""

import dataclasses
import errno
import hashlib
import os
import shutil
import struct
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from internals import gpu_of
from support import (
    ONE_ENGINE,
    STATIC,
    TWO_ENGINES,
    WIDE,
    assert_runs_right,
    builder_processes,
    finish,
    floats,
    make_model,
    rows,
    run_python,
    save_with_external_data,
    start_python,
)

import trt_ep
from trt_ep.emulator import Emulator
from trt_ep.emulator.facade import EmulatedDevice
from trt_ep.graph import pipeline
from trt_ep.spec.options import BuildOptions
from trt_ep.store.cache import entry, key
from trt_ep.store.cache.folder import Store
from trt_ep.store.cache.key import Key

PROFILES = [{"N": (1, 2, 4)}]


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def entries(cache, kind="*"):
    return sorted(path for path in cache.glob(f"v1/*.{kind}") if path.is_file())


def counts(session):
    return session.stats().engine_builds, session.stats().cache_hits


def leaky(weights, alpha=0.5, width=2):
    graph = f"(float[{width},8] x) => (float[{width},256] y) {{ p = MatMul(x, w) y = LeakyRelu<alpha={alpha}>(p) }}"
    return make_model(graph, w=weights)


@settings(max_examples=12)
@given(st.sampled_from(["weight", "external weight", "attribute", "shape"]), st.integers(0, 8 * 256 - 1))
def test_any_one_change_to_the_model_is_a_miss(change, position):
    weights = floats(8, 256)
    changed = weights.copy()
    changed.view(np.uint32).flat[position] ^= 1
    after = {"attribute": leaky(weights, alpha=0.25), "shape": leaky(weights, width=3)}.get(change, leaky(changed))
    with tempfile.TemporaryDirectory() as folder:

        def builds(model):
            if change == "external weight":
                shutil.rmtree(Path(folder, "m"), ignore_errors=True)
                model = save_with_external_data(model, Path(folder, "m"))
                os.utime(model.with_name("weights.bin"), (1, 1))
            with trt_ep.InferenceSession(model, device=Emulator(), cache_dir=folder) as session:
                return session.stats().engine_builds

        assert [builds(model) for model in (leaky(weights), after, leaky(weights), after)] == [1, 1, 0, 0]


def option(**given):
    return {"providers": [("TensorrtExecutionProvider", given)]}


CHANGES = {
    "precision": {"precision": "fp16"},
    "profile_copies": {"exclusive_profiles": True, "contexts": 2},
    "workspace_bytes": option(trt_max_workspace_size=1 << 28),
    "shared_memory_bytes": option(nv_max_shared_mem_size=1 << 15),
    "optimization_level": option(trt_builder_optimization_level=1),
    "auxiliary_streams": option(trt_auxiliary_streams=0),
    "sparsity": option(trt_sparsity_enable=1),
    "tactic_sources": option(trt_tactic_sources="-CUBLAS,-JIT_CONVOLUTIONS"),
    "preview_features": option(trt_preview_features="ALIASED_PLUGIN_IO_10_03"),
    "hardware_compatible": option(trt_engine_hw_compatible=True),
    "plugins": option(trt_extra_plugin_lib_paths=np.random.mtrand.__file__),
    "weight_streaming": option(nv_weight_streaming_budget="50%"),
    "profiles": {"profiles": [{"N": (1, 3, 4)}]},
}


def test_each_build_option_is_a_miss_that_says_so(open_emulated):
    assert set(CHANGES) == {field.name for field in dataclasses.fields(BuildOptions)} | {"profiles"}
    open_emulated(ONE_ENGINE, profiles=PROFILES)
    for part, keywords in CHANGES.items():
        with pytest.raises(trt_ep.TrtEpError, match=f"differs in: {part} "):
            open_emulated(ONE_ENGINE, build=False, **{"profiles": PROFILES} | keywords)
        assert counts(open_emulated(ONE_ENGINE, **{"profiles": PROFILES} | keywords)) == (1, 0), part


def test_another_tensorrt_version_is_a_miss(open_emulated, monkeypatch):
    edition = gpu_of(open_emulated(STATIC)).cuda.device.edition
    monkeypatch.setattr(edition, "label", "tensorrt_rtx 9.9")
    with pytest.raises(trt_ep.TrtEpError, match=r"edition \(cached: tensorrt_rtx 1.*wanted: tensorrt_rtx 9.9"):
        open_emulated(STATIC, build=False)


def test_a_moved_and_renamed_model_is_a_hit(open_session, tmp_path):
    path = save_with_external_data(WIDE, tmp_path / "before")
    open_session(path, profiles=PROFILES)
    path.rename(path.with_name("other.onnx"))
    path.parent.rename(tmp_path / "after")
    session = open_session(tmp_path / "after/other.onnx", profiles=PROFILES, build=False)
    assert_runs_right(session, WIDE, rows(2))


@pytest.mark.small_engines
def test_new_weights_in_one_partition_rebuild_only_that_one(open_session):
    open_session(TWO_ENGINES, profiles=PROFILES)
    retrained = onnx.ModelProto.FromString(TWO_ENGINES.SerializeToString())
    retrained.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(floats(8, 8, seed=5), "w"))
    session = open_session(retrained, profiles=PROFILES)
    assert counts(session) == (1, 1)
    assert_runs_right(session, retrained, rows(2))


OPEN = """
import sys, trt_ep
profiles = [{"N": (1, 2, 4)}]
with trt_ep.InferenceSession(sys.argv[1], device="emulator", min_engine_nodes=1, profiles=profiles) as session:
    print(session.stats().engine_builds, *(name in sys.modules for name in ("onnx", "trt_ep.compiler.builder.worker")))
"""


@pytest.mark.parametrize("model", [ONE_ENGINE, TWO_ENGINES], ids=["whole", "partitioned"])
def test_keys_agree_across_processes_and_a_warm_start_needs_neither_onnx_nor_a_builder(tmp_path, model):
    onnx.save(model, tmp_path / "m.onnx")
    for seed in "12":
        run_python(
            OPEN,
            tmp_path / "m.onnx",
            PYTHON7f9db187a676bd1a66e36ea03b0c9a9711649035a30fd1c73a99ee831f2786b8SEED=seed,
            TRT_EP_CACHE_DIR=str(tmp_path / seed),
        )
    assert [path.name for path in entries(tmp_path / "1")] == [path.name for path in entries(tmp_path / "2")]
    assert run_python(OPEN, tmp_path / "m.onnx", TRT_EP_CACHE_DIR=str(tmp_path / "1")) == "0 False False"


@pytest.mark.small_engines
def test_a_restarted_session_is_ready_for_the_shapes_it_met(open_session):
    with open_session(TWO_ENGINES) as session:
        assert_runs_right(session, TWO_ENGINES, rows(2), rows(300))
    session = open_session(TWO_ENGINES, on_new_shape="error")
    assert_runs_right(session, TWO_ENGINES, rows(300), rows(1))
    assert (counts(session), builder_processes()) == ((0, 2), [])


def test_with_build_off_a_new_shape_is_an_error_that_says_what_differed(open_session):
    open_session(ONE_ENGINE, profiles=PROFILES).close()
    session = open_session(ONE_ENGINE, build=False)
    with pytest.raises(trt_ep.NewShapeError, match="differs in: profiles"):
        session.run(None, rows(5))
    assert_runs_right(open_session(ONE_ENGINE, build=False, on_new_shape="background"), ONE_ENGINE, rows(5))
    assert builder_processes() == []


def test_an_entry_serves_the_gpus_that_it_was_built_for(open_emulated, monkeypatch):
    open_emulated(STATIC)
    for architecture in ("sm86", "sm120"):
        monkeypatch.setattr(EmulatedDevice, "architecture", architecture)
        assert counts(open_emulated(STATIC, build=False)) == (0, 1)
    monkeypatch.setattr(EmulatedDevice, "architecture", "sm75")
    with pytest.raises(trt_ep.TrtEpError, match="differs in: target"):
        open_emulated(STATIC, build=False)


@pytest.mark.large
def test_six_processes_on_a_cold_cache_build_once(tmp_path):
    onnx.save(ONE_ENGINE, tmp_path / "m.onnx")
    barrier = "import sys, trt_ep.compiler.partitioner, trt_ep.api.session\n"
    barrier += "f = open(sys.argv[2]); print(flush=True); f.read()"
    os.mkfifo(tmp_path / "start")
    start = os.open(tmp_path / "start", os.O_RDWR)
    processes = [start_python(barrier + OPEN, tmp_path / "m.onnx", tmp_path / "start") for _ in range(6)]
    for process in processes:
        process.stdout.readline()
    os.close(start)
    assert sorted(finish(process)[0].split()[0] for process in processes) == ["0"] * 5 + ["1"]


@pytest.mark.large
def test_a_writer_killed_at_any_step_leaves_nothing_in_the_way(open_emulated, tmp_path):
    """Each fork dies at one more of the file operations that a cold start makes in its cache."""
    code = """
    import itertools, os, signal, sys
    import trt_ep, trt_ep.compiler.partitioner, trt_ep.graph.partition.prepared, trt_ep.emulator
    from support import STATIC
    for last in itertools.count():
        if not (child := os.fork()):
            folder, steps = f"{sys.argv[1]}/{last}", itertools.count()
            def die(event, arguments):
                writes = event in ("os.rename", "os.mkdir") or (event == "open" and arguments[2] & os.O_CREAT)
                if writes and str(arguments[0]).startswith(folder) and next(steps) == last:
                    os.kill(os.getpid(), signal.SIGKILL)
            sys.addaudithook(die)
            trt_ep.InferenceSession(STATIC, device="emulator", cache_dir=folder, min_engine_nodes=1).close()
            os._exit(0)
        if os.waitpid(child, 0)[1] != signal.SIGKILL:
            sys.exit(print(last))
    """
    steps = int(run_python(code, tmp_path))
    assert steps >= 8
    for step in range(steps):
        assert_runs_right(open_emulated(STATIC, cache_dir=tmp_path / str(step)), STATIC, rows(2))


@pytest.mark.parametrize("where", [0, 0.0002, 0.02, 0.5, 0.9999])
@pytest.mark.parametrize("damage", ["truncate", "flip"])
def test_any_one_damaged_file_is_a_warning_and_a_rebuild(open_emulated, cache, tmp_path, caplog, damage, where):
    path = save_with_external_data(WIDE, tmp_path / "m")
    with open_emulated(path, profiles=PROFILES) as session:
        session.run(None, rows(2))
    assert {file.suffix for file in entries(cache)} == {".engine", ".partitioning", ".files", ".kernels", ".finding"}
    for file in entries(cache):
        data = bytearray(file.read_bytes())
        at = int(where * len(data))
        data[at:] = b"" if damage == "truncate" else bytes([data[at] ^ 4]) + data[at + 1 :]
        file.write_bytes(data)
        caplog.clear()
        with open_emulated(path, profiles=PROFILES) as session:
            assert_runs_right(session, WIDE, rows(2))
            assert session.stats().engine_builds == (file.suffix == ".engine")
        assert file.name in caplog.text
        assert entry.decode(file.read_bytes(), file.name)


def test_a_plan_that_tensorrt_refuses_is_built_again(open_emulated, emulator, caplog):
    open_emulated(STATIC)
    emulator.fail_next("deserialize_cuda_engine")
    assert counts(open_emulated(STATIC)) == (1, 0)
    assert "refuses the plan" in caplog.text


@pytest.mark.small_engines
def test_a_partitioning_whose_graph_comes_out_differently_is_replaced_when_it_must_build(open_session, monkeypatch):
    """As under another version of onnx."""
    open_session(TWO_ENGINES)
    monkeypatch.setattr(pipeline, "PASSES", (*pipeline.PASSES, lambda model: setattr(model, "ir_version", 9)))
    session = open_session(TWO_ENGINES)
    assert_runs_right(session, TWO_ENGINES, rows(2))
    assert counts(open_session(TWO_ENGINES)) == (0, 2)


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC])
def test_a_folder_that_cannot_be_written_serves_hits_and_costs_only_the_caching(
    open_session, cache, monkeypatch, caplog, code
):
    def refuse(*arguments, **keywords):
        raise OSError(code, os.strerror(code))

    open_session(STATIC).close()
    before = entries(cache)
    for owner, name in ((os, "replace"), (os, "utime"), (Path, "mkdir" if code == errno.EROFS else "touch")):
        monkeypatch.setattr(owner, name, refuse)
    assert counts(open_session(STATIC)) == (0, 1)
    assert_runs_right(open_session(ONE_ENGINE), ONE_ENGINE, rows(2))
    assert os.strerror(code) in caplog.text
    assert entries(cache) == before


def test_eviction_takes_the_least_recently_used_and_only_its_own(cache):
    store, keys = Store(cache, size_limit=3500), [Key("timing", {"n": str(n)}) for n in range(4)]
    (cache / "v1").mkdir(parents=True)
    (cache / "v1/precious.engine").write_bytes(bytes(9000))
    for age, each in enumerate(keys[:3]):
        store.put(each, {}, [bytes(800)])
        os.utime(cache / "v1" / entry.file_name(each), (age, age))
    held = store.get(keys[0])
    store.put(keys[3], {}, [bytes(800)])
    assert [store.get(each) is not None for each in keys] == [True, False, True, True]
    for file in store.surplus(max_size=-1):
        store.remove(file.name)
    assert [path.name for path in entries(cache)] == ["precious.engine"]
    assert held.payloads[0] == bytes(800)


def test_compiled_kernels_are_kept_for_the_next_start(open_emulated, emulator):
    with open_emulated(STATIC) as session:
        session.run(None, rows(2))
    assert emulator.calls["deserialize"] == 0
    open_emulated(STATIC)
    assert emulator.calls["deserialize"] == 1


def test_format_1_has_not_changed(monkeypatch):
    """If this fails, stored caches would miss or be misread. Raise FORMAT_VERSION, and migrate them."""
    monkeypatch.setattr(entry.time, "time", lambda: 1.0)
    stored = Key("layout", {"a": "b"}, {"c": "d"})
    data = b"".join(entry.encode(stored, {"e": 1}, [b"one", b"two"]))
    assert (key.FORMAT_VERSION, *struct.unpack_from("<6sH", data)) == (1, b"TRTEPC", 1)
    assert stored.id == "e39b35e25ca2ebefd78d3b4ce358602a160bf66b1ed99ce4f62c2ec794f9d351"
    assert hashlib.sha256(data).hexdigest() == "7f9db187a676bd1a66e36ea03b0c9a9711649035a30fd1c73a99ee831f2786b8"
