"""Keeps equal data once for the whole process, on the cache's disk, for as long as it is used."""

import mmap
import os
import threading
import weakref
from contextlib import suppress

from agentenv._host.storage import nameless_file


class _File:
    """It only grows, and gets holes."""

    def __init__(self) -> None:
        file = nameless_file("spool")
        self.fd, self.end, self.pid = file.fileno(), 0, os.getpid()
        weakref.finalize(self, file.close)


class Spooled:
    """Any thread may read it."""

    def __init__(self, file: _File, data: bytes) -> None:
        self._file, self._start, self._size = file, file.end, len(data)
        file.end += -(-len(data) // mmap.PAGESIZE) * mmap.PAGESIZE
        written = 0
        while written < len(data):
            written += os.pwrite(file.fd, data[written:], self._start + written)
        weakref.finalize(self, _free, file, self._start, self._size).atexit = False

    def read(self) -> bytes:
        return os.pread(self._file.fd, self._size, self._start)


def _free(file: _File, start: int, size: int) -> None:
    """Where the file system has no holes, the room comes back only with the whole file."""
    if file.pid == os.getpid():
        with suppress(OSError, ValueError), mmap.mmap(file.fd, size, offset=start) as mapped:
            mapped.madvise(mmap.MADV_REMOVE)


_files: weakref.WeakValueDictionary[int, _File] = weakref.WeakValueDictionary()  # by process
_spooled: weakref.WeakValueDictionary[tuple[int, str], Spooled] = weakref.WeakValueDictionary()
_lock = threading.Lock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def spool(digest: str, *pieces: bytes) -> Spooled:
    """The pieces together, which have that digest."""
    with _lock:
        if not (known := _spooled.get(key := (pid := os.getpid(), digest))):
            _files[pid] = file = _files.get(pid) or _File()
            _spooled[key] = known = Spooled(file, b"".join(pieces))
        return known
