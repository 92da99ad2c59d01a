"""Python runs this as it starts under `trt-ep exec`, in the program and in each Python process that that starts.

It imports nothing of note, and patches only once the program imports onnxruntime or trt_ep. So what the program
first puts in the environment, for CUDA, OpenMP or ONNX Runtime, still counts. Any version of Python may read this file.
"""

from __future__ import annotations

import atexit
import importlib.util
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_FOLDER = os.path.dirname(os.path.abspath(__file__))


class _PatchAfterImport:
    """A finder that leaves the finding to the others."""

    def __init__(self, plan: str) -> None:
        self._plan = plan
        self.report: Any = None

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        # trt_ep too, or its own import of onnxruntime would patch while its modules are half made.
        if name not in ("onnxruntime", "trt_ep") or not self._plan:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                if module.__name__ == name:
                    self.patch()

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec

    def patch(self) -> None:
        plan, self._plan = self._plan, ""
        if plan:
            if not importlib.util.find_spec("trt_ep"):  # The command was run from a clone that is not installed.
                sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(_FOLDER))))
            self.report = importlib.import_module("trt_ep.cli.exec_report").start(plan)


def _start() -> None:
    pid, prefix, plan = os.environ["TRT_EP_EXEC"].split("\n", 2)
    if prefix != sys.prefix:  # Another environment's Python.
        return
    finder = _PatchAfterImport(plan)
    sys.meta_path.insert(0, finder)
    if "onnxruntime" in sys.modules:
        finder.patch()

    @atexit.register  # The first to be registered, and so the last to run.
    def finish() -> None:
        if finder.report:
            finder.report.finish()
        elif os.getpid() == int(pid):
            import json
            import runpy

            runpy.run_path(os.path.join(_FOLDER, "summary.py"))["print_summary"](json.loads(plan), [])


def _run_the_usual_one() -> None:
    """This file hides any sitecustomize that the installation has."""
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _FOLDER]
    ours = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    try:
        _run_the_usual_one()
    finally:
        if "TRT_EP_EXEC" in os.environ:
            _start()
