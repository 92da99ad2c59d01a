"""Finds the weights that `add_initializer` has put in ONNX Runtime's SessionOptions, which has no getter for them."""

from __future__ import annotations

import weakref
from collections.abc import Set
from typing import Any

import numpy as np
import onnxruntime as ort

from trt_ep.errors import WeightsInOptions

# The initializers of the models that have been opened with each SessionOptions.
_watched: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


def find_given(session: Any, names: Set[str]) -> str | None:
    """One of these initializers that the options of a session of ONNX Runtime's replace, if any.

    A session hands out a copy of its options, and the copy refuses a name that it already has.
    """
    copy = session._sess.session_options  # `get_session_options` would give the same copy each time.
    placeholder = ort.OrtValue.ortvalue_from_numpy(np.zeros(1, np.float32))
    for name in names:
        try:
            copy.add_initializer(name, placeholder)
        except RuntimeError:
            return name
    return None


def watch(options: Any, names: Set[str]) -> None:
    """Notes that an open session has these initializers from its model, and will use the options again."""
    _watched.setdefault(options, set()).update(names)


def check_none_added(session: Any, options: Any) -> None:
    """Raises if a session that was just made with the options has other weights than the model that is watched."""
    if options is None or options not in _watched:
        return
    if name := find_given(session, _watched[options].copy()):
        raise WeightsInOptions(f"add_initializer gave {name!r} after a session was opened with these options")
