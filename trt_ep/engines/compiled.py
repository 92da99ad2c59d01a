"""Makes a program of a compiled file, and a compiled file of a program."""

from __future__ import annotations

import dataclasses
import logging
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING

from trt_ep.compiler.source import AbsentSource, Source
from trt_ep.engines.build_queue import BuildQueue
from trt_ep.engines.manager import EngineManager
from trt_ep.engines.program import Program
from trt_ep.errors import OptionError
from trt_ep.graph.io.model_file import ModelFile
from trt_ep.host import forks
from trt_ep.runtime.resources import SessionResources
from trt_ep.runtime.trace import Trace
from trt_ep.spec.options import BuildOptions, Options, Output, Variant
from trt_ep.store.compiled import reader
from trt_ep.store.compiled.artifacts import CompiledArtifacts

if TYPE_CHECKING:
    from trt_ep.store.compiled.writer import Built, CompiledFile

log = logging.getLogger("trt_ep")


class CompiledModel:
    """A compiled file that has been read. It has the plain model, and perhaps variants with KV caches in place."""

    def __init__(self, file: ModelFile, options: Options, gpu: SessionResources) -> None:
        self._file = file
        self._gpu = gpu
        device = gpu.cuda.device
        device.load_plugins(options.engine.plugins)
        contents = reader.read(file, device)
        if contents is None:
            from trt_ep.compiler import foreign

            with gpu.cuda.current():
                contents = foreign.read(file, device, self._source(Variant(), options))
        self._options = _as_compiled(options, contents, file.label)
        self.variants = {Variant(): contents, **contents.variants}

    def program(self, variant: Variant, trace: Trace | None, builds: BuildQueue, cancelled: threading.Event) -> Program:
        """Returns the program of one of the `variants`, which is yet to be opened."""
        options = self._options
        artifacts = CompiledArtifacts(self._file, variant, self.variants[variant], options, self._gpu.cuda.device)
        return Program(self._source(variant, options), options, self._gpu, trace, builds, cancelled, artifacts)

    def _source(self, variant: Variant, options: Options) -> Source:
        model = self._gpu.cuda.device.source
        if model is None:
            return AbsentSource(self._file, variant, options)
        return Source(ModelFile(model), variant, options)


@forks.blocked()
def plans_of(program: Program) -> Built:
    """Builds the engines that are still missing, and takes all the plans. No run may be under way."""
    from trt_ep.store.compiled.writer import Built

    label = program.source.file.label
    program.build_with_samples()
    plans = {}
    for at, step in enumerate(program.executor.steps):
        if isinstance(step, EngineManager):
            stored = step.take_plan()
            if stored is None:
                raise OptionError(
                    f"An engine of {label} needs ranges for {', '.join(step.inputs)}, and sample inputs do not "
                    "reach it. Give profiles, or real inputs with: trt-ep build --input"
                )
            if not stored.record:
                raise OptionError(f"{label} is cached under older rules. Compile it without build=False.")
            plans[at] = stored
    return Built(program.partitioning, plans)


@forks.blocked()
def lay_out(program: Program, plain: Built, variants: Mapping[Variant, Built], output: Output) -> CompiledFile:
    """Makes the bytes of a compiled file for the plain model's program, and writes them if `output` has a path."""
    from trt_ep.store.compiled.writer import CompiledFile

    assert program.compiler
    file = program.source.file
    layout = CompiledFile(plain, variants, program.options, output, file.path, program.compiler.artifacts.edition)
    file.check_unchanged()
    if output.path:
        layout.write(output.path)
    elif layout.beside:
        raise OptionError(f"{file.label} compiles to more than the 2 GB that one ONNX model can hold. Write a file.")
    return layout


def _as_compiled(options: Options, contents: reader.Contents, label: str) -> Options:
    """Returns the options with the file's own build options. Raises for one that needs the source model."""
    built = contents.options
    wanted = options.engine
    unmet = {
        "verify": (options.verify and not options.verify_is_default, "--verify"),
        f"on_new_shape={options.on_new_shape!r}": (options.on_new_shape in ("background", "fallback"), "--profile"),
        "nv_weight_streaming_budget": (
            wanted.weight_streaming and not built.weight_streaming,
            "--provider-option nv_weight_streaming_budget=-1",
        ),
    }
    for option, (is_unmet, flag) in unmet.items():
        if is_unmet:
            raise OptionError(
                f"{label} is a compiled file, and {option} needs its source model. Leave that out, "
                f"or build the file with: {reader.ADVICE} {flag}"
            )
    if wanted.profile_copies > built.profile_copies:
        raise OptionError(
            f"{label} has exclusive profiles for {built.profile_copies} of these {wanted.profile_copies} contexts. "
            "Build it again with ModelCompiler, and the same `contexts` and `exclusive_profiles`."
        )
    if len(wanted.plugins) < len(built.plugins):
        raise OptionError(f"{label} needs the plugins {', '.join(built.plugins)}. Give trt_extra_plugin_lib_paths.")
    built = dataclasses.replace(built, plugins=wanted.plugins)
    defaults = vars(BuildOptions())
    ignored = [name for name, value in vars(wanted).items() if value not in (vars(built)[name], defaults[name])]
    if options.placement.exclude_ops:
        ignored.append("exclude_ops")
    if options.placement.keep_fp32:
        ignored.append("keep_fp32")
    if ignored:
        log.warning("%s is already compiled, so these options change nothing: %s", label, ", ".join(ignored))
    return dataclasses.replace(
        options,
        engine=built,
        fixed_sizes=contents.fixed_sizes,
        profiles=contents.profiles,
        profiles_name_inner_tensors=True,
        on_new_shape="build",  # The manager then finds no plan, and says what the file holds.
        build=False,
        has_source=False,
        output=None,
        dump_subgraphs=False,
    )
