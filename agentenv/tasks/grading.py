"""Turns what a verifier or a reward callable said into a score, or the reason why there is none."""

import math
import statistics
import traceback
from collections.abc import Mapping
from typing import NamedTuple

from agentenv._core import lib
from agentenv._core.channel import Reply
from agentenv._frozen import Frozen
from agentenv.backends.base import Machine
from agentenv.config import StrPath
from agentenv.errors import UsageError
from agentenv.sandbox.files import read_file
from agentenv.sandbox.recipe import describe_ending
from agentenv.tasks.examination import read_answer
from agentenv.tasks.outcome import Outcome
from agentenv.tasks.reports import check_score, read_score
from agentenv.tasks.task import Task

# Above this, a shell means "could not run it" or "it died of a signal".
_HIGHEST_VERDICT = 125

NO_PARTS: Frozen[float] = Frozen()


class Grade(NamedTuple):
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

    if reply.flags & ~lib.WIRE_HAS_REWARD or not 0 <= reply.status <= _HIGHEST_VERDICT:
        problem = describe_ending(reply, task.verify_timeout)
    elif not reply.flags & lib.WIRE_HAS_REWARD:
        return Grade(float(reply.status == 0), output=output)
    else:
        try:  # A reward callable has the last word, so the weights are for its parts.
            return _weigh(read_score(written), {} if task.reward else task.weights)._replace(
                output=output
            )
        except (ValueError, TypeError, OverflowError) as error:
            problem = f"wrote {written[:200].decode(errors='replace')!r} as its reward: {error}"
    return Grade(error=f"The verifier {problem}\n{output}".rstrip(), output=output)


def ask_callable(
    task: Task, machine: Machine, verdict: Grade | None, *, seed: int, steps: int, observation: str
) -> Grade:
    """The task's reward callable runs here, on the trainer's thread."""
    assert task.reward
    is_open = True

    def read(path: StrPath, max_bytes: int) -> bytes:
        if not is_open:
            raise UsageError("An outcome's files can be read only while its callable runs")
        return read_file(machine, path, max_bytes, lib.WIRE_READ_DIRECT)

    answer = read_answer(machine).decode(errors="replace")
    score, parts, _, output = verdict or (None, NO_PARTS, "", "")
    try:
        outcome = Outcome(seed, steps, answer, observation, score, parts, output, read)
        grade = _weigh(check_score(task.reward(outcome)), task.weights)
    except Exception:
        grade = Grade(
            error=f"The reward callable failed\n{traceback.format_exc(limit=-5)}".rstrip()
        )
    finally:
        is_open = False
    return grade._replace(parts=grade.parts or parts, output=output)
