"""A service's networks, the names that others know it by, and its extra hosts."""

import ipaddress
from collections.abc import Mapping
from typing import Any

from agentenv._host import config
from agentenv._host.frozen import Frozen
from agentenv.tasks.compose.project import Project
from agentenv.tasks.compose.values import REACHES_HOST, Table, flag, keys, naming, refusal, scalar
from agentenv.tasks.containers import Container, Endpoint


def links(service: Table) -> list[tuple[str, str]]:
    """Services, each with its alias or with none."""
    return [each.partition(":")[::2] for each in config.texts("links", service.get("links") or ())]


def network_owner(service: Table) -> str:
    mode = config.text("network_mode", service.get("network_mode", ""))
    return mode.removeprefix("service:") if mode.startswith("service:") else ""


def _ipv4(value: Any) -> str:
    if value == "host-gateway":
        raise refusal(value, REACHES_HOST)
    try:
        return str(ipaddress.IPv4Address(scalar(value)))
    except ValueError:
        raise refusal(repr(value), "is not an IPv4 address") from None


def _endpoint(project: Project, name: str, given: Any, aliases: list[str]) -> Endpoint:
    is_implied = name == "default" and name not in project.sections["networks"]
    declared = {} if is_implied else project.declared("networks", name)
    with naming(name):
        known = "name labels driver internal ipam attachable enable_ipv4"
        network = keys("the network", declared, known, "enable_ipv6 driver_opts", "external")
        if network.get("driver", "bridge") != "bridge":
            raise refusal(f"the driver {network['driver']}", REACHES_HOST)
        if not flag(network.get("enable_ipv4", True)):
            raise refusal("enable_ipv4: false")
        refused = "ipv6_address link_local_ips mac_address interface_name driver_opts"
        place = keys("the entry", given, "aliases ipv4_address priority gw_priority", refused)
        return Endpoint(
            tuple(dict.fromkeys([*config.texts("aliases", place.get("aliases", ())), *aliases])),
            _ipv4(place["ipv4_address"]) if place.get("ipv4_address") else "",
            flag(network.get("internal", False)),
        )


def read_networks(
    project: Project, service: Table, earlier: Mapping[str, Container], aliases: list[str]
) -> Table:
    """`aliases` are those that other services' links give it."""
    hosts: dict[str, str] = {}
    with naming("extra_hosts"):
        for host, address in service.get("extra_hosts", ()):
            hosts.setdefault(host, _ipv4(address))
    mode, owner, networks = service.get("network_mode"), network_owner(service), {}
    if mode and service.get("networks"):
        raise refusal("network_mode", "cannot go with networks")
    if owner:
        owner = earlier[owner].network_of or owner
    elif mode in ("bridge", "default"):  # Docker's own network, apart from the project's
        networks["bridge"] = Endpoint()
    elif not mode:
        if own_name := service.get("container_name"):
            aliases = [config.text("container_name", own_name), *aliases]
        with naming("networks"):
            for name, given in (service.get("networks") or {"default": {}}).items():
                endpoint = _endpoint(project, name, given, aliases)
                networks[project.shared_name("networks", name)] = endpoint
    elif mode != "none":
        raise refusal(f"network_mode: {mode}", REACHES_HOST)
    return {"networks": Frozen(networks), "network_of": owner, "extra_hosts": Frozen(hosts)}
