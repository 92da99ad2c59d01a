"""Reads the source for each use of TensorRT and CUDA, since most never meet the real library without a GPU."""

import ast
import re
from typing import NamedTuple

from support import ROOT

# Which TensorRT class each variable holds, by file. "" is the module itself.
MODULE = dict.fromkeys(("trt", "self.trt", "self._trt", "engine.trt", "self.edition.trt", "self._plan.trt"), "")
CONTEXT = dict.fromkeys(("context", "self._context"), "IExecutionContext")
HOLDS = {
    "gpu/device.py": {"self._runtime": "Runtime"},
    "gpu/edition.py": {
        "attention": "IAttention",
        "config": "IBuilderConfig",
        "runtime_config": "IRuntimeConfig",
        "kernels": "IRuntimeCache",
        "capabilities": "ComputeCapability",
        "kinds": "DynamicShapesKernelSpecializationStrategy",
        "strategy": "CudaGraphStrategy",
        "self.trt.get_plugin_registry()": "IPluginRegistry",
    },
    "compiler/builder/jobs.py": {
        "self._builder": "Builder",
        "config": "IBuilderConfig",
        "network": "INetworkDefinition",
        "parser": "OnnxParser",
        "error": "ParserError",
        "target": "IOptimizationProfile",
        "timings": "ITimingCache",
        "plan": "IHostMemory",
        "tensor": "ITensor",
        "network.get_input(at)": "ITensor",
        "layer": "IAttentionInputLayer",
        "layer.attention": "IAttention",
    },
    "compiler/builder/sizes.py": {
        **dict.fromkeys(("network", "self._network"), "INetworkDefinition"),
        **dict.fromkeys(("layer", "self._network.add_constant(port.shape, array)"), "IAttentionInputLayer"),
        **dict.fromkeys(("tensor", "query", "key", "operand"), "ITensor"),
    },
    "runtime/engine.py": {
        "self._engine": "ICudaEngine",
        "self._config": "IRuntimeConfig",
        "self._kernels": "IRuntimeCache",
    },
    "runtime/weight_streaming.py": {"engine": "ICudaEngine"},
    "gpu/inspection.py": {"engine": "ICudaEngine"},
    "compiler/foreign.py": {"engine": "ICudaEngine"},
    "runtime/context.py": CONTEXT,
    "runtime/cuda_graph.py": CONTEXT,
    "runtime/bare_loop.py": CONTEXT,
}


class Use(NamedTuple):
    name: str
    arguments: int | None  # None if it is not called.
    assigned: bool
    file: str


def _attributes():
    for path in sorted((ROOT / "trt_ep").rglob("*.py")):
        nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
        calls = {node.func: node for node in nodes if isinstance(node, ast.Call)}
        for node in nodes:
            if isinstance(node, ast.Attribute):
                yield path.relative_to(ROOT / "trt_ep").as_posix(), node, calls.get(node)


def _count(arguments):
    """A starred argument in the source is always a staging plan's five for cudaMemcpyAsync."""
    return sum(5 if isinstance(argument, ast.Starred) else 1 for argument in arguments)


def _tensorrt_name(node, holds):
    if (text := ast.unparse(node)) in holds:
        return holds[text]
    if isinstance(node, ast.Attribute) and (owner := _tensorrt_name(node.value, holds)) is not None:
        is_namespace = owner == "" or (owner[0].isupper() and "." not in owner)
        return f"{owner}.{node.attr}".lstrip(".") if is_namespace and not node.attr.startswith("__") else None
    return None


def tensorrt_uses():
    """Also returns the methods that are called on anything else, so that a gap in HOLDS can be found."""
    uses, others = set(), set()
    for file, node, call in _attributes():
        holds = MODULE | HOLDS.get(file, {})
        owner = _tensorrt_name(node.value, holds)
        if owner is not None and "." not in owner and not node.attr.startswith("__"):
            name = f"{owner}.{node.attr}".lstrip(".")
            uses.add(Use(name, _count(call.args) if call else None, isinstance(node.ctx, ast.Store), file))
        elif call:
            others.add((file, node.attr))
    return uses, others


def cuda_uses():
    uses = set()
    for file, node, call in _attributes():
        if re.match("cuda[A-Z]|cuCtx|CU[a-z]", node.attr):
            owner = getattr(node.value, "attr", "")
            name = f"{owner}.{node.attr}" if re.match("cuda[A-Z]", owner) else node.attr
            uses.add(Use(name, _count(call.args) if call else None, False, file))
        elif call and node.attr in ("call", "clean_up") and isinstance(call.args[0], ast.Constant | ast.IfExp):
            for name in (part.value for part in ast.walk(call.args[0]) if isinstance(part, ast.Constant)):
                uses.add(Use(name, _count(call.args[1:]), False, file))
    return uses
