"""A Harbor environment: its containers, from task.toml and a Compose file, and its network."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from agentenv._host import config
from agentenv._host.network_rules import exactly
from agentenv.images.sources import as_docker_means_it
from agentenv.tasks.compose.reading import read_compose
from agentenv.tasks.containers import MAIN, Container, Volume
from agentenv.tasks.harbor.sections import Table, list_in, refusal, section
from agentenv.tasks.scripts import IDLE_COMMAND

_MODES = ("public", "no-network", "allowlist")
_UNSUPPORTED = {"gpus": "GPUs", "tpu": "a TPU"}
_COMPOSE_FILE = "docker-compose.yaml"
_HOST_LOGS = "/harbor/logs"  # stands for the folder of Harbor's that containers can share


def _variables(environment: Table, folder: Path) -> dict[str, str]:
    """Those that Harbor gives a Compose file."""
    variables = {"CONTEXT_DIR": str(folder.absolute()), "MAIN_IMAGE_NAME": ""}
    for name, key in {"CPUS": "cpus", "PREBUILT_IMAGE_NAME": "docker_image"}.items():
        variables |= {name: str(environment[key])} if environment.get(key) else {}
    if memory := environment.get("memory_mb", environment.get("memory")):
        variables["MEMORY"] = f"{config.mebibytes('memory_mb', memory)}M"
    logs = {"AGENT_LOGS": "agent", "VERIFIER_LOGS": "verifier", "ARTIFACTS": "artifacts"}
    for name, last in logs.items():
        variables |= {
            f"HOST_{name}_PATH": f"{_HOST_LOGS}/{last}",
            f"ENV_{name}_PATH": f"/logs/{last}",
        }
    return variables


def read_containers(
    environment: Table, folder: Path, env: Mapping[str, str], extra_files: Sequence[Path] = ()
) -> dict[str, Container]:
    """What Harbor would start. `MAIN` has no image where the folder and the section name none.

    A Compose file can use the variables of `env`. Raises, by name, for what cannot run here.
    """
    for key, what in _UNSUPPORTED.items():
        if environment.get(key):
            raise refusal(f"{what} ({key})")
    if str(environment.get("os", "linux")).lower() != "linux":
        raise refusal(f"the system {environment['os']!r} (os)")
    dockerfile, name = folder / "Dockerfile", environment.get("docker_image")
    prebuilt = as_docker_means_it(config.text("docker_image", name)) if name else ""
    image = prebuilt or (str(dockerfile) if dockerfile.is_file() else "")
    containers = {MAIN: Container(image, command=IDLE_COMMAND)}
    if files := [*filter(Path.exists, [folder / _COMPOSE_FILE]), *extra_files]:
        base = {"image": "${PREBUILT_IMAGE_NAME}"} if name else {"build": "${CONTEXT_DIR}"}
        containers = read_compose(
            files,
            base={"services": {MAIN: {**base, "command": [*IDLE_COMMAND]}}},
            variables={**env, **_variables(environment, folder)},
            folder=folder,
            root=folder.parent,
        )
        # Compose builds only what it cannot pull.
        if prebuilt and containers[MAIN].image[:1] in ("", "/"):
            containers[MAIN] = containers[MAIN]._replace(image=prebuilt)
    if workdir := environment.get("workdir"):
        containers[MAIN] = containers[MAIN]._replace(workdir=workdir)
    return _with_shared_logs(containers)


def _with_shared_logs(containers: dict[str, Container]) -> dict[str, Container]:
    """The policy's container has those folders anyway, so they are volumes only if shared."""
    sidecars = [each for name, each in containers.items() if name != MAIN]
    logs = {str(v.source) for each in sidecars for v in each.volumes if _is_logs(v)}
    if f"{_HOST_LOGS}/verifier" in logs:
        raise refusal("a sidecar that shares the verifier's logs (HOST_VERIFIER_LOGS_PATH)")
    own = [volume for volume in containers[MAIN].volumes if not _is_logs(volume)]
    shared = [Volume(path, path.removeprefix("/harbor")) for path in sorted(logs)]
    return {**containers, MAIN: containers[MAIN]._replace(volumes=(*own, *shared))}


def _is_logs(volume: Volume) -> bool:
    return isinstance(volume.source, str) and volume.source.startswith(f"{_HOST_LOGS}/")


def mcp_notice(environment: Table) -> str:
    """What an instruction says of the task's MCP servers, as Harbor's own agent adds it."""
    lines = []
    for entry in list_in(environment, "mcp_servers"):
        server = config.table("each of mcp_servers", entry)
        transport = server.get("transport", "sse")
        if transport == "stdio":
            words = [server.get("command"), *config.texts("args", server.get("args", []))]
            where = shlex.join(config.texts("an MCP server's command", words))
        else:
            where = config.text("an MCP server's url", server.get("url"))
        lines.append(f"- {server.get('name')} ({transport}): {where}\n")
    return "".join(["\nYou can use these MCP servers:\n", *lines]) if lines else ""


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
