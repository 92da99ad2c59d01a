"""The manual's snippets run, and what it points to exists."""

import ast
import inspect
import itertools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from exports import exporter_python
from support import ROOT

import trt_ep
from trt_ep.cli import main
from trt_ep.gpu.device import open_gpu
from trt_ep.self_test.suite import CHECKS

PAGES = {page.stem: page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
# These set up or test the project, or take minutes.
NOT_RUN = ("trt-ep exec your_app", "make ", "pip ", "python -m ", "python benchmarks/")
MARKS = {"serving": pytest.mark.ray, "guide": pytest.mark.models}
WITH_SNIPPETS = [
    name for name, page in PAGES.items() if re.search("^(```python|trt-ep )", page.read_text("utf-8"), re.M)
]


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=MARKS.get(name, pytest.mark.large)) for name in WITH_SNIPPETS],
)
def test_snippets_run(name, tmp_path, on_gpu):
    """A page's blocks run in order. Python blocks that follow each other are one program."""
    if on_gpu and not open_gpu(0).is_hardware and "--source" in PAGES[name].read_text("utf-8"):
        on_gpu = False  # Hybrid engines need a compiled file's source too, which that flag gives only to the emulator.
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "TRT_EP_DEVICE": "cuda:0" if on_gpu else "emulator",
        "RAY_ADDRESS": "local",
        "RAY_OVERRIDE_RESOURCES": '{"GPU": 1, "CPU": 4}',
    }
    blocks = re.findall(r"^```(sh|python)\n(.*?)^```", PAGES[name].read_text("utf-8"), re.MULTILINE | re.DOTALL)
    lines = []
    for kind, group in itertools.groupby(blocks, key=lambda block: block[0]):
        text = "".join(text for _, text in group)
        if kind == "python":
            program = tmp_path / f"page_{len(lines)}.py"
            program.write_text(text)
            text = f"{exporter_python('genai') if 'import torch' in text else 'python'} {program.name}"
        lines += text.splitlines()
    lines = [line for line in lines if not line.startswith(NOT_RUN) and (shutil.which("dot") or "| dot" not in line)]
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    script = "\n".join(["python examples/detector.py detector.onnx", *lines])
    subprocess.run(["bash", "-e", "-o", "pipefail", "-c", script], cwd=tmp_path, env=environment, check=True)


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    for file, anchor in re.findall(r"\]\(([^:#)]*)#?([^:)]*)\)", PAGES[name].read_text("utf-8")):
        text = (PAGES[name].parent / file if file else PAGES[name]).read_text(errors="replace")
        headings = [re.sub(r"[^\w -]", "", line).strip().lower() for line in text.splitlines() if line.startswith("#")]
        assert not anchor or anchor in [heading.replace(" ", "-") for heading in headings], (file, anchor)


def test_every_keyword_is_described():
    parameters = inspect.signature(trt_ep.InferenceSession).parameters.values()
    section = PAGES["api"].read_text("utf-8").split("## ")[1]
    assert re.findall(r"^\| `(\w+)`", section, re.M) == [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]


def test_every_flag_and_variable_is_described():
    page = PAGES["commands"].read_text("utf-8")
    commands = [main.get_command(None, name) for name in main.list_commands(None) if name != "cache"]
    flags = {flag for command in commands for each in command.params for flag in each.opts if flag.startswith("--")}
    assert flags - set(re.findall(r"--[\w-]+", page)) == set()
    source = "".join(path.read_text("utf-8") for path in (ROOT / "trt_ep").rglob("*.py"))
    assert set(re.findall(r'"(TRT_EP_\w+)"', source)) - set(re.findall(r"TRT_EP_\w+", page)) == {"TRT_EP_EXEC"}


def test_the_architecture_names_every_folder_and_lock():
    package, page = ROOT / "trt_ep", PAGES["architecture"].read_text("utf-8")
    assert [path for path in package.glob("*/**/__init__.py") if f"{path.parent.name}/" not in page] == []
    locks = re.compile(r"threading\.(R?Lock|Condition|\w*Semaphore)\(|FileLock\(|process_lock\(")
    holders = {
        path.relative_to(package).as_posix() for path in package.rglob("*.py") if locks.search(path.read_text("utf-8"))
    }
    listed = set(re.findall(r"`(\S+\.py)`", page.split("## Locks")[1].split("\n## ")[0]))
    assert listed == {name for name in holders if not name.startswith(("emulator/", "host/locks.py"))}
    named = re.findall(r"`(\w+/[\w/]+\.py)`", page)
    assert [name for name in named if not (package / name).exists() and not (ROOT / name).exists()] == []


def test_each_assumption_about_hardware_has_its_test():
    module = ast.parse((ROOT / "tests/gpu/test_hardware.py").read_text("utf-8"))
    tests = [node.name for node in module.body if isinstance(node, ast.FunctionDef) and node.name.startswith("test_")]
    tests.remove("test_of_doctor")
    rows = re.findall(r"\| `(\w+)` \|( yes | )\|$", PAGES["hardware"].read_text("utf-8"), re.MULTILINE)
    assert [word for word, in_doctor in rows if in_doctor.strip()] == [check.name for check in CHECKS]
    others = [word for word, in_doctor in rows if not in_doctor.strip()]
    assert [[name for name in tests if word in name] for word in others] == [[name] for name in tests]
