"""Checks a task's fields. Each function takes a name and a value, and returns it frozen."""

import os
import posixpath
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from agentenv._host import config
from agentenv._host.frozen import Frozen
from agentenv._host.network_rules import Rules
from agentenv.errors import ArgumentError, ArgumentTypeError
from agentenv.tasks.containers import MAIN, MAX_SIDECARS

MAX_TEXT_BYTES = 1 << 20
MAX_PATHS = 256
MAX_TESTS = 100_000

_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_ACCOUNT = re.compile(r"[a-z_][a-z0-9_-]{0,31}")
_SERVICE = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}")
_LIMITS = config.QUOTA_CHECKS | config.TIME_CHECKS


def text(name: str, value: Any) -> str:
    try:
        data = config.text(name, value).encode()
    except UnicodeEncodeError as error:
        raise ArgumentError(f"{name} is not valid Unicode: {error}") from None
    if len(data) > MAX_TEXT_BYTES or b"\0" in data:
        raise ArgumentError(f"{name} must be at most 1 MiB, with no NUL")
    return str(value)


def script(name: str, value: Any) -> str:
    """It may have been read from a file that was saved on Windows."""
    return text(name, value).removeprefix("\ufeff").replace("\r\n", "\n")


def _matching(name: str, value: str, pattern: re.Pattern[str]) -> str:
    if not pattern.fullmatch(value):
        raise ArgumentError(f"A name in {name} must match {pattern.pattern}, unlike {value!r:.80}")
    return value


def absolute_paths(name: str, value: Any) -> tuple[str, ...]:
    cleaned = []
    for path in config.texts(name, value):
        clean = "/" + posixpath.normpath(text(f"a path in {name}", path)).lstrip("/")
        if not path.startswith("/") or clean == "/" or len(clean) > 1024:
            raise ArgumentError(
                f"A path in {name} must be absolute, below /, and short: {path!r:.80}"
            )
        cleaned.append(clean)
    if len(cleaned) > MAX_PATHS:
        raise ArgumentError(f"{name} has more than {MAX_PATHS} paths")
    return tuple(cleaned)


def path_patterns(name: str, value: Any) -> tuple[str, ...]:
    patterns = tuple(text(f"a pattern in {name}", each) for each in config.texts(name, value))
    if len(patterns) > MAX_PATHS:
        raise ArgumentError(f"{name} has more than {MAX_PATHS} patterns")
    for pattern in patterns:
        if flaw := _flaw_in(pattern):
            raise ArgumentError(f"The pattern {pattern!r:.80} in {name} {flaw}")
    return patterns


def _flaw_in(pattern: str) -> str:
    """Git would silently match nothing with most of these."""
    from pathspec import GitIgnoreSpec  # Few tasks need it.

    path = pattern.removeprefix("!")
    if len(pattern) > 1024 or not pattern.isprintable() or path != path.strip():
        return "must be one short line, with no space at either end"
    if {"", ".", ".."} & {*path.removeprefix("/").removesuffix("/").split("/")}:
        return "has a part that is empty, '.' or '..'"
    if pattern.startswith("#"):
        return r"is a comment: write \# for a name that starts with #"
    with suppress(ValueError, re.error):
        if any(each.include is not None for each in GitIgnoreSpec.from_lines([pattern]).patterns):
            return ""
    return "is no valid gitignore pattern: check its brackets and backslashes"


def penalty(name: str, value: Any) -> float:
    if config.finite(name, value) < 0:
        raise ArgumentError(f"{name} is subtracted, so it must be 0 or more, not {value}")
    return float(value)


def limits(name: str, value: Any) -> Frozen[Any]:
    checked = {}
    for key, limit in config.table(name, value, [*_LIMITS, *config.ALIASES]).items():
        if (option := config.ALIASES.get(key, key)) in checked:
            raise ArgumentError(f"{option} is given twice in {name}")
        checked[option] = _LIMITS[option](f"{name}.{key}", limit)
    return Frozen(checked)


def domains(name: str, value: Any) -> tuple[str, ...] | Frozen[tuple[str, ...]]:
    frozen = (
        Frozen((phase, config.texts(f"{name}.{phase}", hosts)) for phase, hosts in value.items())
        if isinstance(value, Mapping)
        else config.texts(name, value)
    )
    Rules.parse(frozen)
    return frozen


def variables(name: str, value: Any) -> Frozen[str]:
    def as_text(key: str, item: Any) -> str:
        # A whole number has one spelling. YAML's `1.10` and `yes` have lost theirs.
        return str(item) if type(item) is int else text(f"{name}.{key}", item)

    table = config.table(name, value)
    return Frozen((_matching(name, k, _VARIABLE), as_text(k, item)) for k, item in table.items())


def accounts(name: str, value: Any) -> tuple[str, ...]:
    return tuple(_matching(name, account, _ACCOUNT) for account in config.texts(name, value))


def files(name: str, value: Any) -> Frozen[str | bytes | Path]:
    checked: dict[str, str | bytes | Path] = {}
    for path, source in config.table(name, value).items():
        if not text(f"a path in {name}", path) or ".." in path.split("/") or len(path) > 1024:
            raise ArgumentError(f"A path in {name} must be short, with no '..': {path!r:.80}")
        if isinstance(source, os.PathLike):
            checked[path] = config.as_path(name, source)
        elif isinstance(source, bytes):
            checked[path] = source
        elif isinstance(source, str):
            checked[path] = text(f"{name}[{path!r}]", source)
        else:
            raise ArgumentTypeError(
                f"{name}[{path!r}] must be a str, bytes or a Path: {source!r:.80}"
            )
    return Frozen(checked)


def tests(name: str, value: Any) -> Frozen[str | bytes | Path]:
    checked = files(name, value)
    if any(path.startswith("/") for path in checked):
        raise ArgumentError(f"The paths in {name} are relative to /tests")
    return checked


def test_names(name: str, value: Any) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(config.texts(name, value)))
    if len(names) > MAX_TESTS:
        raise ArgumentError(f"{name} has more than {MAX_TESTS:,} tests")
    if not all(text(f"a test in {name}", each).strip() for each in names):
        raise ArgumentError(f"A test in {name} has an empty name")
    return names


def _command(name: str, value: Any) -> str | tuple[str, ...]:
    if isinstance(value, str):
        return script(name, value)
    return tuple(text(f"a word of {name}", word) for word in config.texts(name, value))


def _service(name: str, value: Any) -> Frozen[Any]:
    checks: dict[str, Any] = {
        "image": config.image_name,
        "command": _command if "image" in config.table(name, value) else script,
        "env": variables,
        "files": files,
        "health": script,
        "user": text,
        "timeout": config.seconds,
    }
    settings = config.table(name, value, checks)
    service = Frozen((key, checks[key](f"{name}.{key}", each)) for key, each in settings.items())
    if not (service.get("command") or service.get("image")):
        raise ArgumentError(f"{name} has no command, and no image")
    if "files" in service and "image" not in service:
        raise ArgumentError(f"{name} has no image, so its files are the task's `files`")
    absolute_paths(f"{name}.files", [*service.get("files", ())])
    return service


def services(name: str, value: Any) -> Frozen[Frozen[Any]]:
    table = config.table(name, value)
    checked = {k: _service(f"{name}.{_matching(name, k, _SERVICE)}", v) for k, v in table.items()}
    sidecars = [key for key, service in checked.items() if "image" in service]
    if len(sidecars) > MAX_SIDECARS:
        raise ArgumentError(f"More than {MAX_SIDECARS} of the {name} have an image")
    if MAIN in sidecars:
        raise ArgumentError(f"{MAIN!r} names the policy's container, so no service with an image")
    return Frozen(checked)


def function(name: str, value: Any) -> Any:
    if not callable(value):
        raise ArgumentTypeError(f"{name} must be a Python callable, not {value!r:.80}")
    return value


def weights(name: str, value: Any) -> Frozen[float]:
    table = config.table(name, value)
    return Frozen((part, config.finite(f"{name}.{part}", weight)) for part, weight in table.items())
