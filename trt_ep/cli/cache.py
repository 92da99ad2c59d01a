"""trt-ep cache"""

from __future__ import annotations

import functools
import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from trt_ep.cli.output import FilePath, cache_dir_option, echo, json_option, print_json, print_table
from trt_ep.cli.verbose import verbose_option
from trt_ep.spec.units import format_age, format_size, parse_age, parse_size
from trt_ep.spec.wording import counted
from trt_ep.store.cache import settings
from trt_ep.store.cache.bundle import BadBundle, export_bundle, import_bundle
from trt_ep.store.cache.entry import Damaged, decode
from trt_ep.store.cache.folder import Store, StoredFile

_SHORT_KEY = 12
_dry_run_option = click.option("--dry-run", is_flag=True, help="Only say what would be done.")
_keys_argument = click.argument("keys", nargs=-1)


def _parsed(parse: Callable[[str], float]) -> Callable[[str], float]:
    """Returns an option's type that keeps the parser's message, which older versions of click drop."""

    def convert(text: str) -> float:
        try:
            return parse(text)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return convert


@click.group("cache")
@verbose_option
def command() -> None:
    """Looks after the engine cache. Where a command takes KEYS, the start of a key will do."""


def _subcommand(name: str) -> Callable[[Callable[..., None]], click.Command]:
    """Returns a decorator that makes a subcommand, which gets the Store and has the flags of all commands."""

    def decorate(function: Callable[..., None]) -> click.Command:
        @functools.wraps(function)
        def with_store(cache_dir: Path | None, **options: Any) -> None:
            try:
                store = Store(settings.cache_folder(cache_dir), settings.size_limit())
                function(store, **options)
            except (ValueError, BadBundle) as error:
                raise click.ClickException(str(error)) from None

        return command.command(name)(cache_dir_option(json_option(verbose_option(with_store))))

    return decorate


@_subcommand("dir")
def _dir(store: Store, as_json: bool) -> None:
    """Prints the cache folder."""
    echo(json.dumps({"dir": str(store.root)}) if as_json else store.root)


@_subcommand("list")
@_keys_argument
def _list(store: Store, keys: Sequence[str], as_json: bool) -> None:
    """Lists entries, most recently used first."""
    entries = [_describe(store, file) for file in _select(store, keys)]
    if as_json:
        print_json(entries)
        return
    if entries:
        print_table(("key", "kind", "size", "used", "model", "contents"), list(map(_table_row, entries)))
    total = format_size(sum(entry["size"] for entry in entries))
    echo(f"{counted(len(entries), 'entry', 'entries')}, {total} of {format_size(store.size_limit)}, in {store.root}")


@_subcommand("show")
@click.argument("key")
def _show(store: Store, key: str, as_json: bool) -> None:
    """Shows one entry, with every part of its key."""
    entry = _describe(store, *_select(store, [key]))
    if as_json:
        print_json(entry)
        return
    stamps = {name: time.ctime(entry[name]) for name in ("created", "last_used") if name in entry}
    fields: dict[str, Any] = entry | stamps | {"size": format_size(entry["size"])}
    parts = fields.pop("parts", {})
    print_table(("field", "value"), [*fields.items(), *((f"key: {name}", value) for name, value in parts.items())])


@_subcommand("verify")
@_keys_argument
def _verify(store: Store, keys: Sequence[str], as_json: bool) -> None:
    """Checks entries against their checksums, and exits with 1 if any is damaged."""
    files = _select(store, keys)
    problems = {_key(file): _problem(store, file) for file in files}
    damaged = {key: problem for key, problem in problems.items() if problem}
    if as_json:
        print_json({"checked": len(files), "damaged": damaged})
    else:
        for key, problem in damaged.items():
            echo(f"{key[:_SHORT_KEY]} {problem}")
        advice = " Remove them with: trt-ep cache prune" if damaged else ""
        echo(f"{len(files)} checked, {len(damaged)} damaged.{advice}")
    if damaged:
        raise click.exceptions.Exit(1)


@_subcommand("prune")
@click.option("--max-size", type=_parsed(parse_size), metavar="SIZE", help="Such as 2GB. Default: TRT_EP_CACHE_SIZE.")
@click.option("--older-than", type=_parsed(parse_age), metavar="AGE", help="Time since last use, such as 30d.")
@_dry_run_option
def _prune(store: Store, max_size: int | None, older_than: float | None, dry_run: bool, as_json: bool) -> None:
    """Removes damaged entries, old ones, and the least recently used beyond a size."""
    if max_size is None:
        max_size = store.size_limit
    if older_than is None:
        older_than = float("inf")
    surplus = store.surplus(max_size, older_than)
    damaged = [file for file in store.files() if file not in surplus and _problem(store, file)]
    _remove(store, surplus + damaged, dry_run, as_json)


@_subcommand("clear")
@_keys_argument
@_dry_run_option
def _clear(store: Store, keys: Sequence[str], dry_run: bool, as_json: bool) -> None:
    """Removes the given entries, or all of them. Other files in the folder stay."""
    _remove(store, _select(store, keys) if keys else store.surplus(max_size=-1), dry_run, as_json)


@_subcommand("export")
@click.argument("bundle", type=FilePath())
@_keys_argument
@_dry_run_option
def _export(store: Store, bundle: Path, keys: Sequence[str], dry_run: bool, as_json: bool) -> None:
    """Writes the given entries, or all of them, to BUNDLE."""
    files = _select(store, keys)
    if not files:
        raise click.ClickException(f"The cache in {store.root} is empty")
    if not dry_run:
        export_bundle(store, [file.name for file in files], bundle)
    _report("export", "Exported", {file.name: file.size for file in files}, dry_run, as_json)


@_subcommand("import")
@click.argument("bundle", type=click.Path(path_type=Path))
@_dry_run_option
def _import(store: Store, bundle: Path, dry_run: bool, as_json: bool) -> None:
    """Verifies BUNDLE and adds its entries. Plans are code: take bundles only from sources that you trust."""
    _report("import", "Imported", import_bundle(store, bundle, dry_run), dry_run, as_json)


def _key(file: StoredFile) -> str:
    return file.name.partition(".")[0]


def _select(store: Store, prefixes: Sequence[str]) -> list[StoredFile]:
    """Returns the one entry whose key starts with each prefix, or every entry if there are no prefixes."""
    files = store.files()
    if not prefixes:
        return files
    chosen = []
    for prefix in prefixes:
        matches = [file for file in files if prefix and file.name.startswith(prefix.lower())]
        if len(matches) != 1:
            raise click.ClickException(f"{len(matches) or 'No'} entries have a key that starts with {prefix!r}")
        chosen += matches
    return list(dict.fromkeys(chosen))


def _describe(store: Store, file: StoredFile) -> dict[str, Any]:
    known = {"key": _key(file), "kind": file.name.partition(".")[2], "size": file.size, "last_used": file.last_used}
    try:
        header = store.header(file.name)
    except (Damaged, OSError) as problem:
        return known | {"damaged": str(problem)}
    return {**header.about, **known, "created": header.created, "parts": header.key.parts}


def _table_row(entry: dict[str, Any]) -> tuple[str, ...]:
    age = format_age(time.time() - entry["last_used"])
    key = entry["key"][:_SHORT_KEY]
    return key, entry["kind"], format_size(entry["size"]), age, entry.get("model", ""), _contents(entry)


def _contents(entry: dict[str, Any]) -> str:
    if "nodes" in entry:
        parts = entry.get("parts", {})
        precision = ", fp16" if "fp16" in parts.get("precision", "") else ""
        return f"{counted(entry['nodes'], 'node')}{precision}, for {parts.get('target')}"
    if isinstance(entry.get("steps"), list):
        return f"{entry['steps'].count('tensorrt')} of {len(entry['steps'])} steps on TensorRT"
    return str(entry.get("damaged", ""))


def _problem(store: Store, file: StoredFile) -> str | None:
    try:
        decode(store.read(file.name), file.name)
    except Damaged as problem:
        return str(problem)
    except FileNotFoundError:  # Another process has evicted it since it was listed.
        pass
    return None


def _remove(store: Store, files: Sequence[StoredFile], dry_run: bool, as_json: bool) -> None:
    if not dry_run:
        in_use = [file for file in files if not store.remove(file.name)]
        for file in in_use:
            echo(f"{file.name[:_SHORT_KEY]} stays, since another program has it open.", err=True)
        files = [file for file in files if file not in in_use]
    _report("remove", "Removed", {file.name: file.size for file in files}, dry_run, as_json)


def _report(verb: str, done: str, sizes: dict[str, int], dry_run: bool, as_json: bool) -> None:
    keys = [name.partition(".")[0] for name in sizes]
    if as_json:
        print_json({"dry_run": dry_run, "keys": keys, "size": sum(sizes.values())})
        return
    amount = f"{counted(len(keys), 'entry', 'entries')}, {format_size(sum(sizes.values()))}"
    if dry_run:
        echo(f"Would {verb} {amount}.")
        for key in keys:
            echo(f"  {key[:_SHORT_KEY]}")
    else:
        echo(f"{done} {amount}.")
