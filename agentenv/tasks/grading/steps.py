"""The score of a task with steps, from the grades of those that were played."""

import math
from collections.abc import Mapping, Sequence

from agentenv.tasks.grading.scores import Grade, weigh_verdict
from agentenv.tasks.task import Task, conventions_of


def _rewards(grade: Grade) -> Mapping[str, float]:
    """Harbor calls a bare number `reward`."""
    return grade.parts or {"reward": grade.score}


def unmet_minimum(step: Task, grade: Grade) -> str:
    """Why the task stops after this step, or nothing."""
    rewards = _rewards(grade)
    for key, least in conventions_of(step).min_reward.items():
        if rewards.get(key, -math.inf) < least:
            return f"Its {key} is below the min_reward of {least:g}."
    return ""


def combine(task: Task, grades: Sequence[Grade], count: int) -> Grade:
    """Over `count` steps, of which those without a grade earn nothing."""
    is_final = conventions_of(task).step_strategy == "final"
    played = [_rewards(grade) for grade in grades]
    if is_final:
        parts = {key: value if len(played) == count else 0.0 for key, value in played[-1].items()}
    else:
        keys = dict.fromkeys(key for rewards in played for key in rewards)
        parts = {key: sum(rewards.get(key, 0) for rewards in played) / count for key in keys}
    story = " ".join(f"Step {n}: {grade.reason}" for n, grade in enumerate(grades, 1))
    if len(grades) < count:
        story += " Steps that it did not reach count as 0."
    try:
        whole = weigh_verdict(task, parts)
    except ValueError as error:
        return grades[-1]._replace(error=f"The steps' reward is no score: {error}")
    rule = "The last step's" if is_final else "The mean"
    reason = f"{story} {rule} of {count} is {whole.score:g}."
    return grades[-1]._replace(score=whole.score, parts=whole.parts, reason=reason)
