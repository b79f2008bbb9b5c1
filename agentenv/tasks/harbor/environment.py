"""A Harbor environment: its container, from task.toml and a Compose file, and its network."""

import re
import shlex
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from agentenv._host import config
from agentenv._host.network_rules import exactly
from agentenv._host.text_files import read_table
from agentenv.errors import ArgumentError
from agentenv.images.sources import as_docker_means_it
from agentenv.tasks.harbor.sections import Table, refusal, section, shared_variable
from agentenv.tasks.scripts import IDLE_COMMAND

_MODES = ("public", "no-network", "allowlist")
_UNSUPPORTED = {"gpus": "GPUs", "tpu": "a TPU", "mcp_servers": "MCP servers"}
_COMPOSE_FILE = "docker-compose.yaml"
_COMPOSE_KEYS = ("build", "command", "entrypoint", "environment", "image", "working_dir")
_COMPOSE_VARIABLE = re.compile(
    r"\$(?:\$|(?P<plain>[A-Za-z_]\w*)|\{(?P<braced>\w+)(?::?-(?P<default>[^}$]*+))?\})"
)


class Container(NamedTuple):
    """What Harbor would start. It has no `image` where the folder and the section name none."""

    image: str | None
    workdir: str | None
    variables: Mapping[str, str]
    command: str  # of the service that stands for its first process


def _main_service(folder: Path) -> Table:
    """Harbor defines the service `main`, and a task's Compose file adds to it."""
    if not (path := folder / _COMPOSE_FILE).exists():
        return {}
    services = config.table(f"services in {_COMPOSE_FILE}", read_table(path).get("services") or {})
    if others := [name for name in services if name != "main"]:
        raise refusal(f"several containers (main, {', '.join(others)} in {_COMPOSE_FILE})")
    main = config.table("the service main", services.get("main") or {})
    if unused := [key for key in main if key not in _COMPOSE_KEYS]:
        warnings.warn(f"These keys of {_COMPOSE_FILE} have no effect: {unused}", stacklevel=1)
    return main


def _literal(value: Any) -> str | None:
    """Where a Compose file has a variable, Harbor fills in what it would use anyway."""
    return value if isinstance(value, str) and "${" not in value else None


def _image(environment: Table, main: Table, folder: Path) -> str | None:
    if name := environment.get("docker_image"):
        return as_docker_means_it(config.text("docker_image", name))
    build = main.get("build") or {}
    build = build if isinstance(build, Mapping) else {"context": build}
    context = folder / (_literal(build.get("context")) or ".")
    dockerfile = context / (_literal(build.get("dockerfile")) or "Dockerfile")
    if dockerfile.parent != context or build.keys() - {"context", "dockerfile"}:
        raise refusal(f"more of a build than a context and its Dockerfile ({_COMPOSE_FILE})")
    if dockerfile.is_file():
        return str(dockerfile)
    return as_docker_means_it(name) if (name := _literal(main.get("image"))) else None


def _interpolate(text: str) -> str:
    """As Compose does, in a shell that has only the variables that the user shares."""

    def value(match: re.Match[str]) -> str:
        name = match["plain"] or match["braced"]
        return (shared_variable(name) or match["default"] or "") if name else "$"

    return _COMPOSE_VARIABLE.sub(value, text)


def _compose_variables(main: Table) -> Mapping[str, str]:
    given = main.get("environment") or {}
    if not isinstance(given, Mapping):
        pairs = (each.partition("=") for each in config.texts("environment", given))
        given = {name: value for name, equals, value in pairs if equals}
    return {
        name: str(value).lower() if isinstance(value, bool) else _interpolate(str(value))
        for name, value in given.items()
        if value is not None
    }


def _command(main: Table) -> str:
    def words(key: str) -> Iterable[str]:
        value = main.get(key) or ()
        try:
            listed = shlex.split(value) if isinstance(value, str) else config.texts(key, value)
        except ValueError as error:
            raise ArgumentError(f"{key} in {_COMPOSE_FILE}: {error}") from None
        return map(_interpolate, listed)

    start = ["exec", *words("entrypoint")] if "entrypoint" in main else ["entrypoint"]
    return shlex.join([*start, *(words("command") or IDLE_COMMAND)])


def read_container(environment: Table, folder: Path) -> Container:
    """Raises, by name, for what cannot run here."""
    for key, what in _UNSUPPORTED.items():
        if environment.get(key):
            raise refusal(f"{what} ({key})")
    if str(environment.get("os", "linux")).lower() != "linux":
        raise refusal(f"the system {environment['os']!r} (os)")
    main = _main_service(folder)
    return Container(
        _image(environment, main, folder),
        environment.get("workdir") or _literal(main.get("working_dir")),
        _compose_variables(main),
        _command(main),
    )


def is_uploaded(folder: Path) -> bool:
    """Whether Harbor copies this folder's files into the working directory."""
    return folder.is_dir() and not any((folder / n).exists() for n in ("Dockerfile", _COMPOSE_FILE))


def health_of(table: Table) -> dict[str, Any]:
    """A section's health check, as a service declares one."""
    if not (check := section(table, "healthcheck")):
        return {}
    defaults = {"start_period_sec": 0, "retries": 3, "interval_sec": 5, "timeout_sec": 30}
    start, retries, *each = (config.finite(k, check.get(k, v)) for k, v in defaults.items())
    command = config.text("the healthcheck's command", check.get("command"))
    return {"health": command, "timeout": start + retries * sum(each)}


def _mode(table: Table) -> str:
    is_closed = table.get("allow_internet") is False and "allowed_hosts" not in table
    mode = table.get("network_mode", "no-network" if is_closed else "public")
    return config.one_of("network_mode", mode, _MODES)


def domains_of(
    agent: Table, verifier: Table, environment: Table, verifiers_environment: Table
) -> dict[str, list[str]]:
    """Only lists open anything. Harbor's default, the whole internet, is for the user to grant."""
    phases = {
        "build": environment,
        "agent": agent if "network_mode" in agent else environment,
        "verifier": verifier if "network_mode" in verifier else verifiers_environment,
    }
    return {
        phase: [*map(exactly, config.texts("allowed_hosts", table.get("allowed_hosts", [])))]
        for phase, table in phases.items()
        if (mode := _mode(table)) == "allowlist" or (mode == "no-network" and phase != "build")
    }
