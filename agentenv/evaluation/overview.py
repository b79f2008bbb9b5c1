"""What a report knows of a whole recording: a summary of each episode, its groups and figures."""

import collections
import functools
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from agentenv.errors import ArgumentError
from agentenv.evaluation.recorded_episode import is_unfinished, locate_all
from agentenv.evaluation.statistics import SUMMARISED, summarise
from agentenv.evaluation.trajectories import Row, group_of_attempts, read_header

_Item = TypeVar("_Item")

_MAX_K = 1024
_MAX_ERROR_CHARACTERS = 300


def spread_evenly(items: Sequence[_Item], most: int) -> list[_Item]:
    """At most that many, from the first to the last."""
    places = np.linspace(0, len(items) - 1, min(most, len(items)))
    return [items[at] for at in places.round().astype(int)]


class Group:
    """Episodes whose rewards a trainer compares. An episode that has no group is one alone."""

    def __init__(self, members: list[Row]) -> None:
        self.members = members
        self.first = members[0]
        self.rewards = [member["reward"] for member in members if not member["error"]]

    @property
    def is_comparable(self) -> bool:
        return len(self.rewards) > 1

    @property
    def has_equal_rewards(self) -> bool:
        """Then every advantage is zero, and GRPO learns nothing from it."""
        return self.is_comparable and min(self.rewards) == max(self.rewards)

    @property
    def successes(self) -> int:
        return sum(member["success"] and not member["error"] for member in self.members)

    @property
    def all_succeeded(self) -> bool:
        return self.successes == len(self.rewards)

    @functools.cached_property
    def mean(self) -> float:
        return statistics.fmean(self.rewards or [0])

    @property
    def std(self) -> float:
        return float(np.std(self.rewards or [0]))


class Overview:
    """It reads the recording once, and keeps no steps, output or tests.

    With a `task`, it has only that task's episodes, which keep their numbers.
    """

    def __init__(self, folder: Path, task: str | None = None) -> None:
        self.folder, self.task = folder, task
        self.header = read_header(folder)
        self.is_evaluation = "policy" in self.header
        self.episodes: list[Row] = []
        self.unfinished: list[Row] = []  # They count in no figure and no group.
        for number, (location, episode) in enumerate(locate_all(folder)):
            if task in (None, episode["task"]):
                kind = self.unfinished if is_unfinished(episode) else self.episodes
                kind.append(self._summary(episode) | {"number": number, "location": location})
        if task is not None and not (self.episodes or self.unfinished):
            raise ArgumentError(f"{folder} has no episode of the task {task!r}")
        self.figures = summarise(self.episodes, _MAX_K if self.is_evaluation else 0)
        # CartPole, for one, never says whether an episode succeeded.
        self.has_outcomes = any(e["success"] or e["failure_reason"] for e in self.episodes)

        members = collections.defaultdict(list)
        for episode in self.episodes:
            members[episode["group"] or episode["number"]].append(episode)
        self._all_groups = [Group(each) for each in members.values()]
        self.groups = [group for group in self._all_groups if len(group.members) > 1]
        self.comparable = [group for group in self.groups if group.is_comparable]
        self.suspects = _mark_suspects(self.episodes)

    def _summary(self, episode: Row) -> Row:
        output, group = episode["verifier_output"], episode["group"]
        if self.is_evaluation:  # The first release wrote no group.
            group = group_of_attempts(episode["task"], episode["seed"])
        return {key: episode[key] for key in SUMMARISED} | {
            "error": episode["error"][:_MAX_ERROR_CHARACTERS],
            "group": group,
            "is_explained": output is not None,
            "has_output": bool(output and output.strip()),
            "has_tests": episode["tests"] != "{}",
            "suspicion": "",
        }

    def sample(self, most: int) -> list[Group]:
        """Up to `most` episodes, in whole groups, spread from the first to the last.

        Groups that have a suspect or a fault come first, for up to a quarter of them each.
        """
        chosen: dict[int, Group] = {}

        def choose(groups: list[Group], share: int) -> None:
            room = most - sum(len(group.members) for group in chosen.values())
            groups = [group for group in groups if group.first["number"] not in chosen]
            total = sum(len(group.members) for group in groups)
            count = max(min(share, room) * len(groups) // max(total, 1), 1)
            spread = spread_evenly(groups, count)
            for group in spread[-1:] + spread[:-1]:  # The newest must not be the one left out.
                if len(group.members) <= room or (room and not chosen):
                    chosen[group.first["number"]] = group
                    room = max(room - len(group.members), 0)

        for key in ("suspicion", "error") if most < len(self.episodes) else ():
            choose([g for g in self._all_groups if any(m[key] for m in g.members)], most // 4)
        choose(self._all_groups, most)
        return [chosen[number] for number in sorted(chosen)]


def _mark_suspects(episodes: Sequence[Row]) -> list[Row]:
    """A verifier that the policy ends early exits with 0, but leaves less behind than usual."""
    successes = [episode for episode in episodes if episode["success"] and episode["is_explained"]]
    for key, suspicion in (
        ("has_output", "The verifier printed nothing, unlike in other successes at this task."),
        ("has_tests", "The verifier reported no tests, unlike in other successes at this task."),
    ):
        usual = {episode["task"] for episode in successes if episode[key]}
        for episode in successes:
            if episode["task"] in usual and not episode[key]:
                episode["suspicion"] = suspicion
    return [episode for episode in successes if episode["suspicion"]]
