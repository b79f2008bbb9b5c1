"""Flags that several commands share."""

import argparse
import importlib
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from agentenv._host.config import BACKENDS, seconds, whole_number
from agentenv._host.network_rules import PHASES
from agentenv.errors import ArgumentError, host_errors
from agentenv.tasks.loading import is_rows_file, load_tasks


def add_machine_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", choices=BACKENDS, help="default: $AGENTENV_BACKEND, or auto")
    parser.add_argument(
        "--vm-config", metavar="FILE", help="the machine's options, in YAML or TOML"
    )


def machine_options(arguments: argparse.Namespace) -> dict[str, str | None]:
    return {"backend": arguments.backend, "vm_config": arguments.vm_config}


def add_network_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--allow",
        action="append",
        default=[],
        metavar="[PHASE=]HOST",
        help=f"open a host, in every phase or in one of {', '.join(PHASES)}; may be repeated",
    )
    parser.add_argument("--policy-file", metavar="FILE", help="network rules and read-only paths")


def allowed_domains(arguments: argparse.Namespace) -> dict[str, list[str]] | None:
    table: dict[str, list[str]] = {}
    for entry in arguments.allow:
        phase, _, host = entry.rpartition("=")
        for each in [phase] if phase else PHASES:
            table.setdefault(each, []).append(host)
    return table or None


def env_options(arguments: argparse.Namespace) -> dict[str, Any]:
    network = {"allowed_domains": allowed_domains(arguments), "policy_file": arguments.policy_file}
    return {**machine_options(arguments), **network}


def add_session_flags(parser: argparse.ArgumentParser) -> None:
    """For a command that opens one machine, with or without a task."""
    parser.add_argument("--task", help="play the task at this path, or a built-in one by name")
    parser.add_argument("--image", help="default: the task's, or minimal")
    parser.add_argument("--seed", type=int, help="the task's seed")
    parser.add_argument(
        "--timeout", type=float, default=60, help="seconds per command; default: 60"
    )
    add_machine_flags(parser)
    add_network_flags(parser)


def check_session_flags(arguments: argparse.Namespace, *others_for_tasks: str) -> None:
    seconds("--timeout", arguments.timeout)
    for flag in ("--seed", "--policy-file", *others_for_tasks):
        if getattr(arguments, flag[2:].replace("-", "_")) is not None and not arguments.task:
            raise ArgumentError(f"{flag} needs --task")


def sandbox_options(arguments: argparse.Namespace) -> dict[str, Any]:
    network = {"allowed_domains": allowed_domains(arguments)}
    return {"image": arguments.image, **machine_options(arguments), **network}


def import_module(name: str) -> ModuleType:
    """The user's, which may lie in the working directory."""
    sys.path.insert(0, os.getcwd())
    return importlib.import_module(name)


def add_parsers_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--parsers", metavar="MODULE", help="log parsers for rows, by its name")


def parsers(arguments: argparse.Namespace) -> ModuleType | None:
    try:
        return import_module(arguments.parsers) if arguments.parsers else None
    except (ImportError, TypeError) as error:
        raise ArgumentError(f"Could not import the parsers {arguments.parsers}: {error}") from error


def tasks_at(path: str | None, arguments: argparse.Namespace) -> Any:
    """For an env's option. Rows are opened here, and so only once."""
    if path and is_rows_file(Path(path)):
        return load_tasks(path, parsers=parsers(arguments))
    return path


def add_env_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--env", default="Terminal-v0", metavar="ID", help="default: Terminal-v0")
    parser.add_argument("--tasks", metavar="PATH", help="default: the env's own")
    add_parsers_flag(parser)
    parser.add_argument("--config", metavar="FILE", help="the env's options, in YAML or TOML")
    add_machine_flags(parser)
    add_network_flags(parser)


def chosen_env_options(arguments: argparse.Namespace) -> dict[str, Any]:
    tasks = tasks_at(arguments.tasks, arguments) if arguments.parsers else arguments.tasks
    options = {**env_options(arguments), "tasks": tasks, "config": arguments.config}
    return {name: value for name, value in options.items() if value is not None}


def add_address_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1")
    parser.add_argument("--port", type=int, default=8000, help="default: 8000; 0 takes a free one")


@contextmanager
def listening(arguments: argparse.Namespace, scheme: str) -> Iterator[tuple[socket.socket, str]]:
    """Gives the socket and its URL."""
    host, port = arguments.host, whole_number("--port", arguments.port, 0, 65535)
    family, name = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
    with host_errors(f"listen on {host} port {port}"):
        listener = socket.create_server((host, port), family=family)
    with listener:
        yield listener, f"{scheme}://{name}:{listener.getsockname()[1]}"


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
