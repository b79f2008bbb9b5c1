"""What both backends provide: a launcher makes machines, and a machine's state makes more."""

import abc
import dataclasses
import itertools
import logging
import math
import os
import socket
import weakref
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from agentenv._core import lib
from agentenv._core.channel import Channel
from agentenv._core.process import Process
from agentenv.backends.framebuffer import Framebuffer
from agentenv.backends.profile import Profile
from agentenv.errors import MachineError, TaskError, host_errors
from agentenv.images.image import Image
from agentenv.network.proxy import Dial, EgressProxy
from agentenv.network.rules import Rules

logger = logging.getLogger("agentenv.images")


@dataclasses.dataclass(frozen=True)
class MachineSpec:
    """A kind of machine, with nothing left open."""

    backend: str
    image: Image
    vcpus: int
    mem_size_mib: int
    max_processes: int
    disk_mib: int | None = None  # None keeps changed files in memory
    kernel_image: Path | None = None
    frame_shape: tuple[int, ...] | None = None
    cpu_affinity: tuple[int, ...] | None = None
    jailer: int = 0  # the user that Firecracker's jailer drops to, if it is used
    building: bool = False  # its changes will become an image

    @property
    def max_changed_bytes(self) -> int:
        """What its changes can take as records, whose headers count too."""
        return 2 * (self.mem_size_mib + (self.disk_mib or 0)) << 20

    @property
    def frame_bytes(self) -> int:
        return math.prod(self.frame_shape) if self.frame_shape else 0

    def agent_settings(self) -> list[str]:
        return [
            f"vcpus={self.vcpus}",
            f"max_processes={self.max_processes}",
            f"memory_mib={self.mem_size_mib}",
            f"disk_mib={self.disk_mib or 0}",
            f"building={self.building:d}",
            f"framebuffer_bytes={self.frame_bytes}",
        ]


class State:
    """A machine at one moment. It never changes, and depends on no path and no other machine.

    `files` always has the machine's "image". The other files, and `facts`, are the backend's.
    """

    def __init__(self, files: Mapping[str, BinaryIO], facts: Mapping[str, Any]) -> None:
        self.files = files
        self.facts = facts
        weakref.finalize(self, _close_all, list(files.values()))


def _close_all(files: list[BinaryIO]) -> None:
    for file in files:
        file.close()


class Service(NamedTuple):
    name: str
    script: str  # starts it, and ends once it is healthy
    timeout: float


class Machine(abc.ABC):
    spec: MachineSpec
    process: Process
    channel: Channel
    framebuffer: Framebuffer | None = None
    proxy: EgressProxy | None = None
    profile = Profile()
    has_shell = False
    read_only: Sequence[str] = ()
    driver = ""
    briefing = ""  # what the set-up added to the instruction
    first_output = b""  # of the family's first action
    services: tuple[Service, ...] = ()
    stopped_services: tuple[Service, ...] = ()  # those that its snapshot could not carry

    def set_profile(self, profile: Profile) -> None:
        """For what starts from now on."""
        if profile != self.profile:
            reply = self.channel.request(lib.WIRE_PROFILE, profile.encode())
            if reply.flags & lib.WIRE_FAILED:
                raise TaskError(f"Could not {reply.text}")
            self.profile = profile

    def start_driver(self, command: str, timeout: float = 0) -> None:
        """With no time-out, it starts at the first action. The wall must be up."""
        reply = self.channel.require(lib.WIRE_DRIVER, command.encode(), limit=2048, timeout=timeout)
        if reply.flags:
            raise TaskError(f"The env's driver did not get ready:\n{reply.text}".rstrip())
        self.driver = command

    def open_proxy(self, rules: Rules) -> None:
        if self.proxy:
            self.proxy.rules = rules
            return
        with host_errors("open the proxy"):
            listener, dial = self._listen()
            self.proxy = EgressProxy(listener, rules, dial)

    def _close_proxy(self) -> None:
        proxy, self.proxy = self.proxy, None
        if proxy:
            proxy.close()

    @abc.abstractmethod
    def _listen(self) -> tuple[socket.socket, Dial]:
        """Where the guest's connections to the proxy arrive, and the way back to its own ports."""

    def start_shell(self, read_only: Sequence[str] = (), *, startup_files: bool = True) -> None:
        """Put up a new wall, with a new shell inside it."""
        reply = self.channel.request(
            lib.WIRE_START,
            b"".join(os.fsencode(p) + b"\0" for p in read_only),
            arg=0 if startup_files else lib.WIRE_START_NO_STARTUP_FILES,
        )
        if reply.flags & lib.WIRE_SHELL_LOST:
            logger.warning("The shell's start-up files end or block it, so they were skipped.")
        if reply.flags & lib.WIRE_FAILED:
            if reply.flags & lib.WIRE_BAD_PATH:
                raise TaskError(f"The task's {reply.text}")
            raise MachineError(f"could not {reply.text}")
        self.has_shell, self.read_only = True, read_only

    @abc.abstractmethod
    def capture(self, *, drop_processes: bool) -> State:
        """Take its state, and leave it running. `channel` may be a new one afterwards."""

    @abc.abstractmethod
    def pause(self) -> None: ...

    @abc.abstractmethod
    def resume(self) -> None: ...

    @abc.abstractmethod
    def close(self) -> None: ...


class Launcher(abc.ABC):
    """Does once what all machines of a spec share. Any thread may launch."""

    def __init__(self, spec: MachineSpec) -> None:
        self.spec = spec
        self._turns = itertools.count()

    def pin(self, pids: Iterable[int]) -> None:
        """Give a machine its CPUs, in turn. Threads and children that it starts inherit them."""
        if cpus := self.spec.cpu_affinity:
            first = next(self._turns) * self.spec.vcpus
            for pid in pids:
                os.sched_setaffinity(
                    pid, {cpus[(first + i) % len(cpus)] for i in range(self.spec.vcpus)}
                )

    def prespawn(self) -> None:  # noqa: B027 (optional)
        """Use an idle moment to get ahead with the next launch."""

    @abc.abstractmethod
    def launch(self, state: State | None) -> Machine:
        """A greeted machine in that state, or a clean one, which may have no shell yet."""

    @abc.abstractmethod
    def close(self) -> None:
        """Call this only once its machines are closed."""
