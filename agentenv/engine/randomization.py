"""Domain randomization: the option `variation`, by which a seed varies an episode's start."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from agentenv._host import config
from agentenv.engine.family import HookedFamily, Setting
from agentenv.engine.seeds import KeyedRandom
from agentenv.machines.guest.pipeline import Pipeline
from agentenv.tasks.task import Files
from agentenv.tasks.uploads import upload

FIRST_OUTPUT = "first output"  # among the outputs of a set-up

VARIATIONS = ("names", "locale", "time_zone", "viewport", "files", "workdir_files")
HARMLESS_VARIATIONS = VARIATIONS[:-1]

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


def check_variation(name: str, value: Any) -> tuple[str, ...]:
    if isinstance(value, bool):
        return HARMLESS_VARIATIONS if value else ()
    kinds = config.texts(name, () if value is None else value)
    return tuple(config.one_of("kind of variation", kind, VARIATIONS) for kind in kinds)


@dataclasses.dataclass(frozen=True)
class FirstObservation:
    """The last step of a set-up: the seed's variations, and the family's first action."""

    family: HookedFamily
    kinds: tuple[str, ...]
    output_limit: int
    timeout: float

    def __call__(self, guest: Pipeline, seed: int) -> None:
        files, action = self._vary(seed) if self.kinds else ({}, self.family.first_action)
        upload(guest, files, guest.state.profile.directory)
        guest.first_action(FIRST_OUTPUT, action, self.output_limit, self.timeout)

    def _vary(self, seed: int) -> tuple[Files, str]:
        """The files to add, and the episode's first action."""
        variables: dict[str, str] = {}
        files: dict[str, str] = {}
        locale, zone, zoom = "", "", 1.0
        for kind in self.kinds:
            random = KeyedRandom(seed, 0, VARIATIONS.index(kind))
            if kind == "names":
                variables |= dict.fromkeys(("USER", "LOGNAME"), random.pick(_USERS))
                variables["HOSTNAME"] = f"{random.pick(_HOSTS)}-{random.pick(range(100))}"
            elif kind == "locale":
                variables["LANGUAGE"] = locale = random.pick(_LOCALES)
            elif kind == "time_zone":
                zone, variables["TZ"] = random.pick(_ZONES)
            elif kind == "viewport":
                zoom = random.pick(_ZOOMS)
                variables |= {"COLUMNS": str(round(80 * zoom)), "LINES": str(round(24 * zoom))}
            else:
                files |= _distractions(random, _FOLDERS if kind == "files" else ["."])
        setting = Setting(variables, locale.replace("_", "-"), zone, zoom)
        return files, self.family.first_action_in(setting)


def _distractions(random: KeyedRandom, folders: Sequence[str]) -> dict[str, str]:
    """The number in a name keeps it from being that of a task's own file."""
    files = {}
    for _ in range(random.pick(range(2, 9))):
        name = f"{random.pick(_STEMS)}-{random.pick(range(1000, 10000))}.{random.pick(_SUFFIXES)}"
        text = f"{random.pick(_STEMS)} {random.pick(range(1000))}\n"
        files[f"{random.pick(folders)}/{name}"] = text
    return files
