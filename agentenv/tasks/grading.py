"""Turns a verifier's reply into a reward, or into the reason why there is none."""

import math
import re
from typing import NamedTuple

from agentenv._core import lib
from agentenv._core.channel import Reply
from agentenv.sandbox.supply import describe_ending
from agentenv.tasks.task import Task

_NUMBER = re.compile(rb"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*")

# Above this, a shell means "could not run it" or "it died of a signal".
_HIGHEST_VERDICT = 125


class Grade(NamedTuple):
    reward: float = 0.0
    error: str = ""


NO_VERIFIER = Grade(error="The task has no verifier")


def grade(task: Task, reply: Reply) -> Grade:
    split = max(len(reply.data) - reply.arg, 0)
    output, written = reply.data[:split].decode(errors="replace"), reply.data[split:]

    if reply.flags & ~lib.WIRE_HAS_REWARD or not 0 <= reply.status <= _HIGHEST_VERDICT:
        problem = describe_ending(reply, task.verify_timeout)
    elif not reply.flags & lib.WIRE_HAS_REWARD:
        return Grade(float(reply.status == 0))
    elif _is_reward(written):
        return Grade(float(written))
    else:
        problem = f"wrote {written.decode(errors='replace')!r} as its reward, not a finite number"
    return Grade(error=f"The verifier {problem}\n{output}".rstrip())


def _is_reward(written: bytes) -> bool:
    whole = len(written) < lib.WIRE_MAX_REWARD
    return whole and bool(_NUMBER.fullmatch(written)) and math.isfinite(float(written))
