"""What the command line and the server need of a session beyond the public API."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trt_ep.api.compiled_output import write_compiled
from trt_ep.api.in_place_builds import build_in_place, warm
from trt_ep.api.ort_value import OrtValue
from trt_ep.api.session import Feed, InferenceSession
from trt_ep.errors import InvalidArgument, suggest
from trt_ep.runtime.bare_loop import BareLoop
from trt_ep.shapes.samples import sample_feeds
from trt_ep.spec.digest import Bytes
from trt_ep.spec.dtypes import Array
from trt_ep.spec.partitioning import OVERFLOW_FLAG
from trt_ep.spec.profiles import Shape, nearest


class ToolSession(InferenceSession):
    """A session with more methods, and with these keywords besides those of InferenceSession.

    `targets` names the GPUs to build for. `repro_folder` is where `verify` saves the smallest models that give wrong
    answers. `output` describes the file that `compile` writes.
    """

    _internal_keywords = ("targets", "repro_folder", "output")

    @property
    def device_name(self) -> str:
        """The name of its GPU."""
        return self._state.gpu.cuda.device.name if self._state.gpu else "no GPU"

    @property
    def is_compiled(self) -> bool:
        """Whether its model is a compiled file."""
        return not self._state.options.has_source

    @property
    def kv_caches(self) -> Mapping[str, str]:
        """The KV cache inputs of free length that can be updated in place, each with its output."""
        return self._state.program.executor.partitioning.caches

    @property
    def gpu_number(self) -> int:
        """The number of its GPU, as `device_id` gives it."""
        return self._state.gpu.cuda.ordinal if self._state.gpu else 0

    def on_gpu(self, array: Array) -> OrtValue:
        """Returns a copy of the array on the session's own GPU, which may be an emulator's."""
        gpu = self._state.gpu
        assert gpu
        return OrtValue(self._state.perform(lambda _: gpu.clone(array), None), gpu)

    @property
    def concurrent_runs(self) -> int:
        """How many submitted runs compute at once."""
        return self._state.dispatcher.width

    def abort(self) -> None:
        """Closes the session at once. Runs that wait for a build fail."""
        self._state.close(abort=True)

    def dump(self, folder: Path) -> list[Path]:
        """Writes one ONNX file for each engine, as TensorRT gets it but with the model's own names."""
        return self._state.program.dump(folder)

    def warm_in_place(self, feeds: Sequence[Feed]) -> None:
        """Builds for each length of the KV caches that a profile fixes, and runs there the feeds that fit."""
        build_in_place(self._state, partial(warm, self._state, feeds))

    def compile(self) -> list[Bytes]:
        """Writes the `output` that it was opened with, and returns the compiled file's bytes."""
        return write_compiled(self._state)

    def guessed_sizes(self, feed: Feed, given: Collection[str]) -> str:
        """Returns the free sizes of the feed's sample inputs, as `--shape` takes them.

        `given` names the inputs and dimensions that the user chose, which are left out.
        """
        sizes = {}
        for spec in self._state.program.executor.partitioning.inputs:
            if spec.name in given:
                continue
            shape = getattr(feed.get(spec.name), "shape", ())
            for dim, size in zip(spec.shape or (), shape, strict=False):
                if isinstance(dim, str) and dim not in given:
                    sizes[dim] = str(size)
                elif dim is None:
                    sizes[spec.name] = "x".join(map(str, shape))
        return ",".join(f"{name}={size}" for name, size in sizes.items())

    def checked(self, feed: Feed) -> Feed:
        """Returns the feed as a run would take it. Raises if it does not suit the model."""
        return self._state.feeds.check(feed)

    def sample_feed(self, known: Feed, shapes: Mapping[str, Shape]) -> dict[str, Any]:
        """Completes `known` with sample inputs. `shapes` has those of inputs, or the sizes of named dimensions."""
        state = self._state
        dimensions = [size for spec in state.signature.inputs for size in spec.shape or () if isinstance(size, str)]
        for name in shapes:
            if name not in state.feeds.specs and (name not in dimensions or len(shapes[name]) > 1):
                valid = suggest(name, dict.fromkeys([*state.feeds.specs, *dimensions]))
                raise InvalidArgument(
                    f"--shape names {name!r}, which is not an input, nor a dimension with one size. {valid}"
                )
        for name in known:
            state.feeds.spec(name)  # This raises for an unknown name.
        return sample_feeds(state.program.executor.partitioning.inputs, state.program.user_profiles, shapes, known)

    def bare_loop(self, feed: Feed, outputs: Sequence[Array]) -> BareLoop | None:
        """Returns a minimal TensorRT loop on the session's own engine, to compare the session's speed with.

        Returns None unless one engine is the whole model, and no tensor's values decide a shape.
        """
        program = self._state.program
        if len(program.executor.steps) != 1 or len(program.managers) != 1:
            return None
        runner = program.managers[0].runner
        engine = runner.profile_manager.engine
        if engine is None or engine.has_data_dependent_outputs:
            return None
        if any(tensor.on_host for tensor in (*engine.inputs, *engine.outputs)):
            return None
        inputs = {name: feed[name] for name in runner.inputs}
        profile = nearest(engine.profiles, tuple(value.shape for value in inputs.values()))
        if profile is None:
            return None
        by_name = dict(zip((arg.name for arg in self.get_outputs()), outputs, strict=True))
        by_name[OVERFLOW_FLAG.name] = np.zeros((), np.float32)
        with engine.gpu.cuda.current():
            return BareLoop(engine, profile, inputs, [by_name[name] for name in runner.outputs])
