"""Finds the file that some mapped bytes lie in, so that another process can map them too and needs no copy."""

from __future__ import annotations

import ctypes
import os
import weakref
from bisect import bisect_right
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from trt_ep.host import system

Stamp = tuple[int, ...]

_ALIGNMENT = 4  # Bytes at other offsets are copied, since their reader may want whole numbers to be aligned.

_mapped: weakref.WeakValueDictionary[int, MappedFile] = weakref.WeakValueDictionary()


class MappedFile:
    """A whole file, mapped to be read. Its constructor raises OSError."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with system.open_to_read(path) as file:
            self.stamp = stamp_of(os.fstat(file.fileno()))
            self.view = system.map_file(file)
        _mapped[id(self)] = self


class Place(NamedTuple):
    """Where some bytes lie in a file, as long as the file keeps this stamp."""

    path: Path
    stamp: Stamp
    offset: int
    size: int


def places_of(blocks: Mapping[str, bytes | memoryview]) -> dict[str, Place]:
    """Returns the place of each block that lies in a MappedFile."""
    files = (reference() for reference in _mapped.valuerefs())
    by_address = {address_of(file.view): file for file in files if file and file.view}
    starts = sorted(by_address)
    places = {}
    for name, block in blocks.items():
        address = address_of(block)
        position = bisect_right(starts, address)
        if position:
            start = starts[position - 1]
            file = by_address[start]
            offset = address - start
            if offset + len(block) <= len(file.view) and offset % _ALIGNMENT == 0:
                places[name] = Place(file.path, file.stamp, offset, len(block))
    return places


def map_places(places: Mapping[str, Place]) -> dict[str, memoryview]:
    """Returns the bytes at each place. Raises OSError if a file cannot be mapped, or is no longer the same."""
    files = {path: MappedFile(path) for path in {place.path for place in places.values()}}
    blocks = {}
    for name, place in places.items():
        file = files[place.path]
        if file.stamp != place.stamp:
            raise OSError(f"{place.path} has changed")
        blocks[name] = file.view[place.offset : place.offset + place.size]
    return blocks


def address_of(block: bytes | memoryview) -> int:
    """Returns the address of a block's first byte."""
    if isinstance(block, memoryview) and block and not block.readonly:
        return ctypes.addressof(ctypes.c_char.from_buffer(block))
    import numpy as np  # Only a block that cannot be written needs it, and the builder starts sooner without it.

    return int(np.frombuffer(block, np.uint8).ctypes.data)


def stamp_of(status: os.stat_result) -> Stamp:
    """Returns a value that differs once a path names another file, or the file has been written."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
