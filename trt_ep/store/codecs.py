"""The parts that a stored record's schema is made of. Each writes a value as JSON data, and reads it back."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, Protocol, TypeVar

Value = TypeVar("Value")


class Codec(Protocol):
    """Converts between a value and what `json` reads and writes."""

    def encode(self, value: Any) -> object:
        """Returns the value as JSON data."""

    def decode(self, stored: object) -> Any:
        """Returns the value that was stored. Raises TypeError or ValueError if `stored` has another form."""


class Plain:
    """A value of one of these types, which JSON holds as it is."""

    def __init__(self, *types: type) -> None:
        self._types = types

    def encode(self, value: object) -> object:
        return value

    def decode(self, stored: object) -> object:
        if type(stored) not in self._types:
            raise TypeError(f"{str(stored)[:40]} is not a {self._types[0].__name__}")
        return stored


class OneOf:
    """One of a few words."""

    def __init__(self, *words: str) -> None:
        self._words = words

    def encode(self, value: str) -> str:
        return value

    def decode(self, stored: object) -> object:
        if stored not in self._words:
            raise ValueError(f"{str(stored)[:40]} is none of {self._words}")
        return stored


class Nullable:
    """A value, or None."""

    def __init__(self, codec: Codec) -> None:
        self._codec = codec

    def encode(self, value: object) -> object:
        return None if value is None else self._codec.encode(value)

    def decode(self, stored: object) -> Any:
        return None if stored is None else self._codec.decode(stored)


class Many:
    """A JSON array of any length, which is read as a tuple unless `collect` says otherwise."""

    def __init__(self, item: Codec, collect: Callable[[Iterable[Any]], Any] = tuple) -> None:
        self._item = item
        self._collect = collect

    def encode(self, value: Iterable[object]) -> list[object]:
        return [self._item.encode(item) for item in value]

    def decode(self, stored: object) -> Any:
        return self._collect(map(self._item.decode, _expect(stored, list)))


class Row:
    """A JSON array with a codec for each position, which is read as a tuple unless `collect` says otherwise."""

    def __init__(self, *items: Codec, collect: Callable[[Iterable[Any]], Any] = tuple) -> None:
        self._items = items
        self._collect = collect

    def encode(self, value: Iterable[object]) -> list[object]:
        return [codec.encode(item) for codec, item in zip(self._items, value, strict=True)]

    def decode(self, stored: object) -> Any:
        pairs = zip(self._items, _expect(stored, list), strict=True)
        return self._collect([codec.decode(item) for codec, item in pairs])


class ByName:
    """A JSON object with any keys."""

    def __init__(self, item: Codec) -> None:
        self._item = item

    def encode(self, value: Mapping[str, object]) -> dict[str, object]:
        return {name: self._item.encode(item) for name, item in value.items()}

    def decode(self, stored: object) -> dict[str, Any]:
        return {name: self._item.decode(item) for name, item in _expect(stored, dict).items()}


class Record(Generic[Value]):
    """A dataclass as a JSON object. A key that an older release did not write gives the attribute its default.

    `fields` has each stored key, with the attribute that it stands for. An attribute may be renamed; a key may not.
    """

    def __init__(self, kind: type[Value], fields: Mapping[str, tuple[str, Codec]]) -> None:
        self.kind = kind
        self.fields = fields

    def encode(self, value: Value) -> dict[str, object]:
        return {key: codec.encode(getattr(value, attribute)) for key, (attribute, codec) in self.fields.items()}

    def decode(self, stored: object) -> Value:
        attributes = {}
        for key, item in _expect(stored, dict).items():
            if key not in self.fields:
                raise ValueError(f"a {self.kind.__name__} has no field {key[:40]!r}")
            attribute, codec = self.fields[key]
            attributes[attribute] = codec.decode(item)
        return self.kind(**attributes)


def _expect(stored: object, kind: type[Value]) -> Value:
    if not isinstance(stored, kind):
        raise TypeError(f"{str(stored)[:40]} is not a {kind.__name__}")
    return stored
