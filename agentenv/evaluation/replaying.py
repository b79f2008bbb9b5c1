"""Plays a recorded episode again, and finds the first step that differs."""

import difflib
import itertools
import json
import math
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from agentenv.engine.vector.single import MachineEnv, engine_of
from agentenv.evaluation.trajectories import FRAME_NAME, Row, as_columns, from_columns

_DIFF_LINES = 20


class Difference(NamedTuple):
    """Where a replay first left its recording."""

    step: int  # 0 is the reset
    what: str


def _as_action(space: gymnasium.Space[Any], recorded: Any) -> Any:
    is_array = isinstance(recorded, list) and space.shape is not None
    return np.array(recorded, space.dtype) if is_array else recorded


def _lines(step: Row, *, with_frames: bool) -> list[str]:
    if not step["observation_is_json"]:
        return list(step["observation"].split("\n"))
    text = json.dumps(from_columns("observation", step), indent=1, sort_keys=True)
    return (text if with_frames else FRAME_NAME.sub("", text)).replace("\\n", "\n").split("\n")


def _compare(recorded: Row, observation: Any, *, with_frames: bool) -> str:
    before, after = (
        _lines(step, with_frames=with_frames)
        for step in (recorded, as_columns("observation", observation))
    )
    changes = difflib.unified_diff(before, after, "recorded", "replayed", lineterm="", n=1)
    return "\n".join(line[:200] for line in itertools.islice(changes, _DIFF_LINES))


def first_difference(
    env: gymnasium.Env[Any, Any], episode: Row, *, with_frames: bool, with_rewards: bool
) -> Difference | None:
    options = {"task": episode["task"]} if episode["task"] else None
    observation, _ = env.reset(seed=episode["seed"], options=options)
    start, *steps = episode["steps"]
    if episode["failure_reason"] == "step_limit" and isinstance(env, MachineEnv):
        engine_of(env).limit_steps(0, len(steps))  # `evaluate` ends one whose policy has stopped.
    if change := _compare(start, observation, with_frames=with_frames):
        return Difference(0, f"The observation differs.\n{change}")
    for number, step in enumerate(steps, start=1):
        action = _as_action(env.action_space, from_columns("action", step))
        observation, reward, terminated, truncated, info = env.step(action)
        if change := _compare(step, observation, with_frames=with_frames):
            return Difference(number, f"The observation differs.\n{change}")
        is_last = number == len(steps) and episode["failure_reason"] != "gave_up"
        if (terminated or truncated) != is_last:
            what = "The episode goes on." if is_last else "The episode ends early."
            return Difference(number, what)
        if with_rewards and not math.isclose(reward, step["reward"] or 0, abs_tol=1e-9):
            return Difference(number, f"The reward is {float(reward):g}, and was {step['reward']}.")
        if is_last and bool(info.get("success", episode["success"])) != episode["success"]:
            return Difference(number, f"Success is {info['success']}, and was not.")
    return None
