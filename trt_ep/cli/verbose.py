"""The flag `-v`, which prints what trt_ep logs at level INFO."""

from __future__ import annotations

import logging
from collections.abc import Callable

import click

_KEY = "trt_ep.verbose"


def print_log() -> Callable[[], None]:
    """Prints the log to stderr, in place of any handlers on the root logger. Returns a function that undoes that."""
    log = logging.getLogger("trt_ep")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("trt-ep: %(message)s"))
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False

    def undo() -> None:
        log.propagate = True
        log.setLevel(level)
        log.removeHandler(handler)

    return undo


def is_verbose() -> bool:
    """Whether the present command was given `-v`."""
    return _KEY in click.get_current_context().meta


def _turn_on(context: click.Context, parameter: click.Parameter, is_given: bool) -> None:
    if is_given and _KEY not in context.meta:
        context.meta[_KEY] = True
        context.call_on_close(print_log())


verbose_option = click.option(
    "-v", "--verbose", is_flag=True, expose_value=False, callback=_turn_on, help="Say what is built, and why."
)
