"""Tell whether tasks are sound.

For each task and seed: the solution scores 1, doing nothing fails, a forged reward fails, the score
repeats, and the same seed gives the same start.
"""

import argparse
import json
import textwrap
from collections.abc import Iterator, Sequence

from tqdm import tqdm

import agentenv
from agentenv.cli.flags import add_json_flag, add_machine_flags, add_network_flags, env_options
from agentenv.cli.terminal import printable
from agentenv.config import whole_number
from agentenv.evaluation.soundness import ENV_COUNT, Report, check
from agentenv.tasks.loading import name_at
from agentenv.vector.env import MachineVectorEnv
from agentenv.vector.single import engine_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path",
        nargs="?",
        help="a task's file, a folder of them, or a built-in task's name; default: the env's own",
    )
    parser.add_argument(
        "--seeds", type=int, default=2, metavar="N", help="for each task; default: 2"
    )
    parser.add_argument(
        "--step-timeout", type=float, metavar="SECONDS", help="default: the task's, or 10"
    )
    parser.add_argument("--env", default="Terminal-v0", metavar="ID", help="default: Terminal-v0")
    add_machine_flags(parser)
    add_network_flags(parser)
    add_json_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    seeds = range(whole_number("--seeds", arguments.seeds, 1, 10**6))
    options = {
        "tasks": arguments.path,
        "autoreset_mode": "Disabled",
        "warm_spares": False,
        **env_options(arguments),
    }
    if arguments.step_timeout is not None:
        options["step_timeout"] = arguments.step_timeout
    reports = []
    with agentenv.make_vec(arguments.env, ENV_COUNT, **options) as envs:
        for report in _check_each(envs, engine_of(envs).options.tasks, seeds):
            reports.append(report)
            if not arguments.json:
                tqdm.write(printable(_format(report)))
    sound = sum(not report.problems for report in reports)
    if arguments.json:
        print(json.dumps({"sound": sound, "tasks": [r._asdict() for r in reports]}, indent=2))
    else:
        warned = sum(bool(report.warnings) for report in reports if not report.problems)
        note = f", {warned} of them with warnings" if warned else ""
        print(f"\n{sound} of {len(reports)} tasks are sound{note}.")
    return 0 if sound == len(reports) else 1


def _check_each(
    envs: MachineVectorEnv, tasks: Sequence[agentenv.Task], seeds: range
) -> Iterator[Report]:
    for index in tqdm(range(len(tasks)), disable=None, leave=False, unit="task"):
        try:
            task = tasks[index]
        except agentenv.TaskError as error:
            yield Report(name_at(tasks, index), [str(error)], [])
        else:
            yield check(envs, task, seeds)


def _format(report: Report) -> str:
    notes = [*report.problems, *(f"Warning: {warning}" for warning in report.warnings)]
    heading = f"{'FAILED' if report.problems else 'ok':<7}{report.task}"
    return "\n".join([heading, *(textwrap.indent(note, " " * 9) for note in notes)])
