"""Which of a language model's inputs and outputs is which, for `trt-ep bench --decode`."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import click

from trt_ep.compat.model_info import NodeArg
from trt_ep.errors import suggest
from trt_ep.spec.dtypes import Array
from trt_ep.spec.wording import counted, some

_CACHE_RANK = 4
_OPTIONS = (
    click.option("--ids-input", metavar="NAME", help="For --decode: the tokens. Default: input_ids."),
    click.option("--mask-input", metavar="NAME", help="For --decode: the mask. Default: attention_mask, if any."),
    click.option(
        "--positions-input",
        "positions_inputs",
        multiple=True,
        metavar="NAME",
        help="For --decode: the tokens' positions. Default: position_ids, if any.",
    ),
    click.option(
        "--kv-cache",
        "kv_caches",
        multiple=True,
        metavar="INPUT=OUTPUT",
        help="For --decode: a cache, or with a * on each side many. Default: those of rank 4, paired in order.",
    ),
)


def decoder_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the flags that `NameFlags` holds to a command."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


@dataclass(frozen=True)
class DecoderNames:
    """The parts that a decoder's inputs and outputs play. Any other input is the same at each step."""

    ids: str
    mask: str | None
    positions: tuple[str, ...]
    caches: dict[str, str]  # Each past input has its present output.
    logits: str


@dataclass(frozen=True)
class NameFlags:
    """The values of `decoder_options`."""

    ids_input: str | None = None
    mask_input: str | None = None
    positions_inputs: tuple[str, ...] = ()
    kv_caches: tuple[str, ...] = ()

    def resolve(self, feed: Mapping[str, Array], outputs: Sequence[NodeArg], given: Collection[str]) -> DecoderNames:
        """Returns the names for a model with this sample feed. Raises UsageError, with the flag to give, if it cannot.

        An input that plays no known part must be among those `given` by --input or --shape. It could otherwise be a
        mask or a length, and holding that still would time the wrong thing.
        """
        ids = self.ids_input or "input_ids"
        mask = self.mask_input or ("attention_mask" if "attention_mask" in feed else None)
        positions = self.positions_inputs or (("position_ids",) if "position_ids" in feed else ())
        _check_input(feed, "--ids-input", ids, ranks=(2,))
        if mask:
            _check_input(feed, "--mask-input", mask, ranks=(2,))
        for name in positions:
            _check_input(feed, "--positions-input", name, ranks=(1, 2))
        per_step = [ids, *([mask] if mask else []), *positions]
        if len(set(per_step)) < len(per_step):
            raise click.UsageError(f"--decode is given one input for two parts: {some(per_step)}")

        caches = self._named_caches(feed, outputs) if self.kv_caches else _caches_in_order(feed, outputs)
        unknown = [name for name in feed if name not in (*per_step, *caches, *given)]
        if unknown:
            raise click.UsageError(
                f"--decode does not know what to feed to {some(unknown)}. Name each with --mask-input, "
                "--positions-input or --kv-cache, or give it a fixed value with --input or --shape."
            )
        others = [arg.name for arg in outputs if arg.name not in caches.values()]
        if not others:
            raise click.UsageError("--decode needs an output of logits besides the caches")
        return DecoderNames(ids, mask, positions, caches, "logits" if "logits" in others else others[0])

    def _named_caches(self, feed: Mapping[str, Array], outputs: Sequence[NodeArg]) -> dict[str, str]:
        output_names = [arg.name for arg in outputs]
        caches = {}
        for text in self.kv_caches:
            pasts, _, presents = text.partition("=")
            if not presents or not pasts.count("*") == presents.count("*") <= 1:
                raise click.UsageError(f"--kv-cache {text!r} is not INPUT=OUTPUT, with one * on each side or none")
            pattern = re.compile(re.escape(pasts).replace(r"\*", "(.*)"))
            matches = list(filter(None, map(pattern.fullmatch, feed)))
            if not matches:
                raise click.UsageError(f"--kv-cache {text!r} matches no input. {suggest(pasts, feed)}")
            for match in matches:
                _check_input(feed, "--kv-cache", match[0], ranks=(_CACHE_RANK,))
                present = presents.replace("*", "".join(match.groups()))
                if present not in output_names:
                    raise click.UsageError(
                        f"--kv-cache: there is no output {present!r}. {suggest(present, output_names)}"
                    )
                caches[match[0]] = present
        return caches


def _caches_in_order(feed: Mapping[str, Array], outputs: Sequence[NodeArg]) -> dict[str, str]:
    """Pairs the inputs and outputs that have a cache's rank. An output whose shape is not declared may be a cache."""
    pasts = [name for name, array in feed.items() if array.ndim == _CACHE_RANK]
    presents = [arg.name for arg in outputs if len(arg.shape or ()) == _CACHE_RANK]
    if len(presents) < len(pasts):
        presents = [arg.name for arg in outputs[1:]]
    if not pasts or len(pasts) != len(presents):
        raise click.UsageError(
            f"--decode needs key-value caches of rank 4, and finds {counted(len(pasts), 'such input')} for "
            f"{counted(len(presents), 'output')}. Pair them with --kv-cache INPUT=OUTPUT."
        )
    return dict(zip(pasts, presents, strict=True))


def _check_input(feed: Mapping[str, Array], flag: str, name: str, ranks: tuple[int, ...]) -> None:
    if name not in feed:
        raise click.UsageError(
            f"The model has no input {name!r}. Name the right one with {flag}. {suggest(name, feed)}"
        )
    if feed[name].ndim not in ranks:
        wanted = " or ".join(map(str, ranks))
        raise click.UsageError(f"{flag} needs an input of rank {wanted}, and {name!r} has rank {feed[name].ndim}")
