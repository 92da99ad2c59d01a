"""The stored form of each record in caches, bundles and compiled files.

Released files hold these keys, so none may be renamed or removed, and a new one needs a default.
"""

from __future__ import annotations

from trt_ep.spec.conditions import Computed, Condition, HostStep, Quantity, Reading, Sum
from trt_ep.spec.findings import Cause, Module, Term
from trt_ep.spec.options import BuildOptions, PlacementOptions
from trt_ep.spec.partitioning import (
    BuildRecord,
    Constraints,
    Network,
    Partition,
    Partitioning,
    Port,
    ProfileMemory,
    Signature,
    Target,
    TensorSpec,
)
from trt_ep.spec.profiles import Span
from trt_ep.spec.records import Refusals, VerificationResult
from trt_ep.store.codecs import ByName, Many, Nullable, OneOf, Plain, Record, Row

TEXT = Plain(str)
INTEGER = Plain(int)
REAL = Plain(float)
FLAG = Plain(bool)
OBJECT = Plain(dict)
TEXTS = Many(TEXT)
PROFILES = Many(Many(Many(Row(INTEGER, INTEGER, INTEGER, collect=Span._make))))

_DIMENSIONS = Nullable(Many(Plain(int, str, type(None))))
_DIGESTS = Row(TEXT, TEXT)
_NODES_BY_TEXT = ByName(Many(TEXT, list))

BUILD_OPTIONS = Record(
    BuildOptions,
    {
        "precision": ("precision", Nullable(TEXT)),
        "profile_copies": ("profile_copies", INTEGER),
        "workspace_bytes": ("workspace_bytes", INTEGER),
        "shared_memory_bytes": ("shared_memory_bytes", INTEGER),
        "optimization_level": ("optimization_level", INTEGER),
        "auxiliary_streams": ("auxiliary_streams", INTEGER),
        "sparsity": ("sparsity", FLAG),
        "tactic_sources": ("tactic_sources", TEXTS),
        "preview_features": ("preview_features", TEXTS),
        "hardware_compatible": ("hardware_compatible", FLAG),
        "plugins": ("plugins", TEXTS),
        "weight_streaming": ("weight_streaming", FLAG),
    },
)

PLACEMENT_OPTIONS = Record(
    PlacementOptions,
    {
        "min_engine_nodes": ("min_engine_nodes", Nullable(INTEGER)),
        "exclude_ops": ("exclude_ops", TEXTS),
        "keep_fp32": ("keep_fp32", TEXTS),
        "build_timeout": ("build_timeout", REAL),
    },
)

TENSOR = Record(
    TensorSpec,
    {
        "name": ("name", TEXT),
        "type": ("type", TEXT),
        "shape": ("shape", _DIMENSIONS),
        "values": ("values", _DIMENSIONS),
    },
)

PORT = Record(
    Port,
    {
        "name": ("name", TEXT),
        "dtype": ("dtype", TEXT),
        "shape": ("shape", Many(INTEGER)),
        "is_shape_tensor": ("is_shape_tensor", FLAG),
        "saturates": ("saturates", FLAG),
    },
)

NETWORK = Record(
    Network,
    {
        "inputs": ("inputs", Many(PORT)),
        "outputs": ("outputs", Many(PORT)),
        "aliases": ("aliases", Many(Row(INTEGER, INTEGER))),
        "is_quantized": ("is_quantized", FLAG),
        "has_overflow_flag": ("has_overflow_flag", FLAG),
    },
)

PROFILE_MEMORY = Record(
    ProfileMemory,
    {
        "scratch_bytes": ("scratch_bytes", INTEGER),
        "allocates_at_run_time": ("allocates_at_run_time", FLAG),
    },
)

TARGET = Record(
    Target,
    {
        "is_turing": ("is_turing", FLAG),
        "has_key_value_lengths": ("has_key_value_lengths", FLAG),
        "trusts_causal_flag": ("trusts_causal_flag", FLAG),
    },
)

BUILD_RECORD = Record(
    BuildRecord,
    {
        "digests": ("digests", _DIGESTS),
        "profiles": ("profiles", PROFILES),
        "plan": ("plan", TEXT),
        "streamable_bytes": ("streamable_bytes", INTEGER),
        "ties": ("ties", Many(Many(Row(INTEGER, INTEGER)))),
        "memory": ("memory", Many(PROFILE_MEMORY)),
    },
)

_READING = Row(
    OneOf("size", "least", "greatest", "least_row_sum", "greatest_row_sum"), INTEGER, INTEGER, collect=Reading._make
)


class _Hexadecimal:
    """Bytes, which are stored as text."""

    def encode(self, value: bytes) -> str:
        return value.hex()

    def decode(self, stored: object) -> bytes:
        return bytes.fromhex(str(TEXT.decode(stored)))


_HOST_STEP = Row(TEXT, Many(INTEGER), Many(INTEGER), _Hexadecimal(), collect=HostStep._make)
_COMPUTED = Row(OneOf("least", "greatest"), Many(_HOST_STEP), collect=Computed._make)


class _Quantity:
    """A Reading, which is stored as three items, or a Computed, which is stored as two."""

    def encode(self, value: Quantity) -> object:
        return _COMPUTED.encode(value) if isinstance(value, Computed) else _READING.encode(value)

    def decode(self, stored: object) -> object:
        if isinstance(stored, list) and len(stored) == 2:
            return _COMPUTED.decode(stored)
        return _READING.decode(stored)


SUM = Record(Sum, {"constant": ("constant", INTEGER), "terms": ("terms", Many(Row(INTEGER, _Quantity())))})

CONDITION = Record(
    Condition,
    {
        "alternatives": ("alternatives", Many(SUM)),
        "requirement": ("requirement", TEXT),
        "shortcut": ("shortcut", Nullable(SUM)),
    },
)

_TERMS = Many(Row(REAL, Many(Row(TEXT, REAL)), collect=Term._make))

CAUSE = Record(
    Cause,
    {
        "reason": ("reason", TEXT),
        "nodes": ("nodes", TEXTS),
        "module": ("module", TEXT),
        "followers": ("followers", _NODES_BY_TEXT),
        "flops": ("flops", REAL),
        "flop_terms": ("flop_terms", _TERMS),
        "uncounted": ("uncounted", TEXTS),
        "tensors": ("tensors", TEXTS),
    },
)

MODULE = Record(
    Module,
    {
        "name": ("name", TEXT),
        "nodes": ("nodes", INTEGER),
        "flops": ("flops", REAL),
        "precisions": ("precisions", TEXTS),
        "fused_attentions": ("fused_attentions", INTEGER),
        "unfused_attentions": ("unfused_attentions", INTEGER),
        "repeats": ("repeats", INTEGER),
    },
)
MODULE.fields = {**MODULE.fields, "parts": ("parts", Many(MODULE))}

PARTITION = Record(
    Partition,
    {
        "backend": ("backend", OneOf("tensorrt", "fallback")),
        "nodes": ("nodes", INTEGER),
        "inputs": ("inputs", Many(TENSOR)),
        "outputs": ("outputs", Many(TENSOR)),
        "op_types": ("op_types", ByName(INTEGER)),
        "flops": ("flops", REAL),
        "reasons": ("reasons", _NODES_BY_TEXT),
        "digests": ("digests", _DIGESTS),
        "network": ("network", NETWORK),
        "notes": ("notes", _NODES_BY_TEXT),
        "not_in_fp16": ("not_in_fp16", Nullable(TEXT)),
        "guard": ("guard", Many(Row(TEXT, FLAG))),
        "conditions": ("conditions", Many(CONDITION)),
        "flop_terms": ("flop_terms", _TERMS),
        "modules": ("modules", Many(MODULE)),
    },
)

CONSTRAINTS = Record(
    Constraints,
    {
        "rejected": ("rejected", ByName(TEXT)),
        "in_fp32": ("in_fp32", ByName(TEXT)),
        "expanded": ("expanded", ByName(INTEGER)),
        "opened": ("opened", ByName(TEXT)),
        "cuts": ("cuts", Many(Row(TEXT, TEXT, TEXT), list)),
        "ranks": ("ranks", ByName(INTEGER)),
        "free_axes": ("free_axes", ByName(Many(INTEGER))),
    },
)

SIGNATURE = Record(
    Signature,
    {
        "inputs": ("inputs", Many(TENSOR)),
        "overridable": ("overridable", Many(TENSOR)),
        "outputs": ("outputs", Many(TENSOR)),
        "metadata": ("metadata", OBJECT),
    },
)

# The fallback's subgraphs are not JSON. A cache entry has them as payloads, and a compiled file as its own nodes.
PARTITIONING = Record(
    Partitioning,
    {
        "signature": ("signature", SIGNATURE),
        "symbols": ("symbols", ByName(Row(TEXT, INTEGER))),
        "partitions": ("partitions", Many(PARTITION)),
        "verdicts": ("constraints", CONSTRAINTS),
        "refined": ("refined", FLAG),
        "broadcasts": ("broadcasts", Many(Row(TEXT, TEXT))),
        "caches": ("caches", ByName(TEXT)),
        "target": ("target", TARGET),
        "rules": ("rules", INTEGER),
        "awaits_ranks": ("awaits_ranks", FLAG),
        "is_as_written": ("is_as_written", FLAG),
        "causes": ("causes", Many(CAUSE)),
    },
)

REFUSALS = Record(
    Refusals,
    {
        "builds": ("builds", ByName(TEXT)),
        "widths": ("widths", Many(Row(INTEGER, INTEGER, INTEGER), list)),
    },
)

VERIFICATION_RESULT = Record(
    VerificationResult,
    {
        "status": ("status", OneOf("passed", "unverified", "uncheckable", "skipped", "unjudged")),
        "error": ("error", REAL),
        "tolerance": ("tolerance", REAL),
        "detail": ("detail", TEXT),
        "feeds": ("feeds", TEXTS),
        "overflows": ("overflows", TEXTS),
    },
)
