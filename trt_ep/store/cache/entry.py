"""The bytes of one entry. docs/cache.md describes the format."""

from __future__ import annotations

import io
import json
import struct
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any

from trt_ep.spec.digest import Bytes, digest
from trt_ep.store.cache.key import FORMAT_VERSION, KINDS, Key

_MAGIC = b"TRTEPC"
_PREFIX = struct.Struct("<6sHI32s")  # Magic, format version, length of the header, its checksum.
_MAX_HEADER_BYTES = 1 << 24


class Damaged(Exception):
    """An entry is not as it was written. The message completes the sentence "The entry ..."."""


@dataclass(frozen=True)
class Header:
    """What an entry says of itself, which can be read without its payloads."""

    key: Key
    created: float
    about: Mapping[str, Any]
    sizes: Sequence[int]
    checksum: str


@dataclass(frozen=True)
class Entry:
    """A checked entry, whose payloads are views of the bytes that were read."""

    header: Header
    payloads: Sequence[memoryview]


def file_name(key: Key) -> str:
    """Returns `KEY.KIND`, the name of the key's entry in a store or a bundle."""
    return f"{key.id}.{key.kind}"


def encode(key: Key, about: Mapping[str, Any], payloads: Sequence[Bytes]) -> list[Bytes]:
    """Returns an entry's file, as chunks to write in order. The payloads are not copied."""
    fields = {
        "kind": key.kind,
        "family": key.family,
        "variant": key.variant,
        "created": time.time(),
        "about": about,
        "sizes": [len(payload) for payload in payloads],
        "checksum": digest(*payloads),
    }
    header = json.dumps(fields, sort_keys=True).encode()
    return [_PREFIX.pack(_MAGIC, FORMAT_VERSION, len(header), bytes.fromhex(digest(header))), header, *payloads]


def read_header(file: IO[bytes], name: str) -> Header:
    """Reads and checks the start of the entry called `name`. Raises Damaged."""
    prefix = file.read(_PREFIX.size)
    if len(prefix) < _PREFIX.size:
        raise Damaged("is truncated")
    magic, version, length, checksum = _PREFIX.unpack(prefix)
    if magic != _MAGIC or version != FORMAT_VERSION or length > _MAX_HEADER_BYTES:
        raise Damaged(f"is not in format {FORMAT_VERSION}")
    text = file.read(length)
    if digest(text) != checksum.hex():
        raise Damaged("has a damaged header")
    try:
        fields = json.loads(text)
        key = Key(fields["kind"], dict(fields["family"]), dict(fields["variant"]))
        sizes = [int(size) for size in fields["sizes"]]
        header = Header(key, float(fields["created"]), dict(fields["about"]), sizes, fields["checksum"])
        if not all(isinstance(text, str) for pair in key.parts.items() for text in pair):
            raise TypeError
        time.ctime(header.created)  # This raises if the number is not a date.
    except (ValueError, KeyError, TypeError, OverflowError, OSError, RecursionError):
        raise Damaged("has a malformed header") from None
    if key.kind not in KINDS or file_name(key) != name:
        raise Damaged("belongs under another name")
    return header


def decode(data: Bytes, name: str) -> Entry:
    """Returns the entry in a whole file's bytes, checked against its name and checksums. Raises Damaged."""
    header_length = _PREFIX.unpack_from(data)[2] if len(data) >= _PREFIX.size else 0
    file = io.BytesIO(data[: _PREFIX.size + header_length])
    header = read_header(file, name)
    start = file.tell()
    payloads = []
    for size in header.sizes:
        payloads.append(memoryview(data)[start : start + size])
        start += size
    if start != len(data):
        raise Damaged("has the wrong length")
    if digest(*payloads) != header.checksum:
        raise Damaged("fails its checksum")
    return Entry(header, payloads)
