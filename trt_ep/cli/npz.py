"""Saves outputs for `np.load`.

`np.savez` cannot do it: it takes names as keywords, so it refuses an output called "file", and it writes a name such
as "../y" into the archive as a path.
"""

from __future__ import annotations

import re
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import click
import numpy as np

from trt_ep.cli.output import echo
from trt_ep.spec.terminal import printable
from trt_ep.store.cache.folder import replacing

_MAX_NAME_BYTES = 4000  # A path can have little more than this.
_LEAVES_FOLDER = re.compile(r"(^|/)\.\./|\\|^[A-Za-z]:/")


def save_outputs(path: Path, outputs: Mapping[str, Any]) -> None:
    """Writes the outputs to an .npz file, and says which of them could not keep their names."""
    for name, value in outputs.items():
        if not isinstance(value, np.ndarray):
            raise click.ClickException(f"Cannot save the output {name!r} in {path}: it is not a tensor")
    keys = _keys(outputs)
    try:
        with replacing(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
            for name, value in outputs.items():
                with archive.open(f"{keys[name]}.npy", "w", force_zip64=True) as file:
                    np.save(file, value.astype(str) if value.dtype == object else value, allow_pickle=False)
    except OSError as error:
        raise click.ClickException(f"Cannot write {path}: {error.strerror}") from None
    for name, key in keys.items():
        if key != name:
            echo(f"The output {name!r} is saved as {key!r}.", err=True)


def _keys(names: Collection[str]) -> dict[str, str]:
    """Returns the key to save each output under, which is its own name if that is safe and does not clash.

    `np.load` also finds a member by its file's name, so the key "y.npy" clashes with the key "y".
    """
    keys = {name: name for name in names if _is_safe(name) and not (name.endswith(".npy") and name[:-4] in names)}
    for name in names:
        if name in keys:
            continue
        key = quote(name, safe="")[:_MAX_NAME_BYTES]
        while not {key, f"{key}.npy", key.removesuffix(".npy")}.isdisjoint(keys.values()):
            key += "_"
        keys[name] = key
    return keys


def _is_safe(name: str) -> bool:
    """Whether a name is safe in an archive. A leading slash is, since the tools that unpack an archive drop it."""
    return printable(name) == name and not _LEAVES_FOLDER.search(name) and len(name.encode()) <= _MAX_NAME_BYTES
