"""What a save of episodes holds.

It has an item for each env, under its id, and one for each group's start that some members have
played and others have yet to play.
"""

import enum
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from agentenv._host.storage import fingerprint
from agentenv.engine.engine import Engine
from agentenv.engine.request import EpisodeRequest
from agentenv.engine.seeds import task_index
from agentenv.errors import TaskError
from agentenv.machines.provisioning.launch_spec import Group
from agentenv.sandbox.saving.items import Facts
from agentenv.tasks.digest import portable_digest_of

KIND = "episodes"
_ENVS_NAMED = 8


class Phase(enum.StrEnum):
    NO_EPISODE = enum.auto()
    NOT_BEGUN = enum.auto()  # There is no machine to go on from, so it starts anew.
    PLAYING = enum.auto()
    OVER = enum.auto()


def options_of(engine: Engine) -> Facts:
    """Those without which an episode would not go on as it began."""
    options = engine.options
    return {
        "backend": engine.backend,
        "env": type(options.family).__qualname__,
        "frame_shape": list(options.family.frame_shape or ()),
        "group_size": engine.group_size,
        "num_envs": engine.group_size and engine.size,  # Groups' ids depend on it.
        "obs_type": options.obs_type,
        "max_observation_bytes": options.max_observation_bytes,
        "variation": list(options.variation),
        "surprises": dict(options.surprises),
    }


def task_digest(engine: Engine, request: EpisodeRequest) -> str:
    """Empty if its files are gone, which need not keep its episode from going on."""
    tasks = engine.options.tasks
    with suppress(TaskError):
        return portable_digest_of(request.task or tasks[task_index(request.seed, len(tasks))])
    return ""


def warn_of(failures: Mapping[int, Exception], what: str) -> None:
    if failures:
        env_ids = ", ".join(map(str, list(failures)[:_ENVS_NAMED]))
        more = f" and {len(failures) - _ENVS_NAMED} more" if len(failures) > _ENVS_NAMED else ""
        cause = next(iter(failures.values()))
        message = f"The episodes of these envs {what}: {env_ids}{more}. {cause}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def group_of(facts: Facts) -> Group | None:
    if not (group := facts.get("group")):
        return None
    series, *rest = group
    return Group(tuple(series) if isinstance(series, list) else series, *rest)


def awaited_starts(envs: Iterable[Facts]) -> dict[str, Group]:
    """By their keys. A set-up need not repeat, so members that lag must get the others' start."""
    series: dict[Any, list[tuple[int, Group, int]]] = {}
    for facts in envs:
        if (group := group_of(facts)) and group.stride:
            series.setdefault(group.series, []).append((group.id, group, facts["seeds"][0]))
    starts = {}
    for members in series.values():
        newest, group, root = max(members)
        for group_id in range(newest, min(members)[0], -group.stride):
            starts[f"start-{fingerprint(root, group_id)}"] = group._replace(id=group_id, member=0)
    return starts
