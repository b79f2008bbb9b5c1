"""Reads text, TOML and YAML files as people save them."""

import codecs
import re
import tomllib
from pathlib import Path
from typing import Any

from agentenv.errors import ArgumentError

TABLE_SUFFIXES = (".toml", ".yaml", ".yml")
DECIMAL = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")

_MAX_FILE_BYTES = 1 << 20


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise ValueError("the file is larger than 1 MiB")
        return _decode(data).replace("\r\n", "\n").replace("\r", "\n")
    except (OSError, ValueError) as error:
        raise ArgumentError(f"{path}: {getattr(error, 'strerror', None) or error}") from error


def read_table(path: Path) -> dict[str, Any]:
    if (suffix := path.suffix.lower()) not in TABLE_SUFFIXES:
        raise ArgumentError(f"{path}: the name must end in .toml, .yaml or .yml")
    source = read_text(path)
    try:
        content = tomllib.loads(source) if suffix == ".toml" else _parse_yaml(source)
    except RecursionError:
        raise ArgumentError(f"{path}: the values are nested too deeply") from None
    except ValueError as error:
        raise ArgumentError(f"{path}: {error}") from error
    if not isinstance(content, dict | None):
        raise ArgumentError(f"{path}: expected keys and values, not a {type(content).__name__}")
    return content or {}


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8; save the file as UTF-8") from None


def _parse_yaml(source: str) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        def compose_node(self, parent: Any, index: Any) -> Any:
            if self.check_event(yaml.AliasEvent):  # A few of them can stand for gigabytes.
                raise ValueError("YAML aliases are not supported")
            return super().compose_node(parent, index)

        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            keys = [str(key.value) for key, _ in node.value]
            if len(set(keys)) < len(keys):
                raise ValueError(f"{next(k for k in keys if keys.count(k) > 1)} is given twice")
            return super().construct_mapping(node, deep)

    def number(loader: Loader, node: Any) -> Any:
        """YAML 1.1 would read 0755 as octal and 12:30 as sexagesimal. They stay text."""
        if re.fullmatch(r"[-+]?(0|[1-9][0-9_]*)", typed := loader.construct_scalar(node)):
            return int(typed)
        return float(typed) if DECIMAL.fullmatch(typed) and not typed.isdigit() else typed

    Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(f"{DECIMAL.pattern}$"), None)
    for kind in ("int", "float"):
        Loader.add_constructor(f"tag:yaml.org,2002:{kind}", number)
    try:
        return yaml.load(source, Loader)
    except (yaml.YAMLError, LookupError, AttributeError, TypeError) as error:
        raise ValueError(str(error)) from None
