"""Names, shapes and numbers as they come: from a stranger's model, or from a keyboard."""

import json
import logging
import math
import os
import zipfile

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from support import ONE_ENGINE, TWO_ENGINES, floats, make_model
from systems import IS_WINDOWS

import trt_ep
from trt_ep.cli import main
from trt_ep.errors import OptionError
from trt_ep.spec.shape_text import named_ranges, named_shapes

NASTY = '\x1b]0;title\x07\x9b2J\r\nforged\u202e"&#27;'
NASTY_FILE = "\x9b2J\u202e&#27;" if IS_WINDOWS else NASTY  # Windows allows the rest in no file's name.


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(ONE_ENGINE, "one.onnx")


def cli(*words, status=0):
    result = CliRunner().invoke(main, words, catch_exceptions=False, color=True)
    assert result.exit_code == status, result.output
    assert_plain((result.stdout_bytes + result.stderr_bytes).decode().replace(os.linesep, "\n"))
    return result


def assert_plain(text):
    assert [line for line in text.split("\n") if not line.isprintable() or line.startswith("forged")] == []


def nasty_model():
    model = onnx.ModelProto.FromString(TWO_ENGINES.SerializeToString())
    graph = model.graph
    for node in graph.node:
        node.name = node.output[0]
    for named in (*graph.input, *graph.output, *graph.initializer, *graph.node):
        named.name += NASTY
    for names in (names for node in graph.node for names in (node.input, node.output)):
        names[:] = [name + NASTY for name in names]
    graph.input[0].type.tensor_type.shape.dim[0].dim_param += NASTY
    return model


def test_no_command_passes_on_a_models_control_characters():
    onnx.save(nasty_model(), name := f"model{NASTY_FILE}.onnx")
    assert r"x\x1b]0;title\x07" in cli("run", name, "--check", "--min-engine-nodes", "1").stdout
    assert "&#" not in cli("explain", name, "--dot", "--dump", "dumped", "--min-engine-nodes", "1").stdout
    assert len(cli("run", name, "--strict", status=1).stderr.splitlines()) > 2
    cli("build", name, "--min-engine-nodes", "1", "--cache-dir", "empty", status=1)
    cli("build", name, "--shape", "2x8", "--min-engine-nodes", "1", "--output", f"compiled{NASTY_FILE}.onnx")
    cli("cache", "list")
    entries = json.loads(cli("cache", "list", "--json").stdout)
    for entry in entries:
        cli("cache", "show", entry["key"])
    assert {entry["model"] for entry in entries} == {name}
    assert list(json.loads(cli("explain", name, "--json").stdout)["partitions"][0]["inputs"]) == [f"x{NASTY}"]


@pytest.mark.small_engines
def test_no_error_or_log_passes_on_a_models_control_characters(open_session, caplog, capfd):
    caplog.set_level(logging.DEBUG, "trt_ep")
    unknown, dangling, wrong = nasty_model(), nasty_model(), nasty_model()
    unknown.graph.node[1].op_type += NASTY
    dangling.graph.node[1].input[0] += "?"
    wrong.graph.initializer[-1].CopyFrom(onnx.numpy_helper.from_array(np.array([0, 3, 3]), f"square{NASTY}"))
    for model in (unknown, dangling, wrong):
        with pytest.raises(trt_ep.TrtEpError, match=r"\\x1b") as raised:
            open_session(model).run(None, {f"x{NASTY}": floats(2, 8)})
        assert_plain(str(raised.value))
    assert any(r"\x1b" in message for message in caplog.messages)
    assert_plain("\n".join([*caplog.messages, *capfd.readouterr()]))


def test_every_output_is_saved_under_a_safe_name_of_its_own():
    kept = ["/model/out:0", "y:0", "y", "file", "größe", "a..b", "..%2F..%2Fy", "z.npy"]
    changed = ["../../y", "a\0b", "a\0c", "y.npy", "..\\y", "C:/y", "n" * 70_000]
    nodes = " ".join(f"o{n} = Add(x, c{n})" for n in range(len(kept + changed)))
    outputs = ", ".join(f"float[1] o{n}" for n in range(len(kept + changed)))
    constants = {f"c{n}": np.float32([n]) for n in range(len(kept + changed))}
    model = make_model(f"(float[1] x) => ({outputs}) {{ {nodes} }}", **constants)
    for node, output, name in zip(model.graph.node, model.graph.output, kept + changed, strict=True):
        node.output[0] = output.name = name
    onnx.save(model, "names.onnx")
    np.save("x.npy", np.float32([0]))
    said = cli("run", "names.onnx", "--input", "x=x.npy", "--output", "out.npz").stderr
    with np.load("out.npz") as saved, zipfile.ZipFile("out.npz") as archive:
        assert [saved[key].item() for key in saved.files] == list(range(len(kept + changed)))
        assert saved.files[: len(kept)] == kept
        assert not [name for name in archive.namelist() if "../" in name or "\\" in name]
    assert "The output '../../y' is saved as '..%2F..%2Fy_'." in said


@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        ("image:1x3x64x64", [("image", (1, 3, 64, 64))]),
        ("image = 1 X 3 X 64", [("image", (1, 3, 64))]),
        ("a=1,3,b=[2, 4], c=(8,),d=[],", [("a", (1, 3)), ("b", (2, 4)), ("c", (8,)), ("d", ())]),
        ("0=1,3,1=2\u00d74", [("0", (1, 3)), ("1", (2, 4))]),
        ("input:0:1x8,'mask:0':1*8", [("input:0", (1, 8)), ("mask:0", (1, 8))]),
        ("input:0=[1 8]", [("input:0", (1, 8))]),
        ("a,b=2,max(c,d)=3", [("a,b", (2,)), ("max(c,d)", (3,))]),
        ("a=b:2x2", [("a=b", (2, 2))]),
    ],
)
def test_shapes_as_people_type_them(text, shapes):
    assert named_shapes(text) == shapes


@pytest.mark.parametrize("text", ["", "x=", "x=1x", "x=1x2,3", "x=[1,2", "x=1.5", "x=nan", "x=1xN", "x=" + "9" * 5000])
def test_what_is_no_shape_is_refused(text):
    with pytest.raises(ValueError, match="^" + text[:2]):
        named_shapes(text)


def test_ranges_as_people_type_them():
    assert named_ranges("in:0:1X8:2X8:4X8,N:1:2:3") == [("in:0", ["1X8", "2X8", "4X8"]), ("N", ["1", "2", "3"])]
    assert named_ranges("x=1,8:2,8:4,8,N=5") == [("x", ["1,8", "2,8", "4,8"]), ("N", ["5"])]


@pytest.mark.parametrize(
    "flags",
    [
        ("--shape", "x:5X8"),
        ("--shape", "5,8"),
        ("--shape", "[5, 8]"),
        ("--profile", "x:[1,8]:[5,8]:[9,8]"),
        [word for end in ("min", "opt", "max") for word in ("--provider-option", f"trt_profile_{end}_shapes=x:[5, 8]")],
    ],
)
def test_each_flag_takes_shapes_as_people_type_them(flags):
    assert json.loads(cli("run", "one.onnx", *flags, "--json").stdout)["outputs"] == {"y": "float32[5, 8]"}


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        (("run", "one.onnx", "--check", "--tolerance", "nan"), 2, "not a finite number"),
        (("run", "one.onnx", "--check", "--tolerance", "inf"), 2, "not a finite number"),
        (("bench", "one.onnx", "--seconds", "nan"), 2, "not a finite number"),
        (("run", "one.onnx", "--output", ""), 2, "name is empty"),
        (("cache", "export", ""), 2, "name is empty"),
        (("run", "one.onnx", "--output", "NUL" if IS_WINDOWS else "pipe"), 1, "not a regular file"),
        (("run", "pair.onnx", "--shape", "2x3"), 2, "which input it is for, as NAME=SHAPE: a, b"),
    ],
)
def test_a_bad_flag_gets_one_message(words, status, cause):
    onnx.save(make_model("(float[N] a, float[N] b) => (float[N] y) { y = Add(a, b) }"), "pair.onnx")
    if not IS_WINDOWS:
        os.mkfifo("pipe")
    assert cause in cli(*words, status=status).stderr


@pytest.mark.parametrize(
    "header",
    ["{[]: 1}", "{'descr': (), 'fortran_order': False, 'shape': ()}", "{'descr': '<f4', 1: 2}", "-" * 3000 + "1"],
    ids=["unhashable", "no type", "mixed keys", "deep"],
)
def test_a_damaged_npy_header_gets_one_message(header):
    with open("x.npy", "wb") as file:
        file.write(b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header.encode())
    assert "x.npy is not a whole .npy file" in cli("run", "one.onnx", "--input", "x=x.npy", status=1).stderr


@pytest.mark.parametrize("number", [math.nan, math.inf, -math.inf])
def test_keywords_refuse_what_is_not_finite(open_session, number):
    keywords = ("contexts", "min_engine_nodes", "verify", "device", *["build_timeout"] * (number != math.inf))
    for given in (*({name: number} for name in keywords), {"profiles": [{"N": (1, 2, number)}]}):
        with pytest.raises(OptionError):
            open_session(ONE_ENGINE, **given)
    for name in ("engine_latency", "devices", "memory_bytes"):
        with pytest.raises(OptionError):
            trt_ep.emulator.Emulator(**{name: number})
