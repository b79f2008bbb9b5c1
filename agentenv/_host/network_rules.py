"""Which hosts a guest may reach. Nothing here touches the network."""

import dataclasses
import ipaddress
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Self

from agentenv._host import config
from agentenv.errors import ArgumentError, ArgumentTypeError

PHASES = ("build", "agent", "verifier")
MAX_ENTRIES = 10_000

Domains = Iterable[str] | Mapping[str, Iterable[str]]
Address = ipaddress.IPv4Address | ipaddress.IPv6Address

_NAME = re.compile(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")
_WITH_PORT = re.compile(r"(?:\[(.+)\]|([^:]+)):(\d{1,5})")
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_GUEST_NAME = re.compile(r"agentenv-[0-9a-f]{8}")
_GLOBAL_UNICAST = ipaddress.ip_network("2000::/3")
_ALL = ipaddress.IPv4Network("0.0.0.0/0")
_STANDS_FOR: dict[object, Any] = {"*": _ALL, "localhost": ipaddress.IPv4Network("127.0.0.1")}
_MAX_ROUTES = 64


def parse_address(host: str) -> Address | None:
    """An IPv4 address in IPv6's clothes counts as itself."""
    try:
        address = ipaddress.ip_address(host.removeprefix("[").removesuffix("]"))
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_public(address: Address) -> bool:
    if isinstance(address, ipaddress.IPv6Address):
        if address in _NAT64:
            return is_public(ipaddress.IPv4Address(address.packed[-4:]))
        if address not in _GLOBAL_UNICAST or address.sixtofour or address.teredo:
            return False
    return address.is_global and not address.is_multicast


def canonical_name(host: str) -> str | None:
    """A name as DNS compares it, or None if it is no name."""
    with suppress(UnicodeError):
        name = host.removesuffix(".").encode("idna").decode().lower()
        if len(name) <= 253 and _NAME.fullmatch(name):
            return name
    return None


class _Entry(NamedTuple):
    target: str | ipaddress.IPv4Network | ipaddress.IPv6Network
    port: int | None
    is_exact: bool = False  # Otherwise a name has its subdomains too.

    @classmethod
    def parse(cls, entry: str) -> Self:
        host, port = config.text("each of allowed_domains", entry).strip(), None
        if (match := _WITH_PORT.fullmatch(host)) and 0 < int(match[3]) < 65536:
            host, port = match[1] or match[2], int(match[3])
        with suppress(ValueError):
            return cls(ipaddress.ip_network(parse_address(host) or host, strict=False), port)
        if host == "*":
            return cls(host, port)
        if host.startswith("=") and (name := canonical_name(host[1:])):
            return cls(name, port, is_exact=True)
        if name := canonical_name(host.removeprefix("*.")):
            return cls(("*." if host.startswith("*.") else "") + name, port)
        raise ArgumentError(
            f"allowed_domains holds {entry!r:.80}. Write a name, *.name, =name, an address or a "
            "range, with a :port if you like, but with no scheme or path."
        )

    def has_name(self, name: str) -> bool:
        if not isinstance(self.target, str):
            return False
        parent = self.target.removeprefix("*.")
        return self.target in ("*", name) or (not self.is_exact and name.endswith(f".{parent}"))

    def has_address(self, address: Address) -> bool:
        return not isinstance(self.target, str) and address in self.target


def exactly(entry: str) -> str:
    """The entry that admits a name without its subdomains. Other entries stay as they are."""
    target = _Entry.parse(entry).target
    is_name = isinstance(target, str) and not target.startswith("*")
    return f"={entry.strip().removeprefix('=')}" if is_name else entry


@dataclasses.dataclass(frozen=True)
class Allowlist:
    """The hosts that one phase may reach."""

    entries: tuple[_Entry, ...] = ()

    @classmethod
    def parse(cls, entries: Any) -> Self:
        if isinstance(entries, str | bytes | Mapping) or not isinstance(entries, Iterable):
            raise ArgumentTypeError(f"allowed_domains must be a list of hosts: {entries!r:.80}")
        if len(entries := list(entries)) > MAX_ENTRIES:
            raise ArgumentError(f"allowed_domains has more than {MAX_ENTRIES} entries")
        return cls(tuple(map(_Entry.parse, entries)))

    def _on(self, port: int | None) -> list[_Entry]:
        """With no port, as for a look-up, any will do."""
        return [entry for entry in self.entries if port is None or entry.port in (None, port)]

    def admits_host(self, host: str, port: int | None) -> bool:
        """Asked before any look-up, since a DNS query alone can carry data out."""
        if address := parse_address(host):
            is_open = any(entry.target == "*" for entry in self._on(port)) and is_public(address)
            return is_open or any(entry.has_address(address) for entry in self._on(port))
        name = canonical_name(host)
        return name is not None and any(entry.has_name(name) for entry in self._on(port))

    def admits_address(self, address: Address, port: int | None) -> bool:
        """Asked of each address that an admitted host resolves to."""
        return is_public(address) or any(entry.has_address(address) for entry in self._on(port))

    def lists(self, host: str) -> bool:
        """Whether an entry is this very host, on any port."""
        return any(entry.target == _Entry.parse(host).target for entry in self.entries)


def guest_addresses(allowlist: Allowlist, host: str, port: int) -> list[Address]:
    """Where to look on the guest's own loopback. Empty if the request is for any other machine."""
    name = canonical_name(host) or ""
    if _GUEST_NAME.fullmatch(name):
        return [ipaddress.ip_address("127.0.1.1")]
    if name == "localhost" or name.endswith(".localhost"):
        addresses = [ipaddress.ip_address("127.0.0.1"), ipaddress.ip_address("::1")]
    elif (address := parse_address(host)) and (address.is_loopback or address.is_unspecified):
        addresses = [address]
    else:
        return []
    return [] if allowlist.admits_host(host, port) else addresses


@dataclasses.dataclass(frozen=True)
class Rules:
    """An allowlist for each phase. None means that nothing was said, which also admits nothing."""

    build: Allowlist | None = None
    agent: Allowlist | None = None
    verifier: Allowlist | None = None

    @classmethod
    def parse(cls, value: Any) -> "Rules":
        """A list for the agent, or a table of lists by phase."""
        if isinstance(value, Rules):
            return value
        table = value if isinstance(value, Mapping) else {"agent": value}
        for phase in table:
            config.one_of("phase of allowed_domains", phase, PHASES)
        return cls(**{k: Allowlist.parse(hosts) for k, hosts in table.items() if hosts is not None})

    def over(self, weaker: "Rules") -> "Rules":
        return Rules(*(getattr(self, phase) or getattr(weaker, phase) for phase in PHASES))

    def for_sandbox(self) -> "Rules":
        """It has no phases once it runs, so its trusted commands get what the others do."""
        return Rules(build=self.agent, agent=self.agent)

    def ways_out(self) -> list[str]:
        """Where a guest's plain TCP may lead in any phase: IPv4 ranges, and ports of loopback."""
        ranges, ports = [], set()
        for allowlist in filter(None, (self.build, self.agent, self.verifier)):
            for target, port, _ in allowlist.entries:
                target = _STANDS_FOR.get(target, target)
                if isinstance(target, ipaddress.IPv4Network) and not target.is_loopback:
                    ranges.append(target)
                elif isinstance(target, ipaddress.IPv4Network) and port:
                    ports.add(f"{target[0 if target.num_addresses == 1 else 1]} {port}")
        routes = [*ipaddress.collapse_addresses(ranges)]
        return [*map(str, routes if len(routes) <= _MAX_ROUTES else [_ALL]), *sorted(ports)]

    @property
    def needs_proxy(self) -> bool:
        return bool(self.build or self.agent or self.verifier)
