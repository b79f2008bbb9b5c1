"""Run a recording again, and name the first step of each episode that differs."""

import argparse
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium
from tqdm import tqdm

import agentenv
from agentenv._host.config import BACKENDS
from agentenv.cli.flags import add_json_flag
from agentenv.cli.output import print_result
from agentenv.engine.vector.single import MachineEnv, engine_of
from agentenv.envs.registration import is_registered
from agentenv.evaluation.replaying import Difference, first_difference
from agentenv.evaluation.trajectories import Row, read_header, read_rows


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, help="the recording's folder")
    parser.add_argument("--episode", type=int, metavar="N", help="only this one, counted from 0")
    parser.add_argument(
        "--tasks", metavar="PATH", help="in place of those that it was recorded with"
    )
    parser.add_argument("--ignore-frames", action="store_true", help="pages blink and animate")
    parser.add_argument("--backend", choices=BACKENDS)
    add_json_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    with _make_env(arguments) as env:
        outcomes = dict(_replay_each(env, arguments))
    if not outcomes:
        raise agentenv.ArgumentError(
            f"{arguments.path} has no such episode that has a seed and no fault"
        )
    differences = [
        {"episode": number, **found._asdict()} for number, found in outcomes.items() if found
    ]
    lines = []
    for each in differences:
        lines.append(f"Episode {each['episode']}, step {each['step']}:")
        lines.append(textwrap.indent(each["what"], "  "))
    lines.append(f"{len(outcomes) - len(differences)} of {len(outcomes)} episodes are the same.")
    data = {"replayed": len(outcomes), "differences": differences}
    print_result(arguments, data, "\n".join(lines))
    return int(bool(differences))


def _make_env(arguments: argparse.Namespace) -> gymnasium.Env[Any, Any]:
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
        return agentenv.make(env_id, **options | given)
    return gymnasium.make(env_id, **options)


def _replay_each(
    env: gymnasium.Env[Any, Any], arguments: argparse.Namespace
) -> Iterator[tuple[int, Difference | None]]:
    """An episode with no seed, or one that a fault ended, cannot come again."""
    episodes = tqdm(read_rows(arguments.path), disable=None, leave=False, unit="episode")
    for number, episode in enumerate(episodes):
        can_repeat = episode["seed"] is not None and not episode["error"]
        if can_repeat and arguments.episode in (None, number):
            frames, rewards = not arguments.ignore_frames, not _depends_on_time(env, episode)
            yield number, first_difference(env, episode, with_frames=frames, with_rewards=rewards)


def _depends_on_time(env: gymnasium.Env[Any, Any], episode: Row) -> bool:
    if not isinstance(env, MachineEnv):
        return False
    return bool(engine_of(env).options.find_task(episode["task"]).time_penalty)
