"""Turns what a verifier or a reward callable said into a score, or the reason why there is none."""

import math
import statistics
import traceback
from collections.abc import Mapping
from typing import Any, NamedTuple

from agentenv._core.channel import Reply
from agentenv._frozen import Frozen
from agentenv.backends.client import describe_exit
from agentenv.tasks.reports import check_score, read_score
from agentenv.tasks.task import Task

# Above this, a shell means "could not run it" or "it died of a signal".
_HIGHEST_VERDICT = 125

NO_PARTS: Frozen[float] = Frozen()


class Grade(NamedTuple):
    """A score with its named parts, or else an `error`."""

    score: float = 0.0
    parts: Frozen[float] = NO_PARTS
    error: str = ""
    output: str = ""  # the verifier's


NO_VERIFIER = Grade(error="The task has no verifier")


def _weigh(score: float | dict[str, float], weights: Mapping[str, float]) -> Grade:
    if isinstance(score, float):
        if weights:
            raise ValueError("it has no named parts, and the task has weights")
        return Grade(score)
    if missing := [part for part in weights if part not in score]:
        raise ValueError(f"it lacks the part {missing[0]!r}, which has a weight")
    if weights:  # Rounded, so that weights which add up to 1 can earn 1.
        total = round(math.fsum(weight * score[part] for part, weight in weights.items()), 12)
    else:
        total = score.get("reward", statistics.fmean(score.values()))
    return Grade(total, Frozen(score))


def grade_verdict(task: Task, reply: Reply) -> Grade:
    split = max(len(reply.data) - reply.arg, 0)
    output, written = reply.data[:split].decode(errors="replace"), reply.data[split:]

    if (
        reply.failed
        or reply.timed_out
        or reply.signalled
        or not 0 <= reply.status <= _HIGHEST_VERDICT
    ):
        failure = describe_exit(reply, task.verify_timeout)
    elif not reply.has_reward:
        return Grade(float(reply.status == 0), output=output)
    else:
        try:  # A reward callable has the last word, so the weights are for its parts.
            return _weigh(read_score(written), {} if task.reward else task.weights)._replace(
                output=output
            )
        except (ValueError, TypeError, OverflowError) as error:
            failure = f"wrote {written[:200].decode(errors='replace')!r} as its reward: {error}"
    return Grade(error=f"The verifier {failure}\n{output}".rstrip(), output=output)


def grade_reward(task: Task, returned: Any) -> Grade:
    """For what the task's reward callable returned."""
    try:
        return _weigh(check_score(returned), task.weights)
    except Exception:
        return failed_reward()


def failed_reward() -> Grade:
    """For the exception that is being handled."""
    return Grade(error=f"The reward callable failed\n{traceback.format_exc(limit=-5)}".rstrip())
