"""trt-ep doctor

It must start when ONNX Runtime does not, so whatever imports that, such as trt_ep.errors, is imported where it is used.
"""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import click

from trt_ep.cli import packages
from trt_ep.cli.output import cache_dir_option, echo, json_option, print_json
from trt_ep.cli.self_test import self_test, without_paths
from trt_ep.cli.verbose import verbose_option
from trt_ep.gpu import edition as editions
from trt_ep.host import system
from trt_ep.spec.units import format_size
from trt_ep.spec.wording import counted
from trt_ep.store.cache.folder import Store
from trt_ep.store.cache.settings import cache_folder, size_limit

# The tests build with this TensorRT-RTX, and check their calls against the names in this full edition.
TESTED_VERSIONS = {editions.RTX: (1, 7, 1), editions.FULL: (11, 4, 0)}
_RELU = '<ir_version: 10, opset_import: ["": 17]> self_test (float[2] x) => (float[2] y) { y = Relu(x) }'


class Diagnosis(NamedTuple):
    """One line of the report. It has advice only if something is missing or broken."""

    status: str
    advice: str | None = None


@click.command("doctor")
@click.option(
    "--self-test",
    "tries_assumptions",
    is_flag=True,
    help="Also try what trt_ep assumes of CUDA and TensorRT, and print a table for a bug report, with no paths.",
)
@cache_dir_option
@json_option
@verbose_option
def command(tries_assumptions: bool, cache_dir: Path | None, as_json: bool) -> None:
    """Reports what is installed and working, and what to do about each gap."""
    opens_models, detail = packages.try_onnxruntime()
    report = {
        "onnxruntime": _onnxruntime(opens_models, detail),
        "edition": _guarded(_edition),
        "driver": _guarded(_driver),
    }
    if opens_models:
        report["gpu"] = _guarded(_gpu)
        report["self-test"] = _guarded(lambda: _one_engine(report["gpu"].advice is None))
        report["fallback"] = _guarded(_fallback)
    else:
        report |= dict.fromkeys(
            ("gpu", "self-test", "fallback"), Diagnosis("not checked", "Repair ONNX Runtime first.")
        )
    report["cache"] = _cache(cache_dir)
    if tries_assumptions:
        folder = cache_dir or os.environ.get("TRT_EP_CACHE_DIR", "")
        report = {name: _anonymous(diagnosis, folder) for name, diagnosis in report.items()}
    if not as_json:
        for name, diagnosis in report.items():
            echo(f"{'gap' if diagnosis.advice else 'ok':<5}{name:<13}{diagnosis.status}")
            if diagnosis.advice:
                echo(f"{'':<18}{diagnosis.advice}")

    findings: dict[str, Any] = {name: diagnosis._asdict() for name, diagnosis in report.items()}
    has_failed = bool(report["self-test"].advice)
    if tries_assumptions and opens_models:
        findings["assumptions"] = self_test(on_gpu=report["gpu"].advice is None, prints=not as_json)
        has_failed |= bool(findings["assumptions"]["failed"])
    if as_json:
        print_json(findings)
    if has_failed:
        raise click.exceptions.Exit(1)


def _anonymous(diagnosis: Diagnosis, cache: object) -> Diagnosis:
    advice = diagnosis.advice and without_paths(diagnosis.advice, cache)
    return Diagnosis(without_paths(diagnosis.status, cache), advice)


def _guarded(check: Callable[[], Diagnosis]) -> Diagnosis:
    """Runs a check and reports any error as its result, so that one broken package does not end the report."""
    try:
        return check()
    except Exception as error:
        return Diagnosis(f"{type(error).__name__}: {error}", "A package may be missing or broken. Run: pip check")


def _onnxruntime(opens_models: bool, detail: str) -> Diagnosis:
    owners = packages.owners("onnxruntime")
    listed = " and ".join(f"{name} {version}" for name, version in owners.items())
    if len(owners) > 1:
        status = f"installed twice: {listed} share one folder"
        if not opens_models:
            status += f", and it is broken: {detail}"
    elif opens_models:
        return Diagnosis(listed or f"onnxruntime {detail}")
    else:
        status = f"{listed} is broken: {detail}" if owners else f"not installed: {detail}"
    return Diagnosis(status, f"Run: {packages.onnxruntime_repair()}")


def _edition() -> Diagnosis:
    labels = []
    advice = None
    for name in filter(editions.is_installed, (editions.FULL, editions.RTX)):
        try:
            edition = editions.load_edition(name)
        except ImportError as error:
            advice = f"{name} is installed, but does not load: {error}. Install it again."
        else:
            labels.append(edition.label)
            advice = advice or _why_untested(edition)
        owners = packages.owners(name)
        if len(owners) > 1:
            advice = f"{' and '.join(owners)} overwrite each other. Keep one, as docs/install.md describes."
    if not labels and not advice:
        package = "tensorrt-rtx-cu12" if packages.cuda_versions().get("cuda-bindings") == 12 else "tensorrt-rtx"
        advice = f"Run: pip install {package}"
    return Diagnosis(", ".join(labels) or "none", advice)


def _why_untested(edition: editions.Edition) -> str | None:
    """Returns advice if the edition is a later release than the tested one. A later build of that release is not."""
    tested = TESTED_VERSIONS[edition.name]
    release = tuple(map(int, re.findall(r"\d+", edition.trt.__version__)))[: len(tested)]
    if release <= tested:
        return None
    version = ".".join(map(str, tested))
    return f"{edition.label} is newer than the tested version, {version}. To try it, run: trt-ep doctor --self-test"


def _driver() -> Diagnosis:
    from cuda.bindings import runtime as cudart

    status, version = cudart.cudaDriverGetVersion()
    needs = packages.cuda_versions()
    needed = max(needs.values(), default=12)
    if status or not version:
        return Diagnosis("none", f"Install an NVIDIA driver for CUDA {needed}. In a container, pass --gpus all.")
    major = version // 1000
    too_new = [name for name, cuda in needs.items() if cuda > major]
    advice = None
    if too_new:
        advice = f"It is too old for {', '.join(too_new)}. Update it to one for CUDA {needed}"
        advice += ", or change to the CUDA 12 install in docs/install.md." if major == 12 else "."
    return Diagnosis(f"for CUDA {major}.{version % 1000 // 10}", advice)


def _gpu() -> Diagnosis:
    from trt_ep.api.device_choice import unsupported_by_edition
    from trt_ep.errors import TrtEpError
    from trt_ep.gpu.device import open_gpu

    try:
        gpu = open_gpu(0)
        return Diagnosis(f"{gpu.name} ({gpu.architecture}), with {gpu.edition.label}", unsupported_by_edition(gpu))
    except TrtEpError as error:
        return Diagnosis(
            str(error), "Sessions use ONNX Runtime alone. trt-ep build, explain and the emulator still work."
        )


def _one_engine(on_gpu: bool) -> Diagnosis:
    import numpy as np
    import onnx.parser

    from trt_ep.api.session import InferenceSession
    from trt_ep.errors import TrtEpError

    device = "cuda:0" if on_gpu else "emulator"
    where = "GPU 0" if on_gpu else "the emulator"
    try:
        with InferenceSession(onnx.parser.parse_model(_RELU), device=device, cache=False, strict=True) as session:
            results = session.run(None, {"x": np.array([2, -2], np.float32)})[0].tolist()
    except TrtEpError as error:
        return Diagnosis(f"failed on {where}: {error}", "Close the gaps above, and try again.")
    wrong = None if results == [2, 0] else f"Its results are wrong: {results}. Do not use this installation."
    return Diagnosis(f"built an engine and ran it on {where}", wrong)


def _fallback() -> Diagnosis:
    import onnxruntime

    from trt_ep.compat.gpu_providers import why_no_cuda_fallback, why_not_loaded
    from trt_ep.errors import DeviceError
    from trt_ep.fallback.ort_model import CPU, CUDA
    from trt_ep.gpu.device import open_gpu

    def on(provider: str, advice: str | None = None) -> Diagnosis:
        return Diagnosis(f"onnxruntime {onnxruntime.__version__}, {provider}", advice)

    if CUDA not in onnxruntime.get_available_providers():
        return on(CPU, f"This build has no CUDA provider. Run: {packages.onnxruntime_repair()}")
    reason = why_not_loaded(CUDA)
    if reason and not reason.startswith(system.DRIVER):  # That library comes with the driver.
        return on(CPU, f"The CUDA provider does not load ({reason}). Run: {packages.cuda_libraries_install()}")
    try:
        reason = why_no_cuda_fallback(open_gpu(0))
    except DeviceError as error:
        reason = str(error)
    return on(CPU, f"The CUDA provider does not start: {reason}") if reason else on(CUDA)


def _cache(given: Path | None) -> Diagnosis:
    try:
        folder = cache_folder(given)
    except ValueError as error:
        return Diagnosis("none", str(error))
    try:
        store = Store(folder, size_limit())
        sizes = [file.size for file in store.files()]
        used = f"{format_size(sum(sizes))} of {format_size(store.size_limit)}"
        status = f"{folder}: {counted(len(sizes), 'entry', 'entries')}, {used}"
        nearest_existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
        tempfile.TemporaryFile(dir=nearest_existing).close()
    except ValueError as error:
        return Diagnosis(str(folder), str(error))
    except OSError as error:
        return Diagnosis(status, f"It cannot be written ({error.strerror}). Set TRT_EP_CACHE_DIR to a folder that can.")
    return Diagnosis(status)
