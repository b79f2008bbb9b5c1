"""Find how many machines this host holds for a task, and what limits it.

It stops while a quarter of the free memory, processes and descriptors is left.
"""

import argparse
import dataclasses
import math
import os
from contextlib import closing
from typing import Any

from tqdm import tqdm

from agentenv._host import config
from agentenv.cli.flags import add_env_flags, add_json_flag, chosen_env_options
from agentenv.cli.output import print_result
from agentenv.engine.options import EnvOptions
from agentenv.engine.vector.env import MAX_ENVS
from agentenv.envs.registration import family_of
from agentenv.errors import ArgumentError
from agentenv.evaluation.capacity import Trial

_LIGHT_ACTIONS = {"WebBrowser-v0": "wait", "RestAPI-v0": "GET /", "DataAnalysis-v0": "0"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--action", help="what each step does; default: something light, like ls")
    parser.add_argument(
        "--max", type=int, default=10000, metavar="N", help="machines; default: 10000"
    )
    parser.add_argument(
        "--slowest", type=float, default=5, metavar="SECONDS", help="for a step of all; default: 5"
    )
    parser.add_argument(
        "--steps-per-second", type=float, metavar="RATE", help="tell how many hosts this needs"
    )
    add_env_flags(parser)
    add_json_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    most = config.whole_number("--max", arguments.max, 1, MAX_ENVS)
    slowest = config.seconds("--slowest", arguments.slowest)
    if (wanted := arguments.steps_per_second) is not None and not 0 < wanted < math.inf:
        raise ArgumentError(f"--steps-per-second must be above 0, not {wanted}")
    action = arguments.action or _LIGHT_ACTIONS.get(arguments.env, "ls")
    options = EnvOptions.take_from(family_of(arguments.env), chosen_env_options(arguments), {})
    limits = {"max_episode_steps": None, "step_timeout": max(60, 10 * slowest), **options.limits}
    options = dataclasses.replace(options, warm_spares=False, limits=limits)

    with (
        closing(Trial(options, most, action, slowest)) as trial,
        tqdm(total=most, unit=" machines", disable=None, leave=False) as bar,
    ):
        report = trial.run(bar.update)
    report["emulated"] = "EMULATED_HOST" in os.environ
    report["hosts"] = wanted and math.ceil(wanted / report["steps_per_second"])
    print_result(arguments, report, _format(report, wanted, slowest))
    return 0


def _format(report: dict[str, Any], wanted: float | None, slowest: float) -> str:
    lines = ["machines  MiB each  PSS each  start ms  step ms  all step ms  steps/s"]
    row = "{:>8,}{:>10}{:>10.1f}{:>10.1f}{:>9.1f}{:>13,.1f}{:>9,.0f}"
    for machines, memory, *rest in (level.values() for level in report["levels"]):
        lines.append(row.format(machines, "-" if memory is None else f"{memory:.1f}", *rest))
    reached = report["reached"]
    how = "measured" if report["holds"] <= reached else f"worked out from {reached:,}"
    host = " (on an emulated host)" if report["emulated"] else ""
    lines += [
        f"\nbackend     {report['backend']}{host}",
        f"holds       {report['holds']:,} machines ({how}); an env with a warm spare takes two",
        f"bottleneck  {report['bottleneck']} {report['error']}".rstrip(),
        "room        " + ", ".join(f"{name} {count:,}" for name, count in report["room"].items()),
        f"            (the CPUs' room is how many can each take a step in {slowest:g} s)",
        f"rate        {report['steps_per_second']:,.0f} steps a second, when it is full",
    ]
    if wanted:
        lines.append(f"hosts       {report['hosts']:,} for {wanted:,.0f} such steps a second")
    return "\n".join(lines)
