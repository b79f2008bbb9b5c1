"""A sandbox's egress rules: the operator's, less what its client takes away."""

import dataclasses
import ipaddress

from agentenv._host.network_rules import Address, Allowlist, Rules, parse_address
from agentenv.integrations.e2b.errors import ApiError
from agentenv.integrations.e2b.records import Network

_ALL_TRAFFIC = "0.0.0.0/0"


@dataclasses.dataclass(frozen=True)
class _Narrowed(Allowlist):
    """As in E2B, what is allowed goes before what is denied."""

    allowed: Allowlist = Allowlist()  # noqa: RUF009 (it is frozen)
    denied: tuple[ipaddress.IPv4Network | ipaddress.IPv6Network, ...] = ()
    denies_all: bool = False

    def admits_host(self, host: str, port: int | None) -> bool:
        if self.allowed.admits_host(host, port):
            return super().admits_host(host, port)
        is_denied = self.denies_all or self._denies(parse_address(host))
        return not is_denied and super().admits_host(host, port)

    def admits_address(self, address: Address, port: int | None) -> bool:
        is_denied = self._denies(address) and not self.allowed.admits_host(str(address), port)
        return not is_denied and super().admits_address(address, port)

    def _denies(self, address: Address | None) -> bool:
        return address is not None and any(address in network for network in self.denied)


def rules_for(opened: Allowlist | None, network: Network) -> Rules:
    """Raises for an entry that is malformed, even if the operator has opened nothing."""
    allowed = Allowlist.parse(["*" if each == _ALL_TRAFFIC else each for each in network.allowed])
    try:
        denied = [ipaddress.ip_network(each, strict=False) for each in network.denied]
    except ValueError as error:
        raise ApiError(400, f"denyOut takes addresses and ranges: {error!s:.200}") from None
    denies_all = not network.has_internet or _ALL_TRAFFIC in network.denied
    if not opened or not (denies_all or denied):
        return Rules(agent=opened)
    ranges = tuple(each for each in denied if str(each) != _ALL_TRAFFIC)
    return Rules(agent=_Narrowed(opened.entries, allowed, ranges, denies_all))
