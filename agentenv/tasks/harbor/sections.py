"""The sections of Harbor's task.toml: their keys, and the variables that they ask for."""

import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from agentenv._host import config
from agentenv.errors import ArgumentError, ArgumentTypeError
from agentenv.tasks import fields
from agentenv.tasks.compose.variables import shared_variable

Table = Mapping[str, Any]

_NETWORK = "network_mode allowed_hosts"
_KEYS = {
    "task.toml": "schema_version version source artifacts multi_step_reward_strategy task "
    "metadata agent verifier environment solution steps",
    "agent": f"timeout_sec user {_NETWORK}",
    "verifier": f"timeout_sec env user environment_mode environment collect {_NETWORK}",
    "environment": "build_timeout_sec docker_image os cpus memory_mb storage_mb memory storage "
    f"gpus gpu_types tpu mcp_servers env skills_dir healthcheck workdir allow_internet {_NETWORK}",
    "solution": "env",
    "healthcheck": "command interval_sec timeout_sec start_period_sec start_interval_sec retries",
    "steps": "name agent verifier min_reward healthcheck artifacts",
}
_HOST_VARIABLE = re.compile(r"\$\{(\w+)(?::-(.*))?\}", re.DOTALL)


def refusal(what: str) -> ArgumentError:
    return ArgumentError(f"This Harbor task needs {what}, which agentenv cannot run")


def section(parent: Table, name: str) -> Table:
    return config.table(f"[{name}]", parent.get(name, {}))


def list_in(table: Table, name: str) -> list[Any]:
    if not isinstance(items := table.get(name, []), list):
        raise ArgumentTypeError(f"{name} must be a list, not {items!r:.80}")
    return items


def steps_of(table: Table) -> list[Table]:
    return [config.table("[[steps]]", step) for step in list_in(table, "steps")]


def _unknown_keys(table: Table, kind: str, prefix: str) -> Iterator[str]:
    known = _KEYS[kind].split()
    for key in table:
        if key not in known:
            nearest = config.nearest(key, known)
            yield f"{prefix}{key:.80}" + (f" (did you mean {nearest!r}?)" if nearest else "")
        elif key in _KEYS:
            for inner in steps_of(table) if key == "steps" else [section(table, key)]:
                yield from _unknown_keys(inner, key, f"{prefix}{key}.")


def warn_of_unknown_keys(table: Table) -> None:
    """Harbor ignores them. The warning names no task, so a whole set gives it once."""
    if unknown := dict.fromkeys(_unknown_keys(table, "task.toml", "")):
        warnings.warn(f"Harbor ignores these keys, as we do: {', '.join(unknown)}", stacklevel=1)


def variables_of(table: Table) -> Mapping[str, str]:
    resolved = dict(fields.variables("env", table.get("env", {})))
    for key, value in resolved.items():
        if match := _HOST_VARIABLE.fullmatch(value):
            found = shared_variable(match[1], match[2])
            if found is None:
                raise ArgumentError(
                    f"It asks for the host's {match[1]}: "
                    "set that, and name it in AGENTENV_SHARED_VARIABLES"
                )
            resolved[key] = found
    return resolved
