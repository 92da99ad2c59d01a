"""Notices when an engine that has been verified in fp16 overflows on a later input."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from trt_ep.spec.dtypes import Array


class OverflowWatch:
    """Looks at an engine's host outputs for NaN and infinity, except where ONNX Runtime gives those too."""

    def __init__(self, outputs: Sequence[str]) -> None:
        self._watched = frozenset(outputs)
        self._may_be_infinite: frozenset[str] = frozenset()

    def sees_overflow(self, values: Mapping[str, object], inputs: Iterable[Array]) -> bool:
        """Whether an output is not finite though all inputs are. `inputs` is read only if an output is not."""
        for name in self._watched:
            output = values.get(name)
            if type(output) is not np.ndarray or "float" not in output.dtype.name or np.isfinite(output).all():
                continue
            if name not in self._may_be_infinite or np.isnan(output).any():
                return all(np.isfinite(each).all() for each in inputs)
        return False

    def learn(self, expected: Mapping[str, Array]) -> None:
        """Stops watching for what the reference's own outputs hold."""
        for name, output in expected.items():
            if "float" not in output.dtype.name:
                continue
            if np.isnan(output).any():
                self._watched -= {name}
            elif np.isinf(output).any():
                self._may_be_infinite |= {name}
