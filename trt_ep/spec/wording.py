"""Phrases that messages share."""

from collections.abc import Iterable

NOT_FUSED = "its attention is not fused, so its scores are written out"


def counted(number: int, noun: str, plural: str = "") -> str:
    """Returns a number with its noun, as in "3 nodes"."""
    if number != 1:
        noun = plural or f"{noun}s"
    return f"{number} {noun}"


def some(items: Iterable[str], most: int = 4) -> str:
    """Lists the first few items, and says how many more there are."""
    listed = list(items)
    text = ", ".join(listed[:most])
    if len(listed) > most:
        text += f" and {len(listed) - most} more"
    return text
