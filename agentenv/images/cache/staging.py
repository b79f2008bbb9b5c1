"""Where things for the image cache are made, so that none is seen before it is whole."""

import errno
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from agentenv._host.storage import OwnedDirectory, fingerprint, sync_to_disk
from agentenv._host.userns.files import remove_guest_files
from agentenv._host.workers import stop_if_cancelled
from agentenv.images.cache import eviction
from agentenv.images.cache.eviction import SIZE_FILE, Entry
from agentenv.images.cache.folders import current_lease, exclusive, folder

_CHARGE_BYTES = 1 << 20


class Staging:
    """A temporary folder whose bytes count against the cache's limit."""

    def __init__(self) -> None:
        self._charged = self._uncharged = self._next_eviction = 0
        eviction.trim()  # A full disk would have no room for the folder.
        with ExitStack() as undo:
            directory = OwnedDirectory(folder("staging"), remove_guest_files)
            undo.callback(self._refund)
            self.path = undo.enter_context(directory).path
            self._size = undo.enter_context((self.path / SIZE_FILE).open("wb", buffering=0))
            self.close = undo.pop_all().close

    def charge(self, size: int) -> None:
        """Make room for bytes that are about to be written here."""
        self._uncharged += size
        if self._uncharged >= _CHARGE_BYTES:
            stop_if_cancelled()
            with eviction.usage() as cache:
                cache.total += self._uncharged
                self._state(self._charged + self._uncharged)
                # Each try measures the whole cache, so after one that fails they get rarer.
                if self._charged >= self._next_eviction and not cache.keep_within_limit():
                    self._next_eviction = 2 * self._charged

    def _state(self, charged: int) -> None:
        self._charged, self._uncharged = charged, 0
        os.pwrite(self._size.fileno(), b"%20d" % charged, 0)

    def _refund(self) -> None:
        if self._charged:
            with eviction.usage() as cache:
                cache.total -= self._charged

    def publish(self, draft: Path, target: Path) -> None:
        """Move a new entry, which the current lease then holds, or a part of a held entry into
        place. A file replaces one that is there, and a folder gives way to it."""
        sync_to_disk(draft)
        is_entry = target.parent in (folder("layers"), folder("derived"))
        entry = target if is_entry else target.parent
        with eviction.usage() as cache:
            before = Entry.measure(entry).size if entry.exists() else 0
            total = cache.total
            if is_entry and not before:
                cache.total += Entry.measure(draft).size
            try:
                draft.rename(target)
            except OSError as error:
                if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
                    raise
            current_lease().hold(entry)
            cache.total = total + Entry.measure(entry).size - before - self._charged
            self._state(0)
            cache.keep_within_limit()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with suppress(OSError):
            self.close()


def make_once(target: Path, make: Callable[[Path, Staging], object]) -> Path:
    """Return `target`, an entry or a part of one. If it is missing, `make` gives a draft of it."""

    def is_there() -> bool:
        is_entry = target.parent == folder("derived")
        return current_lease().hold(target) if is_entry else target.exists()

    if not is_there():
        with exclusive(fingerprint(target)):
            if not is_there():
                with Staging() as staging:
                    make(draft := staging.path / "draft", staging)
                    staging.publish(draft, target)
    return target
