"""A process that we started, held by pidfd so that no signal can reach another."""

import os
import select
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from agentenv._core import ffi, lib
from agentenv._core.results import call, milliseconds

EXIT_TIMEOUT = 60


class Process:
    """The default stands for one that has not started."""

    def __init__(self, pid: int = 0, pidfd: int = -1) -> None:
        self.pid = pid
        self.pidfd = pidfd

    @classmethod
    def start(
        cls,
        argv: Sequence[str | Path],
        directory: Path,
        *,
        log: int,
        control: int = -1,
        max_descriptors: int,
        as_init: bool = False,
        no_huge_pages: bool = False,
    ) -> Self:
        """Run a program that dies with this process, whichever thread asked for it."""
        words = [ffi.new("char[]", os.fsencode(word)) for word in argv]
        pid = ffi.new("int *")
        arguments = ([*words, ffi.NULL], os.fsencode(directory), log, control, max_descriptors)
        pidfd = call(lib.process_start, *arguments, as_init, no_huge_pages, pid)
        return cls(pid[0], pidfd)

    def has_exited(self, timeout: float = 0) -> bool:
        poller = select.poll()
        poller.register(self.pidfd, select.POLLIN)
        return bool(poller.poll(milliseconds(timeout)))

    def kill(self) -> None:
        if self.pidfd >= 0:
            lib.pidfd_kill(self.pidfd)

    def detach(self) -> int:
        """Give up the pidfd."""
        pidfd, self.pidfd = self.pidfd, -1
        return pidfd

    def close(self) -> None:
        """Kill it, and wait until it is gone."""
        if self.pidfd < 0:
            return
        self.kill()
        self.has_exited(EXIT_TIMEOUT)
        lib.pidfd_reap(self.pidfd)
        os.close(self.detach())
