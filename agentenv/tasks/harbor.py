"""Reads a task in Harbor's layout, as of Harbor 0.26."""

import itertools
import math
import os
import posixpath
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from agentenv import config
from agentenv._text_files import read_text
from agentenv.backends.client import exports
from agentenv.errors import ArgumentError
from agentenv.images.sources import as_docker_means_it
from agentenv.tasks import fields
from agentenv.tasks.scripts import printf
from agentenv.tasks.start import LOGS
from agentenv.tasks.task import HarborTask, Task
from agentenv.tasks.uploads import entries_of

Table = Mapping[str, Any]

_NETWORK = "network_mode allowed_hosts"
_ENVIRONMENT = (
    "build_timeout_sec docker_image os cpus memory_mb storage_mb memory storage gpus gpu_types tpu "
    f"mcp_servers env skills_dir healthcheck workdir allow_internet {_NETWORK}"
)
_KEYS = {
    "task.toml": "schema_version version source artifacts multi_step_reward_strategy task "
    "metadata agent verifier environment solution steps",
    "agent": f"timeout_sec user {_NETWORK}",
    "verifier": f"timeout_sec env user environment_mode environment collect {_NETWORK}",
    "environment": _ENVIRONMENT,
    "solution": "env",
    "healthcheck": "command interval_sec timeout_sec start_period_sec start_interval_sec retries",
}
_MODES = ("public", "no-network", "allowlist")
_UNSUPPORTED = {"gpus": "GPUs", "tpu": "a TPU", "mcp_servers": "MCP servers"}
_COMPOSE_FILES = ("docker-compose.yaml", "docker-compose.yml", "compose.yaml", "compose.yml")
_CANARY = re.compile(r"<!--.*canary.*-->|#.*canary.*", re.IGNORECASE)
_HOST_VARIABLE = re.compile(r"\$\{(\w+)(?::-(.*))?\}", re.DOTALL)

# Harbor starts the image's entry point with this command.
ENTRYPOINT = {"command": "entrypoint sh -c 'sleep infinity'"}

_SETUP = "mkdir -p /logs/agent /logs/artifacts && chmod 777 /logs/agent /logs/artifacts"

# Harbor ignores the script's status. No reward file is an error there, as status 126 is here.
_VERIFY = """unset TMPDIR; user={user}; test -x /tests/test.sh || chmod +x /tests/test.sh
(unset REWARD_FILE; {exports}exec ${{user:+as-user "$user"}} "${{BASH:-/bin/sh}}" -c /tests/test.sh)
for file in /logs/verifier/reward.json /logs/verifier/reward.txt; do
    if test -f $file; then
        while IFS= read -r line || test "$line"; do
            printf '%s\\n' "$line"
        done <$file >"$REWARD_FILE"
        exit 0
    fi
done
echo "tests/test.sh wrote neither reward.json nor reward.txt in /logs/verifier"
exit 126
"""


def is_harbor_task(path: Path, table: Table) -> bool:
    has_its_keys = table.keys() & {"schema_version", "environment", "verifier", "agent"}
    has_its_files = path.with_name("instruction.md").exists() and "verify" not in table
    return (
        path.name == "task.toml"
        and "instruction" not in table
        and bool(has_its_keys or has_its_files)
    )


def _section(parent: Table, name: str) -> Table:
    return config.table(f"[{name}]", parent.get(name, {}), _KEYS[name].split())


def _refuse(what: str) -> ArgumentError:
    return ArgumentError(f"This Harbor task needs {what}, which agentenv cannot run")


def check_environment(environment: Table, folder: Path) -> None:
    for name in _COMPOSE_FILES:
        if (folder / name).exists():
            raise _refuse(f"several containers ({folder.name}/{name})")
    for key, what in _UNSUPPORTED.items():
        if environment.get(key):
            raise _refuse(f"{what} ({key})")
    if str(environment.get("os", "linux")).lower() != "linux":
        raise _refuse(f"the system {environment['os']!r} (os)")


def _variables(section: Table) -> Mapping[str, str]:
    """A task may come from anyone, so it gets only the host's variables that the user has named."""
    shared = os.environ.get("AGENTENV_SHARED_VARIABLES", "").replace(",", " ").split()
    resolved = dict(fields.variables("env", section.get("env", {})))
    for key, value in resolved.items():
        if match := _HOST_VARIABLE.fullmatch(value):
            found = os.environ.get(match[1], match[2]) if match[1] in shared else match[2]
            if found is None:
                raise ArgumentError(
                    f"It asks for the host's {match[1]}: "
                    "set that, and name it in AGENTENV_SHARED_VARIABLES"
                )
            resolved[key] = found
    return resolved


def _domains(
    agent: Table, verifier: Table, environment: Table, verifiers_environment: Table
) -> Table:
    """Only lists open anything. Harbor's default, the whole internet, is for the user to grant."""
    phases = {
        "build": environment,
        "agent": agent if "network_mode" in agent else environment,
        "verifier": verifier if "network_mode" in verifier else verifiers_environment,
    }
    modes = {
        phase: config.one_of("network_mode", section.get("network_mode", "public"), _MODES)
        for phase, section in phases.items()
    }
    return {
        phase: phases[phase].get("allowed_hosts", [])
        for phase, mode in modes.items()
        if mode == "allowlist" or (mode == "no-network" and phase != "build")
    }


def _limits(agent: Table, environment: Table) -> Table:
    cpus = environment.get("cpus")
    limits = {
        "vcpus": math.ceil(cpus) if isinstance(cpus, float) and math.isfinite(cpus) else cpus,
        "mem_size_mib": environment.get("memory_mb", environment.get("memory")),
        "disk_mib": environment.get("storage_mb", environment.get("storage")),
        "episode_timeout": agent.get("timeout_sec"),
        "step_timeout": agent.get("timeout_sec"),
    }
    return {name: limit for name, limit in limits.items() if limit is not None}


def _services(environment: Table) -> Table:
    service: dict[str, Any] = dict(ENTRYPOINT)
    if check := _section(environment, "healthcheck"):
        defaults = {"start_period_sec": 0, "retries": 3, "interval_sec": 5, "timeout_sec": 30}
        start, retries, *each = (config.finite(k, check.get(k, v)) for k, v in defaults.items())
        service |= {"health": check.get("command"), "timeout": start + retries * sum(each)}
    return {"entrypoint": service}


def _artifacts(table: Table) -> list[str]:
    paths = ["/logs/artifacts"]
    for artifact in table.get("artifacts", []):
        if isinstance(artifact, Mapping):
            if artifact.get("service", "main") != "main" or artifact.get("exclude"):
                raise _refuse("artifacts with a service or an exclude list")
            artifact = artifact.get("source")
        paths.append(artifact)
    return paths


def image_of(environment: Table, folder: Path) -> str | None:
    if name := environment.get("docker_image"):
        return as_docker_means_it(config.text("docker_image", name))
    return str(folder / "Dockerfile") if (folder / "Dockerfile").is_file() else None


def _instruction(folder: Path) -> str:
    lines = read_text(folder / "instruction.md").splitlines(keepends=True)
    kept = itertools.dropwhile(lambda line: _CANARY.fullmatch(line.strip()), lines)
    return "".join(kept).lstrip("\n")


def _solution(folder: Path, variables: Mapping[str, str]) -> str:
    """One action that writes the solution's files and runs it. Nothing, if they are too large."""
    if not (folder / "solve.sh").is_file():
        return ""
    lines = ["(to=/solution; mkdir -p $to 2>/dev/null || to=$(mktemp -d)"]
    room = fields.MAX_TEXT_BYTES // 2
    for path, node in entries_of({".": folder}, "/"):
        target = f"$to{shlex.quote(path)}"
        if node.is_directory:
            lines.append(f"mkdir -p {target}")
        elif node.is_symlink:
            lines.append(f"ln -s -- {shlex.quote(node.target)} {target}")
        elif node.size < room:
            lines.append(f"{printf(node.read())} >{target}; chmod {node.mode & 0o777:o} {target}")
        if (room := room - max(len(lines[-1]), node.size)) < 0:
            return ""
    return "\n".join([*lines, f"{exports(variables)}$to/solve.sh); submit"])


def _grading(table: Table, folder: Path, image: str) -> dict[str, Any]:
    verifier = _section(table, "verifier")
    environment = _section(verifier, "environment")
    default = "separate" if "environment" in verifier else "shared"
    mode = config.one_of(
        "environment_mode", verifier.get("environment_mode", default), ["shared", "separate"]
    )
    own_image = image_of(environment, folder / "tests") if mode == "separate" else None
    if not own_image and not (folder / "tests/test.sh").is_file():
        raise ArgumentError("It has no tests/test.sh")

    user = shlex.quote(str(verifier["user"])) if "user" in verifier else "$IMAGE_USER"
    variables = {**_variables(environment), **_variables(verifier)}
    start = exports(variables)
    if "environment" in verifier:  # Then the policy's does not apply.
        there = (
            shlex.quote(str(environment["workdir"]))
            if "workdir" in environment
            else '"$IMAGE_WORKDIR"'
        )
        theirs = _variables(_section(table, "environment")).keys() - {"PATH"}
        start = f"mkdir -p {there}; cd {there}; unset _ {' '.join(sorted(theirs))}; {start}"
    grading = {
        "tests": {} if own_image else {".": folder / "tests"},
        "verify": _VERIFY.format(user=user, exports=start),
        "verify_timeout": verifier.get("timeout_sec", 600),
    }
    if mode == "separate":
        check_environment(environment, folder / "tests")
        grading |= {"verify_image": own_image or image, "artifacts": _artifacts(table)}
    return grading


def read_harbor_task(table: Table, folder: Path, name: str) -> Task:
    config.table("task.toml", table, _KEYS["task.toml"].split())
    agent, verifier, environment = (
        _section(table, key) for key in ("agent", "verifier", "environment")
    )
    if table.get("steps"):
        raise _refuse("several steps ([[steps]])")
    if verifier.get("collect"):
        raise _refuse("hooks that collect artifacts ([[verifier.collect]])")
    context = folder / "environment"
    check_environment(environment, context)
    if not (image := image_of(environment, context)):
        raise ArgumentError("It has neither environment/Dockerfile nor a docker_image")

    tags = config.table("[metadata]", table.get("metadata", {})).get("tags")
    return HarborTask(
        _instruction(folder),
        name=name,
        tags=[str(tag) for tag in tags] if isinstance(tags, list) else [],
        solution=_solution(folder / "solution", _variables(_section(table, "solution"))),
        image=image,
        limits=_limits(agent, environment),
        allowed_domains=_domains(
            agent, verifier, environment, verifier.get("environment", environment)
        ),
        workdir=environment.get("workdir") or posixpath.curdir,
        user=str(agent["user"]) if "user" in agent else None,
        env=_variables(environment),
        read_only=[LOGS],
        files={".": context} if context.is_dir() and not (context / "Dockerfile").exists() else {},
        services=_services(environment),
        setup=_SETUP,
        **_grading(table, folder, image),
    )
