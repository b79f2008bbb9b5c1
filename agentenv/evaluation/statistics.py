"""Figures for a set of episodes."""

import collections
import math
import statistics
from collections.abc import Iterable, Sequence

from agentenv.evaluation.trajectories import Row

SUMMARISED = ("task", "seed", "reward", "success", "failure_reason", "error", "length")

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


def _success_figures(episodes: Sequence[Row], max_k: float) -> Row:
    """Attempts at one problem are alike, so the rate and its interval count problems."""
    problems = collections.defaultdict(list)
    for number, episode in enumerate(episodes):
        problem = number if episode["seed"] is None else (episode["task"], episode["seed"])
        problems[problem].append(episode["success"] and not episode["error"])
    if not problems:
        return {"episodes": 0, "success_rate": None, "interval": None, "pass_at": {}}
    rate = statistics.fmean(map(statistics.fmean, problems.values()))
    most = int(min(max_k, *map(len, problems.values())))
    return {
        "episodes": len(episodes),
        "success_rate": rate,
        "interval": wilson_interval(rate, len(problems)),
        "pass_at": {
            str(k): statistics.fmean(pass_at(k, each) for each in problems.values())
            for k in range(1, most + 1)
        },
    }


def _figures(episodes: Sequence[Row], max_k: float) -> Row:
    """Leaving faults out can skew a rate, so success is given both ways."""
    fair = [episode for episode in episodes if not episode["error"]]
    return {
        **_success_figures(fair, max_k),
        "faults_as_failures": _success_figures(episodes, max_k),
        "reward": _spread([episode["reward"] for episode in fair]) if fair else None,
        "steps": _spread([episode["length"] for episode in fair]) if fair else None,
        "failures": dict(
            collections.Counter(e["failure_reason"] for e in fair if not e["success"])
        ),
        "faults": dict(collections.Counter(e["failure_reason"] for e in episodes if e["error"])),
        "first_error": next((e["error"] for e in episodes if e["error"]), ""),
    }


def summarise(episodes: Iterable[Row], max_k: float = math.inf) -> Row:
    """The figures of all episodes, and of each task's. pass@k goes no further than `max_k`."""
    by_task = collections.defaultdict(list)
    for episode in episodes:
        by_task[episode["task"]].append(episode)
    overall = _figures([episode for each in by_task.values() for episode in each], max_k)
    return {**overall, "tasks": {name: _figures(by_task[name], max_k) for name in sorted(by_task)}}
