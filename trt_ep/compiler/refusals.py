"""Turns TensorRT's errors into reasons that a user can read."""

from __future__ import annotations

import re

import onnx_ir as ir

from trt_ep.graph.partition.prepared import Nodes
from trt_ep.graph.types import spec_of
from trt_ep.spec.wording import some

_LONGEST_QUOTE = 200
_ASSERTS = "one of its own assertions fails"
# The parser looks for a plugin whenever it has nothing for an operator, and then reports only that.
_NO_IMPORTER = re.compile(
    r"[Pp]lugin (was )?not found|plugin creator version \d+ was not found|failed to load \w+ plugin"
)
_SIZE_INPUT = re.compile(r"is a shape tensor and must have type .* Type is (\w+)")
_CONDITION_AND_MESSAGE = re.compile(r'&& "(.*)"$')
# This matches places in TensorRT's source, and names that mean nothing outside a partition.
_NOISE = re.compile(
    r"Invalid Node - \S*|node_[\d_]+: |^:|\[\w+\.cpp:[^\]]*\]|Assertion \S+ failed\.|"
    r"\S+::\w+: |Error Code \d+: |(Internal|API Usage) Error \(|"
    r"\s?In \w+ at \S+:\d+\)?|\S+\.cpp:\d+:?|Assertion failed: .*?: (?=[A-Za-z])"
)
_CODE = re.compile(r"[=!<>]=|&&|\|\||->|::|\w\(|nullptr|[Aa]ssertion|[Cc]heck failed|[Ii]nternal [Ee]rror")
_SHOWN_ATTRIBUTES = (ir.AttributeType.INT, ir.AttributeType.INTS, ir.AttributeType.STRING)


def why_refused(nodes: Nodes, message: str) -> str:
    """Returns why TensorRT failed on these nodes.

    Where its message is only a line of its source code, the reason first says what it was given.
    """
    words = _quote(message)
    if not _CODE.search(words):
        return words
    if len(nodes) == 1:
        return f"it cannot handle {_form_of(nodes[0])} ({words})"
    return f"it cannot handle {some(dict.fromkeys(node.op_type for node in nodes))} in a row, only apart ({words})"


def _quote(message: str) -> str:
    """Returns TensorRT's message without what only its own developers can use."""
    text = " ".join(_NOISE.sub("", message).split())
    if text == "false" or _NO_IMPORTER.search(text):
        return "the operator is not implemented"
    if not text:
        return _ASSERTS
    if "allDimsGtEq(kernelSize" in text:
        return "it needs the kernel's size when it builds, and the model leaves that free or makes it too large"
    if "has no runners" in text:
        return "this edition has no kernel for it"
    if found := _SIZE_INPUT.search(text):
        return f"a {found[1].lower()} input decides a size, which TensorRT takes only from integers or constants"
    if found := _CONDITION_AND_MESSAGE.search(text):
        text = found[1].replace('" "', "")
    text += ")" * (text.count("(") - text.count(")"))  # The noise may have held the closing one.
    return text if len(text) <= _LONGEST_QUOTE else text[: _LONGEST_QUOTE - 3] + "..."


def _form_of(node: ir.Node) -> str:
    """Describes a node by what TensorRT's limits depend on. Sizes are left out, so that like nodes share a reason."""
    inputs = [_kind_of(value) for value in node.inputs if value is not None]
    settings = [f"{each.name}={each.value}" for each in node.attributes.values() if each.type in _SHOWN_ATTRIBUTES]
    form = f"{node.op_type} on {some(inputs) or 'no inputs'}"
    return f"{form}, with {some(settings)[:_LONGEST_QUOTE]}" if settings else form


def _kind_of(value: ir.Value) -> str:
    spec = spec_of(value)
    element = spec.type.removeprefix("tensor(").removesuffix(")") if spec.type.startswith("tensor(") else spec.type
    rank = "" if spec.shape is None else f" of rank {len(spec.shape)}"
    return f"a {'constant' if value.is_initializer() else 'variable'} {element or 'tensor'}{rank}"
