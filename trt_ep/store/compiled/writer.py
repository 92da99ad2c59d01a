"""Lays a partitioning and its plans out as an ONNX model, and writes it."""

from __future__ import annotations

import base64
import dataclasses
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import onnx
from onnx import helper

from trt_ep.errors import Fail
from trt_ep.graph.io.serialize import PROTOBUF_LIMIT
from trt_ep.graph.types import value_info
from trt_ep.host import system
from trt_ep.spec.digest import Bytes, digest
from trt_ep.spec.options import Options, Output, Variant
from trt_ep.spec.partitioning import Partition, Partitioning, Subgraph, TensorSpec
from trt_ep.store.artifacts import StoredPlan
from trt_ep.store.cache.folder import replacing
from trt_ep.store.compiled import manifest as file_format
from trt_ep.store.compiled.manifest import Manifest, Part
from trt_ep.store.keys import targets_in

_ALIGNMENT = 4096  # ONNX asks for it, so that external data can be mapped.
_OPSET = 17  # A file's Ifs need an opset even if it has no other standard node.
_UNVERSIONED = 2**63 - 1


class Built(NamedTuple):
    """One variant of the model, ready to be written."""

    partitioning: Partitioning
    plans: Mapping[int, StoredPlan]  # Each engine's plan is under its partition's position.


class CompiledFile:
    """The bytes of a compiled file, in `chunks`, and those of the files beside it, in `beside`."""

    def __init__(
        self,
        plain: Built,
        variants: Mapping[Variant, Built],
        options: Options,
        output: Output,
        source: Path | None,
        edition: str,
        splits_weights: bool = False,
    ) -> None:
        """`variants` have their KV caches in place. `splits_weights` puts the fallback's weights beside the model."""
        partitioning, plans = plain
        self.beside: dict[str, list[Bytes]] = {}
        self._partitioning = partitioning
        self._plans = plans
        self._output = output
        self._stem = output.path.stem if output.path else ""
        targets = targets_in(next(iter(plans.values())).key) if plans else ()
        self._attributes = {
            "source": file_format.OWN_SOURCE,
            "ep_sdk_version": edition,
            "hardware_architecture": ",".join(map(_compute_capability, targets)),
            "onnx_model_filename": os.fsencode(source.name) if source else b"",
        }

        # What would take the model past protobuf's limit goes beside it.
        everything = (plain, *variants.values())
        fallback_bytes = sum(sum(map(_size_of, each.partitioning.fallbacks.values())) for each in everything)
        self._splits_weights = splits_weights or bool(output.data_file) or fallback_bytes > PROTOBUF_LIMIT
        embedded_bytes = sum(len(stored.plan) for each in everything for stored in each.plans.values())
        if not self._splits_weights:
            embedded_bytes += fallback_bytes
        self._embeds_plans = output.embed and embedded_bytes <= PROTOBUF_LIMIT

        self._model = onnx.ModelProto(ir_version=8)
        self._opsets = {"": _OPSET}
        self._constants: dict[str, int] = {}  # Each embedded constant's position among the initializers.
        self._spans: dict[str, tuple[int, int]] = {}  # Each weight's offset and size in the data file.
        self._data: list[Bytes] = []  # The data file's chunks: each weight, followed by its padding.
        self._parts: list[Part] = []
        self._add_partitions(self._model.graph, (), 0)
        data_file, data_digest = self._finish_data()
        in_place = []
        inner_output = dataclasses.replace(output, embed=self._embeds_plans, data_file="")
        for variant, built in variants.items():
            inner = CompiledFile(built, {}, options, inner_output, source, edition, self._splits_weights)
            in_place.append((variant.in_place, self._add_file(inner)))

        signature = dataclasses.replace(partitioning.signature, overridable=())  # The plans have their values built in.
        plugin_names = tuple(Path(path).name for path in options.engine.plugins)
        manifest = Manifest(
            partitioning=dataclasses.replace(partitioning, signature=signature),
            parts=tuple(self._parts),
            options=dataclasses.replace(options.engine, plugins=plugin_names),
            profiles=options.profiles,
            targets=targets,
            data_file=data_file,
            data_digest=data_digest,
            fixed_sizes=options.fixed_sizes,
            in_place=tuple(in_place),
        )
        self._describe(manifest)
        body = memoryview(self._model.SerializeToString())[: -file_format.CHECKSUM_BYTES]
        self.chunks: list[Bytes] = [body, digest(body).encode()]
        del self._model  # It holds a second copy of every plan.

    def write(self, path: Path) -> None:
        """Writes the files beside the model first, so that `path` is always the old model or the new one, whole."""
        files = {path.parent / name: chunks for name, chunks in self.beside.items()}
        files[path] = self.chunks
        try:
            for target, chunks in files.items():
                system.long_path(target.parent).mkdir(parents=True, exist_ok=True)
                with replacing(target) as temporary, temporary.open("wb") as file:
                    file.writelines(chunks)
                    file.flush()
                    os.fsync(file.fileno())
        except OSError as error:
            raise Fail(f"Cannot write {target}: {error.strerror}") from None

    def _add_partitions(self, graph: onnx.GraphProto, ifs: tuple[int, ...], at: int) -> int:
        """Adds the partitions, from position `at` on, that belong in this graph. Returns the position of the next one.

        `ifs` has the position of each If that the graph lies inside.
        """
        partitions = self._partitioning.partitions
        guard = partitions[at].guard[: len(ifs)] if at < len(partitions) else ()
        while at < len(partitions) and partitions[at].guard[: len(ifs)] == guard:
            if len(partitions[at].guard) > len(ifs):
                at = self._add_if(graph, ifs, at)
                continue
            start = len(graph.node)
            if at in self._plans:
                part = self._add_engine(graph, partitions[at], self._plans[at])
            else:
                part = self._add_fallback(graph, self._partitioning.fallbacks[at])
            self._parts.append(dataclasses.replace(part, ifs=ifs, start=start, count=len(graph.node) - start))
            at += 1
        return at

    def _add_if(self, graph: onnx.GraphProto, ifs: tuple[int, ...], at: int) -> int:
        """Adds an If whose branches hold the partitions from position `at` on. Returns the position of the next one."""
        partitions = self._partitioning.partitions
        inner_ifs = (*ifs, len(graph.node))
        condition, _ = partitions[at].guard[len(ifs)]
        node = graph.node.add(op_type="If", input=[condition])
        branch_outputs: list[dict[str, TensorSpec]] = []
        for name in file_format.BRANCHES.values():
            body = node.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
            body.name = name
            end = self._add_partitions(body, inner_ifs, at)
            branch_outputs.append({spec.name: spec for partition in partitions[at:end] for spec in partition.outputs})
            at = end
        then_outputs, else_outputs = branch_outputs
        node.output.extend(name for name in then_outputs if name in else_outputs)
        for branch, specs in zip(node.attribute, branch_outputs, strict=True):
            branch.g.output.extend(value_info(dataclasses.replace(specs[name], shape=None)) for name in node.output)
        return at

    def _add_engine(self, graph: onnx.GraphProto, partition: Partition, stored: StoredPlan) -> Part:
        assert stored.record
        name = f"{self._output.node_prefix}trt_ep_engine_{len(self._parts) + 1}"
        file_name = f"{self._stem}.{stored.record.plan[:12]}.engine"
        if not self._embeds_plans:
            self.beside[file_name] = [stored.plan]
        attributes = self._attributes | {"embed_mode": int(self._embeds_plans), "partition_name": name}
        node = graph.node.add()
        node.CopyFrom(helper.make_node(file_format.OPERATOR, *partition.boundary, name, None, file_format.DOMAIN))
        node.attribute.extend(helper.make_attribute(*pair) for pair in attributes.items())
        context = bytes(stored.plan) if self._embeds_plans else os.fsencode(file_name)
        node.attribute.add(name="ep_cache_context", type=onnx.AttributeProto.STRING, s=context)
        final = {spec.name for spec in self._partitioning.signature.outputs}
        inner = (spec for spec in partition.outputs if spec.name not in final and not partition.guard)
        graph.value_info.extend(value_info(dataclasses.replace(spec, shape=None)) for spec in inner)
        return Part((), 0, 0, stored.profiles, stored.record)

    def _add_fallback(self, graph: onnx.GraphProto, subgraph: Subgraph) -> Part:
        frame = onnx.load_model_from_string(subgraph.model)
        graph.node.extend(frame.graph.node)
        self._model.ir_version = max(self._model.ir_version, frame.ir_version)
        self._opsets |= {opset.domain: opset.version for opset in frame.opset_import}
        tensors = list(frame.graph.initializer)
        constants = []
        weights = {}
        frame.graph.ClearField("node")
        frame.graph.ClearField("initializer")
        for tensor in tensors:
            data = subgraph.weights.get(tensor.name) or tensor.raw_data
            if tensor.name in subgraph.weights or (self._splits_weights and len(data) > self._output.threshold):
                stub = frame.graph.initializer.add(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
                stub.data_location = onnx.TensorProto.EXTERNAL
                weights[tensor.name] = self._spans.get(tensor.name) or self._add_weight(stub, data)
                stub.external_data.add(key="location", value=str(len(weights) - 1))
                continue
            if tensor.name not in self._constants:
                self._constants[tensor.name] = len(self._model.graph.initializer)
                self._model.graph.initializer.append(tensor)
            constants.append(self._constants[tensor.name])
        text = base64.b64encode(frame.SerializeToString()).decode()
        return Part((), 0, 0, frame=text, constants=tuple(constants), weights=weights)

    def _add_file(self, inner: CompiledFile) -> int:
        """Adds another compiled file as an initializer that no node reads, and returns its position."""
        initializers = self._model.graph.initializer
        data = b"".join(inner.chunks)
        name = f"{self._output.node_prefix}trt_ep_in_place_{len(initializers)}"
        initializers.add(name=name, data_type=onnx.TensorProto.UINT8, dims=[len(data)], raw_data=data)
        self.beside |= inner.beside
        return len(initializers) - 1

    def _add_weight(self, stub: onnx.TensorProto, data: Bytes) -> tuple[int, int]:
        self._model.graph.initializer.append(stub)
        self._spans[stub.name] = sum(map(len, self._data)), len(data)
        self._data += (data, bytes(-len(data) % _ALIGNMENT))
        return self._spans[stub.name]

    def _finish_data(self) -> tuple[str, str]:
        """Adds the data file, if any weight goes there. Returns its name, and the digest of its weights."""
        if not self._data:
            return "", ""
        checksum = digest(*self._data[::2])
        name = self._output.data_file or f"{self._stem}.{checksum[:12]}.data"
        name = name.replace(os.sep, "/")  # Both systems understand this separator.
        self.beside[name] = self._data
        for tensor in self._model.graph.initializer:
            if tensor.name in self._spans:
                offset, length = self._spans[tensor.name]
                tensor.external_data.add(key="location", value=name)
                tensor.external_data.add(key="offset", value=str(offset))
                tensor.external_data.add(key="length", value=str(length))
        return name, checksum

    def _describe(self, manifest: Manifest) -> None:
        """Gives the model its source's inputs, outputs and metadata, and then trt_ep's own."""
        model = self._model
        signature = manifest.partitioning.signature
        about = signature.metadata
        model.opset_import.extend(
            helper.make_opsetid(*pair) for pair in ({file_format.DOMAIN: 1} | self._opsets).items()
        )
        model.producer_name = about["producer_name"]
        model.domain = about["domain"]
        model.doc_string = about["description"]
        model.graph.name = about["graph_name"] or "trt_ep"
        model.graph.doc_string = about["graph_description"]
        if about["version"] != _UNVERSIONED:
            model.model_version = about["version"]
        model.graph.input.extend(map(value_info, signature.inputs))
        model.graph.output.extend(map(value_info, signature.outputs))
        for key, value in _metadata(about["custom_metadata_map"], manifest):
            model.metadata_props.add(key=key, value=value)


def _compute_capability(target: str) -> str:
    """Returns a target as EPContext's `hardware_architecture` writes it: "89" for "sm89", and "80+" for "ampere+"."""
    return re.sub(r"^sm| .*", "", target).replace("ampere", "80")


def _size_of(subgraph: Subgraph) -> int:
    return len(subgraph.model) + sum(map(len, subgraph.weights.values()))


def _metadata(custom: Mapping[str, str], manifest: Manifest) -> Iterator[tuple[str, str]]:
    yield from custom.items()
    yield file_format.FORMAT_KEY, str(file_format.FORMAT_VERSION)
    yield file_format.MANIFEST_KEY, manifest.to_json()
    yield file_format.CHECKSUM_KEY, "0" * file_format.CHECKSUM_BYTES
