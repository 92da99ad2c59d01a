"""trt-ep bench"""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import onnxruntime

from trt_ep.api.tool_session import ToolSession
from trt_ep.cli.decoder_names import NameFlags, decoder_options
from trt_ep.cli.decoding import Decoder
from trt_ep.cli.flags import session_flags
from trt_ep.cli.inputs import Files, NamedShapes, advised_feed, input_options
from trt_ep.cli.opener import Opener
from trt_ep.cli.output import FilePath, Number, echo, print_json, print_table
from trt_ep.compat.gpu_providers import needs_gpu, why_no_cuda_fallback, why_not_loaded
from trt_ep.errors import DeviceError
from trt_ep.fallback.ort_model import CPU, CUDA
from trt_ep.gpu.device import open_gpu
from trt_ep.pages.bench import Measurement, bench_page
from trt_ep.spec.wording import some

ResultRow = dict[str, Any]
Results = tuple[list[ResultRow], dict[str, Any]]
"""The rows of the table, and the feed that was timed."""
_WARM_UP_RUNS = 3


def _thread_counts(context: click.Context, parameter: click.Parameter, text: str) -> list[int]:
    if not re.fullmatch(r"\s*[1-9][0-9]{0,2}\s*(,\s*[1-9][0-9]{0,2}\s*)*", text):
        raise click.BadParameter(f"{text!r} is not a list of numbers from 1 to 999, such as 1,4,8")
    return list(map(int, text.split(",")))


@click.command("bench")
@click.argument("model", type=click.Path(path_type=Path))
@click.option("--threads", default="1,4,8", show_default=True, callback=_thread_counts, help="Thread counts to try.")
@click.option("--seconds", type=Number(0, 3600), default=1.0, show_default=True, help="For each line.")
@click.option(
    "--decode",
    type=click.IntRange(1, 1 << 20),
    metavar="TOKENS",
    help="Time a language model instead: one prompt, sized by --shape, and then this many tokens.",
)
@decoder_options
@click.option("--html", type=FilePath(), metavar="FILE", help="Also plot latency against throughput, as one page.")
@input_options
@session_flags
def command(
    model: Path,
    threads: list[int],
    seconds: float,
    decode: int | None,
    ids_input: str | None,
    mask_input: str | None,
    positions_inputs: tuple[str, ...],
    kv_caches: tuple[str, ...],
    html: Path | None,
    files: Files,
    shapes: NamedShapes,
    as_json: bool,
    **options: Any,
) -> None:
    """Measures MODEL in each context mode, beside a bare TensorRT loop and ONNX Runtime's providers."""
    name_flags = NameFlags(ids_input, mask_input, positions_inputs, kv_caches)
    if not decode and name_flags != NameFlags():
        raise click.UsageError("--ids-input, --mask-input, --positions-input and --kv-cache need --decode")
    opener = Opener(**options)
    opener.say_if_emulated(as_json)
    if decode:
        rows, feed = _time_decoding(opener, model, files, shapes, name_flags, decode)
        header = ["runner", "prompt ms", "p50 ms", "p90 ms", "p99 ms", "tokens/s", "on"]
    else:
        rows, feed = _time_runs(opener, model, files, shapes, threads, seconds)
        header = ["runner", "threads", "p50 ms", "p90 ms", "p99 ms", "runs/s", "on"]
    cells = [list(map(_cell, row.values())) for row in rows]
    if as_json:
        print_json([row | {"emulated": opener.emulated} for row in rows])
    else:
        print_table(header, cells)
    if html:
        inputs = some([f"{name} {list(np.shape(value))}" for name, value in feed.items()])
        page = bench_page(model.name, inputs, list(map(_measurement, rows)), (header, cells), opener.emulated)
        html.write_text(page, encoding="utf-8")
        echo(f"Wrote {html}", err=True)


def _measurement(row: ResultRow) -> Measurement:
    per_second = row["runs_per_second"] if "threads" in row else row["tokens_per_second"]
    return Measurement(row["runner"], row["on"], row.get("threads"), row["p50_ms"], row["p99_ms"], per_second)


def _cell(value: object) -> object:
    return f"{value:.3f}" if isinstance(value, float) else value


def _time_runs(
    opener: Opener, model: Path, files: Files, shapes: NamedShapes, threads: list[int], seconds: float
) -> Results:
    def rows_for(
        runner: str, run: Callable[[], object], around: Callable[[], Any] = nullcontext
    ) -> Iterator[ResultRow]:
        for count in threads:
            yield {"runner": runner, "threads": count, **measure(run, count, seconds, around)}

    rows: list[ResultRow] = []
    for mode in ("shared", "per_thread"):
        with opener.open(model, contexts=mode) as session:
            with advised_feed(session, files, shapes) as feed:
                outputs = session.run(None, feed)
            rows += rows_for(f"trt_ep {mode}", partial(session.run, None, feed))
            if mode == "shared":  # The bare loop is timed only once.
                continue
            bare = session.bare_loop(feed, outputs)
            if bare:
                with bare.current(), closing(bare):
                    rows += rows_for("bare TensorRT loop", partial(bare.run, feed), bare.current)
            else:
                echo(
                    "No bare loop: it needs one engine for the whole model, with shapes that no values decide.",
                    err=True,
                )
    rows = [row | {"on": _place(opener, session)} for row in rows]
    for name, place, reference in _onnxruntime_sessions(opener, session, model, feed):
        rows += (row | {"on": place} for row in rows_for(name, partial(reference.run, None, feed)))
    return rows, feed


def _time_decoding(
    opener: Opener, model: Path, files: Files, shapes: NamedShapes, name_flags: NameFlags, tokens: int
) -> Results:
    rows = []
    with opener.open(model) as session, advised_feed(session, files, shapes) as feed:
        names = name_flags.resolve(feed, session.get_outputs(), given=[*files, *shapes])
        decoder = Decoder(session, feed, names, tokens)
        for in_place in (True, False) if decoder.can_stay_in_place else (False,):
            times = decoder.measure(session, ("cuda", session.gpu_number), in_place)
            runner = f"trt_ep, cache {'in place' if in_place else 'growing'}"
            rows.append({"runner": runner, **times, "on": _place(opener, session)})
    for name, place, reference in _onnxruntime_sessions(opener, session, model, decoder.first_feed):
        device = "cuda" if CUDA in reference.get_providers() else "cpu", 0
        rows.append({"runner": f"{name}, cache growing", **decoder.measure(reference, device), "on": place})
    return rows, decoder.first_feed


def _place(opener: Opener, session: ToolSession) -> str:
    return "emulator, not a GPU" if opener.emulated else session.device_name


def measure(
    run: Callable[[], object],
    threads: int,
    seconds: float,
    around: Callable[[], AbstractContextManager[Any]] = nullcontext,
) -> dict[str, float]:
    """Returns latency percentiles and throughput, with every thread calling `run` back to back inside `around()`."""
    ready = threading.Barrier(threads)

    def work(_: int) -> list[float]:
        with around():
            try:
                for _ in range(_WARM_UP_RUNS):
                    run()
            finally:
                ready.wait()
            stamps = [time.perf_counter()]
            while len(stamps) == 1 or stamps[-1] - stamps[0] < seconds:
                run()
                stamps.append(time.perf_counter())
            return stamps

    with ThreadPoolExecutor(threads) as pool:
        try:
            timelines = list(pool.map(work, range(threads)))
        finally:
            ready.abort()  # If one thread does not start, the others would wait for it.
    latencies = np.concatenate([np.diff(stamps) for stamps in timelines])
    elapsed = max(stamps[-1] for stamps in timelines) - min(stamps[0] for stamps in timelines)
    percentiles = {f"p{rank}_ms": float(np.percentile(latencies, rank)) * 1000 for rank in (50, 90, 99)}
    return percentiles | {"runs_per_second": len(latencies) / elapsed}


def _onnxruntime_sessions(
    opener: Opener, ours: ToolSession, model: Path, feed: dict[str, Any]
) -> Iterator[tuple[str, str, onnxruntime.InferenceSession]]:
    """Yields a session for each of ONNX Runtime's providers that works, after its name and where it runs."""
    if ours.is_compiled and not opener.source:
        echo("ONNX Runtime is left out: it cannot run a compiled file. Give --source.", err=True)
        return
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    working = list(_working_providers())
    for at, provider in enumerate(working):
        own = {"trt_fp16_enable": opener.fp16} if provider == "TensorrtExecutionProvider" else {}
        try:
            session = onnxruntime.InferenceSession(
                opener.source or model, options, [(provider, own), *working[at + 1 :]], enable_fallback=False
            )
            session.run(None, feed)
        except Exception as error:
            echo(f"ONNX Runtime's {provider} is left out: {error}", err=True)
            continue
        if session.get_providers()[0] == provider:
            place = "CPU" if provider == CPU else "its own device"
            if opener.emulated:
                place += ", beside the emulator"
            yield f"onnxruntime {provider.removesuffix('ExecutionProvider')}", place, session


def _working_providers() -> Iterator[str]:
    """Yields the providers that work. It says why each other one is left out, so that ONNX Runtime need not log it."""
    for provider in onnxruntime.get_available_providers():
        try:
            reason = needs_gpu(provider) and (why_no_cuda_fallback(open_gpu(0)) or why_not_loaded(provider))
        except DeviceError as error:
            reason = str(error)
        if reason:
            echo(f"ONNX Runtime's {provider} is left out: {reason}", err=True)
        elif provider != "AzureExecutionProvider":
            yield provider
