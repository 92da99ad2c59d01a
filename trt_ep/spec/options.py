"""Options, sorted by what they affect."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from trt_ep.spec.budget import Budget

NewShapePolicy = Literal["build", "background", "fallback", "error"]
Provider = tuple[str, Mapping[str, Any]]
FixedSizes = tuple[tuple[str, int, int], ...]
"""Free-dimension overrides, each as an input, an axis and its size."""
SessionOptions = Any
"""ONNX Runtime's SessionOptions, or None. That package has no type information."""

# Without a bound, a server with a thread for each request would fill the GPU with contexts.
MAX_THREAD_CONTEXTS = 32


@dataclass(frozen=True)
class BuildOptions:
    """Everything that changes an engine. Each field is a part of its cache key."""

    precision: str | None = None
    profile_copies: int = 1
    workspace_bytes: int = 0
    shared_memory_bytes: int = 0
    optimization_level: int = 3
    auxiliary_streams: int = -1
    sparsity: bool = False
    tactic_sources: tuple[str, ...] = ()
    preview_features: tuple[str, ...] = ()
    hardware_compatible: bool = False
    plugins: tuple[str, ...] = ()
    weight_streaming: bool = False


@dataclass(frozen=True)
class PlacementOptions:
    """Everything else that changes which nodes go where. Each field is a part of the partitioning's cache key."""

    min_engine_nodes: int | None = None
    exclude_ops: tuple[str, ...] = ()
    keep_fp32: tuple[str, ...] = ()
    build_timeout: float = 3600.0


class Variant(NamedTuple):
    """What a run can ask for that changes the graph itself. Each variant is compiled as a program of its own."""

    overridden: tuple[str, ...] = ()  # The initializers that the feed replaces.
    # These are the KV caches that are updated in place, each with its shape after axis 0.
    in_place: tuple[tuple[str, tuple[int, ...]], ...] = ()


@dataclass(frozen=True)
class Output:
    """Where and how a compiled file is written."""

    path: Path | None  # It is None for a compiled model in memory.
    embed: bool = True
    node_prefix: str = ""
    data_file: str = ""  # This file gets those of the fallback's constants that have more bytes than `threshold`.
    threshold: int = 1024


@dataclass(frozen=True)
class Options:
    """A session's options. Those outside `engine` and `placement` are in no plan's key."""

    engine: BuildOptions = BuildOptions()
    placement: PlacementOptions = PlacementOptions()
    fixed_sizes: FixedSizes = ()  # They change the graph, and reach a plan's key through its digest.
    profiles: tuple[Mapping[str, Any], ...] = ()
    profiles_name_inner_tensors: bool = False  # ONNX Runtime's profile strings name them, so that is no error.
    targets: tuple[str, ...] = ()  # GPUs to build for, in place of the session's device.
    contexts: int = 1
    per_thread: bool = False
    on_new_shape: NewShapePolicy = "build"
    cache_dir: Path | None = None
    build: bool = True
    has_source: bool = True  # It is False for a compiled file, which lacks the nodes that its engines came from.
    output: Output | None = None
    weight_budget: Budget | None = None
    strict: bool = False
    verify: bool | float = True
    verify_is_default: bool = True  # A check that nobody asked for is bounded, and never fails a run.
    repro_folder: Path | None = None  # Where `verify` writes the smallest models that give wrong answers.
    without_tensorrt: str | None = None  # Why TensorRT is not used.
    expects_int8: bool = False
    cuda_graph: bool = False
    user_stream: int | None = None
    verbose_builds: bool = False
    dump_subgraphs: bool = False
    may_run_as_written: bool = True  # Whether a file that only ONNX Runtime can read goes to the fallback.
    fallback_providers: tuple[Provider, ...] = (("CPUExecutionProvider", {}),)
    disabled_optimizers: tuple[str, ...] = ()  # These optimizers of ONNX Runtime's are turned off on the fallback.
    session_options: SessionOptions = field(default=None, compare=False)
