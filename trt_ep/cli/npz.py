"""Saves outputs for `np.load`. Not with `np.savez`, which takes any name for a path, or for one of its parameters."""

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

_LONGEST_NAME = 4000  # Bytes, which is about the most that a path can have.
_CLIMBS = re.compile(r"(^|/)\.\./|\\|^[A-Za-z]:/")


def save_outputs(path: Path, outputs: Mapping[str, Any]) -> None:
    """Writes the outputs to an .npz file, and says which of them could not keep their names."""
    if others := [name for name, value in outputs.items() if not isinstance(value, np.ndarray)]:
        raise click.ClickException(f"Cannot save the output {others[0]!r} in {path}: it is not a tensor")
    keys = _keys(outputs)
    try:
        with replacing(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
            for name, value in outputs.items():
                with archive.open(f"{keys[name]}.npy", "w", force_zip64=True) as file:
                    np.save(file, value.astype(str) if value.dtype == object else value, allow_pickle=False)
    except OSError as error:
        raise click.ClickException(f"Cannot write {path}: {error.strerror}") from None
    for name in (name for name, key in keys.items() if key != name):
        echo(f"The output {name!r} is saved as {keys[name]!r}.", err=True)


def _keys(names: Collection[str]) -> dict[str, str]:
    """`np.load` also finds a member by its whole name, so the key "y.npy" would give the output "y"."""
    keys = {name: name for name in names if _is_safe(name) and not (name.endswith(".npy") and name[:-4] in names)}
    for name in (name for name in names if name not in keys):
        key = quote(name, safe="")[:_LONGEST_NAME]
        while not {key, f"{key}.npy", key.removesuffix(".npy")}.isdisjoint(keys.values()):
            key += "_"
        keys[name] = key
    return keys


def _is_safe(name: str) -> bool:
    """Whether a name may be a member's. Exporters write a leading slash, which tools that unpack an archive drop."""
    return printable(name) == name and not _CLIMBS.search(name) and len(name.encode()) <= _LONGEST_NAME
