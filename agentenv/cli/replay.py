"""Run a recording again, and name the first step of each episode that differs.

With --shell, replay one episode, and open a terminal on its machine or where it is graded.
"""

import argparse
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import gymnasium
from tqdm import tqdm

import agentenv
from agentenv._host.config import BACKENDS
from agentenv.cli.flags import add_json_flag, add_parsers_flag, tasks_at
from agentenv.cli.output import print_result
from agentenv.cli.replay_shell import only_episode, open_shell
from agentenv.engine.vector.single import MachineEnv, engine_of
from agentenv.envs.registration import is_registered
from agentenv.evaluation.recorded_episode import is_unfinished, locate_all
from agentenv.evaluation.replaying import Compared, Difference, Replay
from agentenv.evaluation.trajectories import Row, read_header


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, help="the recording's folder")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--episode", type=int, metavar="N", help="only this one, counted from 0")
    which.add_argument("--id", help="only the one with this episode_id")
    parser.add_argument("--shell", action="store_true", help="open a terminal on its machine")
    parser.add_argument("--grading", action="store_true", help="open it where the verifier runs")
    where = parser.add_mutually_exclusive_group()
    where.add_argument(
        "--step", type=int, metavar="N", help="open it after this step; 0 is the start"
    )
    where.add_argument("--call", type=int, metavar="N", help="open it after this sandbox call")
    parser.add_argument(
        "--tasks", metavar="PATH", help="in place of those that it was recorded with"
    )
    add_parsers_flag(parser)
    parser.add_argument("--ignore-frames", action="store_true", help="pages blink and animate")
    parser.add_argument("--ignore-output", action="store_true", help="compare rewards and endings")
    parser.add_argument("--backend", choices=BACKENDS)
    add_json_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.shell:
        return _open_shell(arguments)
    if arguments.grading or (arguments.step, arguments.call) != (None, None):
        raise agentenv.ArgumentError("--grading, --step and --call need --shell")
    with _make_env(arguments) as env:
        outcomes = dict(_replay_each(env, arguments))
    if not outcomes:
        raise agentenv.ArgumentError(
            f"{arguments.path} has no such episode that has a seed, its start and no fault"
        )
    differences, lines = [], []
    for number, found in outcomes.items():
        if found:
            columns = {name: each for name, each in found._asdict().items() if each is not None}
            differences.append({"episode": number, **columns})
            lines.append(f"Episode {number}, {found}")
    lines.append(f"{len(outcomes) - len(differences)} of {len(outcomes)} episodes are the same.")
    data = {"replayed": len(outcomes), "differences": differences}
    print_result(arguments, data, "\n".join(lines))
    return int(bool(differences))


def _make_env(arguments: argparse.Namespace, **changes: Any) -> gymnasium.Env[Any, Any]:
    header = read_header(arguments.path)
    env_id, options = header["env_id"], header["options"]
    given = {name: value for name in ("tasks", "backend") if (value := getattr(arguments, name))}
    missing = [name for name in header["left_out"] if name not in given]
    if missing or env_id not in gymnasium.registry:
        hint = " Give them as files, with --tasks." if missing == ["tasks"] else ""
        raise agentenv.ArgumentError(
            f"The recording lacks its env's {', '.join(missing) or 'code'}.{hint}"
        )
    if is_registered(env_id):
        options |= given | changes
        if arguments.parsers and isinstance(options.get("tasks"), str):
            options["tasks"] = tasks_at(options["tasks"], arguments)
        return agentenv.make(env_id, **options)
    if arguments.shell:
        raise agentenv.ArgumentError(f"{env_id} has no machine to open a shell on")
    return gymnasium.make(env_id, **options)


def _chosen(arguments: argparse.Namespace) -> Iterator[tuple[int, Row]]:
    for number, (_, episode) in enumerate(locate_all(arguments.path)):
        if arguments.episode in (None, number) and arguments.id in (None, episode["episode_id"]):
            yield number, episode
            if arguments.episode is not None:
                return


def _replay_of(env: gymnasium.Env[Any, Any], arguments: argparse.Namespace, episode: Row) -> Replay:
    output, frames = not arguments.ignore_output, not arguments.ignore_frames
    compared = Compared(output, frames, rewards=not _depends_on_time(env, episode))
    return Replay(env, arguments.path, episode, compared)


def _replay_each(
    env: gymnasium.Env[Any, Any], arguments: argparse.Namespace
) -> Iterator[tuple[int, Difference | None]]:
    """An episode with no seed or no start, or one that a fault ended, cannot come again."""
    is_named = (arguments.episode, arguments.id) != (None, None)
    for number, episode in tqdm(_chosen(arguments), disable=None, leave=False, unit="episode"):
        can_repeat = episode["seed"] is not None and not (episode["error"] or episode["first_step"])
        if can_repeat and (is_named or not is_unfinished(episode)):
            with closing(_replay_of(env, arguments, episode)) as replay:
                yield number, next(replay.play(), None)


def _depends_on_time(env: gymnasium.Env[Any, Any], episode: Row) -> bool:
    if not isinstance(env, MachineEnv):
        return False
    return bool(engine_of(env).options.find_task(episode["task"]).time_penalty)


def _open_shell(arguments: argparse.Namespace) -> int:
    number, episode = only_episode(lambda: _chosen(arguments))
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise agentenv.ArgumentError("--shell needs a terminal")
    env = _make_env(arguments, episode_timeout=None, warm_spares=False)
    with closing(env), closing(_replay_of(env, arguments, episode)) as replay:
        return open_shell(engine_of(env), replay, number, arguments)
