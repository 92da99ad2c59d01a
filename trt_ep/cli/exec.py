"""trt-ep exec"""

from __future__ import annotations

import json
import os
import secrets
import sys
import tempfile
from pathlib import Path
from typing import Any

import click

from trt_ep.api.arguments import check_keywords
from trt_ep.api.device_choice import choose_device
from trt_ep.cli.flags import Flags, session_flags
from trt_ep.cli.startup.summary import ExecRequest
from trt_ep.cli.verbose import is_verbose
from trt_ep.host import system

_STARTUP = Path(__file__).parent / "startup"


@click.command("exec", context_settings={"allow_interspersed_args": False})
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is the name of a module, as for python -m.")
@session_flags
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def command(is_module: bool, script: str, arguments: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Runs a Python program with its ONNX Runtime sessions on TensorRT, and then prints to stderr what ran where.

    Whatever follows SCRIPT is the program's. With no usable GPU and no --device, it runs on ONNX Runtime alone.
    """
    flags = Flags(**options)
    # A flag that is off is left out, so that a library's own provider option for it still counts.
    keywords = {name: value for name, value in flags.keywords.items() if value}
    if flags.verify is False:
        keywords["verify"] = False
    keywords = {name: os.path.abspath(value) if isinstance(value, Path) else value for name, value in keywords.items()}
    check_keywords(flags.provider_options, keywords)
    is_emulated = _announce_device(flags)
    source = os.path.abspath(flags.source) if flags.source and is_emulated else None
    request: ExecRequest = {
        "keywords": keywords,
        "provider_options": flags.provider_options,
        "source": source,
        "as_json": as_json,
        "is_verbose": is_verbose(),
        "file": os.path.join(tempfile.gettempdir(), f"trt_ep-exec-{secrets.token_hex(16)}"),
    }
    # The variable's first line is left for the id of the program's first process, which fills it in.
    environment = {
        **os.environ,
        "TRT_EP_EXEC": f"\n{sys.prefix}\n{json.dumps(request)}",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")])),
    }
    # Python itself runs the program, so arguments, signals, tracebacks and exit codes are all its own.
    python = [sys.executable, "-m"] if is_module else [sys.executable]
    system.replace_process([*python, script, *arguments], environment)


def _announce_device(flags: Flags) -> bool:
    """Tells the user if the program will not run on a GPU. Returns whether it will run on the emulator.

    Unlike the other commands, this one never picks the emulator unasked, since that would only slow the program.
    """
    device, reason = choose_device(flags.device, None)
    if reason and flags.strict:
        raise click.ClickException(f"--strict, and TensorRT cannot be used. {reason}.")
    if reason:
        advice = "To build and check engines without a GPU, pass --device emulator."
        click.echo(f"trt-ep: {reason}. The program runs on ONNX Runtime, without TensorRT. {advice}", err=True)
    elif device and not device.is_hardware:
        click.echo("trt-ep: using the emulator, not a GPU. TensorRT builds the engines; the CPU computes.", err=True)
        return True
    return False
