"""Lays a partitioning and its plans out as an ONNX model, and writes it."""

from __future__ import annotations

import base64
import dataclasses
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import onnx
from onnx import helper

from trt_ep.errors import Fail
from trt_ep.graph.io.serialize import PROTOBUF_LIMIT
from trt_ep.graph.types import value_info
from trt_ep.spec.digest import Bytes, digest
from trt_ep.spec.options import Options, Output
from trt_ep.spec.partitioning import Partition, Partitioning, Subgraph, TensorSpec
from trt_ep.store.artifacts import StoredPlan
from trt_ep.store.cache.folder import replacing
from trt_ep.store.compiled import manifest as layout
from trt_ep.store.compiled.manifest import Manifest, Part

_ALIGNMENT = 4096  # ONNX asks for it, so that external data can be mapped.
_OPSET = 17  # For the Ifs of a file that has no other node of ONNX's.
_UNVERSIONED = 2**63 - 1


class Layout:
    """A compiled file's bytes, and those of the files beside it. `plans` are by the partition's position."""

    def __init__(
        self,
        partitioning: Partitioning,
        plans: Mapping[int, StoredPlan],
        options: Options,
        output: Output,
        source: Path | None,
        edition: str,
    ) -> None:
        self.beside: dict[str, list[Bytes]] = {}
        self._partitioning, self._plans, self._output = partitioning, plans, output
        self._stem = output.path.stem if output.path else ""
        targets = tuple(next(iter(plans.values())).key.variant["target"].split(",")) if plans else ()
        self._attributes = {
            "source": layout.OWN_SOURCE,
            "ep_sdk_version": edition,
            "hardware_architecture": ",".join(re.sub(r"^sm| .*", "", t).replace("ampere", "80") for t in targets),
            "onnx_model_filename": os.fsencode(source.name) if source else b"",
        }
        on_fallback = sum(len(blob) for s in partitioning.fallbacks.values() for blob in (s.model, *s.weights.values()))
        self._splits_weights = bool(output.data_file) or on_fallback > PROTOBUF_LIMIT
        embedded = sum(len(stored.plan) for stored in plans.values()) + on_fallback * (not self._splits_weights)
        self._embeds = output.embed and embedded <= PROTOBUF_LIMIT
        self._model = onnx.ModelProto(ir_version=8)
        self._opsets = {"": _OPSET}
        self._constants: dict[str, int] = {}
        self._spans: dict[str, tuple[int, int]] = {}
        self._data: list[Bytes] = []
        self._parts: list[Part] = []
        self._add_partitions(self._model.graph, (), 0)
        signature = dataclasses.replace(partitioning.signature, overridable=())  # The plans hold their values.
        manifest = Manifest(
            dataclasses.replace(partitioning, signature=signature),
            tuple(self._parts),
            dataclasses.replace(options.engine, plugins=tuple(Path(path).name for path in options.engine.plugins)),
            options.profiles,
            targets,
            *self._finish_data(),
            fixed_sizes=options.fixed_sizes,
        )
        self._describe(manifest)
        body = memoryview(self._model.SerializeToString())[: -layout.CHECKSUM_BYTES]
        self.chunks: list[Bytes] = [body, digest(body).encode()]
        del self._model

    def write(self, path: Path) -> None:
        """Writes the files beside the model first, so that `path` is always the old model or the new one, whole."""
        try:
            for target, chunks in (*((path.parent / n, each) for n, each in self.beside.items()), (path, self.chunks)):
                target.parent.mkdir(parents=True, exist_ok=True)
                with replacing(target) as temporary, temporary.open("wb") as file:
                    file.writelines(chunks)
                    file.flush()
                    os.fsync(file.fileno())
        except OSError as error:
            raise Fail(f"Cannot write {target}: {error.strerror}") from None

    def _add_partitions(self, graph: onnx.GraphProto, ifs: tuple[int, ...], at: int) -> int:
        """Those from position `at` on that lie in this graph. Returns the position of the first that does not."""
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
        partitions, inner = self._partitioning.partitions, (*ifs, len(graph.node))
        node = graph.node.add(op_type="If", input=[partitions[at].guard[len(ifs)][0]])
        made: list[dict[str, TensorSpec]] = []
        for name in layout.BRANCHES.values():
            body = node.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
            body.name, start, at = name, at, self._add_partitions(body, inner, at)
            made.append({spec.name: spec for partition in partitions[start:at] for spec in partition.outputs})
        node.output.extend(name for name in made[0] if name in made[1])
        for branch, specs in zip(node.attribute, made, strict=True):
            branch.g.output.extend(value_info(dataclasses.replace(specs[name], shape=None)) for name in node.output)
        return at

    def _add_engine(self, graph: onnx.GraphProto, partition: Partition, stored: StoredPlan) -> Part:
        assert stored.record
        name = f"{self._output.node_prefix}trt_ep_engine_{len(self._parts) + 1}"
        file_name = f"{self._stem}.{stored.record.plan[:12]}.engine"
        if not self._embeds:
            self.beside[file_name] = [stored.plan]
        attributes = self._attributes | {"embed_mode": int(self._embeds), "partition_name": name}
        node = graph.node.add()
        node.CopyFrom(helper.make_node(layout.OPERATOR, *partition.boundary, name, None, layout.DOMAIN))
        node.attribute.extend(helper.make_attribute(*pair) for pair in attributes.items())
        context = bytes(stored.plan) if self._embeds else os.fsencode(file_name)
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
        tensors, constants, weights = list(frame.graph.initializer), [], {}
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

    def _add_weight(self, stub: onnx.TensorProto, data: Bytes) -> tuple[int, int]:
        self._model.graph.initializer.append(stub)
        self._spans[stub.name] = sum(map(len, self._data)), len(data)
        self._data += (data, bytes(-len(data) % _ALIGNMENT))
        return self._spans[stub.name]

    def _finish_data(self) -> tuple[str, str]:
        """The data file's name, and the digest of its weights."""
        if not self._data:
            return "", ""
        checksum = digest(*self._data[::2])
        name = self._output.data_file or f"{self._stem}.{checksum[:12]}.data"
        self.beside[name] = self._data
        for tensor in (tensor for tensor in self._model.graph.initializer if tensor.name in self._spans):
            for key, value in zip(("location", "offset", "length"), (name, *self._spans[tensor.name]), strict=True):
                tensor.external_data.add(key=key, value=str(value))
        return name, checksum

    def _describe(self, manifest: Manifest) -> None:
        """Gives the model its source's inputs, outputs and metadata, and then trt_ep's own."""
        model, signature = self._model, manifest.partitioning.signature
        about = signature.metadata
        model.opset_import.extend(helper.make_opsetid(*pair) for pair in ({layout.DOMAIN: 1} | self._opsets).items())
        model.producer_name, model.domain, model.doc_string = (
            about[key] for key in ("producer_name", "domain", "description")
        )
        model.graph.name, model.graph.doc_string = about["graph_name"] or "trt_ep", about["graph_description"]
        if about["version"] != _UNVERSIONED:
            model.model_version = about["version"]
        model.graph.input.extend(map(value_info, signature.inputs))
        model.graph.output.extend(map(value_info, signature.outputs))
        for key, value in _metadata(about["custom_metadata_map"], manifest):
            model.metadata_props.add(key=key, value=value)


def _metadata(custom: Mapping[str, str], manifest: Manifest) -> Iterator[tuple[str, str]]:
    yield from custom.items()
    yield layout.FORMAT_KEY, str(layout.FORMAT_VERSION)
    yield layout.MANIFEST_KEY, manifest.to_json()
    yield layout.CHECKSUM_KEY, "0" * layout.CHECKSUM_BYTES
