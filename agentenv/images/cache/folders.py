"""The image cache's folders, and the locks by which processes share them.

layers/DIGEST/     an entry: a layer, and the forms that backends have made of it
derived/NAME/      an entry: a template or a disk. DIGEST-… goes with that layer.
images/ID.json     an image's layers and settings
sources/KEY.json   which image a reference, a path or a build step last gave
kept/              what must never be evicted
similar/           an index of layers by their largest files
staging/, trash/   what is not yet whole, or no longer
usage              a running total of the bytes

An entry appears and disappears by one rename. Its time is that of its last use.
"""

import contextvars
import fcntl
import os
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from agentenv._host.storage import cache_directory
from agentenv._host.workers import stop_if_cancelled

# The folder's name is the version of the cache's layout.
CACHE = "images-2"

_POLL_SECONDS = 0.01


def folder(name: str) -> Path:
    return cache_directory(CACHE, name)


def layer_folder(digest: str) -> Path:
    return folder("layers") / digest


def _touch(fd: int) -> None:
    with suppress(OSError):  # The kernel's own stamps are too coarse to order a stack of layers.
        os.utime(fd, ns=(now := time.time_ns(), now))


def _unlock(fd: int) -> None:
    _touch(fd)
    os.close(fd)


def is_at(fd: int, path: Path) -> bool:
    """Whether a file that we have just locked was not removed or replaced meanwhile."""
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(fd), path.stat())
    return False


class _SharedLock:
    """One descriptor serves all of this process's leases on an entry."""

    def __init__(self, entry: Path) -> None:
        self.fd = os.open(entry, os.O_RDONLY | os.O_DIRECTORY)
        weakref.finalize(self, _unlock, self.fd)
        fcntl.flock(self.fd, fcntl.LOCK_SH)
        _touch(self.fd)


_locks: weakref.WeakValueDictionary[Path, _SharedLock] = weakref.WeakValueDictionary()
_current: contextvars.ContextVar["Lease | None"] = contextvars.ContextVar("lease", default=None)


class Lease:
    """Keeps entries from being evicted, by any process, until it is closed or collected."""

    def __init__(self) -> None:
        self._held: dict[Path, _SharedLock] = {}
        self.resources = ExitStack()  # that use its entries

    def hold(self, entry: Path) -> bool:
        """Returns False if the cache lacks it."""
        try:
            while not ((lock := _locks.get(entry)) and is_at(lock.fd, entry)):
                _locks[entry] = self._held[entry] = _SharedLock(entry)
        except FileNotFoundError:
            return False
        self._held[entry] = lock
        return True

    def close(self) -> None:
        self.resources.close()
        while self._held:  # The last first, so that a base outlasts the layers above it.
            self._held.popitem()


@contextmanager
def leasing(lease: Lease | None = None) -> Iterator[Lease]:
    """Within it, all that is found or made is held: by `lease`, or until the outermost one ends."""
    with ExitStack() as stack:
        if not (lease := lease or _current.get()):
            stack.callback((lease := Lease()).close)
        stack.callback(_current.reset, _current.set(lease))
        yield lease


def current_lease() -> Lease:
    lease = _current.get()
    assert lease, "only within `leasing`"
    return lease


@contextmanager
def inspecting(entry: Path) -> Iterator[bool]:
    """Keeps an entry as a lease does, but counts as no use. Gives whether the cache has it."""
    with ExitStack() as stack:
        is_there = False
        with suppress(FileNotFoundError):
            stack.callback(os.close, fd := os.open(entry, os.O_RDONLY | os.O_DIRECTORY))
            fcntl.flock(fd, fcntl.LOCK_SH)
            is_there = is_at(fd, entry)
        yield is_there


@contextmanager
def exclusive(name: str) -> Iterator[None]:
    """So that one thread of one process makes a thing, while the others wait for it."""
    path = folder("locks") / name
    while True:
        with path.open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                stop_if_cancelled()
                time.sleep(_POLL_SECONDS)
                continue
            if is_at(lock.fileno(), path):
                try:
                    yield
                finally:
                    path.unlink(missing_ok=True)
                return
