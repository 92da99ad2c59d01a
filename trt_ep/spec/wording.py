"""Phrases that messages share."""

from collections.abc import Iterable

NOT_FUSED = "its attention is not fused, so its scores are written out"


def counted(number: int, noun: str, plural: str = "") -> str:
    """A number with its noun, as in "3 nodes"."""
    return f"{number} {noun if number == 1 else plural or noun + 's'}"


def some(items: Iterable[str], most: int = 4) -> str:
    """The first few, and how many more there are."""
    listed = list(items)
    return ", ".join(listed[:most]) + f" and {len(listed) - most} more" * (len(listed) > most)
