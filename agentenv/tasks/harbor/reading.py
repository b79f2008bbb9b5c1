"""Reads a task in Harbor's layout."""

import dataclasses
import functools
import itertools
import posixpath
import re
import shlex
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import Any

from agentenv._host import config
from agentenv._host.text_files import read_text
from agentenv.errors import ArgumentError
from agentenv.machines.guest.api import exports
from agentenv.tasks import fields, scripts
from agentenv.tasks.compose import fields as compose
from agentenv.tasks.containers import MAIN, Container
from agentenv.tasks.harbor.environment import (
    domains_of,
    health_of,
    is_uploaded,
    mcp_notice,
    read_containers,
)
from agentenv.tasks.harbor.ignoring import included_files
from agentenv.tasks.harbor.sections import (
    Table,
    refusal,
    section,
    steps_of,
    variables_of,
    warn_of_unknown_keys,
)
from agentenv.tasks.harbor.verifying import grading_fields, own_container, verifier_of
from agentenv.tasks.start import LOGS
from agentenv.tasks.task import Conventions, Task, with_conventions
from agentenv.tasks.uploads import entries_of

MAX_STEPS = 256

_CANARY = re.compile(r"<!--.*canary.*-->|#.*canary.*", re.IGNORECASE)
_TERMINAL_BENCH_KEYS = {"author_name", "author_email", "parser_name", "max_agent_timeout_sec"}
_SETUP = "mkdir -p /logs/agent /logs/artifacts && chmod 777 /logs/agent /logs/artifacts"
_SETUP_TIMEOUT = 600  # for a step's setup.sh, which Harbor does not limit
_CONVENTIONS = Conventions(
    reward_folder=LOGS,
    solution_folder="/solution",
    tells_image=True,
    shares_home=True,
    has_our_commands=False,
    averages_parts=False,
)


def is_harbor_task(path: Path, table: Table) -> bool:
    """Raises for the format that Harbor's replaced."""
    if path.name == "task.yaml" and table.keys() & _TERMINAL_BENCH_KEYS:
        raise ArgumentError(
            "This is a task of Terminal-Bench 1. Convert it to Harbor's layout with "
            "`harbor task migrate --input FOLDER --output NEW_FOLDER`"
        )
    has_its_keys = table.keys() & {"schema_version", "environment", "verifier", "agent", "steps"}
    has_its_files = path.with_name("instruction.md").exists() and "verify" not in table
    return (
        path.name == "task.toml"
        and "instruction" not in table
        and bool(has_its_keys or has_its_files)
    )


def _limits(agent: Table, environment: Table, containers: Mapping[str, Container]) -> Table:
    memory = environment.get("memory_mb", environment.get("memory"))
    limits = {
        **compose.quotas_of(containers, environment.get("cpus"), memory),
        "disk_mib": environment.get("storage_mb", environment.get("storage")),
        "episode_timeout": agent.get("timeout_sec"),
        "step_timeout": agent.get("timeout_sec"),
    }
    return {name: limit for name, limit in limits.items() if limit is not None}


def _instruction(folder: Path) -> str:
    lines = read_text(folder / "instruction.md").splitlines(keepends=True)
    kept = itertools.dropwhile(lambda line: _CANARY.fullmatch(line.strip()), lines)
    return "".join(kept).lstrip("\n")


def _solution(folder: Path, variables: Mapping[str, str]) -> str:
    """One action that writes the solution's files and runs it. Nothing, if they are too large."""
    if not (folder / "solve.sh").is_file():
        return ""
    wanted = _CONVENTIONS.solution_folder
    lines = [f"(to={wanted}; mkdir -p $to 2>/dev/null; test -w $to || to=$(mktemp -d)"]
    room = fields.MAX_TEXT_BYTES // 2
    for path, node in entries_of(included_files(folder), "/"):
        target = f"$to{shlex.quote(path)}"
        parent = f"mkdir -p $to{shlex.quote(posixpath.dirname(path))}"
        if node.is_directory:
            lines.append(f"mkdir -p {target}")
        elif node.is_symlink:
            lines.append(f"{parent}; ln -sf -- {shlex.quote(node.target)} {target}")
        elif node.size < room:
            written = f"{scripts.printf(node.read())} >{target}"
            lines.append(f"{parent}; {written}; chmod {node.mode & 0o777:o} {target}")
        if (room := room - max(len(lines[-1]), node.size)) < 0:
            return ""
    return "\n".join([*lines, f"{exports(variables)}$to/solve.sh); submit"])


def _solve_in_turn(solutions: Sequence[str], instruction: Any) -> Generator[str, Any, None]:
    for solution in solutions:  # noqa: UP028 (a list's iterator cannot be sent observations)
        yield solution


def _read(table: Table, step: Table, folders: Sequence[Path], name: str) -> Task:
    """The whole task, or one `step` as if it were. `folders` are the task's and the step's."""
    environment, context = section(table, "environment"), folders[0] / "environment"
    agent = {**section(table, "agent"), **section(step, "agent")}
    verifier = verifier_of(table, step)
    containers = read_containers(environment, context, variables_of(environment))
    if not (container := containers[MAIN]).image:
        raise ArgumentError("It has neither environment/Dockerfile nor a docker_image")

    domains = domains_of(agent, verifier, environment, verifier.get("environment", environment))
    own = own_container(table, step, folders)
    if not compose.has_way_out(containers) and len(containers) == 1:
        domains["agent"] = []
    if not compose.has_way_out({MAIN: own} if own else containers):
        domains["verifier"] = []
    entrypoint, health = compose.entrypoint_of(container), health_of(environment)
    if "health" in entrypoint and health:
        health["health"] = f"{entrypoint['health']} && {{ {health['health']}\n}}"
        health["timeout"] += entrypoint["timeout"]
    grading, collection = grading_fields(table, step, folders, containers, own)
    tags = section(table, "metadata").get("tags")
    solved_in = next((f for f in reversed(folders) if (f / "solution").exists()), folders[0])
    return Task(
        _instruction(folders[-1]) + mcp_notice(environment),
        name=name,
        tags=[str(tag) for tag in tags] if isinstance(tags, list) else [],
        solution=_solution(solved_in / "solution", variables_of(section(table, "solution"))),
        image=container.image,
        limits=_limits(agent, environment, containers),
        allowed_domains=domains,
        workdir=container.workdir or posixpath.curdir,
        user=str(agent["user"]) if "user" in agent else container.user,
        env={**container.env, **variables_of(environment)},
        read_only=[LOGS],
        files={".": context} if is_uploaded(context) else {},
        services={"entrypoint": {**entrypoint, **health}},
        setup=_SETUP,
        _conventions=_CONVENTIONS._replace(containers=compose.checked(containers), **collection),
        **grading,
    )


def _read_step(table: Table, step: Table, folder: Path, name: str, *, is_first: bool) -> Task:
    step_name = config.text("a step's name", step.get("name"))
    own = folder / "steps" / step_name
    if "/" in step_name or not step_name.strip(". ") or not own.is_dir():
        raise ArgumentError(f"The step {step_name!r:.80} has no folder of that name in steps/")
    task = _read(table, step, [folder, own], name)

    commands, health = [_SETUP], health_of(step)
    if (own / "workdir/setup.sh").is_file():
        commands.append(f"{scripts.as_the_policy(task.user)} bash ./setup.sh")
    if health:
        shell = f'{scripts.as_the_policy(task.user)} "${{BASH:-/bin/sh}}"'
        check = f"{shell} -c {shlex.quote(health['health'])}"
        commands.append(scripts.retry(check, health["timeout"], "The step's healthcheck failed."))
    threshold = step.get("min_reward", {})
    minimums = threshold if isinstance(threshold, Mapping) else {"reward": threshold}
    return dataclasses.replace(
        with_conventions(task, min_reward=fields.weights("min_reward", minimums)),
        files={
            **(task.files if is_first else {}),
            **({"./": own / "workdir"} if (own / "workdir").is_dir() else {}),
        },
        setup=" &&\n".join(commands),
        setup_timeout=_SETUP_TIMEOUT + health.get("timeout", 0),
    )


def read_harbor_task(table: Table, folder: Path, name: str) -> Task:
    warn_of_unknown_keys(table)
    if not (declared := steps_of(table)):
        return _read(table, {}, [folder], name)
    if len(declared) > MAX_STEPS:
        raise ArgumentError(f"It has more than {MAX_STEPS} steps")
    steps = [
        _read_step(table, step, folder, name, is_first=not number)
        for number, step in enumerate(declared)
    ]
    if any(step.allowed_domains != steps[0].allowed_domains for step in steps):
        raise refusal("a network that changes between its steps")
    steps[:-1] = (with_conventions(step, stops_policy=False) for step in steps[:-1])
    solutions = [str(step.solution) for step in steps]
    strategy = table.get("multi_step_reward_strategy", "mean")
    solution = functools.partial(_solve_in_turn, solutions) if all(solutions) else ""
    return with_conventions(
        dataclasses.replace(steps[0], solution=solution),
        next_steps=tuple(dataclasses.replace(step, solution="") for step in steps[1:]),
        step_strategy=config.one_of("multi_step_reward_strategy", strategy, ["mean", "final"]),
    )
