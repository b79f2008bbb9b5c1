"""An episode while it is recorded: a journal as it goes, and a row once it has finished."""

import json
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self, SupportsFloat, cast

import numpy as np

from agentenv.engine.engine import Engine
from agentenv.evaluation.earlier_records import Location
from agentenv.evaluation.info_columns import as_integer, as_text, outcome_columns, step_columns
from agentenv.evaluation.journals import (
    Entry,
    journal_path,
    journal_paths,
    naming_damage,
    read_journal,
)
from agentenv.evaluation.recorded_sandbox import RecordedSandbox
from agentenv.evaluation.trajectories import (
    Row,
    Writer,
    as_columns,
    finite_or_none,
    locate_episodes,
    read_episode,
)
from agentenv.sandbox.base import EpisodeSandbox

Info = dict[str, Any]

# A row's first columns, which are known at its start
_FACTS: Row = {
    "record": "",
    "task": "",
    "seed": None,
    "episode_id": "",
    "group": "",
    "first_step": 0,
    "began": 0.0,
}


class Seat(NamedTuple):
    """The env that plays an episode. Another library's has no engine."""

    engine: Engine | None = None
    env_id: int = 0


def _as_row(entries: Sequence[Entry], truncated: bool, info: Info) -> Row:
    """Each step has the calls that came after it."""
    facts, steps, calls = Row(), list[Row](), list[list[Row]]()
    for entry in entries:
        if "action" in entry:
            steps.append(entry)
            calls.append([])
        elif "call" in entry:
            calls[-1].append(entry)
        else:
            facts |= entry
    return {
        **facts,
        "reward": float(sum(step["reward"] or 0 for step in steps)),
        "truncated": bool(truncated),
        **outcome_columns(info),
        "length": facts["first_step"] + len(steps) - 1,
        "steps": [
            step | {"calls": json.dumps(after) if after else "[]"}
            for step, after in zip(steps, calls, strict=True)
        ],
    }


def events_of(row: Row) -> Iterator[Entry]:
    """A row's steps and calls, in their order."""
    for step in row["steps"]:
        yield {key: value for key, value in step.items() if key != "calls"}
        yield from json.loads(step["calls"])


def is_unfinished(row: Row) -> bool:
    """Another library's env could give the same `failure_reason`."""
    return "time" not in row


def read_unfinished(path: Path) -> Row | None:
    """A journal as a row. Nothing, if it lacks its start, or its episode has just finished."""
    entries = list(read_journal(path))
    has_start = any("action" in entry for entry in entries)
    with naming_damage(path):
        return _as_row(entries, False, {"failure_reason": "unfinished"}) if has_start else None


def locate_all(folder: Path) -> Iterator[tuple[Location, Row]]:
    """The finished episodes, and then the others. An episode's number is its place here."""
    journals = {path.stem: path for path in journal_paths(folder)}
    for location, row in locate_episodes(folder):
        journals.pop(row["record"], None)  # A kill may have come before its removal.
        yield location, row
    for path in journals.values():
        if unfinished := read_unfinished(path):
            yield Location(path, 0), unfinished


def _saved_events(writer: Writer, place: Row, steps: int) -> tuple[Row, list[Entry]] | None:
    """A record's facts, and its events up to a save's `place`, if the recording has those."""

    def rows() -> Iterator[Row | None]:
        yield read_unfinished(journal_path(writer.folder, Path(place["record"]).name))
        if location := writer.earlier.finished.get(place["record"]):
            yield read_episode(location)

    for row in filter(None, rows()):
        events = list(events_of(row))[: place["events"]]
        reached = row["first_step"] + sum("action" in event for event in events) - 1
        # After another load, the record may have gone another way.
        if events and (reached, events[-1]["elapsed"]) == (steps, place["elapsed"]):
            return {key: row[key] for key in _FACTS}, events
    return None


class RecordedEpisode:
    """Any thread may add to it. `seconds` is how long the reset or a step took, with any grading.

    If its journal cannot be written, the call raises, and the next one makes up for it.
    """

    def __init__(
        self, writer: Writer, seat: Seat, facts: Row, events: Sequence[Entry] = ()
    ) -> None:
        """Unless its `facts` name a record, it takes over one that it repeats, or has a new one."""
        facts = _FACTS | {"began": time.time()} | facts
        if seat.engine:
            facts["episode_id"] = seat.engine.episode_id(seat.env_id)
        if earlier := writer.earlier.take(facts):
            facts |= {"record": earlier.record, "group": earlier.group or facts["group"]}
        self._may_repeat = bool(facts["record"])
        facts["record"] = facts["record"] or writer.new_name()

        self.writer, self._facts, self._events = writer, facts, list(events)
        self._journal = writer.journal(facts["record"])
        self._journal.is_wanted = self._may_repeat or len(events) > 1
        self._unwritten = [facts, *events]
        self._call_count = sum("call" in event for event in events)
        self._began = time.monotonic() - (events[-1]["elapsed"] if events else 0)
        self._lock = threading.Lock()
        self.is_open = True
        if seat.engine:
            seat.engine.records[seat.env_id] = self

    @classmethod
    def new(
        cls, writer: Writer, seat: Seat, info: Info, seed: int | None = None, **facts: Any
    ) -> Self:
        """Its start is to be added next."""
        # Every env counts its groups from 0, so the prefix tells them apart.
        number = info.get("group")
        if isinstance(number, int | np.integer | str) and number != "":
            facts["group"] = as_text(f"{writer.group_prefix}:{number}")
        problem = {"task": str(info.get("task", "")), "seed": as_integer(info.get("seed", seed))}
        return cls(writer, seat, problem | facts)

    @classmethod
    def loaded(cls, writer: Writer, seat: Seat, info: Info) -> Self:
        """It goes on from its save, with the events before that if the recording has them."""
        assert seat.engine
        place, has_restarted = seat.engine.loaded_places[seat.env_id]
        if place and not has_restarted and (saved := _saved_events(writer, place, info["steps"])):
            return cls(writer, seat, *saved)
        facts = {"record": Path(place["record"]).name, "group": place["group"]} if place else {}
        return cls.new(writer, seat, info, first_step=int(info["steps"]), **facts)

    def place(self) -> Row:
        """For a save: how far the record has got."""
        with self._lock:
            self._may_repeat = True
            self._journal.is_wanted |= self.is_open
            return {
                "record": self._facts["record"],
                "group": self._facts["group"],
                "events": len(self._events),
                "elapsed": self._events[-1]["elapsed"] if self._events else 0,
                "since": self.writer.earlier.undone_since(time.time()),
                "group_prefix": self.writer.group_prefix,
            }

    def wrap(self, sandbox: EpisodeSandbox) -> EpisodeSandbox:
        return cast(EpisodeSandbox, RecordedSandbox(sandbox, self))

    def start(self, observation: Any, seconds: float) -> None:
        """Begin its journal, with this start unless it has one."""
        if self._events:
            with self._lock:
                self._write()
        else:
            self.add("", observation, 0, {}, seconds)

    def add(
        self, action: Any, observation: Any, reward: SupportsFloat, info: Info, seconds: float
    ) -> None:
        self._add(self._as_step(action, observation, reward, info), seconds)

    def _as_step(self, action: Any, observation: Any, reward: SupportsFloat, info: Info) -> Row:
        try:
            return {
                **as_columns("action", action),
                **as_columns("observation", observation, self.writer.keep_frame),
                "reward": finite_or_none(float(reward)),
                **step_columns(info),
            }
        except BaseException:  # It must not go on with a step missing.
            self.close()
            raise

    def add_call(self, call: Row, seconds: float) -> int:
        return self._add(call, seconds)

    def _add(self, event: Entry, seconds: float, *, is_last: bool = False) -> int:
        """Returns how many calls it has."""
        with self._lock:
            if self.is_open:
                event["seconds"] = round(float(seconds), 6)
                event["elapsed"] = round(time.monotonic() - self._began, 6)
                self._journal.is_wanted |= bool(self._events)
                self._events.append(event)
                self._call_count += "call" in event
                self.is_open = not is_last
                if not is_last:
                    self._write(event)
            return self._call_count

    def _write(self, *entries: Entry) -> None:
        unwritten, self._unwritten = self._unwritten, []
        self._journal.add((*unwritten, *entries))

    def fork(self, seat: Seat) -> Self:
        """Another of the same group, which is yet to `start`."""
        with self._lock:
            if not self._facts["group"]:
                self._facts["group"] = f"{self._facts['record']}/forks"  # the same after a load
                self._write({"group": self._facts["group"]})
            facts = self._facts | {"record": "", "began": time.time()}
            return type(self)(self.writer, seat, facts, self._events)

    def finish(
        self,
        action: Any,
        observation: Any,
        reward: SupportsFloat,
        truncated: bool,
        info: Info,
        seconds: float,
    ) -> None:
        """With its last step. If its row cannot be written, it stays unfinished."""
        if not self.is_open:
            return
        try:
            self._add(self._as_step(action, observation, reward, info), seconds, is_last=True)
            row = _as_row([self._facts, *self._events], truncated, info)
            if self._may_repeat:
                self.writer.append_once(row)
            else:
                self.writer.append("episodes", row)
            self._journal.is_wanted = False
        finally:
            self.close()

    def close(self) -> None:
        """Unless it has finished, its journal stays."""
        self.is_open = False
        self._journal.close()


def after_load(writer: Writer, engine: Engine, env_ids: Iterable[int]) -> None:
    """Once the records of these envs' last episodes are closed."""
    places = [place for env_id in env_ids if (place := engine.loaded_places[env_id][0])]
    if places:
        writer.group_prefix = places[0]["group_prefix"]
    writer.expect_again(min((place["since"] for place in places), default=0))


class SingleRecord:
    """The episodes of one single env, each in its turn. `began` is by `time.monotonic`."""

    def __init__(self, writer: Writer, engine: Engine | None) -> None:
        self._writer, self._seat = writer, Seat(engine)
        self.episode: RecordedEpisode | None = None

    def close(self) -> None:
        if self.episode:
            self.episode.close()
            self.episode = None

    @contextmanager
    def replacing(self) -> Iterator[float]:
        """Around a call that starts an episode. Gives the time."""
        try:
            yield time.monotonic()
        finally:  # Ours can refuse the call, and go on with the episode that they have.
            if not (engine := self._seat.engine) or engine.records.get(0) is not self.episode:
                self.close()

    def start(
        self, observation: Any, info: Info, began: float, seed: int | None, group: str = ""
    ) -> None:
        self.episode = RecordedEpisode.new(self._writer, self._seat, info, seed, group=group)
        self.episode.start(observation, time.monotonic() - began)

    def load(self, observation: Any, info: Info) -> None:
        assert self._seat.engine
        after_load(self._writer, self._seat.engine, [0])
        if not info["done"]:
            self.episode = RecordedEpisode.loaded(self._writer, self._seat, info)
            self.episode.start(observation, 0)

    def fork_from(self, source: "SingleRecord") -> None:
        if source.episode and source.episode.is_open:
            self.episode = source.episode.fork(self._seat)
            self.episode.start(None, 0)

    def add(
        self, action: Any, step: tuple[Any, SupportsFloat, bool, bool, Info], began: float
    ) -> None:
        observation, reward, terminated, truncated, info = step
        seconds = time.monotonic() - began
        if self.episode and (terminated or truncated):
            self.episode.finish(action, observation, reward, truncated, info, seconds)
        elif self.episode:
            self.episode.add(action, observation, reward, info, seconds)
