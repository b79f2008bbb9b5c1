"""Score a policy on tasks.

The policy is `solution`, `random`, or MODULE:FUNCTION, found from the working directory.
"""

import argparse
import importlib
import json
import os
import sys
from typing import Any

import agentenv
from agentenv.cli.flags import add_env_flags, add_json_flag, chosen_env_options
from agentenv.cli.terminal import printable
from agentenv.config import whole_number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("policy")
    parser.add_argument(
        "--held-out", type=float, metavar="SHARE", help="only that side of --tasks' split"
    )
    parser.add_argument(
        "--seeds", type=int, default=4, metavar="N", help="for each task; default: 4"
    )
    parser.add_argument("--first-seed", type=int, default=0, metavar="N", help="default: 0")
    parser.add_argument(
        "--attempts", type=int, default=1, metavar="K", help="for each seed, for pass@k"
    )
    parser.add_argument("--workers", type=int, default=1, metavar="N", help="episodes at once")
    parser.add_argument("--out", metavar="FOLDER", help="record here, and resume from here")
    add_env_flags(parser)
    add_json_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    options = chosen_env_options(arguments)
    if arguments.held_out is not None:
        if not arguments.tasks:
            raise agentenv.ArgumentError("--held-out needs --tasks")
        options["tasks"] = agentenv.split(agentenv.load_tasks(arguments.tasks), arguments.held_out)[
            1
        ]
    first = whole_number("--first-seed", arguments.first_seed, 0, 1 << 62)
    result = agentenv.evaluate(
        _find_policy(arguments.policy),
        arguments.env,
        seeds=range(first, first + whole_number("--seeds", arguments.seeds, 1, 10**7)),
        attempts=arguments.attempts,
        workers=arguments.workers,
        path=arguments.out,
        **options,
    )
    print(json.dumps(result, indent=2) if arguments.json else printable(_format(result)))
    return 0 if result["episodes"] else 1


def _find_policy(name: str) -> Any:
    module, colon, function = name.rpartition(":")
    if name in ("solution", "random"):
        return name
    if not colon or module.endswith(".py"):
        raise agentenv.ArgumentError(
            f"The policy is solution, random or MODULE:FUNCTION (with no .py), not {name!r}"
        )
    sys.path.insert(0, os.getcwd())
    try:
        return getattr(importlib.import_module(module), function)
    except (ImportError, AttributeError, ValueError) as error:
        raise agentenv.ArgumentError(f"Could not load the policy {name}: {error}") from error


def _format(result: dict[str, Any]) -> str:
    rows = [*result["tasks"].items(), ("all", result)]
    width = max(len(name) for name, _ in rows) + 2
    lines = [f"{'task':<{width}}episodes  success  95% interval  reward  steps  failures"]
    for name, each in rows:
        figures = " " * 38
        if each["episodes"]:
            interval = "{:.0%} to {:.0%}".format(*each["interval"])
            figures = f"{each['success_rate']:>9.0%}{interval:>14}"
            figures += f"{each['reward']['mean']:>8.2f}{each['steps']['mean']:>7.1f}"
        failures = ", ".join(f"{count} {reason}" for reason, count in each["failures"].items())
        lines.append(f"{name:<{width}}{each['episodes']:>8}{figures}  {failures}".rstrip())
    if len(result["pass_at"]) > 1:
        lines.append(
            "\n" + ", ".join(f"pass@{k} {rate:.0%}" for k, rate in result["pass_at"].items())
        )
    if faults := ", ".join(f"{count} {reason}" for reason, count in result["faults"].items()):
        lines.append(f"\nFaults, which are in no figure above: {faults}")
        lines.append(f"The first: {result['first_error']}")
    if result["resumed"]:
        lines.append(f"\n{result['resumed']} of these were in the recording, and not played again.")
    return "\n".join(lines)
