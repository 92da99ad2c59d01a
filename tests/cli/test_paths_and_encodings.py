"""Paths and names that a machine's limits or its code page could garble."""

import json
import os
import subprocess
import sys

import onnx
import pytest
from click.testing import CliRunner
from support import ROOT, STATIC, TWO_ENGINES, python_path, save_with_external_data
from systems import windows_only

from trt_ep.cli import main
from trt_ep.host import system

EMULATED = ("--device", "emulator", "--min-engine-nodes", "1")
AWKWARD = "Zoë's modèles (模型) & co"


def cli(*words):
    result = CliRunner().invoke(main, [*map(str, words), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_caches_bundles_and_compiled_files_may_have_long_and_awkward_paths(tmp_path):
    folder = tmp_path / AWKWARD.ljust(230 - len(str(tmp_path)), "o")  # Wine cannot resolve a much longer one.
    model = save_with_external_data(STATIC, folder)
    compiled, bundle = folder / AWKWARD / f"{AWKWARD}.onnx", folder / f"{AWKWARD * 2}.zip"
    assert min(len(str(compiled)), len(str(bundle))) > 260
    cli("build", model, *EMULATED, "--cache-dir", folder / "first", "--output", compiled)
    exported = cli("cache", "export", bundle, "--cache-dir", folder / "first")
    assert cli("cache", "import", bundle, "--cache-dir", folder / "second") == exported
    ran = cli("run", model, *EMULATED, "--cache-dir", folder / "second", "--check")
    assert (ran["stats"]["engine_builds"], ran["stats"]["cache_hits"]) == (0, 1)
    assert cli("run", compiled, "--device", "emulator", "--source", model, "--check")["stats"]["engine_runs"] == 1


@windows_only("a limit of 260 characters")
@pytest.mark.parametrize(
    ("path", "long"),
    [
        ("D:/a b/../c", r"\\?\D:\c"),
        (r"\\server\share\c", r"\\?\UNC\server\share\c"),
        (r"\\?\D:\c", r"\\?\D:\c"),
    ],
)
def test_each_kind_of_path_has_its_long_form(path, long):
    """Wine has no such limit, so the form is all that it can check."""
    assert str(system.long_path(path)) == long


def test_a_name_that_the_streams_encoding_lacks_is_escaped(tmp_path):
    model = onnx.ModelProto.FromString(TWO_ENGINES.SerializeToString())
    next(node for node in model.graph.node if node.op_type == "Det").name = "é模"
    onnx.save(model, tmp_path / "model.onnx")
    command = [sys.executable, "-m", "trt_ep", "explain", tmp_path / "model.onnx", *EMULATED]
    environment = os.environ | {"PYTHONIOENCODING": "cp1252", "PYTHONPATH": python_path(ROOT)}
    assert rb"\u6a21 (Det)" in (printed := subprocess.check_output(command, env=environment))
    assert "é".encode("cp1252") + rb"\u6a21" in printed
