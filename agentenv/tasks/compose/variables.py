"""The variables that a Compose file sees, their interpolation, and files of them."""

import os
import re
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from agentenv._host.text_files import read_text
from agentenv.errors import ArgumentError
from agentenv.tasks.compose.values import naming, refusal

_MAX_CHARACTERS = 16 << 20  # in all, since each line of a file can double a value
_MAX_NESTING = 16

_NAME = r"[A-Za-z_][A-Za-z0-9_]*+"
_REFERENCE = re.compile(rf"\$(?:\$|(?P<plain>{_NAME})|\{{)")
_BRACED = re.compile(rf"({_NAME})(?:(:?)([-+?])(.*))?", re.DOTALL)
_BRACE = re.compile("[{}]")
_BLANK = re.compile(r"(?:\s++|#.*+)*+")
_ASSIGNMENT = re.compile(
    r"(?:export[ \t]++)?(?P<name>[\w.\[\]-]++)[ \t]*+(?:$|[=:][ \t]*+(?:"
    r"""'(?P<literal>(?:[^'\\]|\\[\s\S])*+)'|"(?P<quoted>(?:[^"\\]|\\[\s\S])*+)"|"""
    r"""(?!['"])(?P<bare>.*+)))""",
    re.MULTILINE,
)
_ESCAPES = dict(zip('abfnrtv"\\', '\a\b\f\n\r\t\v"\\', strict=True)) | {"$": "$$"}


def shared_variable(name: str, default: str | None = None) -> str | None:
    """A task may come from anyone, so it gets only the host's variables that the user has named."""
    shared = os.environ.get("AGENTENV_SHARED_VARIABLES", "").replace(",", " ").split()
    return os.environ.get(name, default) if name in shared else default


def _closing_brace(text: str, start: int) -> int:
    """Where braces do not pair up, Compose takes the last."""
    depth, last = 1, -1
    for brace in _BRACE.finditer(text, start):
        depth, last = (depth + 1, last) if brace[0] == "{" else (depth - 1, brace.start())
        if not depth:
            break
    return last


class Variables:
    """Those given come first, then those that the user shares, then those of `.env`."""

    def __init__(self, given: Mapping[str, str]) -> None:
        self.given = given
        self.defaults: Mapping[str, str] = {}
        self._characters = 0

    def get(self, name: str) -> str | None:
        value = self.given.get(name, shared_variable(name, self.defaults.get(name)))
        if value is None and name in os.environ:  # Docker would have used it.
            advice = "only if you name it in AGENTENV_SHARED_VARIABLES"
            warnings.warn(f"A Compose file gets the host's {name} {advice}", stacklevel=1)
        return value

    def interpolate(self, value: Any) -> Any:
        """A copy of a document. Keys stay as they are."""
        if isinstance(value, Mapping):
            copy = {}
            for key, each in value.items():
                with naming(key):
                    copy[key] = self.interpolate(each)
            return copy
        if isinstance(value, list | tuple):
            return [self.interpolate(each) for each in value]
        return self._expand(value, self.get) if isinstance(value, str) else value

    def _expand(self, text: str, get: Callable[[str], str | None], depth: int = 0) -> str:
        if depth > _MAX_NESTING:
            raise ArgumentError(f"variables are nested over {_MAX_NESTING} deep")
        parts, at = [], 0
        while match := _REFERENCE.search(text, at):
            parts.append(text[at : match.start()])
            at = match.end()
            if match[0] != "${":
                value = (get(match["plain"]) or "") if match["plain"] else "$"
            elif (end := _closing_brace(text, at)) > 0 and (
                braced := _BRACED.fullmatch(text, at, end)
            ):
                value, at = self._braced(braced, get, depth), end + 1
            else:
                raise refusal(repr(text), "is not valid interpolation; write $$ for a $")
            self._characters += len(value)
            if self._characters > _MAX_CHARACTERS:
                raise ArgumentError(f"variables stand for over {_MAX_CHARACTERS >> 20} MiB of text")
            parts.append(value)
        return "".join([*parts, text[at:]])

    def _braced(self, match: re.Match[str], get: Callable[[str], str | None], depth: int) -> str:
        name, colon, operator, rest = match.groups()
        value = get(name)
        is_set = bool(value) if colon else value is not None
        if operator == "?" and not is_set:
            advice = "To share the host's, name it in AGENTENV_SHARED_VARIABLES"
            raise ArgumentError(f"the variable {name} is required: {rest:.200}. {advice}")
        if operator == ("+" if is_set else "-"):
            return self._expand(rest, get, depth + 1)
        return value or ""

    def read(self, path: Path, earlier: Mapping[str, str]) -> dict[str, str]:
        """An env file, added to `earlier`. python-dotenv has other rules for `$` and quotes."""
        text, found, at = read_text(path), dict(earlier), 0

        def get(name: str) -> str | None:
            return found.get(name) if (value := self.get(name)) is None else value

        while (blank := _BLANK.match(text, at)) and (at := blank.end()) < len(text):
            if not (match := _ASSIGNMENT.match(text, at)):
                line = text.count("\n", 0, at) + 1
                raise ArgumentError(f"{path}: line {line} is not NAME=VALUE")
            name, literal, quoted, bare = match.groups()
            with naming(f"{path}: {name}"):
                if literal is not None:
                    found[name] = literal.replace("\\'", "'")
                elif quoted is not None:
                    quoted = re.sub(r"\\(.)", lambda m: _ESCAPES.get(m[1], m[0]), quoted)
                    found[name] = self._expand(quoted, get)
                elif bare is not None:
                    found[name] = self._expand(bare.partition(" #")[0].rstrip(), get)
                elif (value := get(name)) is not None:
                    found[name] = value
            at = match.end()
        return found
