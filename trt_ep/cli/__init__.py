"""The `trt-ep` command."""

from __future__ import annotations

import importlib
import io
import sys
from typing import Any

import click

from trt_ep import __version__
from trt_ep.cli.verbose import verbose_option
from trt_ep.spec.terminal import one_line, printable

_COMMANDS = {
    "run": "Runs a model once.",
    "exec": "Runs a Python program with its ONNX Runtime sessions on TensorRT.",
    "explain": "Shows what in a model runs where, and why.",
    "build": "Builds engines ahead of time.",
    "bench": "Measures a model, beside a bare TensorRT loop and ONNX Runtime.",
    "doctor": "Reports what is installed and working, and how to close each gap.",
    "cache": "Looks after the engine cache.",
}


class _Main(click.Group):
    """Imports a command only to run it, so that `--help`, `cache` and `doctor` start without ONNX Runtime."""

    def main(self, *arguments: Any, **keywords: Any) -> Any:
        # A name in a model may have letters that the stream's encoding lacks, as a redirected one does on Windows.
        if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in ("strict", "surrogateescape"):
            sys.stdout.reconfigure(errors="backslashreplace")
        # On Windows click would expand `*`, `~` and `$` in every argument, even in node patterns and those for `exec`.
        keywords["windows_expand_args"] = False
        return super().main(*arguments, **keywords)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        try:
            command: click.Command = importlib.import_module(f"trt_ep.cli.{cmd_name}").command
        except Exception as error:  # A damaged package can raise anything.
            cause = f"{type(error).__name__}: {error}"
            advice = "pip check" if cmd_name == "doctor" else "trt-ep doctor"
            raise click.ClickException(f"A package does not load ({cause}). Run: {advice}") from error
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.exceptions.Exit, click.exceptions.NoArgsIsHelpError, click.Abort, BrokenPipeError):
            raise
        except click.ClickException as error:
            vars(error)["message"] = one_line(error.message)  # click declares the attribute as final.
            raise
        except (RuntimeError, OSError, MemoryError) as error:  # TrtEpError is a RuntimeError.
            lines = map(printable, (str(error) or type(error).__name__).split("\n"))
            raise click.ClickException("\n".join(lines)) from error


@click.group(cls=_Main, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="trt-ep")
@verbose_option
def main() -> None:
    """Runs ONNX models on TensorRT, and the rest of each on ONNX Runtime."""
