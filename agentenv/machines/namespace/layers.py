"""Changed files that many machines share, as a read-only layer below their own."""

import os
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Self

from agentenv._core import lib
from agentenv._core.channel import Channel
from agentenv._core.jobs import GuestJob, LayerLaunch
from agentenv._core.process import Process
from agentenv._core.results import error_of
from agentenv._host.scheduler import PRIORITY, run_guest_job
from agentenv._host.storage import OwnedDirectory
from agentenv.machines.guest.client import GuestClient
from agentenv.machines.guest.state import GuestState
from agentenv.machines.parts import Part


class SharedLayer:
    """A finished episode's scratch space. A process holds it for as long as this object lives."""

    def __init__(self, process: Process, channel: Channel, size: int) -> None:
        self.size, self._process = size, process
        self._client, self.lock = GuestClient(channel, GuestState()), threading.RLock()
        self.parts: dict[int, Part] = {}  # each container's records, once a save has needed them
        weakref.finalize(self, _close, os.getpid(), process, channel)

    @classmethod
    async def keep(cls, launcher: int, scratch: int, size: int) -> Self:
        """Of a mount that a guest agent has handed over."""
        job = GuestJob([], -1, LayerLaunch(launcher, scratch), PRIORITY.get(), 0)
        try:
            await run_guest_job(job)
        finally:
            pid, pidfd, channel = job.machine
            layer = cls(Process(pid, pidfd), Channel(channel), size)
        if job.error:
            raise error_of(job.error, job.message)
        return layer

    def own(self, folder: OwnedDirectory) -> None:
        """The host's, which holds its files."""
        weakref.finalize(self, _remove, os.getpid(), folder)

    def is_alive(self) -> bool:
        return not self._process.has_exited()

    def mount(self, stack: ExitStack) -> int:
        """A mount for one machine, which `stack` closes."""
        with self.lock:
            fd = self._client.channel.receive_descriptor(lib.WIRE_MOUNT, "mount a shared layer")
        stack.callback(os.close, fd)
        return fd

    def pack(self, container: int, max_bytes: int, write: Callable[[bytes], object]) -> None:
        with self.lock:
            for payload in self._client.pack(max_bytes, str(container or "")):
                write(payload)


def _close(owner: int, process: Process, channel: Channel) -> None:
    if owner == os.getpid():
        process.close()
        channel.close()


def _remove(owner: int, folder: OwnedDirectory) -> None:
    if owner == os.getpid():
        folder.close()
