"""Run the built-in tasks on many machines, with a scripted policy."""

import argparse
import collections
import os
import statistics
import sys
import time
from typing import Any

from tqdm import tqdm

import agentenv
from agentenv._host.config import whole_number
from agentenv.cli.flags import add_json_flag, add_machine_flags, machine_options
from agentenv.cli.output import print_result
from agentenv.engine.vector.env import MachineVectorEnv

_ECHO_SECONDS = 1.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--num-envs", type=int, default=16, metavar="N", help="default: 16")
    parser.add_argument("--episodes", type=int, default=400, metavar="N", help="default: 400")
    add_machine_flags(parser)
    add_json_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    episodes = whole_number("--episodes", arguments.episodes, 1, 10**9)
    options = {"step_timeout": 60, "max_episode_steps": None, **machine_options(arguments)}
    with agentenv.make_vec("Terminal-v0", arguments.num_envs, **options) as envs:
        print(f"Starting {envs.num_envs} {envs.backend} machines", file=sys.stderr)
        report = {"backend": envs.backend, "machines": envs.num_envs}
        report |= _play(envs, episodes)
        report["echo_steps_per_second"] = _echo_rate(envs)
    report["emulated"] = "EMULATED_HOST" in os.environ
    print_result(arguments, report, _format(report))
    return 0 if report["mean_reward"] == 1 else 1


def _play(envs: MachineVectorEnv, episodes: int) -> dict[str, Any]:
    """In each episode, look around and then type the task's solution."""
    solutions = {task.name: task.solution for task in agentenv.builtin_tasks()}
    rewards: dict[str, list[float]] = collections.defaultdict(list)
    errors: list[str] = []
    envs.reset(seed=0)

    start = time.perf_counter()
    started, steps = min(envs.num_envs, episodes), 0
    envs.send(["ls -A"] * started, env_ids=range(started))
    interval = 0.1 if sys.stderr.isatty() else 2
    with tqdm(total=episodes, unit=" episodes", mininterval=interval) as bar:
        while bar.n < episodes:
            _, reward, terminated, truncated, info = envs.recv()
            actions: dict[int, str | None] = {}
            for row, env_id in enumerate(info["env_id"].tolist()):
                is_new = info["exit_code"][row] == -1 and not truncated[row]
                steps += not is_new
                task = info["task"][row]
                if not (terminated[row] or truncated[row]):
                    actions[env_id] = "ls -A" if is_new else f"{solutions[task]}\nsubmit"
                    continue
                rewards[task].append(float(reward[row]))
                errors += filter(None, [info["error"][row]])
                bar.update()
                if started < episodes:
                    started += 1
                    actions[env_id] = None  # This step resets the env.
            envs.send(list(actions.values()), env_ids=list(actions))
    elapsed = time.perf_counter() - start

    return {
        "episodes": episodes,
        "mean_reward": sum(map(sum, rewards.values())) / episodes,
        "tasks": {
            name: {"episodes": len(rewards[name]), "mean_reward": statistics.fmean(rewards[name])}
            for name in solutions
            if name in rewards
        },
        "errors": errors,
        "resets_per_second": episodes / elapsed,
        "steps_per_second": steps / elapsed,
    }


def _echo_rate(envs: MachineVectorEnv) -> float:
    envs.reset()
    actions, steps, start = ["echo hello"] * envs.num_envs, 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < _ECHO_SECONDS:
        envs.step(actions)
        steps += envs.num_envs
    return steps / elapsed


def _format(report: dict[str, Any]) -> str:
    def rate(key: str) -> str:
        return f"{report[key]:,.{int(report[key] < 100)}f}"

    timing = " (on an emulated host)" if report["emulated"] else ""
    return "\n".join(
        [
            f"\n{'task':<20}{'episodes':>9}{'reward':>8}",
            *(
                f"{name:<20}{task['episodes']:>9}{task['mean_reward']:>8.2f}"
                for name, task in report["tasks"].items()
            ),
            *(f"error: {error}" for error in report["errors"]),
            f"\nbackend          {report['backend']}, {report['machines']} machines{timing}",
            f"mean reward      {report['mean_reward']:.2f} over {report['episodes']} episodes",
            f"resets a second  {rate('resets_per_second')}, with set-up, two steps and grading",
            f"steps a second   {rate('steps_per_second')} in those episodes, "
            f"{rate('echo_steps_per_second')} of `echo` alone",
        ]
    )
