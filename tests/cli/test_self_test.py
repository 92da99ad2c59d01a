"""What `trt-ep doctor --self-test` prints. tests/self_test/ has the checks themselves."""

import json
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from support import run_python

from trt_ep.cli import main
from trt_ep.cli.self_test import without_paths
from trt_ep.self_test import suite
from trt_ep.self_test.suite import CHECKS, Check


def test_it_needs_no_pytest_and_leaves_no_path_or_file(tmp_path, no_gpu):
    code = """
        import sys
        sys.modules["pytest"] = None
        from trt_ep.cli import main
        main(["doctor", "--self-test", "--cache-dir", sys.argv[1]])
    """
    printed = run_python(code, tmp_path / "my cache")
    assert [line.split()[1] for line in printed.splitlines() if line.startswith(("passed", "skipped"))] == [
        check.name for check in CHECKS
    ]
    assert printed.endswith(f"{len(CHECKS) - 1} passed, 0 failed, 1 skipped, on the emulator and not a GPU.")
    assert [text for text in (str(tmp_path), "my cache", sys.prefix, f"{Path.home()}/") if text in printed] == []
    assert list(tmp_path.iterdir()) == []


def test_a_failure_gives_its_cause_its_remedy_and_status_1(monkeypatch):
    def broken(rig):
        raise OSError(f"cannot open {Path.home() / 'secret.so'}:\nno such file")

    run_checks = suite.run_checks
    checks = [Check(broken, "It opens", "Build ahead"), CHECKS[1]]
    monkeypatch.setattr(suite, "run_checks", lambda device: run_checks(device, checks))
    result = CliRunner().invoke(main, "doctor --self-test")
    assert result.exit_code == 1
    table = [" ".join(line.split()) for line in result.stdout.splitlines()[-6:]]
    assert table[:3] == ["FAILED broken It opens", "- OSError: cannot open <path>: no such file", "- Build ahead"]
    assert table[-1].startswith("1 passed, 1 failed, 0 skipped")
    found = json.loads(CliRunner().invoke(main, "doctor --self-test --json").stdout)["assumptions"]
    assert (found["failed"], [row["status"] for row in found["checks"]]) == (1, ["failed", "passed"])


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("/srv/ada/lib.so: not found", "<path>: not found"),
        ("in '/srv/My Models/a.onnx' and ~/b", "in '<path>' and <path>"),
        (r"C:\Users\Ada King\cache: 3 entries", "<path>: 3 entries"),
        (r"(\\server\ada\x.dll)", "(<path>)"),
        ("client work/cache is full", "<path> is full"),
        ("See docs/install.md, for 3/4 of it", "See docs/install.md, for 3/4 of it"),
    ],
)
def test_paths_are_hidden(text, shown):
    assert without_paths(text, "client work") == shown
