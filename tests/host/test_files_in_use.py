"""Files that are open or mapped while others replace or delete them, which Windows does not simply allow."""

import gc
import json
import shutil

import onnx
import psutil
import pytest
from click.testing import CliRunner
from support import (
    ONE_ENGINE,
    assert_runs_right,
    finish,
    floats,
    make_model,
    rows,
    save_with_external_data,
    start_python,
)
from systems import IS_WINDOWS, windows_only

import trt_ep
from trt_ep.cli import main
from trt_ep.host import system
from trt_ep.store.cache.entry import decode, file_name
from trt_ep.store.cache.folder import Store
from trt_ep.store.cache.key import Key

KEY = Key("engine", {"graph": "one"})
NAME = file_name(KEY)
PROFILES = [{"N": (1, 2, 4)}]
OTHER = make_model("(float[N,8] x) => (float[N,8] y) { p = MatMul(x, w) y = Tanh(p) }", w=floats(8, 8, seed=1))


@pytest.fixture
def store(tmp_path):
    opened = Store(tmp_path / "cache", 1 << 30)
    assert opened.put(KEY, {}, [b"old"])
    return opened


def payload(store):
    return bytes(store.get(KEY).payloads[0])


@pytest.mark.parametrize("change", ["replace", "clear"])
def test_a_reader_keeps_the_whole_entry_that_is_changed_under_it(store, change):
    with system.open_to_read(store.root / "v1" / NAME) as reader:
        if change == "replace":
            assert store.put(KEY, {}, [b"new"])
            assert payload(store) == b"new"
        else:
            assert json.loads(CliRunner().invoke(main, "cache clear --json").stdout)["keys"] == [KEY.id]
        assert decode(reader.read(), NAME).payloads == [b"old"]
    assert [path.name for path in (store.root / "v1").iterdir()] == [NAME] * (change == "replace")


@windows_only("readers that forbid changes")
def test_an_entry_that_another_program_holds_stays_whole_and_the_rest_are_removed(store, caplog):
    other = Key("engine", {"graph": "two"})
    store.put(other, {}, [b"other"])
    with open(store.root / "v1" / NAME, "rb"):
        assert not store.put(KEY, {}, [b"new"])
        result = CliRunner().invoke(main, "cache prune --max-size 0 --json")
    assert (result.exit_code, json.loads(result.stdout)["keys"]) == (0, [other.id])
    assert f"{KEY.id[:12]} stays, since another program has it open" in result.stderr
    assert "Cannot write to the cache" in caplog.text
    assert (payload(store), [path.name for path in (store.root / "v1").iterdir()]) == (b"old", [NAME])


def test_processes_that_write_and_read_one_entry_always_find_it_whole(store):
    code = """
    import pathlib, sys
    from trt_ep.store.cache.folder import Store
    from trt_ep.store.cache.key import Key
    store, key = Store(pathlib.Path(sys.argv[1]), 1 << 30), Key("engine", {"graph": "one"})
    for turn in range(150):
        assert store.put(key, {}, [bytes([turn]) * 100_000])
        assert len(set(store.get(key).payloads[0])) == 1
    """
    processes = [start_python(code, store.root) for _ in range(3)]
    assert [finish(process) for process in processes] == [("", "")] * 3
    assert [path.name for path in (store.root / "v1").iterdir()] == [NAME]


def test_the_cache_can_be_emptied_beside_a_running_session(open_emulated, store):
    open_emulated(ONE_ENGINE, profiles=PROFILES)
    session = open_emulated(ONE_ENGINE, profiles=PROFILES)
    assert session.stats().cache_hits == 1
    assert CliRunner().invoke(main, "cache prune --max-size 0").exit_code == 0
    assert store.files() == []
    assert_runs_right(session, ONE_ENGINE, rows(2), rows(50))
    assert session.stats().engine_runs == 2


def test_a_session_keeps_its_weights_when_another_model_takes_their_place(open_emulated, tmp_path):
    path = save_with_external_data(ONE_ENGINE, tmp_path / "model")
    session = open_emulated(path)
    (path.parent / "weights.bin").rename(tmp_path / "old.bin")
    (tmp_path / "old.bin").unlink()
    save_with_external_data(OTHER, path.parent)
    assert_runs_right(session, ONE_ENGINE, rows(2))
    assert_runs_right(open_emulated(path), OTHER, rows(2))
    assert session.stats().engine_runs == 1


def test_a_compiled_file_can_be_written_again_under_a_session_that_uses_it(open_emulated, tmp_path):
    source, compiled = tmp_path / "model.onnx", tmp_path / "out/model_ctx.onnx"
    onnx.save(ONE_ENGINE, source)
    keywords = {"device": "emulator", "min_engine_nodes": 1, "profiles": PROFILES}
    trt_ep.ModelCompiler(None, source, False, **keywords).compile_to_file(str(compiled))
    names = sorted(compiled.parent.iterdir())
    device = trt_ep.emulator.Emulator(source=source)
    with trt_ep.InferenceSession(compiled, device=device) as before:
        trt_ep.ModelCompiler(None, source, False, **keywords).compile_to_file(str(compiled))
        with trt_ep.InferenceSession(compiled, device=device) as after:
            assert_runs_right(after, ONE_ENGINE, rows(2))
        assert_runs_right(before, ONE_ENGINE, rows(2))
    assert (len(names), sorted(compiled.parent.iterdir())) == (2, names)


@pytest.mark.parametrize("form", ["cold", "warm", "compiled"])
@pytest.mark.small_engines
def test_a_closed_session_holds_none_of_its_files(open_emulated, tmp_path, form):
    graph = "(float[2,8] x, float[64,64] m) => (float[2,512] y, float d) { y = MatMul(x, w) s = Add(m, k) d = Det(s) }"
    folder = tmp_path / "model"
    path = save_with_external_data(make_model(graph, w=floats(8, 512), k=floats(64, 64)), folder)
    keywords = {"device": "emulator", "min_engine_nodes": 1}
    if form != "cold":
        trt_ep.ModelCompiler(None, path, False, "data.bin", **keywords).compile_to_file(str(folder / "compiled.onnx"))
    gc.collect()
    gc.disable()
    try:
        session = open_emulated(folder / "compiled.onnx" if form == "compiled" else path)
        assert is_mapped(folder)
        session.set_providers()
        session.close()
        if not IS_WINDOWS:  # Linux is in no hurry, and leaves the graph to the collector.
            gc.collect()
        assert not is_mapped(folder)
    finally:
        gc.enable()
    shutil.rmtree(folder)


def is_mapped(folder):
    if not IS_WINDOWS:
        return any(each.path.startswith(str(folder)) for each in psutil.Process().memory_maps())
    try:
        for path in folder.iterdir():
            shutil.copy(path, folder.parent / "copy")
            (folder.parent / "copy").replace(path)
    except PermissionError:
        return True
    return False
