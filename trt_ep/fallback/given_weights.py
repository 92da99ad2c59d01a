"""Finds the weights that `add_initializer` has put in ONNX Runtime's SessionOptions, which has no getter for them."""

from __future__ import annotations

import weakref
from collections.abc import Set

import numpy as np
import onnxruntime as ort

from trt_ep.errors import WeightsInOptions

# For each SessionOptions, this has the initializers of the models that have been opened with it.
_watched: weakref.WeakKeyDictionary[ort.SessionOptions, set[str]] = weakref.WeakKeyDictionary()


def find_given(session: ort.InferenceSession, names: Set[str]) -> str | None:
    """Returns one of these initializers that the session's options replace, or None if they replace none.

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


def watch(options: ort.SessionOptions, names: Set[str]) -> None:
    """Records that an open session has these initializers from its model, and will use the options again."""
    _watched.setdefault(options, set()).update(names)


def check_none_added(session: ort.InferenceSession, options: ort.SessionOptions | None) -> None:
    """Raises WeightsInOptions if the options now replace an initializer of a model that was opened with them."""
    if options is None or options not in _watched:
        return
    name = find_given(session, _watched[options].copy())
    if name:
        raise WeightsInOptions(f"add_initializer gave {name!r} after a session was opened with these options")
