"""trt-ep exec runs a program as python does, with its sessions on TensorRT."""

import json
import os
import subprocess
import sys
import textwrap

import onnx
import pytest
from support import PATIENCE, ROOT, STATIC, finish, python_path
from systems import CTRL_C_STATUS, IS_WINDOWS, OWN_CONSOLE, press_ctrl_c

EMULATED = ["--device", "emulator", "--min-engine-nodes", "1"]
NO_SESSION = "trt-ep: the program opened no ONNX Runtime session.\n"
INFERS = """
    import numpy as np
    from onnxruntime import InferenceSession

    def infer(runs=1):
        session = InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
        for _ in range(runs):
            session.run(None, {"x": np.ones((2, 8), np.float32)})
"""


@pytest.fixture
def start(tmp_path):
    """Writes program/main.py, and starts Python in the folder above it."""
    onnx.save(STATIC, tmp_path / "model.onnx")
    for folder in ("program", "site", "temporary"):
        (tmp_path / folder).mkdir()

    def starter(code, *words):
        (tmp_path / "program/main.py").write_text(
            "".join(map(textwrap.dedent, [code] if isinstance(code, str) else code))
        )
        paths = {"PYTHONPATH": python_path(ROOT, tmp_path / "site"), "TMPDIR": str(tmp_path / "temporary")}
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **OWN_CONSOLE}
        return subprocess.Popen([sys.executable, *words], cwd=tmp_path, env=os.environ | paths, **streams)

    return starter


def under_exec(*words):
    return "-m", "trt_ep", "exec", *words


@pytest.mark.parametrize(
    ("target", "ending", "status"),
    [
        (["program/main.py"], "1 / 0", 1),
        (["-m", "program.main"], "sys.exit(7)", 7),
        (["program/main.py"], "sys.exit(-2)", 2**32 - 2 if IS_WINDOWS else 254),
    ],
    ids=["script", "module", "negative"],
)
def test_it_behaves_as_python_does(start, tmp_path, target, ending, status):
    (tmp_path / "site/sitecustomize.py").write_text("own = True")
    code = f"""
        import sys, sitecustomize
        print(__name__, __file__, __package__, sys.argv, sys.path, sys.modules["__main__"].__dict__ is globals())
        print(sitecustomize.own, sorted({{"numpy", "onnxruntime", "trt_ep"}} & set(sys.modules)))
        {ending}
    """
    words = [*target, "--device", "mine", "-h", "--", "-m", "", "*", "~", 'a "b" \\']
    expected = finish(start(code, *words), status)
    out, err = finish(start(code, *under_exec(*EMULATED, *words)), status)
    notice, _, rest = err.partition("\n")
    assert (out, rest, "not a GPU" in notice) == (expected[0], expected[1] + NO_SESSION, True)


def test_the_summary_has_collected_sessions_and_survives_ctrl_c(start, tmp_path):
    code = """
        import gc, signal, onnxruntime
        infer(2), infer(), gc.collect()
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath = "optimized.onnx"
        InferenceSession("model.onnx", options)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        print("ready", flush=True)
        while True:
            sum(range(1000))
    """
    process = start([INFERS, code], *under_exec(*EMULATED, "--verify", "--cache-dir", "plans", "program/main.py"))
    assert process.stdout.readline() == "ready\n"
    press_ctrl_c(process)
    traceback, _, summary = finish(process, CTRL_C_STATUS)[1].partition("trt-ep: what ran where\n")
    assert traceback.endswith("KeyboardInterrupt\n")
    for words in (
        "model.onnx (2 sessions)",
        "1 TensorRT engine, 0 fallback steps",
        "Runs: 3 (of engines: 3; of fallback steps: 0). Engines built: 1. From the cache: 1.",
        "Step 1: ",
        "On ONNX Runtime, without TensorRT: its session writes an optimized model",
    ):
        assert words in summary
    assert list((tmp_path / "plans").rglob("*.engine"))


def test_killing_the_command_ends_the_program(start):
    code = """
        import time
        print(flush=True)
        time.sleep(1000)
    """
    process = start(code, *under_exec(*EMULATED, "program/main.py"))
    assert process.stdout.readline()
    process.kill()
    assert process.communicate(timeout=PATIENCE)[0] == ""  # The program's stdout closes only as it ends.


def test_processes_that_the_program_starts_are_patched_and_reported(start, tmp_path):
    code = """
        import multiprocessing
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                pool.map(infer, [2])
    """
    words = under_exec(*EMULATED, "--json", "--provider-option", "trt_op_types_to_exclude=Tanh", "program/main.py")
    (record,) = json.loads(finish(start(["import trt_ep.api.session\n", INFERS, code], *words))[1].partition("\n")[2])
    assert (record["counts"]["engine_runs"], record["counts"]["fallback_runs"]) == (2, 2)
    assert not list((tmp_path / "temporary").glob("trt_ep*"))


def test_without_a_gpu_it_says_so_and_runs_on_onnxruntime(no_gpu, start):
    _, err = finish(start([INFERS, "infer()"], *under_exec("program/main.py")))
    assert "The program runs on ONNX Runtime, without TensorRT. To build and check" in err.splitlines()[0]
    assert "On ONNX Runtime, without TensorRT: CUDA finds no GPU" in err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--strict"], "no GPU"), (["--device", "0"], "no GPU"), (["--provider-option", "trt_fp16=1"], "Did you mean")],
)
def test_flags_that_cannot_hold_stop_it_before_the_program_starts(no_gpu, start, flags, cause):
    out, err = finish(start("print('started')", *under_exec(*flags, "program/main.py")), 1)
    assert (out, cause in err) == ("", True)
