"""What the command line and the server need of a session beyond the public API."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from trt_ep.api.ort_value import OrtValue
from trt_ep.api.session import Feed, InferenceSession
from trt_ep.compat.context_options import write_compiled
from trt_ep.errors import InvalidArgument, suggest
from trt_ep.runtime.bare_loop import BareLoop
from trt_ep.shapes.samples import sample_feeds
from trt_ep.spec.digest import Bytes
from trt_ep.spec.dtypes import Array
from trt_ep.spec.options import Output, Progress
from trt_ep.spec.profiles import Shape, nearest


class ToolSession(InferenceSession):
    """A session that can report a build's progress, build for other GPUs, save what `verify` finds off, and compile."""

    def __init__(
        self,
        *arguments: Any,
        on_progress: Progress | None = None,
        targets: tuple[str, ...] = (),
        repro_folder: Path | None = None,
        output: Output | None = None,
        **keywords: Any,
    ) -> None:
        settings = {"on_progress": on_progress, "targets": targets, "repro_folder": repro_folder, "output": output}
        self._tool_settings = {name: value for name, value in settings.items() if value}
        super().__init__(*arguments, **keywords)

    @property
    def device_name(self) -> str:
        """The name of its GPU."""
        return self._state.gpu.cuda.device.name if self._state.gpu else "no GPU"

    @property
    def is_compiled(self) -> bool:
        """Whether its model is a compiled file."""
        return not self._state.options.has_source

    @property
    def caches(self) -> Mapping[str, str]:
        """The inputs of free length that can be updated in place, with their outputs."""
        return self._state.program.executor.partitioning.caches

    @property
    def gpu_number(self) -> int:
        """The number of its GPU, as `device_id` gives it."""
        return self._state.gpu.cuda.ordinal if self._state.gpu else 0

    def on_gpu(self, array: Array) -> OrtValue:
        """A copy on the session's own GPU, which may be an emulator's."""
        gpu = self._state.gpu
        assert gpu
        return OrtValue(self._state.perform(lambda _: gpu.clone(array), None), gpu)

    @property
    def concurrent_runs(self) -> int:
        """How many submitted runs compute at once."""
        return self._state.dispatcher.width

    def abort(self) -> None:
        """Closes at once: runs that wait for a build fail."""
        self._state.close(abort=True)

    def dump(self, folder: Path) -> list[Path]:
        """Writes one ONNX file for each engine, as TensorRT gets it but with the model's own names."""
        return self._state.program.dump(folder)

    def compile(self) -> list[Bytes]:
        """Writes the `output` that it was opened with, and returns the compiled file's bytes."""
        return write_compiled(self._state)

    def guessed_sizes(self, feed: Feed, given: Collection[str]) -> str:
        """The free sizes of the sample inputs in `feed`, as `--shape` would give them."""
        sizes = {}
        for spec in (spec for spec in self._state.program.executor.partitioning.inputs if spec.name not in given):
            for dim, size in zip(spec.shape or (), getattr(feed.get(spec.name), "shape", ()), strict=False):
                if isinstance(dim, str) and dim not in given:
                    sizes[dim] = str(size)
                elif dim is None:
                    sizes[spec.name] = "x".join(map(str, feed[spec.name].shape))
        return ",".join(f"{name}={size}" for name, size in sizes.items())

    def checked(self, feed: Feed) -> Feed:
        """The feed as a run would take it. Raises if it does not suit the model."""
        return self._state.feeds.check(feed)

    def sample_feed(self, known: Feed, shapes: Mapping[str, Shape]) -> dict[str, Any]:
        """Completes `known` with sample inputs. `shapes` has those of inputs, or the sizes of named dimensions."""
        core = self._state
        dimensions = [size for spec in core.signature.inputs for size in spec.shape or () if isinstance(size, str)]
        for name in shapes:
            if name not in core.feeds.specs and (name not in dimensions or len(shapes[name]) > 1):
                valid = suggest(name, dict.fromkeys([*core.feeds.specs, *dimensions]))
                raise InvalidArgument(
                    f"--shape names {name!r}, which is not an input, nor a dimension with one size. {valid}"
                )
        for name in known:
            core.feeds.spec(name)
        return sample_feeds(core.program.executor.partitioning.inputs, core.program.user_profiles, shapes, known)

    def bare_loop(self, feed: Feed, outputs: list[Any]) -> BareLoop | None:
        """A yardstick on the session's own engine. None unless that is the whole model, and no values decide shapes."""
        program = self._state.program
        step = program.managers[0].runner if len(program.executor.steps) == len(program.managers) == 1 else None
        engine = step.profile_manager.engine if step else None
        if step and engine and not any(tensor.on_host for tensor in (*engine.inputs, *engine.outputs)):
            ordered = {name: feed[name] for name in step.inputs}
            by_name = dict(zip((arg.name for arg in self.get_outputs()), outputs, strict=True))
            profile = nearest(engine.profiles, tuple(value.shape for value in ordered.values()))
            if profile is not None and not engine.has_data_dependent_outputs:
                with engine.gpu.cuda.current():
                    return BareLoop(engine, profile, ordered, [by_name[name] for name in step.outputs])
        return None
