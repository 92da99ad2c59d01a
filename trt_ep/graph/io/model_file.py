"""The bytes of a model and of its external data, pinned for the life of a session."""

from __future__ import annotations

import gc
import os
import re
import shutil
import sys
import tempfile
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

from trt_ep.errors import Fail, InvalidProtobuf, NoSuchFile, OptionError
from trt_ep.host import system
from trt_ep.host.files import read_file
from trt_ep.host.mapped_files import MappedFile, stamp_of
from trt_ep.spec.digest import Bytes, digest

_MIN_BYTES_ON_DISK = 1 << 20  # A smaller model is read into memory.
_ESCAPED_BYTE = re.compile(rb"\\x([89a-f][0-9a-f])")


class ModelFile:
    """A model's bytes, read once. Engines are built later, by when the file may be gone or hold another model."""

    data: Bytes

    def __init__(self, model: Any) -> None:
        self.path: Path | None = None
        if isinstance(model, ModelFile):
            self.path = model.path
            self.data = model.data
        elif isinstance(model, str | os.PathLike):
            self.path = _absolute(model)
            self.data = _read(self.path)
        elif isinstance(model, bytes | bytearray | memoryview):
            self.data = bytes(model)
        elif hasattr(model, "SerializeToString"):
            self.data = model.SerializeToString()
        elif hasattr(model, "read"):
            self.data = _read_open_file(model)
            if isinstance(getattr(model, "name", None), str):
                self.path = _absolute(model.name)
        else:
            raise _NotAModel(f"The model must be a path, bytes, a ModelProto or a file, not {type(model).__name__}")
        self.data_folder = self.path.parent if self.path else None
        """Where external data is looked for. It may be changed until some has been read."""
        self.label = str(self.path) if self.path else "The model in memory"
        self._external: dict[str, _DataFile] = {}
        if problem := _recognise_mistake(bytes(self.data[:256])):
            raise InvalidProtobuf(f"{self.label} {problem}")

    @cached_property
    def digest(self) -> str:
        """The hash of the model's own bytes, without its external data."""
        return digest(self.data)

    @property
    def size(self) -> int:
        """The bytes of the model, and of the external data that has been read."""
        return len(self.data) + sum(len(file.view) for file in list(self._external.values()))

    def external(self, location: str) -> memoryview:
        """The bytes of an external data file, mapped at first use. It must lie in `data_folder`."""
        if location not in self._external:
            self._external[location] = _DataFile(self._locate(location), self.label)
        return self._external[location].view

    @property
    def external_locations(self) -> list[str]:
        """The external data files that have been read, as the model names them, sorted."""
        return sorted(self._external)

    @property
    def paths(self) -> list[Path]:
        """The model's path, and those of the external data that has been read."""
        own = [self.path] if self.path else []
        return [*own, *map(self._locate, self._external)]

    def external_digest(self) -> str:
        """One hash of all the external data that has been read."""
        return digest(*(self._external[location].digest.encode() for location in self.external_locations))

    def check_unchanged(self) -> None:
        """Raises if an external data file has been overwritten in place since it was mapped."""
        for file in list(self._external.values()):
            file.check_unchanged()

    def is_untouched(self) -> bool:
        """Whether no external data has been written since it was mapped, not even to put its old bytes back.

        Raises if some now has other bytes.
        """
        self.check_unchanged()
        return not any(file.was_written for file in list(self._external.values()))

    def close(self) -> None:
        """Lets go of the external data. Each file is unmapped with the last view of it."""
        had_data = bool(self._external)
        self._external = {}
        if had_data and system.MAPPING_LOCKS_FILE:
            gc.collect()  # The model's graph has views, and is full of cycles.

    def _locate(self, location: str) -> Path:
        folder = self.data_folder
        if folder is None:
            raise NoSuchFile(f"{self.label} has external data in {location!r}: pass the model's path instead")
        path = _path_in(folder, location)
        homes = [folder.resolve()]
        if self.path and self.path.parent == folder:
            # In a Hugging Face cache the model and its data are both links into one other folder.
            homes.append(self.path.resolve().parent)
        if PurePath(location).anchor or "\0" in location or not any(map(path.resolve().is_relative_to, homes)):
            raise Fail(f"{self.label} names external data {location!r}, which is outside its folder")
        return path


class _NotAModel(OptionError, TypeError):
    pass


class _DataFile:
    """Mapped, not read: it may be larger than memory."""

    def __init__(self, path: Path, model_label: str) -> None:
        self._path = path
        self.was_written = False
        if not system.long_path(path).is_file():
            raise NoSuchFile(f"{model_label} needs external data in {path}, which is missing")
        try:
            self._mapped = MappedFile(path)
        except OSError as error:
            raise NoSuchFile(f"{model_label} needs external data in {path}, which is unreadable: {error}") from None
        self.view = self._mapped.view
        self._stamp = self._mapped.stamp
        if bytes(self.view[: len(_LFS)]) == _LFS:
            raise InvalidProtobuf(f"{path} {_recognise_mistake(_LFS)}")
        self.digest = digest(self.view)

    def check_unchanged(self) -> None:
        # The mapping outlives a file that is deleted or replaced, but follows one that is written in place.
        try:
            stamp = stamp_of(system.long_path(self._path).stat())
        except OSError:
            stamp = ()
        if stamp != self._stamp and (system.is_truncated(self.view) or digest(self.view) != self.digest):
            raise Fail(f"{self._path} was overwritten after this session opened. Open a new session.")
        is_same_file = stamp[:1] == self._stamp[:1]
        self.was_written |= is_same_file and stamp[1:3] != self._stamp[1:3]
        self._stamp = stamp


def _absolute(path: str | os.PathLike[str]) -> Path:
    try:
        return Path(os.path.abspath(path))
    except FileNotFoundError:
        raise NoSuchFile(f"Cannot read the model {path}: the current folder has been deleted") from None


def _path_in(folder: Path, location: str) -> Path:
    """Returns the path of a data file. Its name is the model's own bytes, whatever the locale says of them."""
    name = location.encode()
    path = folder / os.fsdecode(name)
    if os.path.exists(system.long_path(path)):
        return path
    # Loading has escaped each byte that is not UTF-8.
    unescaped = _ESCAPED_BYTE.sub(lambda match: bytes([int(match[1], 16)]), name)
    return folder / unescaped.decode(sys.getfilesystemencoding(), "surrogateescape")


def _read(path: Path) -> Bytes:
    try:
        found = system.long_path(path)
        if found.is_file() and found.stat().st_size >= _MIN_BYTES_ON_DISK:
            with suppress(OSError):  # A container may have no room for the copy.
                return _copy_on_disk(path)
        return read_file(path)
    except OSError as error:
        raise NoSuchFile(f"Cannot read the model {path}: {error.strerror}") from None
    except ValueError as error:
        raise NoSuchFile(f"Cannot read the model {path}: {error}") from None


def _copy_on_disk(path: Path) -> memoryview:
    """Maps a temporary copy of the file, which nobody can overwrite, and whose memory the system can take back."""
    with system.open_to_read(path) as original, tempfile.TemporaryFile(prefix="trt_ep-") as copy:
        shutil.copyfileobj(original, copy, _MIN_BYTES_ON_DISK)
        copy.flush()
        return system.map_file(copy)


def _read_open_file(file: Any) -> bytes:
    if not isinstance(file.read(0), bytes):
        raise _NotAModel("The model's file must be opened in binary mode")
    return file.read()  # type: ignore[no-any-return]


_LFS = b"version https://git-lfs"


def _recognise_mistake(data: bytes) -> str | None:
    if not data:
        return "is empty"
    if data.startswith(_LFS):
        return "is a Git LFS pointer, not the file itself. Run: git lfs pull"
    if data.lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        return "is a web page, not an ONNX model. Download the raw file."
    return None
