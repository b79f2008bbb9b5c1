"""Tell whether tasks are sound.

For each task and seed: the solution scores 1, doing nothing fails, the score repeats, and the same
seed gives the same start. With the first seed, the known cheats are played too. A task is sound,
failed, or untested if no cheat applied to its language. The exit status is 1 if any has failed.
"""

import argparse
import textwrap
from typing import Any

from tqdm import tqdm

from agentenv._host.config import whole_number
from agentenv.cli.flags import add_json_flag, add_machine_flags, add_network_flags, env_options
from agentenv.cli.output import print_result, printable
from agentenv.evaluation.soundness import MAX_SEEDS, CheckResult, checking

_VERDICTS = ("sound", "failed", "untested")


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
    parser.add_argument(
        "--workers",
        type=int,
        metavar="N",
        help="episodes at once; default: two for each core, up to 16",
    )
    parser.add_argument("--env", default="Terminal-v0", metavar="ID", help="default: Terminal-v0")
    add_machine_flags(parser)
    add_network_flags(parser)
    add_json_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    seeds = range(whole_number("--seeds", arguments.seeds, 1, MAX_SEEDS))
    if arguments.workers is not None:
        whole_number("--workers", arguments.workers, 1, 1024)
    options = {"tasks": arguments.path, **env_options(arguments)}
    if arguments.step_timeout is not None:
        options["step_timeout"] = arguments.step_timeout
    rows = []
    with checking(arguments.env, seeds, arguments.workers, options) as (total, results):
        for result in tqdm(results, total=total, disable=None, leave=False, unit="task"):
            rows.append(_as_json(result))
            if not arguments.json:
                tqdm.write(printable(_format(result)))
    counts = {name: sum(row["verdict"] == name for row in rows) for name in _VERDICTS}
    warned = sum(bool(row["warnings"]) for row in rows if row["verdict"] == "sound")
    note = f", {warned} of them with warnings" if warned else ""
    untested = f" Untested: {counts['untested']}." if counts["untested"] else ""
    summary = f"\n{counts['sound']} of {total} tasks are sound{note}.{untested}"
    print_result(arguments, {**counts, "tasks": rows}, summary)
    return 1 if counts["failed"] else 0


def _as_json(result: CheckResult) -> dict[str, Any]:
    lists = {name: getattr(result, name) for name in ("reasons", "problems", "warnings", "tried")}
    return {"task": result.task.name, "verdict": result.verdict, **lists}


def _format(result: CheckResult) -> str:
    heading = f"{result.verdict.replace('failed', 'FAILED'):<9}{result.task.name}"
    return "\n".join([heading, *(textwrap.indent(reason, " " * 11) for reason in result.reasons)])
