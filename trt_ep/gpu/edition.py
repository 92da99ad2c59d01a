"""Everything that differs between the `tensorrt` and `tensorrt_rtx` packages."""

from __future__ import annotations

import ctypes
import importlib
import importlib.util
from collections.abc import Sequence
from functools import cache, cached_property
from types import ModuleType

from trt_ep.gpu.vendor_types import IAttention, IBuilderConfig, ILogger, IRuntimeCache, IRuntimeConfig, ITensor
from trt_ep.spec.partitioning import Target

FULL = "tensorrt"
RTX = "tensorrt_rtx"
_OLDEST_FULL = (10, 13)
_ANY_AMPERE_OR_LATER = "ampere+"


class Edition:
    """One of TensorRT's two packages, behind the calls in which they differ."""

    def __init__(self, name: str, module: ModuleType) -> None:
        self.name = name
        self.trt = module
        self.is_rtx = name == RTX
        self.label = f"{name} {module.__version__}"
        self._has_own_plugins = False
        self._plugin_libraries: dict[str, ctypes.CDLL] = {}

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
        """Returns the targets to build for, so that the plan loads on this GPU."""
        if self.is_rtx:
            return self.portable_targets if self._is_newer(architecture) else (architecture,)
        if hardware_compatible:
            return (_ANY_AMPERE_OR_LATER,)
        return (f"{architecture} {gpu_name.replace(',', '')}",)

    def _is_newer(self, architecture: str) -> bool:
        return all(int(architecture[2:]) > int(target[2:]) for target in self.known_targets)

    def target(self, targets: Sequence[str]) -> Target:
        """Returns what the rules must know to write graphs that this edition builds well for these GPUs."""
        return Target(
            is_turing=self.is_rtx and "sm75" in targets,
            has_key_value_lengths=hasattr(getattr(self.trt, "IAttention", None), "key_value_lengths"),
            trusts_causal_flag=not self.is_rtx and int(self.trt.__version__.partition(".")[0]) >= 11,
        )

    def set_key_value_lengths(self, attention: IAttention, lengths: ITensor) -> None:
        """Tells an attention how many keys each row has. The edition's `target` must have `has_key_value_lengths`."""
        attention.key_value_lengths = lengths

    def set_targets(self, config: IBuilderConfig, targets: Sequence[str]) -> bool:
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

    def attach_kernel_cache(self, runtime_config: IRuntimeConfig, saved: bytes | None) -> IRuntimeCache | None:
        """Gives the config a cache for the kernels that TensorRT-RTX compiles, and returns it, or None."""
        if not self.is_rtx:
            return None
        kernels = runtime_config.create_runtime_cache()
        if kernels is None:
            return None
        if saved:
            kernels.deserialize(saved)  # False means another GPU or driver, and leaves the cache empty and usable.
        return kernels if runtime_config.set_runtime_cache(kernels) else None

    def choose_specialization(self, runtime_config: IRuntimeConfig, shapes_are_fixed: bool) -> None:
        """Has TensorRT-RTX wait for shape-specific kernels only if shapes are fixed, or each new shape would stall."""
        if self.is_rtx:
            kinds = self.trt.DynamicShapesKernelSpecializationStrategy
            runtime_config.dynamic_shapes_kernel_specialization_strategy = (
                kinds.EAGER if shapes_are_fixed else kinds.LAZY
            )

    def use_own_cuda_graphs(self, runtime_config: IRuntimeConfig, wanted: bool) -> bool:
        """Asks TensorRT to capture CUDA graphs by itself, if they are wanted. Returns whether it will."""
        if self.is_rtx:
            strategy = self.trt.CudaGraphStrategy
            runtime_config.cuda_graph_strategy = strategy.WHOLE_GRAPH_CAPTURE if wanted else strategy.DISABLED
        return self.is_rtx and wanted

    def load_plugins(self, logger: ILogger, paths: Sequence[str]) -> None:
        """Loads TensorRT's own plugins and these libraries, each once. Raises OSError for one that does not load."""
        if not self._has_own_plugins:
            self.trt.init_libnvinfer_plugins(logger, "")
            self._has_own_plugins = True
        for path in paths:
            if path in self._plugin_libraries:
                continue
            # Older plugins register as they load; newer ones export a list for TensorRT to read.
            library = ctypes.CDLL(path)
            if hasattr(library, "getCreators"):
                # The result is not checked, since it is None for plugins that have also registered themselves.
                self.trt.get_plugin_registry().load_library(path)
            self._plugin_libraries[path] = library


def is_installed(name: str) -> bool:
    """Whether the package can be found, without importing it."""
    return importlib.util.find_spec(name) is not None


@cache
def load_edition(name: str) -> Edition:
    """Imports an edition, once. Raises ImportError if the package is missing, broken or too old."""
    module = importlib.import_module(name)
    if name == FULL and tuple(map(int, module.__version__.split(".")[:2])) < _OLDEST_FULL:
        raise ImportError(f"tensorrt {module.__version__} is too old: trt_ep needs 10.13 or later")
    return Edition(name, module)
