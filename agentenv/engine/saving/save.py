"""Describes envs, has their machines captured, and writes what is new."""

import json
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from agentenv._core import SlotState
from agentenv.engine.engine import Engine
from agentenv.engine.request import EpisodeRequest
from agentenv.engine.saving.contents import (
    KIND,
    Phase,
    awaited_starts,
    options_of,
    task_digest,
    warn_of,
)
from agentenv.errors import ArgumentTypeError, UsageError
from agentenv.sandbox.saving.items import Facts, Item
from agentenv.sandbox.saving.store import Save


def save(engine: Engine, url: Any, name: Any, states: Mapping[int, Any]) -> None:
    """Save the envs that `states` has. The others stay as they were last saved."""
    table = engine.table
    table.check_usable()
    if pending := list(filter(table.is_pending, states)):
        raise UsageError(
            f"Env {min(pending)} has a step in flight: call recv(), or leave it out of env_ids"
        )
    if all(table.state(env_id) is SlotState.EMPTY for env_id in range(engine.size)):
        raise UsageError("There is no episode to save: call reset() or load() first")
    try:
        states = dict(zip(states, json.loads(json.dumps(list(states.values()))), strict=True))
    except (TypeError, ValueError, RecursionError) as error:
        raise ArgumentTypeError(f"state must be something that JSON can hold: {error}") from None
    ages = {i: table.age_ms(i) for i in range(engine.size) if engine.is_playing(i)}
    try:
        facts = {i: _describe(engine, i, ages.get(i, 0), state) for i, state in states.items()}
        _write(engine, Save(KIND, url, name), facts)
    finally:
        for env_id, age in ages.items():  # Saving is not the policy's time.
            table.set_age_ms(env_id, age)


def _describe(engine: Engine, env_id: int, age_ms: int, state: Any) -> Facts:
    position, table = engine.position(env_id), engine.table
    seed, _, group = position.request
    facts = {
        "phase": Phase.NO_EPISODE,
        "options": options_of(engine),
        "seeds": position.seeds,
        "episode_count": position.episode_count,
        "ids": position.ids,
        "state": state,
    }
    if table.state(env_id) is SlotState.EMPTY:
        return facts
    phase = Phase.OVER
    if table.state(env_id) is not SlotState.DONE:
        phase = Phase.NOT_BEGUN if engine.executor.start_error(env_id) else Phase.PLAYING
    return facts | {
        "phase": phase,
        "episode_id": position.episode_id,
        "seed": seed,
        "task": position.request.task_name(engine.options.tasks),
        "task_digest": "" if phase is Phase.OVER else task_digest(engine, position.request),
        "group": group,
        "steps": int(table.steps[env_id]),
        "age_ms": age_ms,
        "place": record.place() if (record := engine.records.get(env_id)) else None,
    }


def _write(engine: Engine, target: Save, facts: dict[int, Facts]) -> None:
    is_partial = len(facts) < engine.size
    with target.updating(needs_earlier=is_partial):
        kept = {
            key for key in target.keys if is_partial and key.isdigit() and int(key) not in facts
        }
        others = target.facts(kept if engine.group_size else ())
        starts = awaited_starts([*facts.values(), *others.values()])

        played = [i for i, each in facts.items() if each["phase"] in (Phase.PLAYING, Phase.OVER)]
        with closing(engine.executor.capture(played, list(starts.values()))) as captures:
            items = {}
            for key, group in starts.items():
                if start := captures.items.get(group):
                    digest = task_digest(engine, EpisodeRequest(start.facts["seed"]))
                    items[key] = start._replace(facts=start.facts | {"task_digest": digest})
                elif is_partial and key in target.keys:  # Its members have since played on.
                    kept.add(key)
            failures = {}
            for env_id, own in facts.items():
                item = captures.items.get(env_id, Item({}))
                if own["phase"] == Phase.PLAYING and env_id in captures.errors:
                    failures[env_id] = captures.errors[env_id]
                    if _is_saved(target, env_id, own["episode_id"]):
                        kept.add(str(env_id))
                        continue
                    own |= {"phase": Phase.NOT_BEGUN, "state": None}
                items[str(env_id)] = item._replace(facts=own | {"played": item.facts})
            target.write(items, captures.read, captures.hold_layer, kept)
    warn_of(failures, "could not be saved, and would go on from an earlier save or from the start")


def _is_saved(target: Save, env_id: int, episode_id: str) -> bool:
    key = str(env_id)
    return key in target.keys and target.facts([key])[key].get("episode_id") == episode_id
