"""A folder of entries that any number of processes share.

Files appear by rename and are never changed, so a reader needs no lock and eviction cannot hurt it.
"""

from __future__ import annotations

import errno
import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from trt_ep.host import forks, system
from trt_ep.host.files import read_file
from trt_ep.spec.digest import Bytes
from trt_ep.store.cache import entry as entries
from trt_ep.store.cache.entry import Damaged, Entry, Header
from trt_ep.store.cache.key import FORMAT_VERSION, KINDS, Key

log = logging.getLogger("trt_ep")

ENTRY_NAME = re.compile(rf"[0-9a-f]{{64}}\.({'|'.join(KINDS)})")
_TEMPORARY_NAME = re.compile(ENTRY_NAME.pattern + r"\.[0-9a-f]{16}\.tmp")
_ABANDONED_SECONDS = 3600
_VERSION_FOLDER = f"v{FORMAT_VERSION}"


class StoredFile(NamedTuple):
    """What the folder's listing tells of one file."""

    name: str
    size: int
    last_used: float


class Store:
    """The entries under one cache folder, kept within a size limit."""

    def __init__(self, root: Path, size_limit: int) -> None:
        self.root = root
        self.size_limit = size_limit
        self._folder = system.long_path(root / _VERSION_FOLDER)
        self._warned_unwritable = False

    def get(self, key: Key) -> Entry | None:
        """Returns the key's entry, and marks it as used. Returns None if it is missing, or is damaged and dropped."""
        name = entries.file_name(key)
        try:
            entry = entries.decode(self.read(name), name)
        except OSError:
            return None
        except Damaged as problem:
            self.discard(name, str(problem))
            return None
        with suppress(OSError):
            os.utime(self._folder / name)
        return entry

    def family(self, key: Key) -> list[Header]:
        """Returns the headers of the entries that differ from `key` at most in their variant, newest first."""
        found = []
        for name in self._names():
            if name.endswith(f"{key.family_id}.{key.kind}") and ENTRY_NAME.fullmatch(name):
                try:
                    found.append(self.header(name))
                except Damaged as problem:
                    self.discard(name, str(problem))
                except OSError:
                    continue
        return sorted(found, key=lambda header: header.created, reverse=True)

    def put(
        self,
        key: Key,
        about: Mapping[str, Any],
        payloads: Sequence[Bytes] = (),
        is_still_valid: Callable[[], bool] = lambda: True,
    ) -> bool:
        """Stores an entry, and evicts what passes the limit. A folder that cannot be written only gets a warning.

        `is_still_valid` is called once the payloads have been hashed. If it returns False, nothing is stored.
        Returns whether the entry was stored.
        """
        chunks = entries.encode(key, about, payloads)
        if not is_still_valid():
            return False
        try:
            if sum(map(len, chunks)) > self.size_limit:
                raise OSError(f"the {key.kind} alone is larger than TRT_EP_CACHE_SIZE")
            self.write(entries.file_name(key), chunks)
            self.evict()
        except OSError as error:
            if not self._warned_unwritable:
                self._warned_unwritable = True
                log.warning("Cannot write to the cache in %s, so this work will be done again: %s", self.root, error)
            return False
        return True

    def evict(self) -> None:
        """Removes the least recently used entries that pass the size limit."""
        for file in self.surplus(self.size_limit):
            self.remove(file.name)

    def discard(self, name: str, problem: str) -> None:
        """Removes an unusable entry if it can, with a warning that gives the problem."""
        log.warning("The cache entry %s %s, and is dropped", self.root / _VERSION_FOLDER / name, problem)
        with suppress(OSError):
            self.remove(name)

    @contextmanager
    def locked(self, key: Key, check_cancelled: Callable[[], None]) -> Iterator[None]:
        """Keeps other processes from building in the key's family. The system drops the lock if its holder dies."""
        import filelock  # The import is late, since a hit and most commands need no lock.

        lock = filelock.FileLock(self._folder / "locks" / key.family_id, fallback_to_soft=False)
        while True:
            try:
                (self._folder / "locks").mkdir(parents=True, exist_ok=True)
                with forks.allowed():  # During a fork, filelock's own hooks make this wait, so the fork must go ahead.
                    lock.acquire(timeout=0.2)
                break
            except filelock.Timeout:
                check_cancelled()
            except (OSError, NotImplementedError):  # Without the lock, the worst outcome is two builds.
                break
        try:
            yield
        finally:
            with forks.allowed():
                lock.release()

    def files(self) -> list[StoredFile]:
        """Returns every entry's file, most recently used first."""
        return sorted(self._matching(ENTRY_NAME), key=lambda file: file.last_used, reverse=True)

    def keys(self) -> Iterator[Key]:
        """Yields the key of every entry whose header is undamaged, most recently used first."""
        for file in self.files():
            with suppress(OSError, Damaged):
                yield self.header(file.name).key

    def surplus(self, max_size: float, max_age: float = float("inf")) -> list[StoredFile]:
        """Returns the files to remove to keep within these limits, and the temporary files of killed writers."""
        now = time.time()
        total = 0
        found = [file for file in self._matching(_TEMPORARY_NAME) if now - file.last_used > _ABANDONED_SECONDS]
        for file in self.files():
            total += file.size
            if total > max_size or now - file.last_used > max_age:
                found.append(file)
        return found

    def header(self, name: str) -> Header:
        """Returns the named entry's header, read without its payloads. Raises OSError or Damaged."""
        with system.open_to_read(self._folder / name) as file:
            return entries.read_header(file, name)

    def read(self, name: str) -> memoryview:
        """Returns the named entry's bytes, unchecked. Raises OSError."""
        return read_file(self._folder / name)

    def write(self, name: str, chunks: Sequence[Bytes]) -> None:
        """Writes a file atomically. It needs no fsync, since a file that a power cut tears fails its checksum."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with replacing(self._folder / name) as temporary, temporary.open("xb") as file:
            file.writelines(chunks)

    def remove(self, name: str) -> bool:
        """Deletes the named file, which may already be gone. Returns False if it stays because it is in use."""
        return system.remove_file(self._folder / name)

    def _names(self) -> list[str]:
        try:
            return os.listdir(self._folder)
        except OSError:
            return []

    def _matching(self, pattern: re.Pattern[str]) -> Iterator[StoredFile]:
        for name in filter(pattern.fullmatch, self._names()):
            with suppress(OSError):
                status = (self._folder / name).stat()
                yield StoredFile(name, status.st_size, status.st_mtime)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write to, which takes the place of `path` only if the block completes."""
    target = system.long_path(path)
    if target.exists() and not target.is_file():  # A rename would replace even /dev/null.
        raise OSError(errno.EINVAL, "It is not a regular file", str(path))
    temporary = target.with_name(f"{path.name}.{os.urandom(8).hex()}.tmp")
    try:
        yield temporary
        system.replace_file(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)
