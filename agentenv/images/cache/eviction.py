"""Keeps the image cache within its limit, by evicting the entries that were used longest ago.

Writers add to a running total before they write. Only when that passes the limit is the cache
measured, which also corrects the total. So a kill can leave it too high, but never too low.
"""

import collections
import errno
import fcntl
import functools
import logging
import os
import secrets
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from agentenv._host import config
from agentenv._host.mounts import mount_of
from agentenv._host.storage import cache_directory
from agentenv._host.userns.files import remove_guest_files
from agentenv.images.cache import catalog
from agentenv.images.cache.folders import CACHE, folder, is_at

# Of what the cache has and the disk has free: the default limit, and the most that any may be.
DEFAULT_SHARE, LARGEST_SHARE = 0.8, 0.95

# An eviction goes on down to this share of the limit, so that the next is not due at once.
_LOW_WATERMARK = 0.9

# In a folder that guests' ids own parts of, this file has its size, and this link its delta base.
SIZE_FILE, DELTA_BASE_LINK = "size", "donor"

logger = logging.getLogger("agentenv.images")


def limit(usage: int) -> int:
    room = usage + shutil.disk_usage(cache_directory()).free
    if not (chosen := os.environ.get("AGENTENV_CACHE_LIMIT")):
        return int(room * DEFAULT_SHARE)
    size = config.mebibytes("AGENTENV_CACHE_LIMIT", chosen, least=1, most=1 << 40) << 20
    return min(size, int(room * LARGEST_SHARE))


class Entry(NamedTuple):
    """A folder that is evicted as a whole."""

    used_ns: int
    path: Path
    size: int
    needs: set[str]  # the names of layers

    @classmethod
    def measure(cls, path: Path) -> "Entry":
        status, needs = path.stat(), set()
        sizes = {status.st_ino: status.st_blocks * 512}
        for part in list(os.scandir(path)):
            if not part.is_dir():
                sizes[part.inode()] = part.stat().st_blocks * 512
                continue
            sizes[part.inode()] = _stated_size(part.path)
            with suppress(FileNotFoundError):
                needs.add(Path(part.path, DELTA_BASE_LINK).readlink().parent.name)
        return cls(status.st_mtime_ns, path, sum(sizes.values()), needs)


def _stated_size(path: str) -> int:
    with suppress(FileNotFoundError, NotADirectoryError, ValueError):
        return int(Path(path, SIZE_FILE).read_bytes())
    return 0


def entries() -> list[Entry]:
    """The oldest first."""
    found = []
    for path in [*folder("layers").iterdir(), *folder("derived").iterdir()]:
        try:
            found.append(Entry.measure(path))
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE):  # It has just gone.
                raise
    return sorted(found, key=lambda entry: entry.used_ns)


class Usage:
    """The running total. Only whoever has it open may change it, the entries or the records."""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    @property
    def total(self) -> int:
        if not (text := os.pread(self._fd, 32, 0).strip(b" \0")):
            self.evict(lambda _: False)
        return int(text or os.pread(self._fd, 32, 0))

    @total.setter
    def total(self, size: int) -> None:
        os.pwrite(self._fd, b"%31d\n" % max(size, 0), 0)  # in place, as a full disk allows

    def evict(self, is_too_much: Callable[[int], bool], spared: Collection[str] = ()) -> list[str]:
        """Measure the cache, and evict for as long as it has too much. Returns the names."""
        left = entries()
        total = sum(entry.size for entry in left)
        total += sum(_stated_size(part.path) for part in list(os.scandir(folder("staging"))))
        needed = collections.Counter(name for entry in left for name in entry.needs)
        removed: list[str] = []
        count = -1
        while count < len(removed):  # An entry that goes can free one that it needed.
            count = len(removed)
            for entry in left:
                if not is_too_much(total):
                    break
                name = entry.path.name
                if name not in spared and not needed[name] and _discard(entry):
                    removed.append(name)
                    needed.subtract(entry.needs)
                    total -= entry.size
        gone = set(removed)
        for entry in left:
            layer, is_derived, _ = entry.path.name.partition("-")
            if is_derived and layer in gone and _discard(entry):
                total -= entry.size
        for path in folder("trash").iterdir():
            remove_guest_files(path)
        if removed:
            _forget_missing()
        self.total = total
        return removed

    def keep_within_limit(self) -> bool:
        """Returns whether the cache is. What is in use, tagged or irreplaceable stays anyway."""
        if (total := self.total) <= (most := limit(total)) or may_be_shared():
            return True
        spared = catalog.layers_of(catalog.tagged_ids() | catalog.irreplaceable_ids())
        self.evict(lambda size: size > most * _LOW_WATERMARK, spared)
        if self.total > most:
            _warn_once(cache_directory())
        return self.total <= most


@contextmanager
def usage(*, waits: bool = True) -> Iterator[Usage]:
    """Unless it `waits`, it raises `BlockingIOError` while another has it."""
    fd = os.open(cache_directory(CACHE) / "usage", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
        yield Usage(fd)
    finally:
        os.close(fd)


def trim() -> bool:
    """Evict what is due, unless another is busy with the cache. Returns whether it now fits."""
    with suppress(BlockingIOError), usage(waits=False) as cache:
        return cache.keep_within_limit()
    return True


def may_be_shared() -> bool:
    """Then our locks do not reach the other hosts, and nothing may be evicted."""
    return mount_of(cache_directory()).may_be_shared


def _discard(entry: Entry) -> bool:
    """Unless it is in use, or has been since it was measured."""
    with suppress(OSError), locked_if_unused(entry.path) as fd:
        if os.fstat(fd).st_mtime_ns == entry.used_ns:
            entry.path.rename(folder("trash") / secrets.token_hex(8))
            return True
    return False


@contextmanager
def locked_if_unused(path: Path) -> Iterator[int]:
    """Raises `BlockingIOError` if a lease holds that folder."""
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not is_at(fd, path):
            raise FileNotFoundError(path)
        yield fd
    finally:
        os.close(fd)


def _forget_missing() -> None:
    catalog.own().forget_missing()
    for mark in folder("kept").iterdir():
        if not (mark if mark.is_symlink() else catalog.own().image_file(mark.name)).exists():
            mark.unlink(missing_ok=True)
    layers = set(os.listdir(folder("layers")))
    for link in folder("similar").iterdir():
        if os.readlink(link) not in layers:
            link.unlink(missing_ok=True)


@functools.cache
def _warn_once(home: Path) -> None:
    logger.warning(
        "The image cache in %s is over its limit with what is in use, tagged or cannot be made "
        "again. Raise AGENTENV_CACHE_LIMIT, free some disk, or see `agentenv image list`.",
        home,
    )
