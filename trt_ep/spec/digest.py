"""The one hash function behind every key and checksum."""

from __future__ import annotations

import os

from blake3 import blake3

Bytes = bytes | memoryview

_MIN_BYTES_FOR_THREADS = 1 << 22
_MAX_THREADS = 16


def digest(*chunks: Bytes) -> str:
    """Returns the chunks' hash as 64 hex digits. Where one chunk ends and the next begins is hashed too."""
    hasher = _threaded_hasher() if any(len(chunk) >= _MIN_BYTES_FOR_THREADS for chunk in chunks) else blake3()
    for chunk in chunks:
        hasher.update(len(chunk).to_bytes(8, "little"))
        hasher.update(chunk)
    return hasher.hexdigest()


def _threaded_hasher() -> blake3:
    """Returns a hasher with threads of its own. blake3's shared threads are gone after a fork, and it would hang."""
    try:
        return blake3(max_threads=min(os.cpu_count() or 1, _MAX_THREADS))
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # blake3 panics when it cannot start a thread.
            raise
        return blake3()
