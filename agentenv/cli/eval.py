"""Score a policy on tasks.

The policy is `solution`, `random`, or MODULE:FUNCTION, found from the working directory.
"""

import argparse
from typing import Any

import agentenv
from agentenv._host.config import whole_number
from agentenv.cli.flags import add_env_flags, add_json_flag, chosen_env_options, import_module
from agentenv.cli.output import print_result

_ERROR_LINES = 8  # A crash's whole output would push the table off the screen.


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
        tasks = options["tasks"] if arguments.parsers else agentenv.load_tasks(arguments.tasks)
        _, options["tasks"] = agentenv.split(tasks, arguments.held_out)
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
    print_result(arguments, result, _format(result))
    return 0 if result["episodes"] else 1


def _find_policy(name: str) -> Any:
    module, colon, function = name.rpartition(":")
    if name in ("solution", "random"):
        return name
    if not colon or module.endswith(".py"):
        raise agentenv.ArgumentError(
            f"The policy is solution, random or MODULE:FUNCTION (with no .py), not {name!r}"
        )
    try:
        return getattr(import_module(module), function)
    except (ImportError, AttributeError, ValueError) as error:
        raise agentenv.ArgumentError(f"Could not load the policy {name}: {error}") from error


def _format_row(figures: dict[str, Any], *, with_faults: bool) -> str:
    success, means, faults = " " * 23, " " * 15, ""
    if figures["episodes"]:
        interval = "{:.0%} to {:.0%}".format(*figures["interval"])
        success = f"{figures['success_rate']:>9.0%}{interval:>14}"
        means = f"{figures['reward']['mean']:>8.2f}{figures['steps']['mean']:>7.1f}"
    if with_faults:
        rate = figures["faults_as_failures"]["success_rate"]
        faults = f"{sum(figures['faults'].values()):>8}{rate:>13.0%}"
    return f"{figures['episodes']:>8}{success}{faults}{means}  {_counts(figures['failures'])}"


def _counts(by_reason: dict[str, int]) -> str:
    return ", ".join(f"{count} {reason}" for reason, count in by_reason.items())


def _pass_rates(figures: dict[str, Any]) -> str:
    return ", ".join(f"pass@{k} {rate:.0%}" for k, rate in figures["pass_at"].items())


def _format(result: dict[str, Any]) -> str:
    rows = [*result["tasks"].items(), ("all", result)]
    width, with_faults = max(len(name) for name, _ in rows) + 2, bool(result["faults"])
    faults = "  faults  with faults" if with_faults else ""
    lines = [f"{'task':<{width}}episodes  success  95% interval{faults}  reward  steps  failures"]
    for name, figures in rows:
        lines.append(f"{name:<{width}}{_format_row(figures, with_faults=with_faults)}".rstrip())
    if len(result["pass_at"]) > 1:
        lines.append(f"\n{_pass_rates(result)}")
    if with_faults:
        if len(result["faults_as_failures"]["pass_at"]) > 1:
            lines.append(f"\nWith faults: {_pass_rates(result['faults_as_failures'])}")
        lines.append(f"\nFaults: {_counts(result['faults'])}")
        lines.append('"With faults" counts them as failures. The other figures leave them out.')
        error = f"The first: {result['first_error']}".splitlines()
        lines += error[:_ERROR_LINES]
        if len(error) > _ERROR_LINES:
            lines.append(f"[{len(error) - _ERROR_LINES} more lines, which --json gives]")
    if result["resumed"]:
        lines.append(f"\n{result['resumed']} of these were in the recording, and not played again.")
    return "\n".join(lines)
