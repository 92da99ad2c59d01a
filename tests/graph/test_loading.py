"""Model files: bad ones, external data, limits and size."""

import io
import os
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest
from internals import state_of
from support import (
    HEAVY,
    ONE_ENGINE,
    WIDE,
    assert_runs_right,
    assert_same,
    engines,
    floats,
    make_model,
    reference,
    rows,
    run_python,
    save_with_external_data,
)
from systems import link, linux_only

import trt_ep
from trt_ep.graph.io import limits

BYTES = WIDE.SerializeToString()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (BYTES[: len(BYTES) // 2], "truncated"),
        (b"\n<!DOCTYPE html><html>Not found</html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "git lfs pull"),
        (b"PK\x03\x04" + bytes(range(256)), "another kind of file"),
    ],
    ids=["missing", "empty", "truncated", "html", "lfs", "zip"],
)
def test_a_bad_file_gets_one_message_that_names_it(open_session, tmp_path, capfd, content, cause):
    path = tmp_path / "suspect.onnx"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(trt_ep.TrtEpError, match=rf"suspect\.onnx.*{cause}"):
        open_session(path)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("graph", "cause"),
    [("a = Neg(y) y = Neg(a)", "cycle"), ("y = Add(x, ghost)", "'ghost'"), ("y = Conjure(x)", "Conjure")],
)
def test_an_invalid_graph_is_named(open_session, graph, cause):
    with pytest.raises(trt_ep.TrtEpError, match=cause):
        open_session(make_model(f"(float[2] x) => (float[2] y) {{ {graph} }}"))


@pytest.mark.parametrize("form", [bytes, bytearray, io.BytesIO, onnx.ModelProto.FromString])
def test_models_in_memory(open_session, form):
    assert_runs_right(open_session(form(BYTES)), WIDE, rows(2))


def test_missing_short_and_escaping_external_data(open_session, tmp_path):
    path = save_with_external_data(WIDE, tmp_path / "model")
    weights, elsewhere = path.with_name("weights.bin"), tmp_path / "elsewhere.bin"
    weights.rename(elsewhere)
    with pytest.raises(trt_ep.TrtEpError, match=r"weights\.bin, which is missing"):
        open_session(path)
    weights.write_bytes(elsewhere.read_bytes()[:100])
    with pytest.raises(trt_ep.TrtEpError, match=r"'weights\.bin' is truncated.*'w'"):
        open_session(path)
    weights.unlink()
    link(weights, elsewhere)
    with pytest.raises(trt_ep.TrtEpError, match="outside its folder"):
        open_session(path)
    for location in ("../elsewhere.bin", str(elsewhere)):
        model = onnx.load(path, load_external_data=False)
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(trt_ep.TrtEpError, match="outside its folder"):
            open_session(path)


def test_a_model_and_its_data_may_both_be_links(open_session, tmp_path):
    save_with_external_data(WIDE, tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "weights.bin"):
        (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / name[::-1])
        link(tmp_path / "snapshot" / name, tmp_path / "blobs" / name[::-1])
    assert_runs_right(open_session(tmp_path / "snapshot/model.onnx"), WIDE, rows(2))


def test_a_session_keeps_its_model_when_the_files_go(open_session, tmp_path):
    path = save_with_external_data(WIDE, tmp_path / "model")
    session = open_session(path)
    path.write_bytes(ONE_ENGINE.SerializeToString())
    path.with_name("weights.bin").unlink()
    assert_runs_right(session, WIDE, rows(2))


@pytest.mark.parametrize("has_temporary_folder", [True, False])
def test_a_session_keeps_a_large_model_that_is_overwritten(open_session, tmp_path, monkeypatch, has_temporary_folder):
    path = tmp_path / "model.onnx"
    onnx.save(HEAVY, path)
    with monkeypatch.context() as patch:
        if not has_temporary_folder:
            patch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
        session = open_session(path)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size // 2))
        file.truncate()
    assert_runs_right(session, HEAVY, {"x": floats(2, 512)}, tolerance=1e-3)


@linux_only("way to truncate a mapped file")
def test_external_data_that_is_truncated_and_then_deleted_is_an_error(open_session, tmp_path):
    path = save_with_external_data(WIDE, tmp_path / "model")
    session = open_session(path)
    path.with_name("weights.bin").write_bytes(b"")
    path.with_name("weights.bin").unlink()
    with pytest.raises(trt_ep.TrtEpError, match="overwritten"):
        session.run(None, rows(2))


@linux_only("limit on open files that a model could reach")
def test_data_files_take_no_descriptors(open_session, tmp_path):
    weights = {f"w{index}": floats(8, seed=index) for index in range(200)}
    model = make_model(f"(float[N,8] x) => (float[N,8] y) {{ y = Sum(x, {', '.join(weights)}) }}", **weights)
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    onnx.save(copy, tmp_path / "m.onnx", save_as_external_data=True, all_tensors_to_one_file=False, size_threshold=0)
    session = open_session(tmp_path / "m.onnx")
    assert [file.path for file in psutil.Process().open_files() if Path(file.path).name in weights] == []
    assert_runs_right(session, model, rows(2))


@pytest.mark.parametrize(
    "name",
    [
        "权重".encode(),
        *(pytest.param(name, marks=linux_only("such names")) for name in (b"caf\xe9\xe9\xe9", rb"a\xe9b")),
    ],
)
def test_a_data_file_may_have_any_name_in_any_locale(tmp_path, name):
    path = save_with_external_data(WIDE, tmp_path / "model")
    path.write_bytes(path.read_bytes().replace(b"weights", name + b"s"))
    path.with_name("weights.bin").rename(path.with_name(os.fsdecode(name + b"s.bin")))
    code = """
        import sys, trt_ep
        from support import WIDE, assert_runs_right, rows
        for _ in ("cold", "warm"):
            assert_runs_right(trt_ep.InferenceSession(sys.argv[1], device="emulator"), WIDE, rows(2))
    """
    run_python(code, path, LC_ALL="C", PYTHONCOERCECLOCALE="0", PYTHONUTF8="0")


def test_external_data_overwritten_in_place_is_an_error_and_not_a_new_answer(open_session, tmp_path):
    path = save_with_external_data(WIDE, tmp_path / "model")
    session = open_session(path)
    with path.with_name("weights.bin").open("r+b") as file:
        file.write(bytes(64))
    os.utime(path.with_name("weights.bin"), (0, 0))
    with pytest.raises(trt_ep.TrtEpError, match="overwritten"):
        session.run(None, rows(2))


@pytest.mark.parametrize("is_put_back", [False, True])
def test_weights_that_are_overwritten_while_partitioning_never_reach_the_cache(
    open_session, tmp_path, monkeypatch, is_put_back
):
    from trt_ep.compiler import partitioner

    path = save_with_external_data(WIDE, tmp_path / "live")
    weights, describe = path.with_name("weights.bin"), partitioner.describe
    original = weights.read_bytes()

    def overwrite(data, seconds):
        with weights.open("r+b") as file:
            file.write(data)
        os.utime(weights, (seconds, seconds))

    def describe_during_a_deployment(*arguments):
        overwrite(bytes(64), 1)
        partitioning = describe(*arguments)
        if is_put_back:
            overwrite(original, 2)
        return partitioning

    with monkeypatch.context() as patch, nullcontext() if is_put_back else pytest.raises(trt_ep.TrtEpError):
        patch.setattr(partitioner, "describe", describe_during_a_deployment)
        open_session(path, exclude_ops=["MatMul"])
    untouched = open_session(save_with_external_data(WIDE, tmp_path / "copy"), exclude_ops=["MatMul"])
    assert_runs_right(untouched, WIDE, rows(2))


def nested_functions(depth, calls):
    functions = [
        f'<domain: "f", opset_import: ["": 17, "f": 1]> F{level} (t0) => (t{calls}) {{ '
        + " ".join(f"t{i + 1} = {f'f.F{level - 1}' if level else 'Neg'}(t{i})" for i in range(calls))
        + " }"
        for level in range(depth)
    ]
    graph = f"(float[2] x) => (float[2] y) {{ y = f.F{depth - 1}(x) }} {' '.join(functions)}"
    return make_model(graph, domains=', "f": 1')


def test_limits_count_what_functions_expand_to(open_session):
    with pytest.raises(trt_ep.TrtEpError, match=f"more than {limits.MAX_NODES:,} nodes"):
        open_session(nested_functions(depth=12, calls=10))
    with pytest.raises(trt_ep.TrtEpError, match=f"more than {limits.MAX_NESTING} deep"):
        open_session(nested_functions(depth=2000, calls=1))
    deepest = nested_functions(depth=limits.MAX_NESTING, calls=1)
    assert_runs_right(open_session(deepest), deepest, {"x": floats(2)})


def test_the_number_of_queries_grows_linearly(open_emulated, monkeypatch):
    from partitioning import chain

    from trt_ep.compiler.builder.worker import Worker

    query, asked = Worker.query, []
    monkeypatch.setattr(
        Worker, "query", lambda worker, model, sizes: asked.append(len(model)) or query(worker, model, sizes)
    )
    totals = []
    for nodes in (1000, 4000):
        asked.clear()
        assert len(engines(open_emulated(chain(nodes)))) == nodes // 200 + 1
        totals.append(sum(asked))
    assert totals[1] < 4.5 * totals[0]


@pytest.mark.large
def test_a_chain_long_enough_to_overflow_the_builders_usual_stack(open_session):
    nodes = " ".join(f"t{i + 1} = {('Tanh', 'Neg')[i % 2]}(t{i})" for i in range(5000))
    model = make_model(f"(float[4] t0) => (float[4] t5000) {{ {nodes} }}")
    session = open_session(model)
    assert_runs_right(session, model, {"t0": floats(4)})
    assert session.explain().node_share == 1


@pytest.mark.large
def test_a_model_over_2_gb(open_session, tmp_path):
    size, width = 180_000, 1024
    lookups = " ".join(f"g{i} = Gather(w{i}, ids)" for i in range(3))
    model = make_model(f"(int64[2] ids) => (float[2,{width}] y) {{ {lookups} y = Sum(g0, g1, g2) }}")
    tables = np.memmap(tmp_path / "weights.bin", np.float32, "w+", shape=(3, size, width))
    tables[:, [0, -1]] = floats(3, 2, width)
    tables.flush()
    for i in range(3):
        tensor = model.graph.initializer.add(name=f"w{i}", data_type=1, dims=[size, width], data_location=1)
        for key, value in {
            "location": "weights.bin",
            "offset": i * tables[0].nbytes,
            "length": tables[0].nbytes,
        }.items():
            tensor.external_data.add(key=key, value=str(value))
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    assert tables.nbytes > 2**31
    session, feed = open_session(tmp_path / "model.onnx"), {"ids": np.array([0, size - 1])}
    assert_same(session.run(None, feed), reference(tmp_path / "model.onnx").run(None, feed))
    assert session.stats().engine_runs == 1


def test_a_large_models_graph_is_freed_after_its_builds_and_loaded_again_for_the_next(
    open_session, growing, monkeypatch
):
    monkeypatch.setattr("trt_ep.compiler.source._MIN_BYTES_TO_RELEASE", 0)
    monkeypatch.setattr("trt_ep.api.session_state._tick", lambda *arguments: None)
    session = open_session(WIDE)
    state = state_of(session)
    state.maintain(trim=False)
    assert state.program.source.is_loaded
    assert_runs_right(session, WIDE, rows(2))
    state.maintain(trim=False)
    assert not state.program.source.is_loaded
    assert_runs_right(session, WIDE, rows(500))
    assert (session.stats().engine_builds, session.stats().fallback_runs) == (2, 0)
