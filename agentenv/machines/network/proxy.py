"""Takes one machine's connections, be they HTTP proxy requests, plain TCP or name look-ups, and
lets through those that the rules of their phase admit."""

import asyncio
import logging
import socket
import struct
import urllib.parse
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress

import h11

from agentenv._host.network_rules import Address, Allowlist, Rules, guest_addresses, parse_address
from agentenv.machines.network.acceptor import Acceptor
from agentenv.machines.network.arrivals import Kind, Target, read_target
from agentenv.machines.network.forwarding import Peer, Refusal, carry, forward, tunnel

MAX_CONNECTIONS = 64

Dial = Callable[[Address, int], Awaitable[socket.socket]]  # connects to a port of the guest's own

logger = logging.getLogger("agentenv.network")

_CONNECT_TIMEOUT = 30
_REFUSAL_DELAY = 0.05  # With MAX_CONNECTIONS, this bounds how fast a guest can fill the log.
_NO_LINGER = struct.pack("=2i", 1, 0)


def parse_target(method: bytes, target: bytes) -> tuple[str, int, str]:
    """The host, port and path that a request to a proxy names."""
    is_tunnel = method == b"CONNECT"
    try:
        url = urllib.parse.urlsplit(("http://" if is_tunnel else "") + target.decode("ascii"))
        host, port = url.hostname, url.port or (None if is_tunnel else 80)
    except ValueError as error:
        raise Refusal(400, f"the request's target is malformed: {error}") from None
    if url.scheme != "http" or not host or not port:
        raise Refusal(400, "this proxy takes CONNECT host:port, and requests for http:// URLs")
    return host, port, (url.path or "/") + (f"?{url.query}" if url.query else "")


async def _look_up(host: str) -> list[Address]:
    if literal := parse_address(host):  # A look-up would take a thread.
        return [literal]
    rows = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [address for *_, row in rows if (address := parse_address(str(row[0])))]


@asynccontextmanager
async def _in_time() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(_CONNECT_TIMEOUT):
            yield
    except OSError as error:
        raise Refusal(502, f"the host cannot reach it: {str(error) or 'timed out'}") from None


async def resolve(allowlist: Allowlist, host: str, port: int | None) -> list[Address]:
    """The addresses that it admits, on that port or on some."""
    if not allowlist.admits_host(host, port):
        raise Refusal(403, "it is not in allowed_domains")
    async with _in_time():
        found = await _look_up(host)
    if not (admitted := [each for each in found if allowlist.admits_address(each, port)]):
        raise Refusal(403, f"it resolves to {found[0]}, which is not public or listed")
    return admitted


async def connect(allowlist: Allowlist, host: str, port: int) -> Peer:
    """Connect to the very address that was checked, so that DNS cannot change its mind."""
    *others, last = await resolve(allowlist, host, port)
    async with _in_time():
        for address in others:
            with suppress(OSError):
                return await Peer.connect(address, port)
        return await Peer.connect(last, port)


class EgressProxy:
    """Serves a socket, which it owns, until `close`.

    With several `phases`, a guest agent tells it each connection's origin, which picks one of them.
    With one, its clients speak only HTTP.
    """

    def __init__(
        self,
        listener: socket.socket,
        rules: Rules,
        dial: Dial | None = None,
        phases: Sequence[str] = ("agent",),
    ) -> None:
        self.rules = rules
        self.episode_id = ""  # for the header on requests to private addresses
        self._dial, self._phases = dial, phases
        self._acceptor = Acceptor(listener, self._serve, MAX_CONNECTIONS)

    def enforce(self, rules: Rules) -> None:
        """Change the rules, and end the connections that the old ones admitted."""
        self.rules = rules
        self._acceptor.hang_up()

    def close(self) -> None:
        self._acceptor.close()

    def _allowlist(self, phase: str) -> Allowlist:
        return getattr(self.rules, phase) or Allowlist()

    async def _serve(self, connection: socket.socket) -> None:
        with suppress(OSError):
            client = Peer(connection)
            target = await read_target(connection) if len(self._phases) > 1 else Target()
            phase = self._phases[target.origin]
            try:
                await self._serve_target(client, phase, target)
            except Refusal as refusal:
                if target.kind is Kind.RESOLVE:  # An unknown name must fail at once.
                    await client.write(b"n")
                await asyncio.sleep(_REFUSAL_DELAY)
                if target.kind is Kind.PROXY:
                    await client.refuse(refusal)
                elif target.kind is Kind.CONNECT:
                    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)

    async def _serve_target(self, client: Peer, phase: str, target: Target) -> None:
        _, kind, host, port = target
        if kind is Kind.RESOLVE:
            with _logged(phase, host, None):
                await resolve(self._allowlist(phase), host, None)
            await client.write(b"y")
        elif kind is Kind.CONNECT:
            with await self._connect(phase, host, port) as server:
                await carry(client, server, b"", lambda: self.episode_id)
        else:
            while await self._serve_request(client, phase):
                continue

    async def _serve_request(self, client: Peer, phase: str) -> bool:
        """Returns whether the connection can take another."""
        if not (request := await client.next_request()):
            return False
        host, port, path = parse_target(request.method, request.target)
        server = await self._lead_back(phase, host, port) or await self._connect(phase, host, port)
        with server:
            if request.method == b"CONNECT":
                await tunnel(client, server, lambda: self.episode_id)
                return False
            return await forward(client, server, request, path, self.episode_id)

    async def _lead_back(self, phase: str, host: str, port: int) -> Peer | None:
        """A loopback port that is not the host's by the rules is the guest's own, if it is open."""
        for address in guest_addresses(self._allowlist(phase), host, port) if self._dial else ():
            assert self._dial
            # Where only another phase has it, the guest agent's own listener would answer.
            if f"{address} {port}" not in self.rules.ways_out():
                with suppress(OSError):
                    async with asyncio.timeout(_CONNECT_TIMEOUT):
                        return Peer(await self._dial(address, port), h11.CLIENT)
        return None

    async def _connect(self, phase: str, host: str, port: int) -> Peer:
        with _logged(phase, host, port):
            return await connect(self._allowlist(phase), host, port)


@contextmanager
def _logged(phase: str, host: str, port: int | None) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        details, where = {"host": host, "port": port, "phase": phase}, f" port {port}" * bool(port)
        extra = {"facts": details, **details}
        logger.warning("Refused %.260r%s for the %s: %s", host, where, phase, refusal, extra=extra)
        raise Refusal(refusal.status, f"{host}:{port} is refused: {refusal}") from None
