"""Splits a Dockerfile into instructions. Nothing here runs one."""

import json
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from agentenv.errors import ImageError

MAX_INSTRUCTIONS = 2000

_DIRECTIVE = re.compile(r"#\s*(syntax|escape|check)\s*=\s*(\S.*)", re.IGNORECASE)
_FLAG = re.compile(r"""--([\w-]+)(?:=((?:"[^"]*"|'[^']*'|[^\s"'])*))?(?:\s+|$)""")
_QUOTED = r"""\\.|"(?:\\.|[^"\\])*+"|'[^']*+'"""
_SHELL_WORD = re.compile(rf"(?:\d*+<<-?[ \t]*+)?(?:{_QUOTED}|\S)++")
_PARENTHESIS = re.compile(rf"{_QUOTED}|[()]")
_HEREDOC = re.compile(r"\d*<<(-?+)[ \t]*+([^<]+)")


class Heredoc(NamedTuple):
    """A here-document that follows an instruction."""

    marker: str  # as the instruction has it
    name: str
    body: str
    expands: bool


class Instruction(NamedTuple):
    """One instruction of a Dockerfile, parsed but not yet expanded."""

    line: int
    name: str
    flags: tuple[tuple[str, str], ...]
    text: str
    heredocs: tuple[Heredoc, ...] = ()

    @property
    def json_words(self) -> list[str] | None:
        """The arguments, if they are in the exec form."""
        with suppress(ValueError, RecursionError):
            words = json.loads(self.text)
            if isinstance(words, list) and all(isinstance(word, str) for word in words):
                return words
        return None

    def __str__(self) -> str:
        return f"line {self.line}, {self.name:.20} {' '.join(self.text.split()):.60}"


Lines = Iterator[tuple[int, str]]


def parse(source: str) -> list[Instruction]:
    """`source` has Unix line ends."""
    if "\0" in source:
        raise ImageError("The Dockerfile holds a NUL")
    lines = source.split("\n")
    for line in lines:
        if not (directive := _DIRECTIVE.fullmatch(line.strip())):
            break
        if directive[1].lower() == "escape" and directive[2] != "\\":
            raise ImageError("The directive `escape` is not supported: use backslashes")

    instructions = []
    remaining = enumerate(lines, start=1)
    for number, line in remaining:
        if _is_code(line) and (whole := _join_continued(line, remaining).strip()):
            instructions.append(_read_instruction(number, whole, remaining))
        if len(instructions) > MAX_INSTRUCTIONS:
            raise ImageError(f"There are more than {MAX_INSTRUCTIONS} instructions")
    return instructions


def _is_code(line: str) -> bool:
    return bool(line.strip()) and not line.lstrip().startswith("#")


def _join_continued(line: str, remaining: Lines) -> str:
    pieces = []
    # BuildKit looks only one character back, so three backslashes end a line as two do.
    while (trimmed := line.rstrip(" \t")).endswith("\\") and not trimmed.endswith("\\\\"):
        pieces.append(trimmed[:-1])
        line = next((later for _, later in remaining if _is_code(later)), "")
    return "".join([*pieces, line])


def _read_instruction(number: int, line: str, remaining: Lines) -> Instruction:
    name, text, *_ = *line.split(maxsplit=1), ""
    flags, at = [], 0
    while match := _FLAG.match(text, at):
        flags.append((match[1], match[2] or ""))
        at = match.end()
    instruction = Instruction(number, name.upper(), tuple(flags), text[at:])
    if instruction.name not in ("RUN", "COPY", "ADD") or instruction.json_words is not None:
        return instruction
    words = _SHELL_WORD.finditer(_without_arithmetic(instruction.text))
    markers = filter(None, (_HEREDOC.fullmatch(word[0]) for word in words))
    return instruction._replace(
        heredocs=tuple(_read_heredoc(m, number, remaining) for m in markers)
    )


def _without_arithmetic(text: str) -> str:
    """Leaves out each `((...))`, in which `<<` is a shift."""
    opened: list[int] = []
    spans: list[tuple[int, int]] = []
    for token in _PARENTHESIS.finditer(text):
        if token[0] == "(":
            opened.append(token.start())
        elif token[0] == ")" and opened:
            start = opened.pop()
            if opened[-1:] == [start - 1] and text.startswith("))", token.start()):
                while spans and spans[-1][0] > start:
                    spans.pop()
                spans.append((start, token.end()))
    edges = [0, *(edge for span in spans for edge in span), len(text)]
    return "".join(text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))


def _read_heredoc(marker: re.Match[str], number: int, remaining: Lines) -> Heredoc:
    strips_tabs, word = marker.groups()
    try:
        name = "".join(shlex.split(word))
    except ValueError:
        raise ImageError(f"line {number}: {marker[0]!r:.40} has an open quote") from None
    body: list[str] = []
    for _, raw in remaining:
        if (line := raw.lstrip("\t") if strips_tabs else raw) == name:
            return Heredoc(marker[0], name, "".join(body), expands=not re.search("[\"']", word))
        body.append(f"{line}\n")
    raise ImageError(f"line {number}: the here-document {name!r:.40} never ends")
