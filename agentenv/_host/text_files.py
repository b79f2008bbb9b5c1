"""Reads text, TOML and YAML files as people save them."""

import collections
import json
import os
import re
import stat
import tomllib
from pathlib import Path
from typing import Any

from agentenv.errors import ArgumentError

TABLE_SUFFIXES = (".toml", ".yaml", ".yml")
DECIMAL = re.compile(r"[-+]?([0-9]++\.?[0-9]*+|\.[0-9]++)([eE][-+]?[0-9]++)?")

# The parsers' time grows with the square of a key's parts, and with values times their depth.
_MAX_FILE_BYTES = 1 << 20
_MAX_KEY_PARTS = 16
_MAX_YAML_DEPTH = 32
_MAX_YAML_NODES = 100_000
_MAX_YAML_CHARACTERS = 4 << 20

# The plain scalars that are not text in YAML 1.2, as Go's parser reads it.
_YAML_1_2 = {
    "null": "~|null|Null|NULL|",
    "bool": "true|True|TRUE|false|False|FALSE",
    "merge": "<<",
    "int": "[-+]?(0[xX][0-9a-fA-F_]++|0[oO]?[0-7_]++|0[bB][01_]++|0|[1-9][0-9_]*+)",
}

_MAX_DIGITS = 4300  # Python neither reads nor prints a longer int.
_SMALLEST_TOO_LONG = 10**_MAX_DIGITS
_TOO_LONG = f"a number has more than {_MAX_DIGITS:,} digits"

# Closing quotes are optional, so that no text is scanned twice.
_TOML_STRING_OR_COMMENT = re.compile(
    r""""{3}(?:[^"\\]|\\.|"(?!""))*+"{0,5}|"(?:[^"\\\n]|\\.)*+"?"""
    r"""|'{3}(?:[^']|'(?!''))*+'{0,5}|'[^'\n]*+'?|#[^\n]*+""",
    re.DOTALL,
)
_LONG_TOML_KEY = re.compile(rf"(?:\.[\w \t-]*+){{{_MAX_KEY_PARTS}}}")


def read_text(path: Path) -> str:
    """The text of a file in UTF-8, UTF-16 or UTF-32. Lines end in LF."""
    try:
        # Reading a FIFO or a terminal would wait for ever.
        if not stat.S_ISREG(mode := path.stat().st_mode) and not path.samefile(os.devnull):
            raise ValueError("Is a directory" if stat.S_ISDIR(mode) else "not a regular file")
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise ValueError("the file is larger than 1 MiB")
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        message = f"line {line} is not {error.encoding.upper()}; save the file as UTF-8"
        raise ArgumentError(f"{path}: {message}") from None
    except (OSError, ValueError) as error:
        raise ArgumentError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_table(path: Path, *, is_yaml_1_2: bool = False) -> dict[str, Any]:
    """The keys and values of a TOML or YAML file."""
    if (suffix := path.suffix.lower()) not in TABLE_SUFFIXES:
        raise ArgumentError(f"{path}: the name must end in .toml, .yaml or .yml")
    source = read_text(path)
    try:
        content = _parse_toml(source) if suffix == ".toml" else _parse_yaml(source, is_yaml_1_2)
    except RecursionError:
        raise ArgumentError(f"{path}: the values are nested too deeply") from None
    except ValueError as error:
        is_about_digits = str(error).startswith("Exceeds the limit")
        raise ArgumentError(f"{path}: {_TOO_LONG if is_about_digits else error}") from error
    if not isinstance(content, dict | None):
        raise ArgumentError(f"{path}: expected keys and values, not a {type(content).__name__}")
    return content or {}


def _parse_toml(source: str) -> dict[str, Any]:
    bare = _TOML_STRING_OR_COMMENT.sub(lambda match: "\n" * match[0].count("\n"), source)
    if key := _LONG_TOML_KEY.search(bare):
        line = bare.count("\n", 0, key.start()) + 1
        raise ValueError(f"line {line} has a dotted key of more than {_MAX_KEY_PARTS} parts")
    _check_integers(content := tomllib.loads(source))
    return content


def _check_integers(value: Any) -> None:
    """Written in hexadecimal, an int that is too long to print gets past the parser."""
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            _check_integers(each)
    elif isinstance(value, int) and value >= _SMALLEST_TOO_LONG:
        raise ValueError(_TOO_LONG)


class _Expansion:
    """The size of a YAML file with its aliases written out. A few can stand for gigabytes."""

    def __init__(self) -> None:
        self.nodes = self.characters = 0
        self.anchored: dict[str, tuple[int, int, int]] = {}  # nodes, characters and levels

    def add(self, nodes: int, characters: int, depth: int) -> None:
        self.nodes, self.characters = self.nodes + nodes, self.characters + characters
        if depth > _MAX_YAML_DEPTH:
            raise ValueError(f"the values are nested too deeply: over {_MAX_YAML_DEPTH} levels")
        if self.nodes > _MAX_YAML_NODES:
            raise ValueError(f"there are more than {_MAX_YAML_NODES:,} keys and values")
        if self.characters > _MAX_YAML_CHARACTERS:
            raise ValueError(f"its aliases stand for over {_MAX_YAML_CHARACTERS >> 20} MiB of text")


def _check_keys(keys: list[Any]) -> None:
    """Those written in one mapping. They may repeat the keys that `<<` brings in."""
    counts = collections.Counter(key.value for key in keys if isinstance(key.value, str))
    if repeated := [key for key, count in counts.items() if count > 1]:
        raise ValueError(f"{repeated[0]:.80} is given twice")
    # Large ints can be chosen to have one hash, and a dict of them is quadratic.
    if any(key.tag.endswith(":int") and len(key.value) > 18 for key in keys):
        raise ValueError("a key is a number of more than 18 digits; put it in quotes")


def _go_integer(typed: str) -> int | float:
    digits = typed.replace("_", "")
    value = int(digits, 8 if re.fullmatch(r"[-+]?0[0-7]+", digits) else 0)
    return value if -(1 << 63) <= value < 1 << 64 else float(digits)


def _parse_yaml(source: str, is_yaml_1_2: bool) -> Any:
    import yaml

    size = _Expansion()

    class Loader(yaml.SafeLoader):
        depth = deepest = 0

        def compose_node(self, parent: Any, index: Any) -> Any:
            event = self.peek_event()  # type: ignore[no-untyped-call]
            if isinstance(event, yaml.AliasEvent):
                node: Any = super().compose_node(parent, index)
                if event.anchor not in size.anchored:
                    raise ValueError(f"the alias *{event.anchor:.80} is inside its own anchor")
                nodes, characters, levels = size.anchored[event.anchor]
                size.add(nodes, characters, self.depth + levels)
                self.deepest = max(self.deepest, self.depth + levels)
                return node
            nodes, characters, deepest = size.nodes, size.characters, self.deepest
            self.depth = self.deepest = self.depth + 1
            size.add(1, len(getattr(event, "value", "")), self.depth)
            node = super().compose_node(parent, index)
            self.depth -= 1
            if event.anchor:
                own = size.nodes - nodes, size.characters - characters, self.deepest - self.depth
                size.anchored[event.anchor] = own
            self.deepest = max(self.deepest, deepest)
            if isinstance(node, yaml.MappingNode):
                _check_keys([key for key, _ in node.value])
            return node

    def number(loader: Loader, node: Any) -> Any:
        """YAML 1.1 would read 0755 as octal and 12:30 as sexagesimal. They stay text."""
        if re.fullmatch(r"[-+]?(0|[1-9][0-9_]*)", typed := loader.construct_scalar(node)):
            return int(typed)
        return float(typed) if DECIMAL.fullmatch(typed) and not typed.isdigit() else typed

    patterns = {"float": DECIMAL.pattern}
    constructors: dict[str, Any] = {"int": number, "float": number}
    if is_yaml_1_2:
        Loader.yaml_implicit_resolvers = {}
        patterns = _YAML_1_2 | patterns
        constructors = {"int": lambda loader, node: _go_integer(loader.construct_scalar(node))}
    for kind, pattern in patterns.items():
        Loader.add_implicit_resolver(f"tag:yaml.org,2002:{kind}", re.compile(f"({pattern})$"), None)
    for kind, constructor in constructors.items():
        Loader.add_constructor(f"tag:yaml.org,2002:{kind}", constructor)
    try:
        return yaml.load(source, Loader)
    except OverflowError:
        raise ValueError("an escape is beyond the range of Unicode") from None
    except (yaml.YAMLError, LookupError, AttributeError, TypeError) as error:
        raise ValueError(str(error)) from None
