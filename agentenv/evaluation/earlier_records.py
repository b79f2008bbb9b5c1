"""What a recording holds already. After a load, it tells which episodes are being played again."""

import json
import math
import threading
from collections.abc import Container
from pathlib import Path
from typing import NamedTuple

from agentenv.errors import host_errors
from agentenv.evaluation.journals import Entry, journal_paths, naming_damage, read_journal

_ROW_START, _END_OF_FACTS = b'{"record": ', b', "reward": '


class Location(NamedTuple):
    """Where a row is stored."""

    path: Path
    offset: int


class Earlier(NamedTuple):
    """A record, finished or not."""

    record: str
    group: str
    began: float
    identity: tuple[str, str, int | None]


def _identity(facts: Entry) -> tuple[str, str, int | None]:
    return facts["episode_id"], facts["task"], facts["seed"]


class EarlierRecords:
    """Any thread may use it. It reads nothing until there is a load."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._searching = folder, threading.Lock()
        self._searched: dict[Path, int] = {}  # how much of each file
        self._known: dict[str, Earlier] = {}
        self._expected: dict[tuple[str, str, int | None], list[Earlier]] = {}
        self._expected_since: float | None = None  # until it is asked for
        self._lock = threading.Lock()
        self.finished: dict[str, Location] = {}  # by their records' names

    def search(self) -> None:
        """For what is new. Only the first columns of a row are parsed."""
        with self._searching, host_errors(f"read {self._folder}"):
            for path in journal_paths(self._folder):
                if path.stem not in self._known and (facts := next(read_journal(path), None)):
                    with naming_damage(path):
                        self._add(facts)
            for path in self._folder.glob("episodes/*.jsonl"):
                with naming_damage(path), path.open("rb") as file:
                    offset = file.seek(self._searched.get(path, 0))
                    while (line := file.readline()).endswith(b"\n"):
                        if line.startswith(_ROW_START):
                            self._add(facts := json.loads(line[: line.find(_END_OF_FACTS)] + b"}"))
                            self.finished[facts["record"]] = Location(path, offset)
                        self._searched[path] = offset = offset + len(line)

    def _add(self, facts: Entry) -> None:
        earlier = Earlier(facts["record"], facts["group"], facts["began"], _identity(facts))
        self._known[earlier.record] = earlier

    def expect_again(self, since: float, but: Container[str]) -> None:
        """A load has undone the episodes that began `since` its save."""
        self.search()
        with self._lock:
            for each in list(self._known.values()):
                if each.began >= since and each.record not in but:
                    alike = self._expected.setdefault(each.identity, [])
                    alike += [] if each in alike else [each]
            self._expected_since = None

    def take(self, facts: Entry) -> Earlier | None:
        """The record that a new episode repeats, or that a loaded one continues."""
        if not self._expected:
            return None
        with self._lock:
            alike = self._expected.get(identity := _identity(facts), [])
            if not (found := next((e for e in alike if facts["record"] in ("", e.record)), None)):
                return None
            alike.remove(found)
            if not alike:
                del self._expected[identity]
            self._expected_since = None
            return found

    def undone_since(self, now: float) -> float:
        """For a save: a load of it must also expect those that are still expected now."""
        with self._lock:
            if self._expected_since is None:
                starts = (each.began for alike in self._expected.values() for each in alike)
                self._expected_since = min(starts, default=math.inf)
            return min(now, self._expected_since)
