"""Compiled files: written through each route, opened with no source, and refused with a reason."""

import functools
import json
import pickle
import shutil

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    ONE_ENGINE,
    TWO_ENGINES,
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
from systems import link

import trt_ep
from trt_ep.cli import main
from trt_ep.emulator import Emulator
from trt_ep.emulator.facade import EmulatedDevice
from trt_ep.errors import DeviceError, InvalidProtobuf, NewShapeError, OptionError, TrtEpError
from trt_ep.gpu.device import open_gpu, rtx_edition
from trt_ep.store.compiled import writer

TENSORRT = "TensorrtExecutionProvider"
# The fallback has a weight of its own, which is large enough to be kept apart.
MIXED = make_model(
    """(float[N,8] x) => (float[N,8] y, float[3] constant) {
        p = MatMul(x, w)  wide = MatMul(p, v)  shifted = Add(wide, bias)
        back = MatMul(shifted, u)  y = Tanh(back) }""",
    w=floats(8, 8),
    v=floats(8, 2000) / 50,
    bias=floats(2000),
    u=floats(2000, 8) / 50,
    constant=floats(3),
)
onnx.helper.set_model_props(MIXED, {"labels": "cat,dög"})
MIXED.producer_name, MIXED.model_version = "a test", 7
# The branches read different tensors, so they are partitioned apart. Two of their parts have one boundary.
BRANCHED = make_model(
    """(bool use, float[N,2,2] x, float[M,8] first, float[K,4] second) => (float[N] y, float[?,8] z) {
        y, z = If(use) <
            then_branch = a () => (float[N] a1, float[M,8] a2) { d = Det(x) a1 = Neg(d) a2 = MatMul(first, w) },
            else_branch = b () => (float[N] b1, float[K,8] b2) { b1 = Det(x) b2 = MatMul(second, v) }> }""",
    w=floats(8, 8),
    v=floats(4, 8),
)


def compile_to(path, model, *arguments, **keywords):
    keywords = {"device": "emulator", "min_engine_nodes": 1, "cache": False} | keywords
    trt_ep.ModelCompiler(None, model, *arguments, **keywords).compile_to_file(path)
    return path


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compiled")
    options = {"exclude_ops": ["Add"], "profiles": [{"N": (1, 2, np.int64(8))}]}
    compile_to(folder / "embedded.onnx", MIXED, **options)
    compile_to(folder / "beside.onnx", MIXED, False, "weights.bin", **options)
    return folder


@pytest.fixture
def folder(built, tmp_path):
    return shutil.copytree(built, tmp_path / "shipped")


@pytest.fixture
def open_compiled(open_session, on_gpu):
    emulators = []

    def opener(path, source=MIXED, **keywords):
        emulators.append(Emulator(source=source))
        if on_gpu and not open_gpu(0).is_hardware:  # The hybrid device's engines are emulated too.
            open_gpu(0).source = emulators[-1]._source
        return open_session(path, **({} if on_gpu else {"device": emulators[-1]}) | keywords)

    yield opener
    assert not any(emulator.violations for emulator in emulators)


def edit(path, **attributes):
    model = onnx.load(path, load_external_data=False)
    for each in model.graph.node[0].attribute:
        if each.name in attributes:
            each.s = attributes[each.name]
    path.write_bytes(model.SerializeToString())
    return path


@pytest.mark.parametrize("name", ["embedded.onnx", "beside.onnx"])
def test_a_partitioned_model_runs_from_its_file_with_no_build(open_compiled, folder, name):
    session = open_compiled(folder / name)
    assert_runs_right(session, MIXED, rows(1), rows(8))
    assert (session.stats().engine_builds, session.stats().engine_runs, len(engines(session))) == (0, 4, 2)
    assert vars(session.get_modelmeta()).items() >= {"custom_metadata_map": {"labels": "cat,dög"}, "version": 7}.items()
    assert [(arg.name, arg.shape) for arg in session.get_inputs()] == [("x", ["N", 8])]


@pytest.mark.parametrize("name", ["embedded.onnx", "beside.onnx"])
def test_the_file_is_ordinary_onnx(folder, name):
    onnx.checker.check_model(folder / name, full_check=True)
    model = onnx.load(folder / name)
    assert [node.op_type for node in model.graph.node] == ["EPContext", "Add", "EPContext"]
    assert (model.graph.input, model.graph.output) == (MIXED.graph.input, MIXED.graph.output)
    assert (model.producer_name, model.metadata_props[0].value) == ("a test", "cat,dög")
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    assert constants.keys() == {"bias", "constant"}
    assert_same(constants["bias"], floats(2000))
    assert sorted(path.suffix for path in folder.iterdir()) == [".bin", ".engine", ".engine", ".onnx", ".onnx"]


def test_the_format_keeps_its_fields(folder):
    """A change here needs a new version of the format, and a reader for the old."""
    metadata = {entry.key: entry.value for entry in onnx.load(folder / "embedded.onnx").metadata_props}
    manifest = json.loads(metadata["trt_ep.manifest"])
    assert metadata["trt_ep.format"] == "2"
    levels = manifest, manifest["parts"][1], manifest["partitioning"], manifest["partitioning"]["partitions"][1]
    assert [" ".join(level) for level in levels] == [
        "partitioning parts options profiles targets data_file data_digest fixed_sizes in_place",
        "ifs start count profiles receipt frame constants weights",
        "signature symbols partitions verdicts refined broadcasts caches target rules "
        "awaits_ranks is_as_written causes",
        "backend nodes inputs outputs op_types flops reasons digests network notes not_in_fp16 guard "
        "conditions flop_terms modules",
    ]


def test_opening_needs_no_onnx_builder_or_cache(folder):
    code = """
        import sys, trt_ep
        session = trt_ep.InferenceSession(sys.argv[1], device="emulator", cache=False)
        print(len(session.explain().partitions), {"onnx", "trt_ep.compiler.builder.worker"} & set(sys.modules))"""
    assert run_python(code, folder / "embedded.onnx") == "3 set()"


@pytest.mark.small_engines
def test_branches_become_ifs_again(open_compiled, open_session, tmp_path):
    path = compile_to(tmp_path / "out.onnx", BRANCHED, exclude_ops=["Neg"])
    onnx.checker.check_model(path)
    (branching,) = onnx.load(path).graph.node
    assert [sorted(node.op_type for node in each.g.node) for each in branching.attribute] == [
        ["Det", "EPContext", "Neg"],
        ["Det", "EPContext"],
    ]
    inputs = {"x": floats(3, 2, 2), "first": floats(5, 8), "second": floats(2, 4)}
    for session in (open_compiled(path, BRANCHED), open_session(BRANCHED, exclude_ops=["Neg"])):
        assert_runs_right(session, BRANCHED, *(inputs | {"use": np.array(use)} for use in (True, False)))


def test_free_sizes_need_no_profile_and_build_options_come_from_the_file(open_compiled):
    compiler = trt_ep.ModelCompiler(None, TWO_ENGINES, device="emulator", min_engine_nodes=1, precision="fp16")
    pieces = []
    compiler.compile_to_stream(pieces.append)
    assert b"".join(pieces) == compiler.compile_to_bytes()
    session = open_compiled(b"".join(pieces), TWO_ENGINES, contexts=3)
    assert_runs_right(session, TWO_ENGINES, rows(1), rows(700), tolerance=3e-2)
    assert "in fp16" in engines(session)[0].notes


def test_past_protobufs_limit_plans_and_weights_lie_beside(open_compiled, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "PROTOBUF_LIMIT", 5000)
    path = compile_to(tmp_path / "new" / "out.onnx", MIXED, exclude_ops=["Add"])
    assert sorted(each.suffix for each in path.parent.iterdir()) == [".data", ".engine", ".engine", ".onnx"]
    assert_runs_right(open_compiled(path), MIXED, rows(3))
    with pytest.raises(OptionError, match="more than the 2 GB"):
        trt_ep.ModelCompiler(None, ONE_ENGINE, device="emulator").compile_to_bytes()


@pytest.mark.parametrize("route", ["entries", "options", "no GPU"])
@pytest.mark.small_engines
def test_a_session_writes_the_file_when_asked(open_session, open_compiled, tmp_path, route):
    source, options, providers = save_with_external_data(TWO_ENGINES, tmp_path / "in"), trt_ep.SessionOptions(), None
    if route == "options":
        wishes = {
            "trt_dump_ep_context_model": True,
            "trt_ep_context_file_path": tmp_path,
            "trt_ep_context_embed_mode": 0,
        }
        providers, path = [(TENSORRT, wishes)], tmp_path / "model_ctx.onnx"
    else:
        options.add_session_config_entry("ep.context_enable", "1")
        options.add_session_config_entry("ep.context_node_name_prefix", "mine_")
        path = tmp_path / "in" / "model_ctx.onnx"
    if route == "no GPU" and trt_ep.get_device() == "CPU":
        with pytest.warns(RuntimeWarning, match="without TensorRT"):
            session = open_session(source, options, device="auto")
    else:
        session = open_session(source, options, providers)
    assert_runs_right(session, TWO_ENGINES, rows(2))
    assert_runs_right(open_compiled(path, source), TWO_ENGINES, rows(5))
    assert onnx.load(path).graph.node[0].name.startswith("trt_ep" if route == "options" else "mine_")
    assert len(list(tmp_path.glob("*.engine"))) == 2 * (route == "options")
    assert route == "options" or options.get_session_config_entry("ep.context_enable") == "1"


def test_the_commands_write_and_open_it(tmp_path):
    def command(*arguments, status=0):
        result = CliRunner().invoke(main, [*map(str, arguments), "--device", "emulator"], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    source, path = save_with_external_data(ONE_ENGINE, tmp_path), tmp_path / "out.onnx"
    assert f"Wrote {path}" in command("build", source, "--output", path, "--profile", "N=1:2:4", "--target", "sm89")
    assert "x[1:2:4,8]" in command("explain", path)
    assert "Matches" in command("run", path, "--source", source, "--check")
    assert "bare TensorRT loop" in command("bench", path, "--source", source, "--seconds", 0, "--threads", 1)
    assert "--source MODEL" in command("run", path, status=1)
    assert "needs --source" in command("run", path, "--check", status=2)
    assert "already a compiled file" in command("build", path, "--output", tmp_path / "again.onnx", status=1)
    for precious in (source, tmp_path / "weights.bin"):
        assert "would overwrite" in command("build", source, "--output", precious, status=1)
    assert "one model" in command("build", source, "--output", "", status=2)


def test_a_failed_write_leaves_the_old_file_whole(folder, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    before = {path: path.read_bytes() for path in folder.iterdir()}
    monkeypatch.setattr(writer.os, "fsync", full)
    with pytest.raises(TrtEpError, match=r"Cannot write .*embedded\.onnx: No space"):
        compile_to(folder / "embedded.onnx", ONE_ENGINE)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize("policy", ["build", "error"])
def test_a_shape_outside_the_ranges_says_what_the_file_holds(open_compiled, folder, policy):
    session = open_compiled(folder / "embedded.onnx", on_new_shape=policy)
    with pytest.raises(NewShapeError, match=r"compiled for x\[1:2:8,8\], and cannot take x\[9,8\].*trt-ep build"):
        session.run(None, rows(9))
    assert_runs_right(session, MIXED, rows(8))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"verify": True}, "verify needs its source model.*--verify"),
        ({"on_new_shape": "fallback"}, "needs its source model"),
        ({"contexts": 2, "exclusive_profiles": True}, "exclusive profiles for 1 of these 2"),
        ({"providers": [(TENSORRT, {"nv_weight_streaming_budget": "1M"})]}, "nv_weight_streaming_budget=-1"),
        ({"providers": ["CPUExecutionProvider"]}, "needs TensorRT"),
    ],
)
def test_what_only_the_source_could_do_is_an_error(open_compiled, folder, keywords, message):
    with pytest.raises(OptionError, match=message):
        open_compiled(folder / "embedded.onnx", **keywords)


def test_with_no_gpu_it_says_so(folder, no_gpu):
    with pytest.raises(DeviceError, match=r"only TensorRT can run. CUDA finds no GPU"):
        trt_ep.InferenceSession(folder / "embedded.onnx")


def test_the_emulator_needs_the_right_source(open_session, folder):
    with pytest.raises(TrtEpError, match=r"Emulator\(source="):
        open_session(folder / "embedded.onnx", device=Emulator()).run(None, rows(2))
    other = onnx.ModelProto.FromString(MIXED.SerializeToString())
    other.graph.initializer[0].raw_data = bytes(256)
    with pytest.raises(TrtEpError, match="than the model's"):
        open_session(folder / "embedded.onnx", device=Emulator(source=other)).run(None, rows(2))
    travelled = pickle.loads(pickle.dumps(Emulator(source=MIXED)))
    assert_runs_right(open_session(folder / "embedded.onnx", device=travelled), MIXED, rows(2))


def test_another_edition_version_format_or_gpu_is_named(open_emulated, folder, monkeypatch):
    for label, differs in ((b"tensorrt 10.14.1", "edition"), (b"tensorrt_rtx 1.1.0", "version")):
        with pytest.raises(
            DeviceError, match=f"another {differs}.*{label.decode()}.*{rtx_edition().label}.*trt-ep build"
        ):
            open_emulated(edit(folder / "beside.onnx", ep_sdk_version=label))
    data = (folder / "embedded.onnx").read_bytes()
    with pytest.raises(InvalidProtobuf, match=r"format 3 of compiled files.*Upgrade"):
        open_emulated(data.replace(b"trt_ep.format\x12\x012", b"trt_ep.format\x12\x013"))
    monkeypatch.setattr(EmulatedDevice, "architecture", "sm75")
    with pytest.raises(DeviceError, match=r"built for sm80, .* is sm75.*--target sm75"):
        open_emulated(data)


def test_a_plan_that_tensorrt_refuses_says_what_to_run(open_emulated, emulator, folder):
    for _ in range(3):
        emulator.fail_next("deserialize_cuda_engine")
    with pytest.raises(DeviceError, match=r"does not load.*trt-ep build"):
        open_emulated(folder / "embedded.onnx")


def test_paths_cannot_leave_the_folder(open_emulated, folder, tmp_path):
    path = folder / "beside.onnx"
    for plan in folder.glob("*.engine"):
        link(plan, plan.rename(tmp_path / plan.name))
    with pytest.raises(TrtEpError, match="outside its folder"):
        open_emulated(path)
    for location in (f"../{plan.name}", str(tmp_path / plan.name)):
        with pytest.raises(TrtEpError, match="outside its folder"):
            open_emulated(edit(path, ep_cache_context=location.encode()))
    with pytest.raises(OptionError, match="must lie in the compiled file's folder"):
        compile_to(path, MIXED, True, "../weights.bin")


@pytest.mark.parametrize(
    ("pattern", "message"),
    [("*.engine", "the plan in '.*' fails"), ("*.bin", "the weights in '.*' fail"), ("embedded.onnx", "embedded plan")],
)
def test_a_damaged_or_missing_part_is_named(open_emulated, folder, pattern, message):
    part = next(folder.glob(pattern))
    path, data = part if part.suffix == ".onnx" else folder / "beside.onnx", bytearray(part.read_bytes())
    data[3000] ^= 1
    part.write_bytes(data)
    with pytest.raises(InvalidProtobuf, match=f"{message}.*trt-ep build"):
        open_emulated(path)
    part.unlink()
    with pytest.raises(TrtEpError, match=part.name):
        open_emulated(path)


@settings(max_examples=300)
@given(st.data())
def test_any_damage_is_one_clear_error(built, data):
    damaged = bytearray((built / "beside.onnx").read_bytes())
    at = data.draw(st.integers(0, len(damaged) - 1) | st.integers(0, 900))
    damaged[at : at + data.draw(st.sampled_from([1, 1, 1, 9, len(damaged)]))] = data.draw(
        st.sampled_from([bytes([damaged[at] ^ 1 << bit]) for bit in range(8)] + [b""])
    )
    path = built.with_name("damage") / "damaged.onnx"
    if not path.parent.exists():
        shutil.copytree(built, path.parent)
    path.write_bytes(damaged)
    with pytest.raises(TrtEpError):
        trt_ep.InferenceSession(path, device="emulator", cache=False)


@functools.cache
def plan_of(serialized):
    """From TensorRT itself, in a process that sees no GPU: the machine's own may be one that it refuses."""
    code = """
        import sys, tensorrt_rtx as trt
        builder = trt.Builder(logger := trt.Logger(trt.Logger.INTERNAL_ERROR))
        network, config = builder.create_network(0), builder.create_builder_config()
        parser, profile = trt.OnnxParser(network, logger), builder.create_optimization_profile()
        assert parser.parse(bytes.fromhex(sys.argv[1]))
        profile.set_shape("x", (1, 8), (2, 8), (16, 8))
        config.add_optimization_profile(profile)
        print(bytes(builder.build_serialized_network(network, config)).hex())"""
    return bytes.fromhex(run_python(code, serialized.hex(), CUDA_VISIBLE_DEVICES="").splitlines()[-1])


def foreign(model, embed, folder, **attributes):
    """The model's first node as ONNX Runtime's providers would compile it."""
    first = onnx.utils.Extractor(onnx.shape_inference.infer_shapes(model)).extract_model(["x"], ["p"])
    plan = plan_of(first.SerializeToString())
    (folder / "plans").mkdir(exist_ok=True)
    (folder / "plans" / "a..b.engine").write_bytes(plan)
    attributes = {"embed_mode": embed, "ep_cache_context": plan if embed else "plans/a..b.engine"} | attributes
    result = onnx.ModelProto.FromString(model.SerializeToString())
    result.graph.node[0].CopyFrom(
        onnx.helper.make_node("EPContext", ["x"], ["p"], domain="com.microsoft", **attributes)
    )
    result.opset_import.add(domain="com.microsoft", version=1)
    onnx.save(result, folder / "foreign.onnx")
    return folder / "foreign.onnx"


@pytest.mark.parametrize(
    ("embed", "attributes"),
    [
        (1, {"hardware_architecture": "80+"}),
        (0, {"source": "NvTensorRTRTXExecutionProvider", "main_context": 0}),
        (1, {"source": "my_gpu"}),
    ],
)
def test_the_files_of_onnxruntimes_providers_open(open_compiled, tmp_path, embed, attributes):
    session = open_compiled(foreign(ONE_ENGINE, embed, tmp_path, **attributes), ONE_ENGINE)
    assert_same(session.run(None, rows(5)), reference(ONE_ENGINE).run(None, rows(5)))
    assert [part.backend for part in session.explain().partitions] == ["tensorrt", "fallback"]
    assert (session.stats().engine_builds, session.stats().engine_runs) == (0, 1)


@pytest.mark.parametrize(
    ("embed", "attributes", "message"),
    [
        (1, {"source": "QNNExecutionProvider", "ep_cache_context": b"other"}, "compiled for 'QNNExecutionProvider'"),
        (1, {"ep_cache_context": b"ftrt\xff"}, "refuses the engine"),
        (1, {"ep_cache_context": b""}, "holds no engine"),
        (0, {"ep_cache_context": "../a.engine"}, "outside its folder"),
        (0, {"ep_cache_context": "a.stripped.engine"}, "no weights"),
    ],
)
def test_foreign_files_that_cannot_work_say_why(open_compiled, tmp_path, embed, attributes, message):
    with pytest.raises(TrtEpError, match=message):
        open_compiled(foreign(ONE_ENGINE, embed, tmp_path, **attributes), ONE_ENGINE)
