"""Machines that are set up ahead of need: an env's, a sandbox's, or an E2B template's."""

import collections
from typing import Protocol, TypeVar


class Spare(Protocol):
    def prefetch(self) -> None: ...
    def is_usable(self) -> bool: ...
    def release(self) -> None: ...


_Spare = TypeVar("_Spare", bound=Spare)


class Spares(collections.deque[_Spare]):
    """The oldest first. Each is here from before its start until after its release, or until its
    taker has stored it, so an interrupt cannot lose one."""

    def add(self, spare: _Spare) -> None:
        self.append(spare)
        spare.prefetch()

    def first_usable(self) -> _Spare | None:
        """Those before it have failed or died, and are released. It stays here."""
        while self and not self[0].is_usable():
            self._release_first()
        return self[0] if self else None

    def release(self) -> None:
        while self:
            self._release_first()

    def _release_first(self) -> None:
        self[0].release()
        self.popleft()
