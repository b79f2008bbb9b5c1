"""Reads a row's fields, in the forms that the sets and their users' tools give them."""

import json
import posixpath
import re
from collections.abc import Mapping
from typing import Any

from agentenv._host import config
from agentenv.errors import ArgumentError

_QUOTED_PATH = r'"(?:[^"\\\n]|\\.)*"'
# A hunk's line can look like a `---` header, but not like one with the two lines after it.
_PATCHED_PATHS = re.compile(
    r"^--- ([^\n]+)\n\+\+\+ ([^\n]+)\n@@ "
    rf"|^diff --git (a/\S+|{_QUOTED_PATH}) (b/\S+|{_QUOTED_PATH})\r?$"
    r"|^diff --git (a/(?P<same>[^\n]+)) b/(?P=same)$",
    re.MULTILINE,
)
_MOVED_PATHS = re.compile(r"^(?:rename from|rename to|copy to) ([^\n]+)$", re.MULTILINE)


class Row:
    """Each method raises `ArgumentError`, which names the field. One that is null is missing."""

    def __init__(self, fields: Mapping[str, Any], prefix: str = "") -> None:
        # pandas writes NaN for what is missing.
        self.fields = {
            name: value
            for name, value in fields.items()
            if value is not None and not (isinstance(value, float) and value != value)
        }
        self._prefix = prefix

    def __contains__(self, name: str) -> bool:
        return name in self.fields

    def value(self, name: str, default: Any = None) -> Any:
        if (value := self.fields.get(name, default)) is None:
            raise ArgumentError(f"{self._prefix}{name} is missing")
        return value

    def text(self, name: str, default: str | None = None) -> str:
        """With no default, it may not be empty."""
        value = config.text(self._prefix + name, self.value(name, default))
        if default is None and not value.strip():
            raise ArgumentError(f"{self._prefix}{name} is empty")
        return value

    def _decoded(self, name: str, default: Any = None) -> Any:
        """Some sets keep JSON in a string."""
        if not isinstance(value := self.value(name, default), str):
            return value
        try:
            return json.loads(value)
        except (ValueError, RecursionError) as error:
            raise ArgumentError(f"{self._prefix}{name} is text, but no JSON: {error}") from None

    def table(self, name: str) -> Mapping[str, Any]:
        return config.table(self._prefix + name, self._decoded(name))

    def tests(self) -> tuple[list[str], list[str]]:
        """Those that must come to pass, and the others that must go on passing."""
        mended, kept = (
            [test for test in config.texts(name, self._decoded(name)) if test.strip()]
            for name in ("FAIL_TO_PASS", "PASS_TO_PASS")
        )
        if not mended:
            raise ArgumentError("FAIL_TO_PASS is empty, so doing nothing would succeed")
        known = set(mended)
        return mended, [test for test in kept if test not in known]

    def patch(self, name: str) -> str:
        """Tools often strip the last line's end, which git needs."""
        if not patched_paths(patch := self.text(name), "/"):
            raise ArgumentError(f"{name} is no diff: it begins {patch!r:.60}")
        return patch if patch.endswith("\n") else f"{patch}\n"


def _unquoted(path: str) -> str:
    if not (path := path.partition("\t")[0].removesuffix("\r")).startswith('"'):
        return path
    escaped = path[1:-1].encode(errors="replace").decode("unicode_escape", "replace")
    return escaped.encode("latin-1", "replace").decode(errors="surrogateescape")


def patched_paths(patch: str, top: str) -> tuple[str, ...]:
    """The files that a diff makes, changes or removes in the repository at `top`."""
    prefixed = (path for groups in _PATCHED_PATHS.findall(patch) for path in groups[:5] if path)
    paths = [_unquoted(path).partition("/")[2] for path in prefixed if "/dev/null" not in path[:9]]
    paths += map(_unquoted, _MOVED_PATHS.findall(patch))
    return tuple(dict.fromkeys(posixpath.normpath(f"{top}/{path}") for path in paths if path))
