"""Quotes and variables in the instructions that no shell reads, such as ENV and COPY."""

import re
from collections.abc import Mapping

from agentenv.errors import ImageError

MAX_NESTING = 32
MAX_CHARACTERS = 1 << 21

_NAME = re.compile(r"\w+", re.ASCII)
_OPERATOR = re.compile(r":?[-+?]")
_WORD = re.compile(r"""(?:"(?:\\.|[^"\\])*+"|'[^']*+'|\$\{[^{}]*+\}|\\.|\S)++""", re.DOTALL)


def split(text: str) -> list[str]:
    """Words as they were typed, with their quotes."""
    return _WORD.findall(text)


def expand(text: str, variables: Mapping[str, str], *, as_heredoc: bool = False) -> str:
    """Substitute variables and, but for a here-document, remove quotes."""
    return _Expander(text, variables).read("", has_quotes=not as_heredoc)


class _Expander:
    def __init__(self, text: str, variables: Mapping[str, str]) -> None:
        self._text = text
        self._variables = variables
        self._at = self._depth = self._length = 0

    def _take(self) -> str:
        self._at += 1
        return self._text[self._at - 1 : self._at]

    def _match(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self._text, self._at)
        self._at = match.end() if match else self._at
        return match[0] if match else ""

    def read(self, closer: str, *, has_quotes: bool) -> str:
        """Up to `closer`, which is empty for the end of the text."""
        self._depth += 1
        pieces = []
        while (character := self._take()) != closer:
            if not character:
                raise ImageError(f"a closing {closer} is missing")
            pieces.append(self._read_piece(character, closer, has_quotes=has_quotes))
            self._length += len(pieces[-1])
            if self._length > MAX_CHARACTERS:
                raise ImageError("it expands to more than 2 MiB")
        self._depth -= 1
        return "".join(pieces)

    def _read_piece(self, character: str, closer: str, *, has_quotes: bool) -> str:
        if character == "$":
            return self._read_variable()
        if character == "\\":
            escaped = self._take()
            return escaped if has_quotes or escaped in ("$", "\\", closer) else f"\\{escaped}"
        if character == '"' and has_quotes:
            return self.read('"', has_quotes=False)
        if character == "'" and has_quotes:
            if (end := self._text.find("'", self._at)) < 0:
                raise ImageError("a closing ' is missing")
            quoted, self._at = self._text[self._at : end], end + 1
            return quoted
        return character

    def _read_variable(self) -> str:
        if not self._text.startswith("{", self._at):
            name = self._match(_NAME)
            return self._variables.get(name, "") if name else "$"
        if self._depth > MAX_NESTING:
            raise ImageError(f"variables are nested more than {MAX_NESTING} deep")
        self._take()
        name, operator = self._match(_NAME), self._match(_OPERATOR)
        word, value = self.read("}", has_quotes=True), self._variables.get(name)
        if not name or (word and not operator):
            raise ImageError(f"${{{name}{word:.20}}} is not supported: only :-, :+ and :? are")
        is_set = bool(value) if operator.startswith(":") else value is not None
        if operator.endswith("+"):
            return word if is_set else ""
        if operator.endswith("?") and not is_set:
            raise ImageError(f"{name}: {word or 'it must be set'}")
        return (value or "") if is_set else word
