"""Reads and checks options, whether they come as arguments, a dict, or a YAML or TOML file."""

import dataclasses
import difflib
import math
import numbers
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from agentenv._host.frozen import Frozen
from agentenv._host.text_files import DECIMAL, read_table
from agentenv.errors import ArgumentError, ArgumentTypeError

StrPath: TypeAlias = str | os.PathLike[str]
PathOrMapping: TypeAlias = StrPath | Mapping[str, Any]
Check: TypeAlias = Callable[[str, Any], Any]  # It takes an option's name and its value.

BACKENDS = ("auto", "firecracker", "namespace")
MAX_SECONDS = 7 * 24 * 3600
MAX_FRAME_BYTES = 1 << 28
MAX_MOUNTS = 8
JAIL_USER = 65530  # from a range that neither Debian nor systemd gives out

_NOTHING: Any = Frozen()

ALIASES = {"timeout": "step_timeout", "cpu_limit": "vcpus", "mem_limit": "mem_size_mib"}
_SCHEME = re.compile(r"[\w+:.-]+://")
_FILE_SUFFIX = re.compile(
    r"\.(tar|tgz|gz|zst|xz|bz2|toml|ya?ml|[Dd]ockerfile)$|(Docker|Container)file$"
)
_NO_MOUNT_POINT = re.compile(r"/|/(dev|proc|sys)(/.*)?|.{1024,}")
_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([KMGT])(?:i?B|i)?)?", re.IGNORECASE)


def _shown(value: Any) -> str:
    """The start of a value, for an error."""
    try:
        whole = str(value) if isinstance(value, numbers.Real) else repr(value)
    except ValueError:  # Python prints no int of more than 4,300 digits.
        return "a number with thousands of digits"
    return whole if len(whole) <= 80 else f"{whole[:77]}..."


def whole_number(name: str, value: Any, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ArgumentTypeError(f"{name} must be a whole number, not {_shown(value)}")
    if not least <= int(value) <= most:
        raise ArgumentError(f"{name} must be from {least} to {most}, not {_shown(value)}")
    return int(value)


def seconds(name: str, value: Any, *, allow_zero: bool = False) -> float:
    if isinstance(value, str) and DECIMAL.fullmatch(value.strip()):
        value = float(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ArgumentTypeError(f"{name} must be a number of seconds, not {_shown(value)}")
    number: Any = value  # Compared as it is, since a huge int overflows a float.
    if not (0 < number <= MAX_SECONDS or (allow_zero and number == 0)):
        message = f"{name} must be above 0 and at most {MAX_SECONDS} s, not {_shown(value)}"
        raise ArgumentError(message)
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ArgumentTypeError(f"{name} must be True or False, not {_shown(value)}")
    return value


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise ArgumentTypeError(f"{name} must be a str, not {type(value).__name__}")
    return value


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    if text(name, value) not in choices:
        raise ArgumentError(f"Unknown {name} {_shown(value)}{suggest(value, choices)}")
    return str(value)


def nearest(wrong: str, choices: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(wrong, list(choices), n=1)), None)


def suggest(wrong: str, choices: Iterable[str]) -> str:
    """The end of a sentence that names the nearest choice, or else the first few."""
    names = sorted(choices)
    if name := nearest(wrong, names):
        return f"; did you mean {name!r}?"
    return f"; choose from {', '.join(names[:25])}{', ...' if len(names) > 25 else ''}"


def table(name: str, value: Any, keys: Collection[str] | None = None) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise ArgumentTypeError(f"{name} must be a table of keys and values, not {_shown(value)}")
    for key in value:
        if keys is not None and key not in keys:
            raise ArgumentError(f"Unknown key {_shown(key)} in {name}{suggest(str(key), keys)}")
        text(f"each key of {name}", key)
    return value


def texts(name: str, value: Any) -> tuple[str, ...]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise ArgumentTypeError(f"{name} must be a list of strings, not {_shown(value)}")
    return tuple(text(f"each of {name}", item) for item in value)


def finite(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ArgumentTypeError(f"{name} must be a number, not {_shown(value)}")
    if not abs(value) < 1e300:  # type: ignore[operator]
        raise ArgumentError(f"{name} must be finite, not {_shown(value)}")
    return float(value)


def mebibytes(name: str, value: Any, least: int = 32, most: int = 1 << 20) -> int:
    """A size such as 256, "256MiB" or "2G". Units are binary, and MiB where there is none."""
    if isinstance(value, str):
        if not (match := _SIZE.fullmatch(value.strip())):
            examples = '256, "256MiB" or "2G"'
            raise ArgumentError(f"{name} must be a size such as {examples}: {_shown(value)}")
        scale = 1024.0 ** ("KMGT".index((match[2] or "M").upper()) - 1)
        if math.isinf(size := float(match[1]) * scale):
            raise ArgumentError(f"{name} must be at most {most} MiB, not {_shown(value)}")
        value = math.ceil(size)
    return whole_number(f"{name} in MiB", as_typed(value), least, most)


def as_typed(value: Any) -> Any:
    """People write 2 as "2" or 2.0 too."""
    if isinstance(value, str) and re.fullmatch(r"\d{1,9}", value.strip()):
        return int(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def as_path(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise ArgumentTypeError(f"{name} must be a path, not {_shown(value)}")
    return Path(os.path.expanduser(value)).absolute()


def as_location(name: str, value: Any) -> Path | str:
    """A path of this host, or else an fsspec URL."""
    if not (isinstance(value, str) and _SCHEME.match(value)):
        return as_path(name, value)
    return as_path(name, value.removeprefix("file://")) if value.startswith("file://") else value


def _numbers(name: str, value: Any, least: int, most: int) -> tuple[int, ...]:
    if isinstance(value, str | bytes) or not isinstance(value, Collection) or not len(value):
        raise ArgumentTypeError(f"{name} must be a list of whole numbers, not {_shown(value)}")
    return tuple(whole_number(f"each of {name}", item, least, most) for item in value)


def _frame_shape(name: str, value: Any) -> tuple[int, ...]:
    shape = _numbers(name, value, 1, MAX_FRAME_BYTES)
    if math.prod(map(float, shape)) > MAX_FRAME_BYTES:  # A product of ints can take minutes.
        raise ArgumentError(f"{name} {_shown(shape)} is more than {MAX_FRAME_BYTES >> 20} MiB")
    return shape


def _cpus(name: str, value: Any) -> tuple[int, ...]:
    cpus = _numbers(name, value, 0, (os.cpu_count() or 1) - 1)
    return tuple(sorted(set(cpus)))


def _jailer(name: str, value: Any) -> int:
    if isinstance(value, bool):
        return JAIL_USER if value else 0
    return whole_number(f"{name}, if it is a user id,", as_typed(value), 1, (1 << 31) - 1)


def image_name(name: str, value: Any) -> str:
    return str(as_path(name, value)) if isinstance(value, os.PathLike) else text(name, value)


def is_image_path(name: str) -> bool:
    """By its spelling alone, so that a folder called `ubuntu` never stands in for the image."""
    is_file_name = _FILE_SUFFIX.search(name.partition("#")[0])
    return name.startswith(("/", ".", "~")) or name.endswith("/") or bool(is_file_name)


def image_beside(folder: Path, name: Any) -> Any:
    """An image's name as a file in `folder` means it."""
    is_path = isinstance(name, str) and is_image_path(name)
    return str(folder / Path(os.path.expanduser(name))) if is_path else name


def _mounts(name: str, value: Any) -> Frozen[str]:
    paths = {key: "/" + os.path.normpath(key).lstrip("/") for key in table(name, value)}
    if len(paths) > MAX_MOUNTS:
        raise ArgumentError(f"{name} has more than {MAX_MOUNTS} paths")
    for key, path in paths.items():
        if not key.startswith("/") or not key.isprintable() or _NO_MOUNT_POINT.fullmatch(path):
            raise ArgumentError(
                f"A path in {name} must be absolute, short, and neither / nor in /dev, /proc or "
                f"/sys: {_shown(key)}"
            )
        if any(f"{paths[other]}/".startswith(f"{path}/") for other in paths.keys() - {key}):
            raise ArgumentError(f"{name} has another path at or below {_shown(key)}")
    return Frozen((path, image_name(f"{name}[{key!r}]", value[key])) for key, path in paths.items())


def option(check: Check, default: Any = None, **traits: bool) -> Any:
    """Declare an option as a field of a dataclass. `check` raises, or returns the value to keep."""
    return dataclasses.field(default=default, metadata={"check": check, **traits})


def checks_of(options: Any, trait: str = "check") -> dict[str, Check]:
    """Of a dataclass's options, or of those with a trait."""
    return {f.name: f.metadata["check"] for f in dataclasses.fields(options) if trait in f.metadata}


def count(least: int, most: int) -> Check:
    return lambda name, value: whole_number(name, as_typed(value), least, most)


@dataclasses.dataclass(frozen=True)
class Limits:
    """When a step or an episode is cut short. Envs and tasks both take these."""

    step_timeout: float = option(seconds, 10)
    episode_timeout: float | None = option(seconds)
    max_episode_steps: int | None = option(count(1, 1 << 62), 50)


@dataclasses.dataclass(frozen=True)
class VmConfig:
    """What the user asked of a machine. None means that they left it to us."""

    image: str | None = option(image_name)
    backend: str | None = option(lambda name, value: one_of(name, value, BACKENDS))
    vcpus: int | None = option(count(1, 32), quota=True)
    mem_size_mib: int | None = option(mebibytes, quota=True)
    disk_mib: int | None = option(mebibytes, quota=True)
    max_processes: int | None = option(count(8, 1 << 16), quota=True)
    cpu_affinity: tuple[int, ...] | None = option(_cpus)
    jailer: int | None = option(_jailer)
    recycle: bool | None = option(flag)
    copy_on_write: bool | None = option(flag)
    mounts: Mapping[str, str] | None = option(_mounts)
    kernel_image: Path | None = option(as_path, path=True)
    rootfs: Path | None = option(as_path, path=True)
    snapshot_path: Path | str | None = option(as_location, path=True)
    frame_shape: tuple[int, ...] | None = option(_frame_shape)  # An env's is its family's.
    sidecars: Mapping[str, str] = _NOTHING  # the images of a task's services, by their names

    @classmethod
    def take_from(cls, options: dict[str, Any]) -> "VmConfig":
        """Remove the machine's options from `options`, and check them."""
        checks = checks_of(cls)
        given = {name: options.pop(name, None) for name in checks}
        return cls(**{k: checks[k](k, value) for k, value in given.items() if value is not None})


TIME_CHECKS = checks_of(Limits)
QUOTA_CHECKS = checks_of(VmConfig, "quota")
VM_OPTIONS = tuple(name for name in checks_of(VmConfig) if name != "frame_shape")
_PATH_OPTIONS = (*checks_of(VmConfig, "path"), "policy_file", "tasks")


def gather_options(arguments: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Flatten arguments, their `config` and their `vm_config` into one dict of known options."""
    options: dict[str, Any] = {}
    origins: dict[str, str] = {}

    def add(source: Any, origin: str, allowed: Collection[str], folder: Path | None) -> None:
        if isinstance(source, str | os.PathLike):
            path = (folder or Path()) / Path(os.path.expanduser(source))
            source, origin, folder = read_table(path), str(path), path.absolute().parent
            source.pop("monitoring", None)  # One file can serve `monitor` too.
        if not isinstance(source, Mapping):
            raise ArgumentTypeError(f"{origin} must be a dict or a file's path, not {source!r}")
        for key, value in source.items():
            name = ALIASES.get(key, str(key))
            if name not in allowed:
                choices = [*allowed, *(alias for alias, to in ALIASES.items() if to in allowed)]
                message = f"Unknown option {_shown(key)} in {origin}{suggest(str(key), choices)}"
                raise ArgumentTypeError(message)
            if name in ("config", "vm_config"):
                inner = VM_OPTIONS if name == "vm_config" else [*known, "vm_config"]
                add({} if value is None else value, name, inner, folder)
            elif name in origins:
                message = f"{name} is given twice: as {origins[name]} and as {key} in {origin}"
                raise ArgumentError(message)
            elif value is not None or name not in VM_OPTIONS:
                if folder and name == "image":
                    value = image_beside(folder, value)
                elif folder and name == "mounts" and isinstance(value, Mapping):
                    value = {path: image_beside(folder, image) for path, image in value.items()}
                elif folder and name in _PATH_OPTIONS and isinstance(value, str):
                    is_url = _SCHEME.match(value)
                    value = value if is_url else folder / Path(os.path.expanduser(value))
                options[name], origins[name] = value, f"{key} in {origin}"

    add(arguments, "the arguments", [*known, "config", "vm_config"], None)
    return options
