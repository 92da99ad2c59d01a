"""Reads the flag by which an engine in fp16 reports an overflow."""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from trt_ep.gpu.tensors import AnyTensor, DeviceResources, DeviceTensor
from trt_ep.runtime.run import DEVICE, HOST, Task
from trt_ep.spec.dtypes import Array
from trt_ep.spec.options import Options

Overflow = str
"""What a raised flag holds: "nan", "inf" or "-inf"."""

MASKED: Overflow = "-inf"
"""What the flag holds when a model masks its output. An overflow nearly always gives both signs, and so "nan"."""


def hold_nan_or_infinity(inputs: Iterable[Array]) -> bool:
    """Such inputs raise the flag in any precision. Minus infinity does not count, since masks use it."""
    return any("float" in each.dtype.name and not (each < np.inf).all() for each in inputs)


class OverflowWatch:
    """The flag is the engine's last output: a sum of its results, which is finite unless one of them is not.

    A run on the user's stream that needs nothing on the host does not wait, so a later run reads its flag.
    """

    def __init__(self, gpu: DeviceResources, options: Options) -> None:
        self._gpu = gpu
        self._contexts = options.contexts
        self._is_on = bool(options.verify)
        self._waits_on_users_stream = False
        self.has_been_finite = False
        self._tasks: weakref.WeakKeyDictionary[Task, Task] = weakref.WeakKeyDictionary()
        self.unread: deque[tuple[DeviceTensor, int]] = deque()
        """The flags of runs that did not wait, each with the event that follows its run."""

    def with_flag(self, task: Task) -> Task:
        """Returns the task that also asks for the flag. It is the same object each time, as a slot's memory needs."""
        flagged = self._tasks.get(task)
        if flagged is None:
            needs_host = self._gpu.user_stream is None or any(place & HOST for place in task.places)
            place = HOST if needs_host or self._waits_on_users_stream else DEVICE
            flagged = Task((*task.places, place if self._is_on else 0), task.aliased)
            self._tasks[task] = flagged
        return flagged

    def read(self, flag: AnyTensor) -> Overflow | None:
        """Returns what the flag reports. If it is still on the GPU, returns None and keeps it in `unread`."""
        if not self._is_on:
            return None
        if isinstance(flag, DeviceTensor):
            assert self._gpu.user_stream is not None
            self.unread.append((flag, self._gpu.cuda.mark(self._gpu.user_stream)))
            return None
        value = flag.item()
        if math.isfinite(value):
            self.has_been_finite = True
            return None
        return str(value)

    def read_earlier(self) -> list[Overflow]:
        """Returns what earlier runs report. It waits only for those whose contexts this run would wait for anyway."""
        cuda = self._gpu.cuda
        found = []
        with suppress(IndexError):  # Another thread has taken the last one.
            while len(self.unread) >= self._contexts or not cuda.api.cudaEventQuery(self.unread[0][1])[0]:
                found.append(self.read(self._download(*self.unread.popleft())))
            cuda.api.cudaGetLastError()  # This clears "not ready", which others could take for a failure.
        return [overflow for overflow in found if overflow]

    def set_waiting(self, waits: bool) -> None:
        """Sets whether a run on the user's stream waits for its own flag."""
        if waits != self._waits_on_users_stream:
            self._waits_on_users_stream = waits
            self._tasks = weakref.WeakKeyDictionary()

    def close(self) -> None:
        """Frees the unread flags. No run may be under way."""
        with self._gpu.cuda.current_to_free():
            while self.unread:
                self._gpu.cuda.clean_up("cudaEventDestroy", self.unread.pop()[1])

    def _download(self, flag: DeviceTensor, event: int) -> AnyTensor:
        """Copies on a stream of its own, since the user's may by now hold other work, which must not be waited for."""
        cuda = self._gpu.cuda
        value = np.empty(flag.shape, flag.dtype)
        try:
            cuda.call("cudaEventSynchronize", event)
            with self._gpu.own_stream() as stream:
                cuda.call("cudaMemcpyAsync", value.ctypes.data, flag.address, flag.nbytes, cuda.to_host, stream)
        finally:
            cuda.clean_up("cudaEventDestroy", event)
        return value
