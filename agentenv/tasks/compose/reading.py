"""Compose files as containers. A key is honoured, harmless or refused, and never just ignored."""

import graphlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from agentenv._host import config
from agentenv._host.frozen import Frozen
from agentenv.errors import ArgumentError
from agentenv.tasks.compose import mounts, networks
from agentenv.tasks.compose.privileges import read_privileges
from agentenv.tasks.compose.project import Project
from agentenv.tasks.compose.service import checked, read_process
from agentenv.tasks.compose.values import Table, flag, keys, naming, refusal
from agentenv.tasks.containers import MAIN, MAX_SIDECARS, Condition, Container

_COMPLETION_TIMEOUT = 600
_CONDITIONS: dict[str, Condition] = {
    "service_started": "started",
    "service_healthy": "healthy",
    "service_completed_successfully": "completed",
}


def _started(project: Project) -> dict[str, Table]:
    active = (project.variables.get("COMPOSE_PROFILES") or "").split(",")
    services = {}
    for name, service in project.sections["services"].items():
        with naming(project.where(name)):
            if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]*", name):
                raise refusal("the name", "may have only letters, digits and _.-")
            profiles = config.texts("profiles", service.get("profiles") or ())
            if not profiles or "*" in active or set(profiles).intersection(active):
                services[name] = checked(service)
    if len(services) > MAX_SIDECARS + 1:
        message = f"there are {len(services)} services, and at most {MAX_SIDECARS + 1} can run"
        raise ArgumentError(f"{project.where()}: {message}")
    return services


def _dependencies(project: Project, service: Table, started: Table) -> dict[str, Condition]:
    implied = {
        "links": [name for name, _ in networks.links(service)],
        "volumes_from": [*mounts.lenders(service)],
        "network_mode": [*filter(None, [networks.network_owner(service)])],
    }
    entries: list[tuple[str, str, Any]]
    entries = [(key, name, {}) for key, names in implied.items() for name in names]
    entries += [("depends_on", k, each) for k, each in service.get("depends_on", {}).items()]
    found = {}
    for key, name, given in entries:
        with naming(key):
            config.one_of("service", name, project.sections["services"])
            entry = keys(name, given, "condition required restart")
            condition = entry.get("condition", "service_started")
            if name in started:
                found[name] = _CONDITIONS[config.one_of("condition", condition, _CONDITIONS)]
            elif flag(entry.get("required", True)):
                raise refusal(name, "has profiles, so it is not started")
    return found


def read_compose(paths: Sequence[Path], **options: Any) -> dict[str, Container]:
    """The options are those of a `Project`. Raises `ArgumentError`."""
    return read_services(Project(paths, **options), MAIN)


def read_services(project: Project, policys: str) -> dict[str, Container]:
    """Each comes after those that it depends on."""
    services, graph = _started(project), {}
    for name, service in services.items():
        with naming(project.where(name)):
            graph[name] = _dependencies(project, service, services)
    try:
        order = list(graphlib.TopologicalSorter(graph).static_order())
    except graphlib.CycleError as error:
        cycle = " -> ".join(reversed(error.args[1]))
        raise ArgumentError(f"{project.where()}: services depend on each other: {cycle}") from None

    links = [link for service in services.values() for link in networks.links(service)]
    lenders = {name for service in services.values() for name in mounts.lenders(service)}
    containers: dict[str, Container] = {}
    for name in order:
        service, aliases = services[name], [alias for to, alias in links if to == name and alias]
        with naming(project.where(name)):
            container = Container(
                depends_on=Frozen(graph[name]),
                **read_privileges(service),
                **read_process(project, service, name == policys),
                **networks.read_networks(project, service, containers, aliases),
                **mounts.read_mounts(project, name, service, containers, name in lenders),
            )
        if any(waits.get(name) == "completed" for waits in graph.values()):
            container = container._replace(timeout=max(container.timeout, _COMPLETION_TIMEOUT))
        containers[name] = container
    with naming(project.where()):
        mounts.check_nesting(containers)
    return {name: mounts.with_empty_folders(c, project.root) for name, c in containers.items()}
