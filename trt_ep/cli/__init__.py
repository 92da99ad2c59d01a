"""The `trt-ep` command."""

from __future__ import annotations

import importlib
from typing import Any

import click

from trt_ep import __version__

_COMMANDS = ("run", "explain", "build", "bench", "doctor", "cache")


class _Main(click.Group):
    """Imports a command only to run it, so that `cache` does not pay for NumPy and ONNX Runtime."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return importlib.import_module(f"trt_ep.cli.{cmd_name}").command if cmd_name in _COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise
        except (RuntimeError, OSError, MemoryError) as error:  # TrtEpError is the first.
            raise click.ClickException(str(error) or type(error).__name__) from error


@click.group(cls=_Main, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="trt-ep")
def main() -> None:
    """Runs ONNX models on TensorRT, and the rest of each on ONNX Runtime."""
