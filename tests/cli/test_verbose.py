"""-v says what is built, and why."""

import logging
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from support import ONE_ENGINE, TWO_ENGINES, fail_builds, make_model, rows

from trt_ep.cli import main
from trt_ep.errors import BuildError


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(ONE_ENGINE, "one.onnx")
    onnx.save(TWO_ENGINES, "two.onnx")


def said(line):
    result = CliRunner().invoke(main, f"{line} --device emulator --min-engine-nodes 1", catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return [re.sub(r"[\d.]+ s\b", "T", each.removeprefix("trt-ep: ")) for each in result.stderr.splitlines()]


def test_it_tells_each_build_and_its_cause_and_then_is_off_again():
    assert said("run two.onnx -v --profile N=1:2:4")[:5] == [
        f"{Path.cwd() / 'two.onnx'} is partitioned, because the cache misses: it holds no partitioning",
        "The model has 2 engines and 1 fallback step",
        "Starting on engine 1 of 2, because the cache misses: it holds no engine",
        "Building an engine of 4 nodes for x[1:2:4,8]",
        "That build took T",
    ]
    np.save("x.npy", rows(9)["x"])
    later = said("-v run two.onnx --verbose --profile N=1:2:4 --input x=x.npy")
    assert later.count("Loaded an engine of 4 nodes for x[1:2:4,8]") == 1
    assert "Starting on engine 1 of 2, because x[9,8] is outside its ranges, x[1:2:4,8]" in later
    assert said("run one.onnx") == []
    assert logging.getLogger("trt_ep").propagate


def test_it_names_the_option_that_made_the_cache_miss():
    said("build one.onnx --profile N=1:2:4")
    assert "differs in: precision" in said("build one.onnx --profile N=1:2:4 --fp16 -v")[0]


def test_lines_stay_short_for_a_model_with_many_inputs():
    names = [f"x{index}" for index in range(30)]
    inputs = ", ".join(f"float[N] {name}" for name in names)
    onnx.save(make_model(f"({inputs}) => (float[N] y) {{ y = Sum({', '.join(names)}) }}"), "many.onnx")
    said("build many.onnx --profile N=1:2:4")
    because, building, _ = said("build many.onnx --profile N=1:2:9 -v")[:3]
    assert because.endswith("differs in: profiles")
    assert building == "Building an engine of 1 node for x0[1:2:9] and 29 like it"


def test_it_tells_each_failed_build(monkeypatch):
    failed = []

    def is_wide(model, profiles):
        failed.extend(profiles if profiles[-1][0][0].max > 100 else ())
        return profiles[-1][0][0].max > 100

    fail_builds(monkeypatch, is_wide, BuildError("too wide"))
    assert said("run one.onnx -v").count("That build failed after T: too wide") == len(failed) > 0


def test_tensorrts_lines_come_once_and_its_routine_refusals_never():
    graph = "(int64[N] i, float[2,2] m) => (int64[N] y, float d) { y = Add(i, i) d = Det(m) }"
    onnx.save(make_model(graph), "integers.onnx")
    np.save("i.npy", np.arange(9))
    lines = said("run integers.onnx -v --profile N=1:2:4 --input i=i.npy")
    assert lines.count("That build took T") == 2
    assert [line.partition(": ")[2] for line in lines if ".cpp" in line] == [
        "Make sure input input_0 has Int64 binding.",
        "Make sure output output_0 has Int64 binding.",
    ]


@pytest.mark.parametrize("command", ["", *main.list_commands(None), "cache list"])
def test_every_command_takes_it(command):
    assert "-v, --verbose" in CliRunner().invoke(main, f"{command} --help").stdout
