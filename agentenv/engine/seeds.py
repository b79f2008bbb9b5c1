"""The seeds of one env's successive episodes, and the task that each stands for."""

import secrets
from collections.abc import Sequence
from typing import NamedTuple, Self, TypeVar

_Item = TypeVar("_Item")

# Seeds reach bash, whose arithmetic is signed. Those that we draw leave it room to multiply.
MAX_SEED = (1 << 63) - 1
_DRAWN_BITS = 31


def scramble(number: int) -> int:
    """SplitMix64's output function. Unlike NumPy's generators, it can never change."""
    number = (number + 0x9E3779B97F4A7C15) % (1 << 64)
    number = (number ^ number >> 30) * 0xBF58476D1CE4E5B9 % (1 << 64)
    number = (number ^ number >> 27) * 0x94D049BB133111EB % (1 << 64)
    return number ^ number >> 31


def task_index(seed: int, count: int) -> int:
    return scramble(seed) % count


class KeyedRandom:
    """Random numbers that follow from its keys alone, in every release."""

    def __init__(self, *keys: int) -> None:
        self._state = 0
        for key in keys:
            self._state = scramble(self._state ^ key)

    def uniform(self) -> float:
        self._state = scramble(self._state)
        return (self._state >> 11) / (1 << 53)

    def pick(self, items: Sequence[_Item]) -> _Item:
        return items[int(self.uniform() * len(items))]


class Seeds(NamedTuple):
    """An endless series of seeds, and how many of them have been used."""

    root: int
    used: int = 0

    @classmethod
    def random(cls) -> Self:
        return cls(secrets.randbits(63))

    @property
    def upcoming(self) -> int:
        return scramble(scramble(self.root) + self.used) >> 64 - _DRAWN_BITS

    def after(self, explicit: int | None) -> "Seeds":
        """Once an episode has begun. An explicit seed is the new root."""
        return Seeds(self.root, self.used + 1) if explicit is None else Seeds(explicit, 1)
