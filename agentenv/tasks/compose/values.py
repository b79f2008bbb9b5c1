"""Compose's kinds of value. A variable can stand for any of them, so each may come as text."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeAlias

from agentenv._host import config
from agentenv._host.text_files import DECIMAL
from agentenv.errors import ArgumentError, ArgumentTypeError, ImageError

Table: TypeAlias = Mapping[str, Any]

REACHES_HOST = "would reach the host"

_FLAGS = dict.fromkeys(("true", "yes", "y", "on"), True)
_FLAGS |= dict.fromkeys(("false", "no", "n", "off"), False)
_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_DURATION = re.compile(rf"(\d++\.?\d*+|\.\d++)({'|'.join(_SECONDS)})")
_SIZE = re.compile(r"(\d{1,20}(?:\.\d++)?) ?(?:([kmgt])i?)?b?", re.IGNORECASE)
_WORD_PART = re.compile(
    r"""(?P<space>[ \t\r\n]++)|(?P<operator>[;&|<>])|'(?P<literal>[^']*+)'"""
    r"""|"(?P<quoted>(?:[^"\\]|\\.)*+)"|(?P<bare>\$\([^()]*+\)|`[^`]*+`|\\.|[^'"`()\\])|.""",
    re.DOTALL,
)


@contextmanager
def naming(where: object) -> Iterator[None]:
    """Starts an error with the file, the service or the key that it is about."""
    try:
        yield
    except (ArgumentError, ArgumentTypeError, ImageError) as error:
        raise ArgumentError(f"{where}: {error}") from None


def refusal(what: object, why: str = "is not supported") -> ArgumentError:
    return ArgumentError(f"{what!s:.200} {why}")


def keys(name: str, value: Any, known: str, refused: str = "", of_host: str = "") -> Table:
    """A table's keys that have a value. Those in the last two lists may only be off or empty."""
    given = config.table(name, {} if value is None else value)
    given = {key: each for key, each in given.items() if not key.startswith("x-")}
    config.table(name, given, f"{known} {refused} {of_host}".split())
    for key, each in given.items():
        if each and each != "false" and key not in known.split():
            raise refusal(key, REACHES_HOST) if key in of_host.split() else refusal(key)
    return {key: each for key, each in given.items() if each is not None}


def items(value: Any) -> list[Any]:
    """A list, or one value that stands for a list of it."""
    return value if isinstance(value, list) else [] if value is None else [value]


def scalar(value: Any) -> str:
    """As Go prints it, so 1.10 is "1.1"."""
    if isinstance(value, float) and math.isfinite(value):
        number = Decimal(repr(value)).normalize()
        if -4 <= number.adjusted() < 6:
            return f"{number:f}"
        return f"{value:.{len(number.as_tuple().digits) - 1}e}"
    return str(value).lower() if isinstance(value, int) else config.text("the value", value)


def flag(value: Any) -> bool:
    return _FLAGS[config.one_of("boolean", scalar(value).lower(), _FLAGS)]


def number(value: Any) -> float:
    if not DECIMAL.fullmatch(typed := scalar(value)) or typed.startswith("-"):
        raise refusal(repr(value), "is not a number of 0 or more")
    return config.finite("the number", float(typed))


def duration(value: Any) -> float:
    """In seconds."""
    if (typed := scalar(value)) != "0" and not re.fullmatch(f"(?:{_DURATION.pattern})++", typed):
        raise refusal(repr(value), "is not a duration such as 1m30s")
    total = sum(float(count) * _SECONDS[unit] for count, unit in _DURATION.findall(typed))
    return config.seconds("the duration", round(total, 9), allow_zero=True)


def mebibytes(value: Any) -> int:
    """With no unit, a size is in bytes."""
    if not (match := _SIZE.fullmatch(scalar(value))):
        raise refusal(repr(value), "is not a size such as 512m")
    return math.ceil(float(match[1]) * 1024.0 ** ("bkmgt".index((match[2] or "b").lower()) - 2))


def words(value: Any) -> tuple[str, ...]:
    """A command. No shell runs it, and Compose drops all from the first unquoted operator on."""
    if not isinstance(value, str):
        return config.texts("the command", value)
    found: list[list[str]] = [[]]
    for match in _WORD_PART.finditer(value):
        if not (kind := match.lastgroup):
            raise refusal(repr(value), f"has a stray {match[0]}")
        if kind == "operator":
            if match[0] == ">" and "".join(found[-1]).isdigit():  # as in 2>file
                found.pop()
            break
        if kind == "space":
            found.append([])
        else:
            found[-1].append(match[kind] if kind == "literal" else _unescaped(match[kind]))
    return tuple("".join(parts) for parts in found if parts)


def _unescaped(text: str) -> str:
    return re.sub(r"(?s)\\(.)", lambda match: {"n": "\n", "t": "\t"}.get(match[1], match[1]), text)


def inside(root: Path, path: str | Path) -> Path:
    """With its links resolved. A task may come from anyone, so it gets only its own files."""
    try:
        resolved = Path(path).resolve()
    except (OSError, RuntimeError, ValueError) as error:
        raise refusal(path, f"cannot be resolved: {error}") from None
    if str(path).startswith("~") or not resolved.is_relative_to(root):
        raise refusal(path, f"is outside the task's folder, so it {REACHES_HOST}")
    return resolved
