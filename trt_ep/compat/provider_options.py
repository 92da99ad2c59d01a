"""What becomes of each option of ONNX Runtime's TensorRT providers. docs/onnxruntime.md shows this table."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from trt_ep.errors import OptionError, suggest
from trt_ep.spec.budget import parse_budget
from trt_ep.spec.profiles import Shape
from trt_ep.spec.shape_text import named_shapes

log = logging.getLogger("trt_ep")

TENSORRT_PROVIDERS = ("TensorrtExecutionProvider", "NvTensorRTRTXExecutionProvider")
PROFILE_SETTINGS = ("min_shapes", "opt_shapes", "max_shapes")


class Unset(str):
    """A default as `get_provider_options` reports it, for an option whose every number means something.

    It reads as that number. Given back to `set_providers`, it leaves the option unset.
    """


def _boolean(value: object) -> bool:
    text = str(value).strip().lower()
    if text not in ("true", "false", "1", "0"):
        raise ValueError("true, false, 1 or 0")
    return text in ("true", "1")


def _integer(least: int | None = None, most: int | None = None) -> Callable[[object], int]:
    """Returns a parser of integers that fit in 64 bits and lie within the given bounds."""
    allowed = range(-(2**63) if least is None else least, 2**64 if most is None else most + 1)
    expected = "an integer"
    if least is not None:
        expected += f" from {least}"
    if most is not None:
        expected += f" to {most}"

    def parse(value: object) -> int:
        text = str(value).strip()
        if not re.fullmatch(r"[-+]?[0-9]{1,20}", text) or int(text) not in allowed:
            raise ValueError(expected)
        return int(text)

    return parse


def _items(separator: str) -> Callable[[object], tuple[str, ...]]:
    def parse(value: object) -> tuple[str, ...]:
        parts = value if isinstance(value, list | tuple) else str(value).split(separator)
        items = (str(part).strip() for part in parts)
        return tuple(item for item in items if item)

    return parse


def _target(value: object) -> str:
    text = str(value).strip().lower().replace("_", "")
    if not re.fullmatch(r"sm[0-9]{2,3}", text):
        raise ValueError("an architecture such as sm89")
    return text


def _tactics(value: object) -> tuple[str, ...]:
    changes = tuple(item.upper() for item in _items(",")(value))
    if not all(re.fullmatch(r"[-+]\w+", change) for change in changes):
        raise ValueError("a list such as -CUBLAS,+JIT_CONVOLUTIONS")
    return changes


def _shapes(value: object) -> dict[str, list[Shape]]:
    """Returns the shapes of each name. The k-th mention of a name belongs to the k-th profile."""
    text = str(value).strip().rstrip(",;")
    if not text:
        return {}
    shapes: dict[str, list[Shape]] = {}
    try:
        for name, shape in named_shapes(text):
            shapes.setdefault(name, []).append(shape)
    except ValueError:
        raise ValueError("a list such as ids:1x8,mask:1x8") from None
    return shapes


class Option(NamedTuple):
    """One row of the table: a provider option's names, its verdict, and the setting that it makes."""

    names: str  # Spaces separate the names.
    variables: str  # These environment variables take the prefix ORT_TENSORRT_, unless they start with ORT_.
    verdict: Literal["works", "accepted", "refused"]
    meaning: str
    setting: str = ""
    parse: Callable[[object], object] = str  # It raises ValueError with a description of what it expected.


def _works(names: str, variables: str, setting: str, parse: Callable[[object], object], meaning: str) -> Option:
    return Option(names, variables, "works", meaning, setting, parse)


def _accepted(names: str, variables: str, meaning: str) -> Option:
    return Option(names, variables, "accepted", meaning)


def _refused(names: str, variables: str, meaning: str) -> Option:
    """Returns the row of an option that is an error, unless its value is false, 0 or empty."""
    return Option(names, variables, "refused", meaning)


_SIZE = _integer(0)

# fmt: off
OPTIONS = (
    _works("device_id", "", "device_id", _integer(0, 9999), "The GPU to use."),
    _works("user_compute_stream", "", "user_stream", _SIZE, "The stream that all GPU work is queued on."),
    _works("has_user_compute_stream", "", "has_user_stream", _boolean, "If false, `user_compute_stream` is not used."),
    _works("trt_fp16_enable", "FP16_ENABLE", "precision", lambda value: "fp16" if _boolean(value) else None,
           'As `precision="fp16"`.'),
    _works("trt_int8_enable", "INT8_ENABLE", "expects_int8", _boolean,
           "Q/DQ models run in int8 with or without it. Any other model is an error."),
    _works("trt_min_subgraph_size", "MIN_SUBGRAPH_SIZE", "min_engine_nodes", lambda value: max(_integer()(value), 1),
           "As `min_engine_nodes`."),
    _works("trt_op_types_to_exclude nv_op_types_to_exclude", "OP_TYPES_TO_EXCLUDE", "exclude_ops", _items(","),
           "As `exclude_ops`."),
    _works("trt_profile_min_shapes nv_profile_min_shapes", "PROFILE_MIN_SHAPES", "min_shapes", _shapes,
           "With the next two, as `profiles`. Inner tensors need no entry."),
    _works("trt_profile_opt_shapes nv_profile_opt_shapes", "PROFILE_OPT_SHAPES", "opt_shapes", _shapes,
           "The shapes to tune for."),
    _works("trt_profile_max_shapes nv_profile_max_shapes", "PROFILE_MAX_SHAPES", "max_shapes", _shapes,
           "The largest shapes."),
    _works("trt_engine_cache_enable", "ENGINE_CACHE_ENABLE", "cache", _boolean, "As `cache`, which is on by default."),
    _works("trt_engine_cache_path", "CACHE_PATH ENGINE_CACHE_PATH", "cache_dir", str, "As `cache_dir`."),
    _works("trt_cuda_graph_enable enable_cuda_graph nv_cuda_graph_enable", "CUDA_GRAPH_ENABLE", "cuda_graph", _boolean,
           "As `cuda_graph`."),
    _works("trt_max_workspace_size nv_max_workspace_size", "MAX_WORKSPACE_SIZE", "workspace_bytes", _SIZE,
           "The builder's workspace limit in bytes."),
    _works("nv_max_shared_mem_size", "", "shared_memory_bytes", _SIZE, "A kernel's shared memory limit in bytes."),
    _works("trt_builder_optimization_level", "BUILDER_OPTIMIZATION_LEVEL", "optimization_level", _integer(0, 5),
           "The builder's effort, 0 to 5."),
    _works("trt_auxiliary_streams", "AUXILIARY_STREAMS", "auxiliary_streams", _integer(-1, 1024),
           "The most extra streams an engine may use."),
    _works("trt_sparsity_enable", "SPARSITY_ENABLE", "sparsity", _boolean, "Allows kernels for sparse weights."),
    _works("trt_tactic_sources", "TACTIC_SOURCES", "tactic_sources", _tactics, "Adds or removes tactic sources."),
    _works("trt_preview_features", "", "preview_features", _items(","), "Turns on TensorRT's preview features."),
    _works("trt_engine_hw_compatible", "", "hardware_compatible", _boolean,
           "Builds for Ampere and later, as TensorRT-RTX always does."),
    _works("nv_target_sm", "", "target", _target, "The architecture to build for. On a GPU it must be the GPU's own."),
    _works("trt_extra_plugin_lib_paths", "EXTRA_PLUGIN_LIB_PATHS", "plugins", _items(";"),
           "Plugin libraries, for nodes in the domain `trt.plugins`."),
    _works("trt_detailed_build_log nv_detailed_build_log", "DETAILED_BUILD_LOG_ENABLE", "verbose_builds", _boolean,
           "Sends the builder's whole log to the logger `trt_ep.tensorrt`, at level INFO."),
    _works("trt_dump_subgraphs nv_dump_subgraphs", "DUMP_SUBGRAPHS", "dump_subgraphs", _boolean,
           "Writes each engine's graph to the working folder, as `trt-ep explain --dump` does."),
    _works("nv_weight_streaming_budget", "", "weight_budget", parse_budget,
           "How much of each engine's weights stays on the GPU. See [Deploying](deploying.md)."),
    _works("trt_dump_ep_context_model", "ORT_DUMP_EP_CONTEXT_MODEL", "context_enable", _boolean,
           "Writes a [compiled file](deploying.md) as the session opens."),
    _works("trt_ep_context_file_path", "ORT_EP_CONTEXT_COMPUTE_CAPABILITY_ENABLE", "context_file_path", str,
           "That file, or its folder."),
    _works("trt_ep_context_embed_mode", "ORT_EP_CONTEXT_EMBED_MODE", "context_embed_mode", _boolean,
           "0 puts its plans beside it. Here the default is 1."),

    _accepted("trt_max_partition_iterations", "MAX_PARTITION_ITERATIONS", "Partitioning always runs to its end."),
    _accepted("trt_engine_cache_prefix", "CACHE_PREFIX", "Entries are named by content, so models cannot collide."),
    _accepted("trt_timing_cache_enable trt_timing_cache_path nv_runtime_cache_path",
              "TIMING_CACHE_ENABLE GLOBAL_CACHE_PATH", "Timings and compiled kernels are kept with the engines."),
    _accepted("trt_force_sequential_engine_build", "FORCE_SEQUENTIAL_ENGINE_BUILD",
              "A process builds one engine at a time."),
    _accepted("trt_context_memory_sharing_enable", "CONTEXT_MEMORY_SHARING_ENABLE",
              "Scratch memory is sized for the shapes that are run, not for a profile's largest."),
    _accepted("trt_layer_norm_fp32_fallback", "LAYER_NORM_FP32_FALLBACK", "Normalization always stays in fp32."),
    _accepted("trt_build_heuristics_enable", "BUILD_HEURISTICS_ENABLE", "TensorRT has ignored it since 8.6."),
    _accepted("trt_dla_core trt_int8_use_native_calibration_table trt_onnx_model_folder_path "
              "trt_onnx_bytestream trt_onnx_bytestream_size trt_external_data_bytestream "
              "trt_external_data_bytestream_size nv_onnx_bytestream nv_onnx_bytestream_size "
              "nv_external_data_bytestream nv_external_data_bytestream_size nv_profiling_output_file",
              "DLA_CORE INT8_USE_NATIVE_CALIBRATION_TABLE ONNX_MODEL_FOLDER_PATH",
              "Each only qualifies an option that is refused."),
    _accepted("trt_load_user_initializer nv_use_external_data_initializer", "",
              "Weights always go straight to the parser."),
    _accepted("nv_multi_profile_enable", "", "Each run gets the profile that suits its shapes."),
    _accepted("nv_persistent_context_memory", "", "A context always keeps its memory between runs."),
    _accepted("nv_use_sync_gpu_allocator", "", "Memory always comes from `cudaMalloc`."),

    _refused("trt_bf16_enable", "BF16_ENABLE",
             "Engines are strongly typed. Export the model in bfloat16, or use `trt_fp16_enable`."),
    _refused("trt_int8_calibration_table_name", "INT8_CALIBRATION_TABLE_NAME",
             "Engines are strongly typed, and take no calibration table. Quantize the model to Q/DQ nodes."),
    _refused("trt_dla_enable", "DLA_ENABLE", "The DLA is not supported. Leave this out to run on the GPU."),
    _refused("trt_engine_decryption_enable trt_engine_decryption_lib_path",
             "ENGINE_DECRYPTION_ENABLE ENGINE_DECRYPTION_LIB_PATH",
             "The cache is not encrypted. Keep it on an encrypted volume, or pass `cache=False`."),
    _refused("trt_force_timing_cache", "FORCE_TIMING_CACHE_ENABLE",
             "Timings are kept for each model of GPU. Leave this out."),
    _refused("trt_weight_stripped_engine_enable nv_weight_stripped_engine_enable_experimental",
             "WEIGHT_STRIPPED_ENGINE_ENABLE", "Engines always hold their weights. Halve them with `trt_fp16_enable`."),
    _refused("user_aux_stream_array nv_length_aux_stream_array", "",
             "Auxiliary streams are TensorRT's own. Limit them with `trt_auxiliary_streams`."),
    _refused("VkExternalComputeQueueDataParamsNV_data", "", "Work cannot run on a Vulkan queue. Leave this out."),
    _refused("nv_enable_profiling", "", "Use `SessionOptions.enable_profiling`."),
    _refused("nv_multi_rotary_cache_concat_offset", "",
             "Rotary caches are used as the model gives them. Leave this out."),
)
# fmt: on

_PREFIX = "ORT_TENSORRT_"
BY_NAME = {name: option for option in OPTIONS for name in option.names.split()}
BY_VARIABLE = {
    name if name.startswith("ORT_") else _PREFIX + name: option
    for option in OPTIONS
    for name in option.variables.split()
}


def read_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Converts provider options to settings. Raises OptionError for one that is unknown, malformed or refused."""
    for name in given:
        if name not in BY_NAME:
            raise OptionError(f"There is no TensorRT provider option {name!r}. {suggest(name, BY_NAME)}")
    return _settings(given, BY_NAME)


def read_environment() -> dict[str, Any]:
    """Converts ONNX Runtime's environment variables to settings, and warns of each unknown one."""
    for name in os.environ:
        if name.startswith(_PREFIX) and name not in BY_VARIABLE:
            log.warning("The environment variable %s means nothing here. %s", name, suggest(name, BY_VARIABLE))
    return _settings({name: os.environ[name] for name in BY_VARIABLE if name in os.environ}, BY_VARIABLE)


def _settings(given: Mapping[str, Any], table: Mapping[str, Option]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name, value in given.items():
        option = table[name]
        if value is None or value == "" or type(value) is Unset:
            continue
        if option.verdict == "refused" and str(value).strip().lower() not in ("false", "0"):
            raise OptionError(f"{name} is not supported. {option.meaning}")
        if option.verdict == "works":
            try:
                parsed = option.parse(value)
            except ValueError as expected:
                raise OptionError(f"{name} must be {expected}, not {value!r}") from None
            if settings.setdefault(option.setting, parsed) != parsed:
                raise OptionError(f"{name} contradicts another option with the same meaning")
    if settings.get("has_user_stream") and "user_stream" not in settings:
        raise OptionError("has_user_compute_stream is set, but user_compute_stream is not")
    if not settings.pop("has_user_stream", True):
        settings.pop("user_stream", None)
    bounds = [settings.pop(name, {}) for name in PROFILE_SETTINGS]
    if any(bounds):
        settings["profiles"] = _profiles(bounds)
        settings["profiles_name_inner_tensors"] = True
    return settings


def _profiles(bounds: Sequence[Mapping[str, list[Shape]]]) -> list[dict[str, tuple[Shape, ...]]]:
    """Converts the min, opt and max shapes of each name to the form of the keyword `profiles`."""
    names = dict.fromkeys(name for bound in bounds for name in bound)
    count = max(len(shapes) for bound in bounds for shapes in bound.values())
    for name in names:
        if any(len(bound.get(name, ())) != count for bound in bounds):
            raise OptionError(f"The min, opt and max profile shapes must each mention {name!r} {count} time(s)")
    return [{name: tuple(bound[name][index] for bound in bounds) for name in names} for index in range(count)]
