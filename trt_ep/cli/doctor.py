"""trt-ep doctor"""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import onnxruntime

from trt_ep.api.device_choice import unsupported_by_edition
from trt_ep.api.session import InferenceSession
from trt_ep.cache.settings import cache_folder, format_size, size_limit
from trt_ep.cache.store import Store
from trt_ep.cli.output import cache_dir_option, json_option, print_json
from trt_ep.errors import TrtEpError
from trt_ep.gpu import edition as editions
from trt_ep.gpu.device import open_gpu
from trt_ep.graph.serialize import trivial_subgraph
from trt_ep.host.ort_model import CUDA
from trt_ep.spec.wording import counted


class Finding(NamedTuple):
    status: str
    advice: str | None = None


@click.command("doctor")
@cache_dir_option
@json_option
def command(cache_dir: Path | None, as_json: bool) -> None:
    """Reports what is installed and working, and what to do about each gap."""
    findings = {"edition": _edition(), "driver": _driver(), "gpu": _gpu()}
    findings |= {
        "self-test": _self_test(findings["gpu"].advice is None),
        "fallback": _fallback(),
        "cache": _cache(cache_dir),
    }
    if as_json:
        print_json({name: finding._asdict() for name, finding in findings.items()})
    else:
        for name, finding in findings.items():
            click.echo(f"{'gap' if finding.advice else 'ok':<5}{name:<11}{finding.status}")
            if finding.advice:
                click.echo(f"{'':<16}{finding.advice}")
    if findings["self-test"].advice:
        raise click.exceptions.Exit(1)


def _edition() -> Finding:
    labels, advice = [], None
    for name in filter(editions.is_installed, (editions.FULL, editions.RTX)):
        try:
            labels.append(editions.load_edition(name).label)
        except ImportError as error:
            advice = f"{name} is installed, but does not load: {error}. Install it again."
    return Finding(", ".join(labels) or "none", advice or (None if labels else "Run: pip install tensorrt-rtx"))


def _driver() -> Finding:
    from cuda import bindings
    from cuda.bindings import runtime as cudart

    status, version = cudart.cudaDriverGetVersion()
    needed = int(bindings.__version__.split(".")[0])
    if status or not version:
        return Finding("none", f"Install an NVIDIA driver for CUDA {needed}. In a container, pass --gpus all.")
    too_old = f"Update the NVIDIA driver to one for CUDA {needed}." if version // 1000 < needed else None
    return Finding(f"for CUDA {version // 1000}.{version % 1000 // 10}", too_old)


def _gpu() -> Finding:
    try:
        gpu = open_gpu(0)
        return Finding(f"{gpu.name} ({gpu.architecture}), with {gpu.edition.label}", unsupported_by_edition(gpu))
    except TrtEpError as error:
        return Finding(
            str(error), "Sessions use ONNX Runtime alone. trt-ep build, explain and the emulator still work."
        )


def _self_test(on_gpu: bool) -> Finding:
    where = "GPU 0" if on_gpu else "the emulator"
    try:
        model = trivial_subgraph().model
        with InferenceSession(model, device="cuda:0" if on_gpu else "emulator", cache=False, strict=True) as session:
            results = [session.run(None, {"input_0": np.full(1, value, np.float32)})[0].item() for value in (2, -2)]
    except TrtEpError as error:
        return Finding(f"failed on {where}: {error}", "Close the gaps above, and try again.")
    wrong = None if results == [2, 0] else f"Its results are wrong: {results}. Do not use this installation."
    return Finding(f"built an engine and ran it on {where}", wrong)


def _fallback() -> Finding:
    if CUDA in onnxruntime.get_available_providers():
        return Finding(f"onnxruntime {onnxruntime.__version__}, {CUDA}")
    advice = "To keep other nodes on the GPU too: pip uninstall onnxruntime && pip install onnxruntime-gpu"
    return Finding(f"onnxruntime {onnxruntime.__version__}, CPUExecutionProvider", advice)


def _cache(given: Path | None) -> Finding:
    folder = cache_folder(given)
    try:
        store = Store(folder, size_limit())
        sizes = [file.size for file in store.files()]
        used = f"{format_size(sum(sizes))} of {format_size(store.size_limit)}"
        status = f"{folder}: {counted(len(sizes), 'entry', 'entries')}, {used}"
        tempfile.TemporaryFile(dir=next(path for path in (folder, *folder.parents) if os.path.exists(path))).close()
    except ValueError as error:
        return Finding(str(folder), str(error))
    except OSError as error:
        return Finding(status, f"It cannot be written ({error.strerror}). Set TRT_EP_CACHE_DIR to a folder that can.")
    return Finding(status)
