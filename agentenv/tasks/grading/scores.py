"""Turns what a verifier or a reward callable said into a score, and the reason for it."""

import math
import statistics
import traceback
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from agentenv._core.channel import Reply
from agentenv._host.frozen import Frozen
from agentenv.machines.guest.api import describe_exit
from agentenv.tasks.grading.listed_tests import name_some, statuses
from agentenv.tasks.grading.reports import Report, Score, check_score, read_reward_file
from agentenv.tasks.task import Repository, Task, conventions_of, listed_tests

# Above this, a shell means "could not run it" or "it died of a signal".
_HIGHEST_VERDICT = 125
_LOG_END_BYTES = 4096

NO_PARTS: Frozen[float] = Frozen()
NO_TESTS: Frozen[str] = Frozen()


class Grade(NamedTuple):
    """A score with its named parts and its reason, or else an `error`."""

    score: float = 0.0
    parts: Frozen[float] = NO_PARTS
    error: str = ""
    output: str = ""  # the verifier's
    tests: Frozen[str] = NO_TESTS
    reason: str = ""
    fault: str = "verifier_fault"  # the kind of `error`
    reward: float = 0.0  # what the step pays: the gain in score, less the penalties
    instruction: str | None = None  # of the task's next step, if one has just begun
    patch: str = ""  # of the policy's changes to a repository


NO_VERIFIER = Grade(error="The task has no verifier")


def _weigh(score: Score, weights: Mapping[str, float], source: str) -> Grade:
    """`source` begins the reason, as in "The verifier wrote"."""
    if isinstance(score, float):
        if weights:
            raise ValueError("it has no named parts, and the task has weights")
        return Grade(score, reason=f"{source} {score:g}.")
    if missing := [part for part in weights if part not in score]:
        raise ValueError(f"it lacks the part {missing[0]!r}, which has a weight")
    if weights:  # Rounded, so that weights which add up to 1 can earn 1.
        total = round(math.fsum(weight * score[part] for part, weight in weights.items()), 12)
        rule = "their weighted sum"
    elif "reward" in score:
        total, rule = score["reward"], "the part called reward"
    else:
        total, rule = statistics.fmean(score.values()), "their mean"
    return Grade(total, Frozen(score), reason=f"{source} named parts, and {rule} is {total:g}.")


def weigh_verdict(task: Task, score: Score, *, is_whole: bool = True) -> Grade:
    """Raises ValueError where the parts do not fit the task.

    The weights are for whatever has the last word: not one step of several, nor a verifier that a
    reward callable follows.
    """
    if task.reward or not is_whole:
        return _weigh(score, {}, "The verifier wrote")
    keys = list(score) if isinstance(score, dict) and not task.weights else []
    if not conventions_of(task).averages_parts and len(keys) > 1 and "reward" not in keys:
        raise ValueError(  # Harbor reports each key alone, and they are often counts.
            f"it has the keys {', '.join(map(repr, keys)):.400}, and none is 'reward'. Write that "
            f"key, or choose one: dataclasses.replace(task, weights={{{keys[0]!r:.80}: 1}})"
        )
    return _weigh(score, task.weights, "The verifier wrote")


def grade_verdict(task: Task, reply: Reply, refusal: str, is_whole: bool) -> Grade:
    """`refusal` says why the reward file was not read, if it was not."""
    split = max(len(reply.data) - reply.arg, 0)
    output, written = reply.data[:split].decode(errors="replace"), reply.data[split:]

    if refusal:
        return Grade(error=f"The verifier's reward file cannot be read: {refusal}", output=output)
    if (repository := conventions_of(task).repository) and not reply.failed:
        output += written[-_LOG_END_BYTES:].decode(errors="replace")
        return _grade_log(task, repository, reply, written)._replace(output=output)
    if listed_tests(task) and not reply.failed:
        return _grade_by_lists(task, reply, written)._replace(output=output)
    ending = describe_exit(reply, task.verify_timeout)
    if not _ended_well(reply):
        failure = ending
    elif not reply.has_reward:
        return Grade(float(reply.status == 0), output=output, reason=f"The verifier {ending}.")
    else:
        try:
            return _grade_file(task, read_reward_file(written), is_whole)._replace(output=output)
        except (ValueError, TypeError, OverflowError) as error:
            failure = f"wrote {written[:200].decode(errors='replace')!r} as its reward: {error}"
    return Grade(error=f"The verifier {failure}\n{output}".rstrip(), output=output)


def _ended_well(reply: Reply) -> bool:
    has_status = not (reply.failed or reply.timed_out or reply.signalled)
    return has_status and 0 <= reply.status <= _HIGHEST_VERDICT


def _grade_file(task: Task, content: Score | Report, is_whole: bool) -> Grade:
    if not isinstance(content, Report):
        return weigh_verdict(task, content, is_whole=is_whole)
    grade, tests = weigh_verdict(task, content.share, is_whole=is_whole), statuses(content.cases)
    reason = f"{content.passed:,} of {content.total:,} tests passed."
    if others := [name for name, status in tests.items() if status != "passed"]:
        reason += f" These did not: {name_some(others, tests)}."
    return grade._replace(tests=Frozen(tests), reason=reason)


def _report_of(task: Task, reply: Reply, written: bytes) -> Report | str:
    """Or else what the verifier did instead."""
    if not (_ended_well(reply) and reply.has_reward):
        return f"{describe_exit(reply, task.verify_timeout)}, with no finished report of tests"
    try:
        content = read_reward_file(written)
    except (ValueError, TypeError) as error:
        return f"wrote a report that cannot be read: {error}"
    return content if isinstance(content, Report) else "wrote a score, and not a report of tests"


def without_report(task: Task, reason: str) -> Grade:
    """A plain 0, with any listed tests missing."""
    return Grade(tests=Frozen(statuses((), listed_tests(task))), reason=reason)


def _grade_by_lists(task: Task, reply: Reply, written: bytes) -> Grade:
    """The policy's code runs in the tests, and can cause any ending. So none is a fault."""
    if isinstance(report := _report_of(task, reply, written), str):
        return without_report(task, f"The verifier {report}.")
    tests = statuses(report.cases, listed_tests(task))
    return _by_tests(task, tests, [name for name in listed_tests(task) if tests[name] != "passed"])


def _grade_log(task: Task, repository: Repository, reply: Reply, written: bytes) -> Grade:
    if not _ended_well(reply):
        return without_report(task, f"The verifier {describe_exit(reply, task.verify_timeout)}.")
    return _by_tests(task, *repository.judge.rule(written.decode(errors="replace"), task))


def _by_tests(task: Task, tests: Mapping[str, str], unmet: Sequence[str]) -> Grade:
    fields = dict.fromkeys(task.fail_to_pass, "fail_to_pass")
    fields |= dict.fromkeys(task.pass_to_pass, "pass_to_pass")
    shortfalls = [
        f"{len(names):,} of {len(getattr(task, field)):,} {field} tests did not pass: "
        f"{name_some(names, tests)}."
        for field in ("fail_to_pass", "pass_to_pass")
        if (names := [name for name in unmet if fields.get(name) == field])
    ]
    if others := [name for name in unmet if name not in fields]:
        shortfalls.append(
            f"{len(others):,} tests ended otherwise than expected: {name_some(others, tests)}."
        )
    success = (
        f"Every listed test passed: {len(task.fail_to_pass):,} fail_to_pass and "
        f"{len(task.pass_to_pass):,} pass_to_pass."
        if fields
        else f"All {len(tests):,} tests ended as expected."
    )
    return Grade(float(not unmet), tests=Frozen(tests), reason=" ".join(shortfalls) or success)


def grade_reward(task: Task, returned: Any) -> Grade:
    """For what the task's reward callable returned."""
    try:
        return _weigh(check_score(returned), task.weights, "The reward callable returned")
    except Exception:
        return failed_reward()


def failed_reward() -> Grade:
    """For the exception that is being handled."""
    return Grade(error=f"The reward callable failed\n{traceback.format_exc(limit=-5)}".rstrip())
