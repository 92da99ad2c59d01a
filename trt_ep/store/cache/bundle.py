"""Entries packed for another machine: an uncompressed zip archive of their files."""

from __future__ import annotations

import zipfile
from collections.abc import Iterable
from pathlib import Path

from trt_ep.host import system
from trt_ep.spec.units import format_size
from trt_ep.store.cache.entry import Damaged, decode
from trt_ep.store.cache.folder import ENTRY_NAME, Store, replacing
from trt_ep.store.cache.key import FORMAT_VERSION

_LABEL = "trt_ep bundle, format {version}, {count} entries"


class BadBundle(Exception):
    """A bundle cannot be written or read. The message is ready for the user."""


def export_bundle(store: Store, names: Iterable[str], path: Path) -> None:
    """Writes the named entries to `path`, or nothing if one is damaged."""
    with replacing(path) as temporary, zipfile.ZipFile(temporary, "x") as archive:
        for name in names:
            data = store.read(name)
            try:
                decode(data, name)
            except Damaged as problem:
                raise BadBundle(f"The entry {name} {problem}. Remove it with: trt-ep cache prune") from None
            archive.writestr(name, data)
        archive.comment = _LABEL.format(version=FORMAT_VERSION, count=len(archive.namelist())).encode()


def import_bundle(store: Store, path: Path, dry_run: bool) -> dict[str, int]:
    """Adds a bundle's entries to the store, or none if one is damaged. Returns each entry's size by name."""
    try:
        with zipfile.ZipFile(system.long_path(path)) as archive:
            members = archive.infolist()
            _check_directory(archive, store.size_limit)
            for member in members:
                try:
                    decode(archive.read(member), member.filename)
                except Damaged as problem:
                    raise BadBundle(f"its entry {member.filename} {problem}") from None
            if not dry_run:
                for member in members:
                    store.write(member.filename, [archive.read(member)])
    except (BadBundle, zipfile.BadZipFile, EOFError, ValueError, RuntimeError, OverflowError) as error:
        raise BadBundle(f"Cannot import {path}: {error}") from None
    if not dry_run:
        store.evict()
    return {member.filename: member.file_size for member in members}


def _check_directory(archive: zipfile.ZipFile, size_limit: int) -> None:
    members = archive.infolist()
    if archive.comment != _LABEL.format(version=FORMAT_VERSION, count=len(members)).encode():
        raise BadBundle(f"it is not a whole trt_ep bundle in format {FORMAT_VERSION}")
    for member in members:
        if not ENTRY_NAME.fullmatch(member.filename):
            raise BadBundle(f"it holds {member.filename!r}, which is not a cache entry")
        if member.compress_type != zipfile.ZIP_STORED:  # A small compressed file could fill the memory.
            raise BadBundle(f"its entry {member.filename} is compressed")
    size = sum(member.file_size for member in members)
    if size > size_limit:
        raise BadBundle(f"it holds {format_size(size)}, and TRT_EP_CACHE_SIZE is {format_size(size_limit)}")
