"""Writes what TensorRT gets for an engine as an ONNX file that other tools can use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx
import onnx_ir as ir

from trt_ep.graph.io.serialize import from_subgraph, is_too_large
from trt_ep.graph.nodes import all_values, prune
from trt_ep.spec.dtypes import Array
from trt_ep.spec.partitioning import OVERFLOW_FLAG, Subgraph


def dump(subgraph: Subgraph, boundary: Sequence[str], path: Path, with_flag: bool = True) -> None:
    """Writes the subgraph to `path`. `boundary` has the model's own names for the inputs, and then for the outputs."""
    model = from_subgraph(subgraph)
    if not with_flag:
        del model.graph.outputs[len(boundary) - len(model.graph.inputs) :]
        prune(model.graph)
    names = {value: f"trt_ep/{value.name}" for value in all_values(model.graph) if value.name in set(boundary)}
    names |= zip((*model.graph.inputs, *model.graph.outputs), (*boundary, OVERFLOW_FLAG.name), strict=False)
    ir.convenience.rename_values(list(names), list(names.values()))
    ir.save(model, path, external_data=f"{path.name}.data" if is_too_large(model) else None)


def dump_with_data(subgraph: Subgraph, inputs: Mapping[str, Array], outputs: Mapping[str, Array], folder: Path) -> None:
    """Writes a subgraph and its data as one of ONNX's test cases, which ONNX Runtime's and NVIDIA's tools read."""
    (folder / "test_data_set_0").mkdir(parents=True)
    dump(subgraph, [*inputs, *outputs], folder / "model.onnx", with_flag=False)
    for side, arrays in (("input", inputs), ("output", outputs)):
        for position, (name, array) in enumerate(arrays.items()):
            onnx.save_tensor(
                onnx.numpy_helper.from_array(array, name), folder / f"test_data_set_0/{side}_{position}.pb"
            )
