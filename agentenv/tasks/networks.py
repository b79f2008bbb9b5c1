"""Gives a task's containers their addresses, and says which of them can reach each other."""

import itertools
from collections.abc import Mapping

from agentenv.machines.guest.sidecars import Network
from agentenv.tasks.containers import Container

_FIRST_ADDRESS = 2


class Networks:
    """Of containers in the order of their numbers, so the policy's comes first."""

    def __init__(self, containers: Mapping[str, Container]) -> None:
        self._containers, self._numbers = containers, {n: at for at, n in enumerate(containers)}
        given = {each.address for c in containers.values() for each in c.networks.values()}
        free = (f"172.30.0.{n}" for n in itertools.count(_FIRST_ADDRESS))
        free = (address for address in free if address not in given)
        self._defaults = {name: next(free) for name, c in containers.items() if not c.network_of}

    def _owner(self, name: str) -> str:
        return self._containers[name].network_of or name

    def number_of(self, name: str) -> int:
        """That of the first container in its network, since the policy's must be 0."""
        owner = self._owner(name)
        return next(at for each, at in self._numbers.items() if self._owner(each) == owner)

    def address_of(self, name: str, network: str | None = None) -> str:
        """On that network, or on its first."""
        networks = self._containers[owner := self._owner(name)].networks
        if not networks:
            return "127.0.0.1"
        return networks[network or next(iter(networks))].address or self._defaults[owner]

    def _shared(self, one: str, other: str) -> list[str]:
        return sorted(self._containers[one].networks.keys() & self._containers[other].networks)

    def links(self) -> tuple[tuple[tuple[int, str], ...], ...]:
        """A pair that shares several networks has a link for each pair of addresses."""
        links = (
            tuple((self.number_of(name), self.address_of(name, network)) for name in pair)
            for pair in itertools.combinations(self._defaults, 2)
            for network in self._shared(*pair)
        )
        return tuple(dict.fromkeys(links))

    def namespaces(self) -> tuple[Network, ...]:
        """None where there is no name to resolve."""
        has_names = len(self._containers) > 1 or any(
            c.extra_hosts for c in self._containers.values()
        )
        return tuple(map(self._namespace, self._defaults)) if has_names else ()

    def _namespace(self, owner: str) -> Network:
        container = self._containers[owner]
        names = dict(container.extra_hosts)
        for name in self._defaults:
            peer = self._containers[name]
            for network in self._shared(owner, name):
                # With no link, a container has no address of its own.
                is_linked = any(self._shared(name, each) for each in self._defaults.keys() - {name})
                address = self.address_of(name, network) if is_linked else "127.0.0.1"
                for alias in filter(None, (name, peer.hostname, *peer.networks[network].aliases)):
                    names.setdefault(alias, address)
        has_way_out = not all(each.is_internal for each in container.networks.values())
        return Network(self.number_of(owner), has_way_out, tuple(names.items()))
