"""Escapes control characters, so that the names in a model cannot send commands to the terminal that shows them."""

from __future__ import annotations

import logging
import re

# This matches control characters, the marks that reorder or break a line, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_LOGGERS = (
    *("trt_ep", "trt_ep.tensorrt", "trt_ep.emulator"),
    # These loggers quote a model's names while trt_ep loads it.
    *("onnx_ir.serde", "onnx_ir._convenience", "onnx_shape_inference._context", "onnx_shape_inference._functions"),
)


def printable(text: str) -> str:
    """Returns the text, with each character that a terminal would obey written as Python escapes it."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(message: str) -> str:
    """Returns a printable message on one line. Its own line breaks cannot be told from those in a quoted name."""
    return printable(re.sub(r"\n\s*", " ", message.rstrip("\n")))


def guard_logs() -> None:
    """Makes each record one printable line, whatever handlers the program has."""
    for name in _LOGGERS:
        logging.getLogger(name).addFilter(_make_printable)


def _make_printable(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    if _UNSAFE.search(message):
        record.msg = one_line(message)
        record.args = ()
    elif isinstance(record.args, tuple):  # A handler may keep the record, and an error's traceback holds GPU memory.
        record.args = tuple(str(each) if isinstance(each, BaseException) else each for each in record.args)
    return True
