"""Plays a recorded episode again, and finds the steps and sandbox calls that differ."""

import difflib
import itertools
import json
import math
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from agentenv.engine.vector.single import MachineEnv, engine_of
from agentenv.evaluation.recorded_episode import events_of, is_unfinished
from agentenv.evaluation.replayed_calls import RESULT_KEYS, CallPlayer
from agentenv.evaluation.trajectories import (
    FRAME_NAME,
    Row,
    as_columns,
    from_columns,
    with_every_column,
)

_DIFF_LINES = 20


class Difference(NamedTuple):
    """Where a replay left its recording."""

    step: int  # 0 is the reset
    what: str
    call: int | None = None  # if it is in one of those after that step, counted from the first

    def __str__(self) -> str:
        place = f"call {self.call}" if self.call else f"step {self.step}"
        return f"{place}:\n{textwrap.indent(self.what, '  ')}"


class Compared(NamedTuple):
    """What must be the same, besides the ending and whether a call works."""

    output: bool = True
    frames: bool = True
    rewards: bool = True


def _as_action(space: gymnasium.Space[Any], recorded: Any) -> Any:
    is_array = isinstance(recorded, list) and space.shape is not None
    return np.array(recorded, space.dtype) if is_array else recorded


def _lines(step: Row, *, with_frames: bool) -> list[str]:
    if not step["observation_is_json"]:
        return list(step["observation"].split("\n"))
    text = json.dumps(from_columns("observation", step), indent=1, sort_keys=True)
    return (text if with_frames else FRAME_NAME.sub("", text)).replace("\\n", "\n").split("\n")


def _diff(before: list[str], after: list[str]) -> str:
    changes = difflib.unified_diff(before, after, "recorded", "replayed", lineterm="", n=1)
    return "\n".join(line[:200] for line in itertools.islice(changes, _DIFF_LINES))


class Replay:
    """One episode of the recording in `folder`. Closing it kills the processes that it spawned."""

    def __init__(
        self, env: gymnasium.Env[Any, Any], folder: Path, episode: Row, compared: Compared
    ) -> None:
        self._env, self.episode, self._compared = env, episode, compared
        self._calls = CallPlayer(folder, lambda: env.get_wrapper_attr("sandbox"))
        self.close = self._calls.close
        self.events = list(events_of(with_every_column(episode)))
        """Its start, its steps and its calls, in their order."""

    def play(self, count: int | None = None, *, grades_last: bool = True) -> Iterator[Difference]:
        """Play that many events, or all. Unless it `grades_last`, the last one is not graded."""
        step, call, events = -1, 0, self.events[:count]
        for at, event in enumerate(events):
            self._calls.let_run(event["elapsed"] - event["seconds"] - events[at - 1]["elapsed"])
            if "call" in event:
                call += 1
                if what := self._call(call, event):
                    yield Difference(step, what, call)
                continue
            step += 1
            is_held = not grades_last and event is events[-1]
            what, is_over = (
                self._step(step, event, is_held) if step else (self._reset(event), False)
            )
            if what:
                yield Difference(step, what)
            if is_over:
                return

    def _reset(self, start: Row) -> str:
        episode, env = self.episode, self._env
        options = {"task": episode["task"]} if episode["task"] else None
        observation, _ = env.reset(seed=episode["seed"], options=options)
        # `evaluate` ends one whose policy has stopped, and a replay lacks the policy's own time.
        if episode["failure_reason"] in ("step_limit", "time_limit") and isinstance(
            env, MachineEnv
        ):
            engine_of(env).limit_steps(0, episode["length"])
        return self._compare(start, observation)

    def _step(self, number: int, step: Row, is_held: bool) -> tuple[str, bool]:
        """Also whether the episode has ended."""
        episode, env = self.episode, self._env
        if is_held:
            engine_of(env).grader.is_held = True
        action = _as_action(env.action_space, from_columns("action", step))
        observation, reward, terminated, truncated, info = env.step(action)
        is_over = bool(terminated or truncated)
        has_end = episode["failure_reason"] != "gave_up" and not is_unfinished(episode)
        is_last = number == episode["length"] and has_end
        if is_held:
            return "" if is_over and not is_last else self._compare(step, observation), is_over
        if change := self._compare(step, observation):
            return change, is_over
        if is_over != is_last:
            return "The episode goes on." if is_last else "The episode ends early.", is_over
        if self._compared.rewards and not math.isclose(reward, step["reward"] or 0, abs_tol=1e-9):
            return f"The reward is {float(reward):g}, and was {step['reward']}.", is_over
        if is_last and bool(info.get("success", episode["success"])) != episode["success"]:
            return f"Success is {info['success']}, and was not.", is_over
        return "", is_over

    def _compare(self, recorded: Row, observation: Any) -> str:
        before, after = (
            _lines(step, with_frames=self._compared.frames)
            for step in (recorded, as_columns("observation", observation))
        )
        is_same = before == after or not self._compared.output
        return "" if is_same else f"The observation differs.\n{_diff(before, after)}"

    def _call(self, number: int, call: Row) -> str:
        result = self._calls.play(number, call)
        if ("error" in result) != ("error" in call):
            if "error" in result:
                return f"The {call['call']} failed: {result['error']}"
            return f"The {call['call']} works, and had failed: {call['error']}"
        for key in RESULT_KEYS if self._compared.output else ():
            if call.get(key) != result.get(key):
                before, after = (str(each.get(key)).split("\n") for each in (call, result))
                return f"The {key} of {call['call']} differs.\n{_diff(before, after)}"
        return ""
