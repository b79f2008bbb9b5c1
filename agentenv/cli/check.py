"""Tell whether tasks are sound.

For each task and seed: the solution scores 1, doing nothing fails, the score repeats, and the same
seed gives the same start. With the first seed, the known cheats are played too. A task is sound,
failed, or untested if no cheat applied to its language. The exit status is 1 if any has failed.
"""

import argparse
import sys
import textwrap
from contextlib import ExitStack
from pathlib import Path

from tqdm import tqdm

from agentenv._host.config import whole_number
from agentenv.cli.flags import (
    add_json_flag,
    add_machine_flags,
    add_network_flags,
    add_parsers_flag,
    env_options,
    tasks_at,
)
from agentenv.cli.keeping import KeptRows, Result
from agentenv.cli.output import print_result, printable
from agentenv.evaluation.soundness import CANNOT_START, MAX_SEEDS, CheckResult, checking

_VERDICTS = ("sound", "failed", "untested")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path",
        nargs="?",
        help="a task's file, a folder of them, a file of rows, or a built-in task's name; "
        "default: the env's own",
    )
    parser.add_argument("--quick", action="store_true", help="play no cheats")
    parser.add_argument(
        "--keep",
        type=Path,
        metavar="FILE",
        help="write the rows that do not fail, as JSONL; after a kill, the same command goes on",
    )
    add_parsers_flag(parser)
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
    options = env_options(arguments)
    if arguments.step_timeout is not None:
        options["step_timeout"] = arguments.step_timeout
    settings = arguments.env, seeds, arguments.quick, arguments.parsers, options
    tasks = tasks_at(arguments.path, arguments)
    with ExitStack() as stack:
        kept = arguments.keep and stack.enter_context(KeptRows(tasks, arguments.keep, settings))
        options = {"tasks": tasks, **options}
        total, check = stack.enter_context(
            checking(arguments.env, seeds, arguments.workers, arguments.quick, options)
        )
        earlier = [kept and kept.earlier_result(index) for index in range(total)]
        results = check(index for index in range(total) if not earlier[index])
        rows, done = [], sum(map(bool, earlier))
        bar = stack.enter_context(
            tqdm(total=total, initial=done, disable=None, leave=False, unit="task")
        )
        for index, known in enumerate(earlier):
            rows.append(row := known or _as_json(next(results)))
            if kept:
                has_started = not any(CANNOT_START in problem for problem in row["problems"])
                kept.add(index, row, will_repeat=has_started)
            if not (known or arguments.json):
                bar.write(printable(_format(row, arguments.quick)))
                sys.stdout.flush()
            bar.update(not known)
    counts = {name: sum(row["verdict"] == name for row in rows) for name in _VERDICTS}
    print_result(arguments, {**counts, "tasks": rows}, _summary(arguments, rows, counts, done))
    return 1 if counts["failed"] else 0


def _summary(
    arguments: argparse.Namespace, rows: list[Result], counts: dict[str, int], earlier: int
) -> str:
    passed = len(rows) - counts["failed"]
    warned = sum(bool(row["warnings"]) for row in rows if row["verdict"] == "sound")
    note = f", {warned} of them with warnings" if warned else ""
    untested = f" Untested: {counts['untested']}." if counts["untested"] else ""
    summary = f"{counts['sound']} of {len(rows)} tasks are sound{note}.{untested}"
    if arguments.quick:
        summary = f"{passed} of {len(rows)} tasks pass the quick check."
    resumed = f" An earlier run had checked {earlier}." if earlier else ""
    kept = f" {arguments.keep} has {passed} rows." if arguments.keep else ""
    return f"\n{summary}{resumed}{kept}"


def _as_json(result: CheckResult) -> Result:
    lists = {name: getattr(result, name) for name in ("reasons", "problems", "warnings", "tried")}
    return {"task": result.task.name, "verdict": result.verdict, **lists}


def _format(row: Result, is_quick: bool) -> str:
    verdict, reasons = row["verdict"].replace("failed", "FAILED"), row["reasons"]
    if is_quick and verdict == "untested":
        verdict, reasons = "passed", reasons[1:]
    indented = (textwrap.indent(reason, " " * 11) for reason in reasons)
    return "\n".join([f"{verdict:<9}{row['task']}", *indented])
