"""For harnesses that work through an episode's sandbox, and take a step only to be graded."""

import shlex
import signal
from typing import Any

from agentenv._core import MAX_ANSWER
from agentenv.errors import ArgumentError
from agentenv.sandbox.commands import ExecResult
from agentenv.tasks.loading import one_task
from agentenv.tasks.task import Task, next_steps

_SUBMIT = "/dev/agentenv/submit"

PROBE = ":"  # Where even this cannot run, the agent can do no more, and its work is graded.


def episode_options(task: Any) -> dict[str, Any]:
    """For an env whose first step is graded, whatever the policy has done to its shell."""
    if isinstance(found := one_task(task), Task) and next_steps(found):
        raise ArgumentError(
            f"The task {found.name!r} has several steps, and this harness plays only one. "
            "Play it in an env, or with Harbor's own command line."
        )
    return {"tasks": [found], "max_episode_steps": 1, "warm_spares": False}


def shows_damage(done: ExecResult | None) -> bool:
    """Whether a command, by not starting (None) or by being killed, calls for a try of `PROBE`."""
    return not done or done.exit_code == -signal.SIGKILL


def submission(answer: str) -> str:
    """That step's action. What cannot be an answer, such as a long patch, is left out."""
    fits = "\0" not in answer and len(answer.encode(errors="replace")) <= MAX_ANSWER
    return f"{_SUBMIT} {shlex.quote(answer)}" if fits else _SUBMIT


def result_of(step: tuple[Any, Any, bool, bool, dict[str, Any]]) -> dict[str, Any]:
    """After a fault of ours there is no reward, and `error` says why."""
    _, reward, _, _, info = step
    facts = {key: info[key] for key in ("task", "seed", "success", "error")}
    return {"reward": None if info["error"] else float(reward), **facts}
