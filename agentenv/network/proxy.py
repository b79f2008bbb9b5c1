"""An HTTP proxy for one machine's connections. All machines share one thread."""

import asyncio
import base64
import functools
import logging
import os
import re
import secrets
import socket
import threading
import urllib.parse
from collections.abc import Awaitable, Callable
from contextlib import suppress

import h11

from agentenv._core import PROXY_PORT
from agentenv._threads import LoopThread
from agentenv.network.forwarding import Peer, Refusal, forward, tunnel
from agentenv.network.rules import PHASES, Address, Allowlist, Rules, guest_addresses, parse_address

MAX_CONNECTIONS = 64

Dial = Callable[[Address, int], Awaitable[socket.socket]]  # connects to a port of the guest's own

logger = logging.getLogger("agentenv.network")

_CONNECT_TIMEOUT = 30
_REFUSAL_DELAY = 0.05  # With MAX_CONNECTIONS, this bounds how fast a guest can fill the log.
_LOOPBACK = ("localhost", "127.0.0.1", "::1", "0.0.0.0")

_COMPLAINTS = re.compile(
    r"could not resolve|failure (in name resolution|resolving)|network is unreachable|dns error"
    r"|name or service not known|unable to locate package|failed to (fetch|download)|ENOTFOUND"
    r"|EAI_AGAIN|not in allowed_domains|tunnel (connection )?failed|proxy authentication required",
    re.IGNORECASE,
)

# All phases share the guest's loopback, so the trusted ones prove themselves with a password.
_PASSWORDS = {phase: secrets.token_hex(16) for phase in PHASES if phase != "agent"}


def proxy_variables(rules: Rules, phase: str) -> dict[str, str]:
    """What sends a phase's pip, apt, curl and git to the proxy."""
    allowlist: Allowlist | None = getattr(rules, phase)
    if allowlist is None:
        return {}
    login = f"{phase}:{_PASSWORDS[phase]}@" if phase in _PASSWORDS else ""
    url = f"http://{login}127.0.0.1:{PROXY_PORT}"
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


async def connect(allowlist: Allowlist, host: str, port: int) -> Peer:
    """Connect to the very address that was checked, so that DNS cannot change its mind."""
    if not allowlist.admits_host(host, port):
        raise Refusal(403, "it is not in allowed_domains")
    try:
        async with asyncio.timeout(_CONNECT_TIMEOUT):
            lookup = asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
            found = [address for *_, row in await lookup if (address := parse_address(str(row[0])))]
            if not (admitted := [a for a in found if allowlist.admits_address(a, port)]):
                raise Refusal(403, f"it resolves to {found[0]}, which is not public or listed")
            for address in admitted[:-1]:
                with suppress(OSError):
                    return await Peer.connect(str(address), port)
            return await Peer.connect(str(admitted[-1]), port)
    except OSError as error:
        raise Refusal(502, f"the host cannot reach it: {str(error) or 'timed out'}") from None


class EgressProxy:
    """Serves a listening socket, which it owns, until `close`."""

    def __init__(self, listener: socket.socket, rules: Rules, dial: Dial | None = None) -> None:
        self.rules = rules
        self._dial = dial
        self._listener = listener
        self._tasks: set[asyncio.Task[None]] = set()
        listener.setblocking(False)
        self._loop = _hosting.acquire()
        self._loop.call_soon_threadsafe(self._listen)

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._shut(), self._loop).result()
        _hosting.release()

    async def _shut(self) -> None:
        self._loop.remove_reader(self._listener)
        self._listener.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _listen(self) -> None:
        if self._listener.fileno() >= 0 and len(self._tasks) < MAX_CONNECTIONS:
            self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        self._loop.remove_reader(self._listener)
        try:
            client = Peer(self._listener.accept()[0])
        except OSError:  # Out of descriptors, perhaps.
            self._loop.call_later(0.1, self._listen)
            return
        task = self._loop.create_task(self._serve(client))
        task.add_done_callback(functools.partial(self._finish, client))
        self._tasks.add(task)
        self._listen()

    def _finish(self, client: Peer, task: asyncio.Task[None]) -> None:
        client.close()
        self._tasks.discard(task)
        self._listen()

    async def _serve(self, client: Peer) -> None:
        with suppress(OSError):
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
                await tunnel(client, server)
                return False
            return await forward(client, server, request, path)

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


class _Hosting:
    """Runs the event loop for as long as any proxy is open."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0

    def acquire(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if not self._users:
                self._thread = LoopThread("agentenv-proxy")
            self._users += 1
            return self._thread.loop

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._thread.stop()


_hosting = _Hosting()
os.register_at_fork(after_in_child=lambda: _Hosting.__init__(_hosting))
