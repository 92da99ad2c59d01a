"""Parses and builds with TensorRT. This runs only in the builder process."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from trt_ep.compiler.builder.messages import Job, Outcome
from trt_ep.compiler.builder.sizes import TensorSizes
from trt_ep.gpu import vendor_log
from trt_ep.gpu.edition import Edition
from trt_ep.gpu.vendor_types import (
    Enumerator,
    IBuilderConfig,
    INetworkDefinition,
    IOptimizationProfile,
    ITensor,
    ITimingCache,
    OnnxParser,
)
from trt_ep.host.mapped_files import address_of
from trt_ep.spec.digest import Bytes, digest
from trt_ep.spec.growth import generous_limits
from trt_ep.spec.options import BuildOptions
from trt_ep.spec.partitioning import BuildRecord, Network, Port, ProfileMemory, Subgraph, lengths_name
from trt_ep.spec.profiles import Profile, Span

# TensorRT-RTX logs this on a machine without a GPU, and builds all the same.
_NO_GPU = re.compile(r"\n?.*cudaError (35|100):.*")
_SCRATCH = "Total Activation Memory: "


class _Refused(Exception):
    """TensorRT has refused the job. If this has no message, TensorRT's log has the reason."""


class _BadOption(Exception):
    """A build option cannot be applied, whatever the model is."""


class _MemoryReport:
    """Reads each profile's memory from the builder's log. Without a GPU, nothing else tells of it."""

    def __init__(self) -> None:
        self.profiles: list[ProfileMemory] = []
        self._allocates = False

    def read(self, message: str) -> None:
        if "Enable Runtime Tensor Allocation" in message:
            self._allocates = True
        elif message.startswith(_SCRATCH):
            self.profiles.append(ProfileMemory(int(message.removeprefix(_SCRATCH).split()[0]), self._allocates))
            self._allocates = False


class Toolchain:
    """Performs job after job with one of TensorRT's Builders."""

    def __init__(self, edition: Edition, report_phase: Callable[[str], None]) -> None:
        self._edition = edition
        self._trt = edition.trt
        self._logger = vendor_log.make_logger(self._trt)
        self._builder = self._trt.Builder(self._logger)
        self._monitor = _make_monitor(self._trt, report_phase)

    def perform(self, job: Job, weights: Mapping[str, memoryview]) -> tuple[Outcome, Bytes]:
        """Returns a job's outcome and its plan, which is empty unless the job is a build that succeeds."""
        self._logger.least_level = logging.DEBUG if job.verbose else logging.WARNING
        outcome = Outcome()
        plan: Bytes = b""
        try:
            config = self._configure(job)
            network = self._builder.create_network(self._edition.network_flags)
            parser = self._trt.OnnxParser(network, self._logger)  # The parser holds weights that the build reads.
            _parse(parser, job.model, weights)
            outcome.network = _name_and_describe(network)
            if job.profiles:
                plan = self._build(network, config, job, Subgraph(job.model, weights), outcome)
            elif job.growth:
                sizes = TensorSizes(self._trt, network, outcome.network.inputs)
                self._logger.least_level = logging.CRITICAL  # Shapes that do not suit the model are expected here.
                outcome.limits = generous_limits(job.growth, sizes.largest)
            else:
                outcome.inner_shapes = _inner_shapes(network)
        except (_Refused, _BadOption) as refusal:
            outcome.error = str(refusal)
            outcome.bad_option = isinstance(refusal, _BadOption)
        except (RuntimeError, ValueError, TypeError, MemoryError) as error:  # The bindings raise for some faults.
            outcome.error = f"{type(error).__name__}: {error}"
        outcome.log = vendor_log.take()
        if outcome.error == "":
            errors = [text for level, text in outcome.log if level >= logging.ERROR and not _NO_GPU.search(text)]
            outcome.error = "; ".join(dict.fromkeys(errors)) or "TensorRT gave no reason"
        return outcome, plan

    def _configure(self, job: Job) -> IBuilderConfig:
        config: IBuilderConfig = self._builder.create_builder_config()
        try:
            self._edition.load_plugins(self._logger, job.options.plugins)
        except OSError as error:
            raise _BadOption(f"A TensorRT plugin library does not load: {error}") from None
        self._apply(job.options, config)
        if job.profiles and not self._edition.set_targets(config, job.targets):
            raise _BadOption(f"{self._edition.label} cannot build for {', '.join(job.targets)}")
        return config

    def _apply(self, options: BuildOptions, config: IBuilderConfig) -> None:
        trt = self._trt
        config.builder_optimization_level = options.optimization_level
        if options.workspace_bytes:
            config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options.workspace_bytes)
        if options.shared_memory_bytes:
            config.set_memory_pool_limit(trt.MemoryPoolType.TACTIC_SHARED_MEMORY, options.shared_memory_bytes)
        if options.auxiliary_streams >= 0:
            config.max_aux_streams = options.auxiliary_streams
        if options.sparsity:
            config.set_flag(trt.BuilderFlag.SPARSE_WEIGHTS)
        if options.weight_streaming:
            config.set_flag(trt.BuilderFlag.WEIGHT_STREAMING)
        # Without this, scratch memory is sized for a profile's largest shapes whatever is run.
        config.set_preview_feature(trt.PreviewFeature.RUNTIME_ACTIVATION_RESIZE_10_10, True)
        for name in options.preview_features:
            config.set_preview_feature(self._member(trt.PreviewFeature, name), True)
        for change in options.tactic_sources:
            self._change_tactic_source(config, change)

    def _change_tactic_source(self, config: IBuilderConfig, change: str) -> None:
        """Turns a source on or off. `change` is its name after "+" or "-"."""
        turns_on = change.startswith("+")
        name = change[1:]
        if not turns_on and name not in self._trt.TacticSource.__members__:
            return  # A source that this edition lacks is already off.
        bit = 1 << int(self._member(self._trt.TacticSource, name))
        sources = config.get_tactic_sources()
        if not config.set_tactic_sources(sources | bit if turns_on else sources & ~bit):
            raise _BadOption(f"{self._edition.label} refuses the tactic source {change}")

    def _member(self, enum: Any, name: str) -> Enumerator:
        if name not in enum.__members__:
            raise _BadOption(f"{self._edition.label} has no {enum.__name__} {name}, only {', '.join(enum.__members__)}")
        member: Enumerator = enum.__members__[name]
        return member

    def _build(
        self, network: INetworkDefinition, config: IBuilderConfig, job: Job, subgraph: Subgraph, outcome: Outcome
    ) -> memoryview:
        """Returns the plan, and adds its record and the kernel timings to `outcome`."""
        profiles = job.profiles * job.options.profile_copies
        if outcome.network.is_dynamic:
            profiles = tuple(self._add_profile(config, outcome.network.inputs, profile) for profile in profiles)
        timings = None
        if self._edition.times_kernels:
            timings = _attach_timing_cache(config, job.timing_cache)
        self._complete_attention(network)
        for number, group in enumerate(job.ties):
            for at, axis in group:
                network.get_input(at).set_dimension_name(axis, f"tie_{number}")
        config.progress_monitor = self._monitor
        report = _MemoryReport()
        self._logger.watch = report.read
        try:
            plan = self._builder.build_serialized_network(network, config)
        finally:
            self._logger.watch = None
        if plan is None:
            raise _Refused
        if timings is not None:
            outcome.timing_cache = bytes(timings.serialize())
        streamable = 0
        if config.get_flag(self._trt.BuilderFlag.WEIGHT_STREAMING):
            streamable = sum(map(len, subgraph.weights.values()))
        data = memoryview(plan).cast("B")
        memory = tuple(report.profiles)
        outcome.record = BuildRecord(subgraph.digests(), profiles, digest(data), streamable, job.ties, memory)
        return data

    def _complete_attention(self, network: INetworkDefinition) -> None:
        """Sets on each attention what ONNX cannot hold, or the parser ignores."""
        casts = {layer.get_output(0).name: layer.get_input(0) for layer in network if layer.type.name == "CAST"}
        for layer in network:
            if layer.type.name == "ATTENTION_INPUT":
                layer.__class__ = self._trt.IAttentionInputLayer  # The bindings downcast a layer in this way.
                layer.attention.decomposable = True  # The build would otherwise fail where no fused kernel fits.
                # ONNX wants the lengths in int64, so they come from a Cast of the int32 that TensorRT wants.
                lengths = casts.get(lengths_name(layer.name.removesuffix("_AttentionInput")))
                if lengths is not None:
                    self._edition.set_key_value_lengths(layer.attention, lengths)

    def _add_profile(self, config: IBuilderConfig, ports: tuple[Port, ...], profile: Profile) -> Profile:
        """Adds a profile to the config, and returns its ranges as TensorRT has recorded them."""
        target: IOptimizationProfile = self._builder.create_optimization_profile()
        recorded = []
        for port, spans in zip(ports, profile, strict=True):
            low = [span.min for span in spans]
            opt = [span.opt for span in spans]
            high = [span.max for span in spans]
            if port.is_shape_tensor:
                target.set_shape_input(port.name, low, opt, high)
                if spans:
                    low, opt, high = target.get_shape_input(port.name)
            elif -1 in port.shape:
                target.set_shape(port.name, low, opt, high)
                low, opt, high = (list(dims[:]) for dims in target.get_shape(port.name))
            recorded.append(tuple(map(Span, low, opt, high)))
        if config.add_optimization_profile(target) < 0:
            raise _Refused
        return tuple(recorded)


def _attach_timing_cache(config: IBuilderConfig, saved: bytes) -> ITimingCache:
    """Gives the config the saved timings, or an empty cache if TensorRT refuses those. Returns the cache."""
    for contents in (saved, b""):
        timings = config.create_timing_cache(contents)
        if timings is not None and config.set_timing_cache(timings, False):
            return timings
    raise _Refused


def _parse(parser: OnnxParser, model: bytes, weights: Mapping[str, memoryview]) -> None:
    parsed = (
        parser.load_model_proto(model)
        and all(parser.load_initializer(name, address_of(data), len(data)) for name, data in weights.items())
        and parser.parse_model_proto()
    )
    if parsed:
        return
    if not parser.num_errors:
        raise _Refused
    error = parser.get_error(0)  # Later errors follow from the first.
    raise _Refused(f"{error.node_name()}: {_NO_GPU.sub('', error.desc())}")


def _name_and_describe(network: INetworkDefinition) -> Network:
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    outputs = [network.get_output(index) for index in range(network.num_outputs)]
    # The parser renames some inputs and outputs, such as a loop's condition, so their names are put back.
    for side, tensors in (("input", inputs), ("output", outputs)):
        for index, tensor in enumerate(tensors):
            if tensor.name != f"{side}_{index}":
                tensor.name = f"{side}_{index}"

    def port(tensor: ITensor) -> Port:
        return Port(tensor.name, tensor.dtype.name, tensor.shape[:], tensor.is_shape_tensor)

    input_at = {tensor.name: at for at, tensor in enumerate(inputs)}
    output_at = {tensor.name: at for at, tensor in enumerate(outputs)}
    updates = [
        (layer.get_output(0).name, layer.get_input(0).name) for layer in network if layer.type.name == "KV_CACHE_UPDATE"
    ]
    aliases = tuple((output_at[new], input_at[old]) for new, old in updates if new in output_at and old in input_at)
    is_quantized = any(layer.type.name.endswith("QUANTIZE") for layer in network)
    return Network(tuple(map(port, inputs)), tuple(map(port, outputs)), aliases, is_quantized)


def _inner_shapes(network: INetworkDefinition) -> dict[str, tuple[int, ...]]:
    tensors = (layer.get_output(index) for layer in network for index in range(layer.num_outputs))
    return {tensor.name: tensor.shape[:] for tensor in tensors if tensor and tensor.name.startswith("tensor_")}


def _make_monitor(trt: ModuleType, report_phase: Callable[[str], None]) -> object:
    class Monitor(trt.IProgressMonitor):  # type: ignore[misc, name-defined]
        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self._unfinished = {"building": None}  # The phases are in the order started, so the innermost is last.

        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            self._unfinished[phase_name] = None
            report_phase(phase_name)

        def step_complete(self, phase_name: str, step: int) -> bool:
            return True

        def phase_finish(self, phase_name: str) -> None:
            self._unfinished.pop(phase_name, None)
            report_phase(list(self._unfinished)[-1])

    return Monitor()
