"""Says why a task's own solution failed, from how its episode went."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from agentenv._host import config
from agentenv.tasks.grading.downloads import lacks_a_download
from agentenv.tasks.task import Task

_RELEASED = re.compile(r"Taken from the policy because the solution changes them: .*?\.(?=\s|$)")
_WITHHELD = re.compile(r"Not taken from the policy: (.*?)\.(?=\s|$)")


class Play(NamedTuple):
    """An episode that was played to its end."""

    reward: float
    info: Mapping[str, Any]  # of its last step
    output: str  # of its last action that printed anything
    timed_out: bool  # whether any action did

    @property
    def success(self) -> bool:
        return bool(self.info["success"])

    @property
    def error(self) -> str:
        return str(self.info["error"])


def released_paths(play: Play) -> list[str]:
    """What grading says of the programs and test files that it took because the task needs them."""
    return _RELEASED.findall(play.info["reward_reason"])[:1]


def _causes(task: Task, play: Play, written: Iterable[str]) -> Iterator[str]:
    if play.timed_out:
        yield "It was stopped at its time-out: raise the task's step_timeout, or --step-timeout."
    elif play.info["failure_reason"] in ("step_limit", "time_limit"):
        yield f"It did not finish within the episode's {play.info['failure_reason']}."
    if lacks_a_download(play.output):
        yield "It tries to download something that it cannot reach. See docs/network.md."
    solution = task.solution if isinstance(task.solution, str) else "submit"
    if "submit" not in solution and "ANSWER" in task.verify:
        yield "It never runs `submit ANSWER`."
    copied = tuple(f"{artifact}/" for artifact in task.artifacts)
    if copied and (left := [path for path in written if not f"{path}/".startswith(copied)]):
        yield f"It wrote {', '.join(left[:3])}, which grading does not see, outside the artifacts."
    if withheld := _WITHHELD.search(play.info["reward_reason"]):
        yield (
            f"Grading did not see its changes to {withheld[1]}. If one is the work, name it in "
            'protected, as "!PATH", or have the verifier run it with `untrusted`.'
        )

    tests = play.info["tests"]
    missing = [name for name, status in tests.items() if status == "missing"]
    reported = [name for name, status in tests.items() if status != "missing"]
    if missing and (nearest := config.nearest(missing[0], reported[:5000])):
        found = "an error for" if tests[nearest] == "error" else "a test named"
        yield f"The report has no test {missing[0]!r}, but {found} {nearest!r}."


def explain_failure(task: Task, play: Play, written: Iterable[str]) -> str:
    """The causes that can be told, and then all that was said. It has `written` those files."""
    said = [play.output[-1000:], play.info["reward_reason"], play.info["verifier_output"]]
    lines = [f"The solution scores {play.reward:g}, not 1.", *_causes(task, play, written)]
    lines += [play.error] if play.error else said
    return "\n".join(line.rstrip() for line in lines if line.strip())
