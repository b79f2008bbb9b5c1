"""Checks a save against an engine, starts its machines, and only then replaces the episodes."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple

from agentenv.engine.engine import Engine
from agentenv.engine.episode_ids import EpisodeIds
from agentenv.engine.executor import Checkpoint, Revival
from agentenv.engine.request import EpisodeRequest, Start
from agentenv.engine.saving.contents import (
    KIND,
    Phase,
    awaited_starts,
    group_of,
    options_of,
    task_digest,
    warn_of,
)
from agentenv.engine.seeds import Seeds, task_index
from agentenv.engine.slot import Position
from agentenv.errors import ArgumentError, ArgumentTypeError, SnapshotError
from agentenv.images.cache.folders import Lease
from agentenv.machines.provisioning.launch_spec import Group
from agentenv.sandbox.saving.items import Facts
from agentenv.sandbox.saving.store import NoSaveError, Save
from agentenv.tasks.digest import portable_digest_of
from agentenv.tasks.loading import files_of
from agentenv.tasks.task import Task


class Loaded(NamedTuple):
    """What `load` adds to an env's info."""

    steps: int = 0
    done: bool = False
    lost_processes: tuple[str, ...] = ()
    state: Any = None


def load(
    engine: Engine,
    url: Any,
    name: Any,
    env_ids: Sequence[int] | None,
    tasks: Iterable[Task] | None,
    *,
    continues_ids: bool,
) -> dict[int, Loaded]:
    """Put these envs, or all, where they were saved. If it refuses, they are as before.

    Unless it `continues_ids`, later episodes get new ids, since many envs may load one save.
    """
    engine.table.check_usable()
    source, candidates = Save(KIND, url, name), _listed(tasks)
    source.open()
    saved = sorted(int(key) for key in source.keys if key.isdigit())
    if env_ids is None and saved and saved[-1] >= engine.size:
        raise SnapshotError(
            f"The save at {source.url} needs {saved[-1] + 1} envs, and this has {engine.size}"
        )
    if lacking := set(env_ids or ()) - set(saved):
        raise NoSaveError(f"Env {min(lacking)} has not been saved at {source.url}")
    every = {int(key): each for key, each in source.facts([*map(str, saved)]).items()}
    facts = every if env_ids is None else {env_id: every[env_id] for env_id in env_ids}
    positions = {}
    for env_id, own in facts.items():
        _check_options(engine, own["options"], source.url)
        positions[env_id] = position = _position_of(engine, env_id, own, candidates)
        if not continues_ids:
            positions[env_id] = position._replace(ids=engine.position(env_id).ids)

    series = {group.series for each in facts.values() if (group := group_of(each))}
    starts = {k: g for k, g in awaited_starts(every.values()).items() if g.series in series}
    revived = _revive(engine, source, facts, positions, starts)
    loaded = dict.fromkeys(range(engine.size) if env_ids is None else env_ids, Loaded())
    engine.loaded_places = {i: (facts.get(i, {}).get("place"), i not in revived) for i in loaded}
    for env_id, own in facts.items():
        engine.move_to(env_id, position := positions[env_id])
        if env_id not in revived:
            is_at_start = own["phase"] != Phase.PLAYING or not own["steps"]
            loaded[env_id] = Loaded(state=own["state"] if is_at_start else None)
            continue
        engine.adopt(env_id, checkpoint := revived[env_id], position.episode_id)
        lost = tuple(own["played"].get("lost_processes", ()))
        loaded[env_id] = Loaded(checkpoint.steps, checkpoint.is_over, lost, own["state"])
    _start_the_rest(engine, [env_id for env_id in loaded if env_id not in revived], positions)
    for env_id in revived:
        engine.prefetch(env_id)
    return loaded


def _listed(tasks: Any) -> list[Task]:
    listed = [tasks] if not isinstance(tasks, Iterable) else list(tasks)
    if not all(each is None or isinstance(each, Task) for each in listed):
        raise ArgumentTypeError(f"tasks must be a Task or a list of them, not {tasks!r:.80}")
    return list(filter(None, listed))


def _check_options(engine: Engine, saved: Facts, url: str) -> None:
    for name, ours in options_of(engine).items():
        if (theirs := saved[name]) != ours:
            raise SnapshotError(
                f"The save at {url} has the {name} {theirs!r}, and this is {ours!r}"
            )


def _position_of(engine: Engine, env_id: int, facts: Facts, candidates: list[Task]) -> Position:
    request = EpisodeRequest(0)
    if facts["phase"] != Phase.NO_EPISODE:
        task = _find_task(engine, env_id, facts, candidates)
        request = EpisodeRequest(facts["seed"], task, group_of(facts))
    seeds, ids = Seeds(*facts["seeds"]), EpisodeIds(*facts["ids"])
    return Position(request, facts.get("episode_id", ""), seeds, facts["episode_count"], ids)


def _find_task(engine: Engine, env_id: int, facts: Facts, candidates: list[Task]) -> Task | None:
    """Nothing, if it is the one that the seed chooses."""
    tasks, name, digest = engine.options.tasks, facts["task"], facts["task_digest"]

    def is_it(task: Task) -> bool:
        return not digest or portable_digest_of(task) == digest

    is_chosen = EpisodeRequest(facts["seed"]).task_name(tasks) == name
    if is_chosen and (not digest or is_it(tasks[task_index(facts["seed"], len(tasks))])):
        return None
    named = [task for task in candidates if task.name == name]
    if not (files := files_of(tasks)):
        named += (task for task in tasks if task.name == name)
    elif not any(map(is_it, named)):
        with suppress(ArgumentError):
            named.append(files.find(name))
    if task := next(filter(is_it, named), None):
        return task
    if facts["phase"] == Phase.OVER:
        return Task("", name=name)
    if named:
        raise SnapshotError(f"The task {name!r} of env {env_id} has changed since it was saved")
    raise SnapshotError(
        f"Env {env_id} was saved in the task {name!r}, which this env lacks. If `reset` was given "
        "that task, give it to `load` too, in `tasks`."
    )


def _revive(
    engine: Engine,
    source: Save,
    facts: Mapping[int, Facts],
    positions: Mapping[int, Position],
    starts: Mapping[str, Group],
) -> dict[int, Checkpoint]:
    """What each env is to adopt, if it has an episode to go on with."""
    played = {
        str(env_id): each["played"]
        for env_id, each in facts.items()
        if each["phase"] in (Phase.PLAYING, Phase.OVER)
    }
    with closing(Lease()) as lease:
        items, incoming = source.fetch(played | source.facts(source.keys & starts.keys()), lease)
        revivals = {}
        for env_id in map(int, played):
            own, (request, episode_id, *_) = facts[env_id], positions[env_id]
            checkpoint = Checkpoint(
                request,
                own["steps"],
                own["age_ms"],
                items[str(env_id)],
                own["phase"] == Phase.OVER,
            )
            revivals[env_id] = Revival(checkpoint, episode_id)
        groups = {
            group: start
            for key, group in starts.items()
            if (start := items.get(key))
            and start.facts["task_digest"]
            == task_digest(engine, EpisodeRequest(start.facts["seed"]))
        }
        revived = engine.executor.revive(revivals, groups, incoming)
    failures = {env_id: each for env_id, each in revived.items() if isinstance(each, Exception)}
    warn_of(failures, "start anew, since no machine can start from what the policy left")
    return {
        env_id: revivals[env_id].checkpoint._replace(content=content)
        for env_id, content in revived.items()
        if env_id not in failures
    }


def _start_the_rest(engine: Engine, env_ids: list[int], saved: Mapping[int, Position]) -> None:
    """One that was not saved begins an episode that none of its group has played."""
    size, new = engine.group_size or 1, {}
    for env_id in env_ids:
        if (own := saved.get(env_id)) and own.episode_id:
            engine.start(env_id, own.request, episode_id=own.episode_id)
            continue
        first = env_id - env_id % size
        if members := [saved[i] for i in range(first, first + size) if i in saved]:
            leader = max(members, key=lambda member: member.episode_count)
            engine.move_to(env_id, leader._replace(ids=engine.position(env_id).ids))
        new[env_id] = Start()
    engine.async_reset(new)
    engine.finish_autoreset(env_ids)
