"""Makes a task of Compose's containers, one of which becomes the policy's."""

import math
import shlex
from collections.abc import Mapping
from typing import Any

from agentenv._host import config
from agentenv._host.frozen import Frozen
from agentenv.errors import ArgumentError
from agentenv.tasks.containers import MAIN, Container
from agentenv.tasks.scripts import IDLE_COMMAND

_SHARE_MIB = 1024  # of a container that states no limit

# The policy's container is the machine's own, which has no such settings.
NOT_FOR_THE_POLICY = {"is_read_only": "read_only", "sysctls": "sysctls", "hostname": "hostname"}


def with_main(containers: Mapping[str, Container], name: str) -> dict[str, Container]:
    """The one with that name becomes `MAIN`, and is still reached by it."""
    if name != MAIN and MAIN in containers:
        raise ArgumentError(f"The service {MAIN!r} must be the policy's, or have another name")

    def renamed(each: str) -> str:
        return MAIN if each == name else each

    result = {
        renamed(key): each._replace(
            depends_on=Frozen((renamed(k), on) for k, on in each.depends_on.items()),
            network_of=renamed(each.network_of),
        )
        for key, each in containers.items()
    }
    networks = result[MAIN].networks.items()
    named = Frozen((k, each._replace(aliases=(name, *each.aliases))) for k, each in networks)
    return result | {MAIN: result[MAIN]._replace(networks=named)}


def checked(containers: Mapping[str, Container]) -> Frozen[Container]:
    """Empty where the policy's is alone, and needs nothing that a task's fields cannot say."""
    main = containers[MAIN]
    for field, key in NOT_FOR_THE_POLICY.items():
        if getattr(main, field):
            raise ArgumentError(f"The policy's container cannot have {key}, which agentenv refuses")
    for entry in main.tmpfs:
        if entry.partition(":")[2] not in ("", "exec"):
            raise ArgumentError(f"The policy's container cannot have a tmpfs with options: {entry}")
    for name, container in containers.items():
        if name != MAIN and not container.image:
            raise ArgumentError(f"The service {name!r} has no image, and no Dockerfile to build")
    has_more = (
        main.volumes
        or main.tmpfs
        or main.extra_hosts
        or main.dropped_capabilities
        or main.no_new_privileges
    )
    return Frozen(containers if len(containers) > 1 or has_more else {})


def entrypoint_of(main: Container) -> dict[str, Any]:
    """The service that stands for the first process of the policy's container."""
    start = ["entrypoint"] if main.entrypoint is None else ["exec", *main.entrypoint]
    service: dict[str, Any] = {"command": shlex.join([*start, *(main.command or ())])}
    if main.health:
        service |= {"health": shlex.join(main.health), "timeout": main.timeout}
    elif main.health is None and (main.entrypoint, main.command) != (None, IDLE_COMMAND):
        service |= {"health": "healthcheck", "timeout": main.timeout}  # the image's, if any
    return service | ({"user": main.user} if main.user else {})


def has_way_out(containers: Mapping[str, Container]) -> bool:
    """Whether the policy's container has one."""
    networks = containers[containers[MAIN].network_of or MAIN].networks
    return not all(each.is_internal for each in networks.values())


def quotas_of(containers: Mapping[str, Container], cpus: Any, memory: Any) -> dict[str, Any]:
    """The machine's, of which the policy's container was promised those. It holds them all."""
    main = containers[MAIN]
    sidecars = [each for name, each in containers.items() if name != MAIN]
    cpus, memory = main.cpus or cpus, main.mem_size_mib or memory
    if cpus is None and any(each.cpus for each in sidecars):
        cpus = 1
    if isinstance(cpus, int | float) and not isinstance(cpus, bool) and math.isfinite(cpus):
        cpus = math.ceil(cpus + sum(each.cpus or 0 for each in sidecars))
    if sidecars:
        own = _SHARE_MIB if memory is None else config.mebibytes("memory_mb", memory)
        memory = own + sum(each.mem_size_mib or _SHARE_MIB for each in sidecars)
    return {"vcpus": cpus, "mem_size_mib": memory}
