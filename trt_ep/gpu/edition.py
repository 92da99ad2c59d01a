"""Everything that differs between the `tensorrt` and `tensorrt_rtx` packages."""

from __future__ import annotations

import ctypes
import importlib
import importlib.util
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any

from trt_ep.host.posix import address_limit
from trt_ep.spec.partitioning import Target

FULL = "tensorrt"
RTX = "tensorrt_rtx"
_OLDEST_FULL = (10, 13)
_ANY_AMPERE_OR_LATER = "ampere+"


class NoRoomToLoad(ImportError):
    """TensorRT is installed, but does not load under this process's address limit."""


class Edition:
    """One of TensorRT's two packages, behind the calls in which they differ."""

    def __init__(self, name: str, module: Any) -> None:
        self.name = name
        self.trt = module
        self.is_rtx = name == RTX
        self.label = f"{name} {module.__version__}"
        self._plugins: dict[str, Any] = {}

    @property
    def network_flags(self) -> int:
        """The flags for `create_network`, which make every network strongly typed."""
        return 1 << int(self.trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)

    @cached_property
    def known_targets(self) -> tuple[str, ...]:
        """The GPUs that can be built for without having one."""
        if not self.is_rtx:
            return ()
        return tuple(name.lower() for name in self.trt.ComputeCapability.__members__ if name.startswith("SM"))

    @cached_property
    def portable_targets(self) -> tuple[str, ...]:
        """What TensorRT-RTX builds for when it is told nothing: Ampere and later."""
        return tuple(target for target in self.known_targets if target != "sm75")

    def lists(self, architecture: str) -> bool:
        """Whether it is meant to run on such a GPU. TensorRT-RTX compiles on the GPU, and so suits newer ones too."""
        return not self.is_rtx or architecture in self.known_targets or self._is_newer(architecture)

    def targets_of(self, architecture: str, gpu_name: str, hardware_compatible: bool) -> tuple[str, ...]:
        """What to build for, for a plan to load on this GPU."""
        if self.is_rtx:
            return self.portable_targets if self._is_newer(architecture) else (architecture,)
        return (_ANY_AMPERE_OR_LATER if hardware_compatible else f"{architecture} {gpu_name.replace(',', '')}",)

    def _is_newer(self, architecture: str) -> bool:
        return all(int(architecture[2:]) > int(target[2:]) for target in self.known_targets)

    def target(self, targets: Sequence[str]) -> Target:
        """Returns what the rules must know to write graphs that this edition builds well for these GPUs."""
        return Target(
            is_turing=self.is_rtx and "sm75" in targets,
            has_key_value_lengths=hasattr(getattr(self.trt, "IAttention", None), "key_value_lengths"),
            trusts_causal_flag=not self.is_rtx and int(self.trt.__version__.partition(".")[0]) >= 11,
        )

    def set_key_value_lengths(self, attention: Any, lengths: Any) -> None:
        """Tells an IAttention how many keys each row has. Only an edition whose `target` says so can be told."""
        attention.key_value_lengths = lengths

    def set_targets(self, config: Any, targets: Sequence[str]) -> bool:
        """Tells a builder config which GPUs to build for, and returns whether it took them all."""
        if not self.is_rtx:
            if _ANY_AMPERE_OR_LATER in targets:
                config.hardware_compatibility_level = self.trt.HardwareCompatibilityLevel.AMPERE_PLUS
            return True
        if tuple(targets) == self.portable_targets:
            return True
        capabilities = self.trt.ComputeCapability
        config.num_compute_capabilities = len(targets)
        return all(
            config.set_compute_capability(getattr(capabilities, target.upper(), capabilities.CURRENT), index)
            for index, target in enumerate(targets)
        )

    @property
    def times_kernels(self) -> bool:
        """Whether the builder runs kernels on a GPU, and so has a timing cache."""
        return not self.is_rtx

    def attach_kernel_cache(self, runtime_config: Any, saved: bytes | None) -> Any:
        """Gives the config a cache for the kernels that TensorRT-RTX compiles, and returns it, or None."""
        if not self.is_rtx:
            return None
        kernels = runtime_config.create_runtime_cache()
        if kernels is None:
            return None
        if saved:
            kernels.deserialize(saved)  # False means another GPU or driver, and leaves the cache empty and usable.
        return kernels if runtime_config.set_runtime_cache(kernels) else None

    def choose_specialization(self, runtime_config: Any, shapes_are_fixed: bool) -> None:
        """Has TensorRT-RTX wait for shape-specific kernels only if shapes are fixed, or each new shape would stall."""
        if self.is_rtx:
            kinds = self.trt.DynamicShapesKernelSpecializationStrategy
            runtime_config.dynamic_shapes_kernel_specialization_strategy = (
                kinds.EAGER if shapes_are_fixed else kinds.LAZY
            )

    def use_own_cuda_graphs(self, runtime_config: Any, wanted: bool) -> bool:
        """Whether TensorRT captures graphs by itself, which spares the caller from doing so."""
        if self.is_rtx:
            strategy = self.trt.CudaGraphStrategy
            runtime_config.cuda_graph_strategy = strategy.WHOLE_GRAPH_CAPTURE if wanted else strategy.DISABLED
        return self.is_rtx and wanted

    def load_plugins(self, logger: Any, paths: Sequence[str]) -> None:
        """Loads TensorRT's own plugins and these libraries, each once. Raises OSError for one that does not load."""
        if "" not in self._plugins:
            self._plugins[""] = self.trt.init_libnvinfer_plugins(logger, "")
        for path in paths:
            if path in self._plugins:
                continue
            # Older plugins register as they load; newer ones export a list for TensorRT to read.
            library = ctypes.CDLL(path)
            if hasattr(library, "getCreators"):
                self.trt.get_plugin_registry().load_library(path)  # None if they also registered as they loaded.
            self._plugins[path] = library


def is_installed(name: str) -> bool:
    """Whether the package can be found, without importing it."""
    return importlib.util.find_spec(name) is not None


@cache
def load_edition(name: str) -> Edition:
    """Imports an edition, once. Raises ImportError if the package is missing, broken or too old."""
    try:
        module = importlib.import_module(name)
    except (ImportError, OSError, MemoryError) as error:
        # TensorRT's loader hides why a library did not load, and the error then says that there is no such file.
        if (limit := address_limit()) and is_installed(name):
            advice = f"its address space is limited to {limit / 1e9:.1f} GB, which may leave no room. Raise ulimit -v"
            raise NoRoomToLoad(f"{name} is installed, but does not load in this process: {advice}") from error
        raise
    if name == FULL and tuple(map(int, module.__version__.split(".")[:2])) < _OLDEST_FULL:
        raise ImportError(f"tensorrt {module.__version__} is too old: trt_ep needs 10.13 or later")
    return Edition(name, module)
