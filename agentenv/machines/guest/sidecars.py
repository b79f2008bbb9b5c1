"""Containers beside the policy's, as the guest agent takes them. Snapshots keep these as JSON."""

import itertools
import socket
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

from agentenv._core import lib
from agentenv._core.channel import Request
from agentenv._core.results import milliseconds
from agentenv.machines.guest.handles import Command

# An /etc/resolv.conf that leads to the guest agent, which drops some queries of a large burst.
NAME_SERVER = b"nameserver 127.0.0.11\noptions attempts:5\n"

_SIDECAR, _AWAIT = struct.Struct("=QI2H2I2HI"), struct.Struct("=2HI")
_LINK_END = struct.Struct("=I4s")
_RESTARTS = {
    "no": lib.WIRE_RESTART_NEVER,
    "on-failure": lib.WIRE_RESTART_ON_FAILURE,
    "always": lib.WIRE_RESTART_ALWAYS,
}
_INIT = "/dev/agentenv/internal/init"


def nul_ended(texts: Sequence[str]) -> bytes:
    return "".join(f"{text}\0" for text in texts).encode(errors="surrogateescape")


class Storage(NamedTuple):
    """How a sidecar keeps its data, as far as we know."""

    initializer: str = ""  # a database's script, which ends by becoming the server
    postgres_data: str = ""  # its $PGDATA, if it is that database
    save: Sequence[str] = ()  # a command that writes to its files what it has in memory
    dump: Sequence[str] = ()  # one whose output is equal only for equal data


class Sidecar(NamedTuple):
    """One with nothing left to its image. Its number is its place in a `Layout`, from 1."""

    name: str
    number: int
    image: int  # among the machine's
    network: int  # the number of the container whose network it uses
    words: Sequence[str]
    directory: str
    user: str
    variables: Sequence[tuple[str, str]]
    settings: Sequence[str]  # as a wire_sidecar has them
    restrictions: int  # as WIRE_RESTRICT takes them
    is_read_only: bool
    has_init: bool
    shm_mib: int
    restart: str
    max_restarts: int
    may_exit: bool  # at its start, as a Compose file's may
    stop_signal: int
    stop_timeout: float
    health: Sequence[str]
    probe_timeout: float
    timeout: float
    storage: Storage

    def command(self, words: str | Sequence[str]) -> Command:
        """To run inside it, as its own does."""
        words = ["/bin/sh", "-c", words] if isinstance(words, str) else words
        return Command(words, self.directory, self.user, dict(self.variables), sidecar=self.number)

    def parts_of(self, path: str) -> Iterator[tuple[int, str, str]]:
        """Where the files at and below a path of its are: each a container, a path there, and its
        own name for that. Parents come first."""
        volumes = [
            (int(owner[1:]), source, target[1:])
            for (owner, _, source), target in (
                (one.partition(" "), following)
                for one, following in itertools.pairwise(self.settings)
                if one.startswith("v")
            )
        ]
        above = [each for each in volumes if f"{path}/".startswith(f"{each[2]}/")]
        owner, source, target = above[-1] if above else (self.number, "", "")
        yield owner, source + path.removeprefix(target), path
        yield from (each for each in volumes if each[2].startswith(f"{path}/"))

    def start(self) -> Request:
        settings = nul_ended(self.settings)
        header = _SIDECAR.pack(
            self.restrictions,
            self.network,
            _RESTARTS[self.restart],
            self.max_restarts,
            self.stop_signal,
            self.shm_mib,
            self.is_read_only,
            self.has_init,
            len(settings),
        )
        command = self.command([_INIT] * self.has_init + [*self.words])
        return Request(lib.WIRE_START_SIDECAR, header + settings + command.encode(), self.number)

    def wait(self, *, until_exit: bool) -> Request:
        payload = _AWAIT.pack(until_exit, self.may_exit, milliseconds(self.probe_timeout))
        payload += nul_ended([self.storage.initializer])
        payload += self.command(self.health).encode() if self.health else b""
        return Request(lib.WIRE_AWAIT_SIDECAR, payload, self.number, 8192, self.timeout)

    def stop(self) -> Request:
        return Request(lib.WIRE_STOP, arg=self.number, timeout=self.stop_timeout)


class Network(NamedTuple):
    """A network namespace, with the number of its container."""

    number: int
    has_way_out: bool
    names: Sequence[tuple[str, str]]  # that it can resolve, with their addresses


class Layout(NamedTuple):
    """A machine's sidecars, and how they and the policy's container are connected."""

    sidecars: Sequence[Sidecar] = ()
    networks: Sequence[Network] = ()
    links: Sequence[Sequence[tuple[int, str]]] = ()  # each end's network and address
    volumes: Sequence[str] = ()  # the policy's paths that sidecars share
    restrictions: int = 0  # on the policy, as WIRE_RESTRICT takes them

    @classmethod
    def from_json(cls, fields: Any) -> Self:
        sidecars, networks, *rest = fields or cls()
        sidecars = [Sidecar._make([*each, Storage(*storage)]) for *each, storage in sidecars]
        return cls(sidecars, [*map(Network._make, networks)], *rest)

    def find(self, name: str) -> Sidecar:
        return next(each for each in self.sidecars if each.name == name)

    @property
    def neighbours(self) -> list[str]:
        """The names and addresses that the policy reaches without leaving the machine."""
        names = (each.names for each in self.networks if not each.number)
        return [*dict.fromkeys(word for pair in next(names, ()) for word in pair)]

    def requests(self) -> Iterator[Request]:
        if self.restrictions:
            yield Request(lib.WIRE_RESTRICT, arg=self.restrictions)
        for sidecar in self.sidecars:
            yield Request(lib.WIRE_ADD_SIDECAR, arg=sidecar.image)
        for link in self.links:
            ends = (_LINK_END.pack(number, socket.inet_aton(address)) for number, address in link)
            yield Request(lib.WIRE_LINK, b"".join(ends))
        for number, has_way_out, names in self.networks:
            payload = bytes([has_way_out]) + nul_ended([*map(" ".join, names)])
            yield Request(lib.WIRE_NETWORK, payload, number)
