"""What a seed makes different about an episode's start, and what it makes go wrong in its steps."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from agentenv import config
from agentenv._frozen import Frozen
from agentenv.errors import ArgumentError, ArgumentTypeError
from agentenv.tasks.task import Files
from agentenv.vector.family import Family, Setting
from agentenv.vector.seeds import scramble

_Item = TypeVar("_Item")

VARIATIONS = ("names", "locale", "time_zone", "viewport", "files", "workdir_files")
HARMLESS_VARIATIONS = VARIATIONS[:-1]
SURPRISES = ("slow", "failure", "http_error", "pop_up")

_USERS = ("admin", "builder", "deploy", "dev", "guest", "ops", "runner", "student")
_HOSTS = ("box", "laptop", "node", "server", "staging", "worker")
_LOCALES = ("en_US", "en_GB", "de_DE", "fr_FR", "es_ES", "pt_BR", "ja_JP", "hi_IN")
# Each by name, and as a POSIX rule, which needs no time zone files.
_ZONES = (
    ("UTC", "UTC0"),
    ("America/Phoenix", "MST7"),
    ("America/Sao_Paulo", "<-03>3"),
    ("Africa/Lagos", "WAT-1"),
    ("Asia/Kolkata", "IST-5:30"),
    ("Asia/Tokyo", "JST-9"),
    ("Pacific/Honolulu", "HST10"),
)
_ZOOMS = (0.75, 0.875, 1.0, 1.125, 1.25, 1.5)
_FOLDERS = ("/tmp", "/root", "/srv", "/var/backups")
_STEMS = ("answer", "backup", "draft", "notes", "old", "report", "scratch", "todo")
_SUFFIXES = ("bak", "log", "old", "tmp", "txt")


class Dice:
    """Its throws follow from its keys alone, in every release."""

    def __init__(self, *keys: int) -> None:
        self._state = 0
        for key in keys:
            self._state = scramble(self._state ^ key)

    def share(self) -> float:
        self._state = scramble(self._state)
        return (self._state >> 11) / (1 << 53)

    def pick(self, items: Sequence[_Item]) -> _Item:
        return items[int(self.share() * len(items))]


def check_variation(value: Any) -> tuple[str, ...]:
    if isinstance(value, bool):
        return HARMLESS_VARIATIONS * value
    kinds = config.texts("variation", () if value is None else value)
    return tuple(config.one_of("kind of variation", kind, VARIATIONS) for kind in kinds)


def check_surprises(value: Any, family: Family) -> Mapping[str, float]:
    rates = config.table("surprises", {} if value is None else value, SURPRISES)
    for kind, rate in rates.items():
        if kind not in family._surprises:
            have = ", ".join(family._surprises) or "none"
            raise ArgumentTypeError(f"This env has no surprise {kind!r}. It has {have}.")
        if config.finite(f"the rate of {kind}", rate) < 0:
            raise ArgumentError(f"The rate of {kind} must be from 0 to 1, not {rate}")
    if round(sum(rates.values()), 9) > 1:
        raise ArgumentError("The rates of surprises add up to more than 1")
    return Frozen((kind, float(rates[kind])) for kind in SURPRISES if kind in rates)


@dataclasses.dataclass(frozen=True)
class Variation:
    kinds: tuple[str, ...]
    family: Family

    def __call__(self, seed: int) -> tuple[Files, str]:
        """The files to add, and the episode's first action."""
        variables: dict[str, str] = {}
        files: dict[str, str] = {}
        locale, zone, zoom = "", "", 1.0
        for kind in self.kinds:
            dice = Dice(seed, 0, VARIATIONS.index(kind))
            if kind == "names":
                variables |= dict.fromkeys(("USER", "LOGNAME"), dice.pick(_USERS))
                variables["HOSTNAME"] = f"{dice.pick(_HOSTS)}-{dice.pick(range(100))}"
            elif kind == "locale":
                variables["LANGUAGE"] = locale = dice.pick(_LOCALES)
            elif kind == "time_zone":
                zone, variables["TZ"] = dice.pick(_ZONES)
            elif kind == "viewport":
                zoom = dice.pick(_ZOOMS)
                variables |= {"COLUMNS": str(round(80 * zoom)), "LINES": str(round(24 * zoom))}
            else:
                files |= _distractions(dice, _FOLDERS if kind == "files" else ["."])
        setting = Setting(variables, locale.replace("_", "-"), zone, zoom)
        return files, self.family._first_action_in(setting)


def _distractions(dice: Dice, folders: Sequence[str]) -> dict[str, str]:
    """The number in a name keeps it from being that of a task's own file."""
    files = {}
    for _ in range(dice.pick(range(2, 9))):
        name = f"{dice.pick(_STEMS)}-{dice.pick(range(1000, 10000))}.{dice.pick(_SUFFIXES)}"
        files[f"{dice.pick(folders)}/{name}"] = f"{dice.pick(_STEMS)} {dice.pick(range(1000))}\n"
    return files


def surprised(family: Family, rates: Mapping[str, float], seed: int, step: int, line: str) -> str:
    """An encoded action, perhaps with one surprise. Forks of an episode meet the same ones."""
    if line.strip('"\n ') == "submit":  # That is how an episode is made to end with its grade.
        return line
    dice = Dice(seed, step)
    throw = dice.share()
    for kind, rate in rates.items():
        if (throw := throw - rate) < 0:
            return family._surprise(kind, line, dice.share())
    return line
