"""What a user can do about each reason for a cut."""

from __future__ import annotations

import re
from collections.abc import Sequence

from trt_ep.spec.partitioning import Partitioning
from trt_ep.spec.wording import some

# Many reasons end with advice of their own.
_OWN_ADVICE = re.compile(r"; (?=export |give |cast |quantize |declare |precision=|min_engine_nodes=)")
_UNKNOWN_RANK = re.compile(r"unknown rank|rank\b.* is unknown")
_REPLACE = "write it with other operators, or move it out of the model, to before or after the run"
_REPORT = "report it, with the output of trt-ep doctor. Until then, write it with other operators"
_SIZED_BY_DATA = ("NonZero", "Compress", "Unique")
_BY_REASON = (
    (r"^exclude_ops lists (\S+)", r"take \1 out of exclude_ops"),
    (r"min_engine_nodes=\d", "lower min_engine_nodes"),
    (r"^`providers` puts", "put TensorRT first in `providers`"),
    (r"^the provider that compiled", "compile the source model with trt-ep build"),
    (r"^only ONNX Runtime can read", "mend what that message names, or export the model again"),
    (r"^verify faults", "nothing: the fallback gives the right answer. Please report it, with the model"),
    (r"longer than build_timeout", "raise build_timeout"),
    (r"TensorRT crashed|could not be rewritten", _REPORT),
    (r"boxes over all classes", "keep the best boxes with a TopK of a fixed count before it, or filter after the run"),
    (r"ignores its seed", "export it without a seed, or pass the random numbers in as an input"),
    (r"loop may exit early|loop body's condition", "give the loop a fixed count, or export one turn and loop outside"),
    (r"with ceil_mode", "export it with ceil_mode off, and pad its input instead"),
    (r"ignores domains", "write it with standard operators, or supply a TensorRT plugin for it"),
    (r"tensor\(string\)", "turn text into numbers before the run, and back after it"),
    (r"tensor\(u?int\d+\)", "export these values as int32 or int64"),
    (r"\b(seq|optional|map)\(", "export plain tensors in place of lists, dictionaries and optional values"),
    (r"size from a float", "pass that size in as an integer, or make it a constant"),
    (r"input decides a size", "export it with integers for that input, or make it a constant"),
    (r"RTX 20 cards", "build for a newer GPU"),
    (r"initializer|not a constant|build-time constant", "make that input a constant in the exported model"),
    (r"needs the kernel's size", "export it with a kernel of a fixed size"),
    (r"[Aa]ntialias", "export it with antialias off, or resize before the run"),
    (r"training_mode", "export the model in evaluation mode"),
    (r"its branches|it whole", "nothing: each branch is partitioned by itself"),
    (r"in one engine with what comes before", "nothing: both parts are on TensorRT"),
)


def reason_and_advice(text: str, nodes: Sequence[str], partitioning: Partitioning) -> tuple[str, str]:
    """Returns a stored reason without any advice at its end, and the advice for it."""
    reason, *own = _OWN_ADVICE.split(text, maxsplit=1)
    if _UNKNOWN_RANK.search(reason):
        # Only an input's declared shape is trusted, so declaring any other would change nothing.
        undeclared = [spec.name for spec in partitioning.signature.inputs if spec.shape is None]
        if undeclared:
            return reason, f"declare the shape of the input {some(undeclared)} in the model"
        return reason, "put a Reshape with a target of fixed length after the node that loses the rank"
    if own:
        return reason, own[0]
    for pattern, advice in _BY_REASON:
        if found := re.search(pattern, reason):
            return reason, found.expand(advice)
    if operator_of(nodes[0]) in _SIZED_BY_DATA:
        return reason, "keep the size fixed, with Where or TopK, or return the mask and select after the run"
    return reason, _REPLACE


def advice_for_stand_in(reason: str) -> str:
    """Returns what makes an engine answer the runs that the fallback has answered for this reason."""
    if reason.endswith("is being built"):
        return "call warmup() before the first request, or give `profiles`"
    if reason.startswith("verify found it wrong"):
        return "repair it with trt-ep build --verify on this GPU, and the same inputs"
    if reason.startswith("it gave"):
        return "pass verify=True, which finds the nodes that overflow and keeps them in fp32"
    if "on_new_shape" in reason or "build=False" in reason:
        return "build it with `profiles` that hold these shapes"
    return "pad or split the inputs to shapes that its ranges hold"


def operator_of(label: str) -> str:
    """Returns the operator of a node that is written as "name (Operator)"."""
    return label.rpartition("(")[2][:-1]
