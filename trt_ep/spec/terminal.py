"""Writes a status line, and escapes control characters so that a model's names cannot send commands to a terminal."""

from __future__ import annotations

import logging
import os
import re
import sys
from contextlib import suppress

# This matches control characters, the marks that reorder or break a line, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_LOGGERS = (
    *("trt_ep", "trt_ep.tensorrt", "trt_ep.emulator"),
    # These loggers quote a model's names while trt_ep loads it.
    *("onnx_ir.serde", "onnx_ir._convenience", "onnx_shape_inference._context", "onnx_shape_inference._functions"),
)

_USUAL_COLUMNS = 80
_status_width = 0  # The status line now on the terminal has this many characters.


def printable(text: str) -> str:
    """Returns the text, with each character that a terminal would obey written as Python escapes it."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(message: str) -> str:
    """Returns a printable message on one line. Its own line breaks cannot be told from those in a quoted name."""
    return printable(re.sub(r"\n\s*", " ", message.rstrip("\n")))


def show_status(text: str) -> None:
    """Writes over the last line of the terminal on stderr. The text is cut, since a line that wraps would scroll."""
    global _status_width
    columns = os.get_terminal_size(sys.stderr.fileno()).columns or _USUAL_COLUMNS
    line = printable(text).encode("ascii", "replace").decode()[: columns - 1]  # Other characters may take two columns.
    sys.stderr.write(f"\r{line.ljust(min(_status_width, columns - 1))}")
    sys.stderr.flush()
    _status_width = len(line)


def clear_status() -> None:
    """Erases the status line, if there is one."""
    global _status_width
    width = _status_width
    _status_width = 0
    if width:
        with suppress(OSError, ValueError):  # The terminal may be gone.
            sys.stderr.write(f"\r{' ' * width}\r")
            sys.stderr.flush()


def guard_logs() -> None:
    """Makes each record one printable line that does not run into the status line, whatever the program's handlers."""
    for name in _LOGGERS:
        logging.getLogger(name).addFilter(_make_printable)


def _make_printable(record: logging.LogRecord) -> bool:
    clear_status()
    message = record.getMessage()
    if _UNSAFE.search(message):
        record.msg = one_line(message)
        record.args = ()
    elif isinstance(record.args, tuple):  # A handler may keep the record, and an error's traceback holds GPU memory.
        record.args = tuple(str(each) if isinstance(each, BaseException) else each for each in record.args)
    return True
