"""An HTTP proxy for one machine's connections."""

import asyncio
import base64
import logging
import re
import secrets
import socket
import urllib.parse
from collections.abc import Awaitable, Callable
from contextlib import suppress

import h11

from agentenv._core import PROXY_PORT
from agentenv._host.network_rules import (
    PHASES,
    Address,
    Allowlist,
    Rules,
    guest_addresses,
    parse_address,
)
from agentenv.machines.network.acceptor import Acceptor
from agentenv.machines.network.forwarding import Peer, Refusal, forward, tunnel

MAX_CONNECTIONS = 64

Dial = Callable[[Address, int], Awaitable[socket.socket]]  # connects to a port of the guest's own

logger = logging.getLogger("agentenv.network")

_CONNECT_TIMEOUT = 30
_REFUSAL_DELAY = 0.05  # With MAX_CONNECTIONS, this bounds how fast a guest can fill the log.
_LOOPBACK = ("localhost", "127.0.0.1", "::1", "0.0.0.0")

_COMPLAINTS = re.compile(
    r"could not resolve|failure (in name resolution|resolving)|network is unreachable|dns error"
    r"|name or service not known|unable to locate package|\bENOTFOUND\b"
    r"|failed to (fetch|download):? (`|\S*://)"
    r"|EAI_AGAIN|not in allowed_domains|tunnel (connection )?failed|proxy authentication required"
    r"|from versions: none|not found in the provided package locations",
    re.IGNORECASE,
)

# All phases share the guest's loopback, so the trusted ones prove themselves with a password.
_PASSWORDS = {phase: secrets.token_hex(16) for phase in PHASES if phase != "agent"}


def proxy_url(phase: str, port: int) -> str:
    login = f"{phase}:{_PASSWORDS[phase]}@" if phase in _PASSWORDS else ""
    return f"http://{login}127.0.0.1:{port}"


def proxy_variables(rules: Rules, phase: str) -> dict[str, str]:
    """What sends a phase's pip, apt, curl and git to the proxy."""
    allowlist: Allowlist | None = getattr(rules, phase)
    if allowlist is None:
        return {}
    url = proxy_url(phase, PROXY_PORT)
    # Loopback is the guest's own, unless the rules name it.
    local = ",".join(host for host in _LOOPBACK if not allowlist.lists(host))
    variables = {"http_proxy": url, "https_proxy": url, "no_proxy": local}
    return variables | {name.upper(): value for name, value in variables.items()}


def looks_offline(output: str) -> bool:
    """Whether a guest's program has complained as they do when a host is out of reach."""
    return bool(_COMPLAINTS.search(output))


def phase_of(authorization: bytes) -> str:
    for phase, password in _PASSWORDS.items():
        expected = base64.b64encode(f"{phase}:{password}".encode())
        if secrets.compare_digest(authorization.rpartition(b" ")[2], expected):
            return phase
    return "agent"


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


async def _resolve(host: str, port: int) -> list[Address]:
    if literal := parse_address(host):  # A look-up would take a thread.
        return [literal]
    rows = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return [address for *_, row in rows if (address := parse_address(str(row[0])))]


async def connect(allowlist: Allowlist, host: str, port: int) -> Peer:
    """Connect to the very address that was checked, so that DNS cannot change its mind."""
    if not allowlist.admits_host(host, port):
        raise Refusal(403, "it is not in allowed_domains")
    try:
        async with asyncio.timeout(_CONNECT_TIMEOUT):
            found = await _resolve(host, port)
            if not (admitted := [a for a in found if allowlist.admits_address(a, port)]):
                raise Refusal(403, f"it resolves to {found[0]}, which is not public or listed")
            for address in admitted[:-1]:
                with suppress(OSError):
                    return await Peer.connect(address, port)
            return await Peer.connect(admitted[-1], port)
    except OSError as error:
        raise Refusal(502, f"the host cannot reach it: {str(error) or 'timed out'}") from None


class EgressProxy:
    """Serves a listening socket, which it owns, until `close`."""

    def __init__(self, listener: socket.socket, rules: Rules, dial: Dial | None = None) -> None:
        self.rules = rules
        self.episode_id = ""  # for the header on requests to private addresses
        self._dial = dial
        self._acceptor = Acceptor(listener, self._serve, MAX_CONNECTIONS)

    def enforce(self, rules: Rules) -> None:
        """Change the rules, and end the connections that the old ones admitted."""
        self.rules = rules
        self._acceptor.hang_up()

    def close(self) -> None:
        self._acceptor.close()

    async def _serve(self, connection: socket.socket) -> None:
        with suppress(OSError):
            client = Peer(connection)
            try:
                while await self._serve_request(client):
                    continue
            except Refusal as refusal:
                await asyncio.sleep(_REFUSAL_DELAY)
                await client.refuse(refusal)

    async def _serve_request(self, client: Peer) -> bool:
        """Returns whether the connection can take another."""
        if not (request := await client.next_request()):
            return False
        host, port, path = parse_target(request.method, request.target)
        phase = phase_of(dict(request.headers).get(b"proxy-authorization", b""))
        server = await self._reach(phase, host, port)
        with server:
            if request.method == b"CONNECT":
                await tunnel(client, server, self.episode_id)
                return False
            return await forward(client, server, request, path, self.episode_id)

    async def _reach(self, phase: str, host: str, port: int) -> Peer:
        """A loopback port that is not the host's by the rules is the guest's own, if it is open."""
        allowlist = getattr(self.rules, phase) or Allowlist()
        # The policy must not be able to answer what a trusted phase meant for the host.
        if self._dial and all(guest_addresses(a, host, port) for a in self._trusted_for(phase)):
            for address in guest_addresses(allowlist, host, port):
                with suppress(OSError):
                    async with asyncio.timeout(_CONNECT_TIMEOUT):
                        return Peer(await self._dial(address, port), h11.CLIENT)
        try:
            return await connect(allowlist, host, port)
        except Refusal as refusal:
            raise self._explain(refusal, phase, host, port) from None

    def _trusted_for(self, phase: str) -> list[Allowlist]:
        """Whose the request may really be, since git shows its password only when asked to."""
        trusted = (self.rules.build, self.rules.verifier) if phase == "agent" else ()
        return list(filter(None, trusted))

    def _explain(self, refusal: Refusal, phase: str, host: str, port: int) -> Refusal:
        status, details = refusal.status, {"host": host, "port": port, "phase": phase}
        logger.warning(
            "Refused %.260r port %d for the %s: %s",
            host,
            port,
            phase,
            refusal,
            extra={"facts": details, **details},
        )
        if status == 403 and any(a.admits_host(host, port) for a in self._trusted_for(phase)):
            status = 407
        return Refusal(status, f"{host}:{port} is refused: {refusal}")
