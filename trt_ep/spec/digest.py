"""The one hash function behind every key and checksum."""

from __future__ import annotations

from blake3 import blake3

Bytes = bytes | memoryview

_WORTH_THREADS = 1 << 22


def digest(*chunks: Bytes) -> str:
    """64 hex digits. Where one chunk ends and the next begins is part of what is hashed."""
    hasher = blake3(max_threads=blake3.AUTO if any(len(chunk) >= _WORTH_THREADS for chunk in chunks) else 1)
    for chunk in chunks:
        hasher.update(len(chunk).to_bytes(8, "little"))
        hasher.update(chunk)
    return hasher.hexdigest()
