"""The one bounded cache."""

import collections
import contextlib
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

_Key = TypeVar("_Key", bound=Hashable)
_Value = TypeVar("_Value")


class LruCache(Generic[_Key, _Value]):
    """Keeps the values that were used last, up to a total `cost`, which by default counts them.

    Threads may share one that counts. With a `cost`, it belongs to one thread.
    """

    def __init__(self, limit: int, cost: Callable[[_Value], int] | None = None) -> None:
        self._limit, self._cost = limit, cost
        self._items: collections.OrderedDict[_Key, _Value] = collections.OrderedDict()
        self._total = 0

    def __len__(self) -> int:
        return len(self._items)

    def values(self) -> list[_Value]:
        return list(self._items.values())

    def get(self, key: _Key) -> _Value | None:
        with contextlib.suppress(KeyError):
            self._items.move_to_end(key)
        return self._items.get(key)

    def put(self, key: _Key, value: _Value) -> list[tuple[_Key, _Value]]:
        """Returns what it evicted, which may be this value itself."""
        self.pop(key)
        self._items[key] = value
        self._total += self._cost(value) if self._cost else 0
        evicted = []
        while (self._total if self._cost else len(self._items)) > self._limit:
            evicted.append(oldest := self._items.popitem(last=False))
            self._total -= self._cost(oldest[1]) if self._cost else 0
        return evicted

    def pop(self, key: _Key) -> _Value | None:
        if (value := self._items.pop(key, None)) is not None and self._cost:
            self._total -= self._cost(value)
        return value

    def clear(self) -> list[tuple[_Key, _Value]]:
        """Returns what it held."""
        items, self._items, self._total = self._items, collections.OrderedDict(), 0
        return list(items.items())
