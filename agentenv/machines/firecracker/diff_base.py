"""The memory file that a machine's next diff snapshot builds on."""

import fcntl
import os
import time
from contextlib import ExitStack, suppress
from typing import BinaryIO

from agentenv._host.mounts import mount_of
from agentenv._host.storage import (
    cache_directory,
    copy_sparse,
    memory_file,
    nameless_file,
    path_of,
    reflink,
)
from agentenv.machines.parts import SparsePart


class DiffBase:
    """The memory of a machine's last snapshot, which the next may overwrite once that is gone.

    The snapshot's `State` holds a shared lock on the file until it is collected, and a machine
    keeps the `State` that its process has mapped. So a file that can be locked is used by no one.
    A weak reference would miss the copies of that `State` in forked children of this process.
    """

    def __init__(self, memory: BinaryIO) -> None:
        """Call this before the `State` that owns `memory` is handed out."""
        fcntl.flock(memory, fcntl.LOCK_SH)
        # Jails know their copies of a file by its time, and the kernel's own stamps are coarse.
        os.utime(memory.fileno(), ns=(now := time.time_ns(), now))
        self.file = _reopen(memory)
        self.part = SparsePart(self.file)

    def reuse(self) -> BinaryIO | None:
        """The same file, to write on, if nothing uses it."""
        try:
            fcntl.flock(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return None
        fcntl.flock(self.file, fcntl.LOCK_UN)
        return _reopen(self.file)

    def close(self) -> None:
        self.file.close()


def _reopen(file: BinaryIO) -> BinaryIO:
    """Unlike a duplicate, it has locks of its own."""
    return path_of(file).open("r+b", buffering=0)


def copy_memory(source: BinaryIO) -> BinaryIO:
    """A reflink in the cache, if that is local and can make one, or else a memory file."""
    with suppress(OSError), ExitStack() as undo:
        if not mount_of(cache_directory()).may_be_shared:
            copy = undo.enter_context(nameless_file("memory"))
            if reflink(source, copy):
                undo.pop_all()
                return copy
    with ExitStack() as undo:
        copy_sparse(source, copy := undo.enter_context(memory_file("memory")))
        undo.pop_all()
    return copy
