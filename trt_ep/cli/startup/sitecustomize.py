"""Python runs this file as it starts under `trt-ep exec`, in the program and in each Python process that it starts.

It imports little, and patches only once the program imports onnxruntime or trt_ep. So the variables that the program
first sets for CUDA, OpenMP or ONNX Runtime still count. Any version of Python must be able to read this file.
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
    """An import finder that lets the other finders load onnxruntime or trt_ep, and then puts the patch in force."""

    def __init__(self, request: str, first_pid: int) -> None:
        self._request = request
        self._first_pid = first_pid
        self.report: Any = None

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        # trt_ep is watched too. Otherwise its own import of onnxruntime would patch before its modules were complete.
        if name not in ("onnxruntime", "trt_ep") or not self._request:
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
        request = self._request
        self._request = ""  # The patch is made only once.
        if request:
            if not importlib.util.find_spec("trt_ep"):  # The command was run from a clone that is not installed.
                sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(_FOLDER))))
            self.report = importlib.import_module("trt_ep.cli.exec_report").start(request, self._first_pid)


def _start() -> None:
    pid, prefix, request = os.environ["TRT_EP_EXEC"].split("\n", 2)
    if prefix != sys.prefix:  # This Python belongs to another environment, which may not have trt_ep.
        return
    if not pid:
        pid = str(os.getpid())
        os.environ["TRT_EP_EXEC"] = pid + os.environ["TRT_EP_EXEC"]
    finder = _PatchAfterImport(request, int(pid))
    sys.meta_path.insert(0, finder)
    if "onnxruntime" in sys.modules:
        finder.patch()

    @atexit.register  # This handler is registered first, and so runs after the sessions have closed.
    def finish() -> None:
        if finder.report:
            finder.report.finish()
        elif os.getpid() == int(pid):
            import json
            import runpy

            runpy.run_path(os.path.join(_FOLDER, "summary.py"))["print_summary"](json.loads(request), [])


def _run_hidden_sitecustomize() -> None:
    """Runs the installation's own sitecustomize, if it has one, which this file hides."""
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _FOLDER]
    ours = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    try:
        _run_hidden_sitecustomize()
    finally:
        if "TRT_EP_EXEC" in os.environ:
            _start()
