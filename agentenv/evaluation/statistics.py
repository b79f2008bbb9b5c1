"""Figures for a set of episodes."""

import collections
import math
import statistics
from collections.abc import Iterable, Sequence

from agentenv.evaluation.trajectories import Row

_Z = 1.959964  # for 95%


def wilson_interval(rate: float, count: int) -> list[float]:
    spread = _Z * math.sqrt(rate * (1 - rate) / count + (_Z / count / 2) ** 2)
    centre, scale = rate + _Z**2 / count / 2, 1 + _Z**2 / count
    return [max((centre - spread) / scale, 0.0), min((centre + spread) / scale, 1.0)]


def pass_at(k: int, outcomes: Sequence[bool]) -> float:
    """The chance that any of k attempts succeeds, without bias (Chen et al., 2021)."""
    return 1 - math.comb(len(outcomes) - sum(outcomes), k) / math.comb(len(outcomes), k)


def _spread(values: Sequence[float]) -> Row:
    return {
        "mean": statistics.fmean(values),
        "std": statistics.pstdev(values),
        "min": min(values),
        "max": max(values),
    }


def _figures(episodes: Sequence[Row]) -> Row:
    """A fault says nothing of the policy, so it is in no figure but its own count."""
    fair = [episode for episode in episodes if not episode["error"]]
    figures: Row = {
        "episodes": len(fair),
        "failures": dict(
            collections.Counter(e["failure_reason"] for e in fair if not e["success"])
        ),
        "faults": dict(collections.Counter(e["failure_reason"] for e in episodes if e["error"])),
        "first_error": next((e["error"] for e in episodes if e["error"]), ""),
        **dict.fromkeys(("success_rate", "interval", "reward", "steps")),
        "pass_at": {},
    }
    problems = collections.defaultdict(list)
    for episode in fair:
        problems[episode["task"], episode["seed"]].append(episode["success"])
    if not fair:
        return figures
    # Attempts at one problem are alike, so the interval counts problems.
    rate = statistics.fmean(map(statistics.fmean, problems.values()))
    most = min(map(len, problems.values()))
    return figures | {
        "success_rate": rate,
        "interval": wilson_interval(rate, len(problems)),
        "pass_at": {
            str(k): statistics.fmean(pass_at(k, each) for each in problems.values())
            for k in range(1, most + 1)
        },
        "reward": _spread([episode["reward"] for episode in fair]),
        "steps": _spread([episode["length"] for episode in fair]),
    }


def summarise(episodes: Iterable[Row]) -> Row:
    by_task = collections.defaultdict(list)
    for episode in episodes:
        by_task[episode["task"]].append(episode)
    overall = _figures([episode for each in by_task.values() for episode in each])
    return {**overall, "tasks": {name: _figures(by_task[name]) for name in sorted(by_task)}}
