"""Reads a task from our own TOML or YAML."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from agentenv._host import config
from agentenv._host.text_files import read_text
from agentenv.errors import ArgumentError
from agentenv.tasks.task import Task

FORMAT = 1

_FIELDS = [field.name for field in dataclasses.fields(Task)]
_KEYS = ["format", *(name for name in _FIELDS if name != "reward" and name[0] != "_")]
_TEXTS = ("instruction", "prepare", "setup", "verify", "solution")


def _source(name: str, value: Any, folder: Path) -> Path:
    """The file that `{from = "path"}` names."""
    if "from" not in value and len(value) == 1:  # TOML reads a.txt = "x" as a = {txt = "x"}.
        hint = "; put a file's name in quotes if it has a dot" if "[" in name else ""
        raise ArgumentError(f"{name} has the key {next(iter(value))!r} and no 'from'{hint}")
    relative = config.text(f"{name}.from", config.table(name, value, ["from"]).get("from"))
    path = folder / relative
    if not path.exists():
        raise ArgumentError(f"{name} comes from {path}, which does not exist")
    if not (path.is_file() or path.is_dir() or path.samefile(os.devnull)):
        raise ArgumentError(f"{name} comes from {path}, which is not a regular file or a folder")
    return path


def _files(name: str, table: Any, folder: Path) -> dict[str, Any]:
    if config.table(name, table).keys() == {"from"}:  # a whole folder
        table = {".": table}
    return {
        path: _source(f"{name}[{path!r}]", each, folder) if isinstance(each, Mapping) else each
        for path, each in table.items()
    }


def _service(name: str, table: Any, folder: Path) -> dict[str, Any]:
    service = dict(config.table(name, table))
    if "image" in service:
        service["image"] = config.image_beside(folder, service["image"])
    if "files" in service:
        service["files"] = _files(f"{name}.files", service["files"], folder)
    return service


def read_task_file(table: Mapping[str, Any], folder: Path, name: str) -> Task:
    if limits := table.keys() & {*config.TIME_CHECKS, *config.QUOTA_CHECKS}:
        raise ArgumentError(f"{min(limits)} belongs under `limits`")
    for place in ("files", "env"):  # In TOML, a key belongs to the last [table] above it.
        inner = table.get(place)
        if isinstance(inner, Mapping) and "verify" in inner and "verify" not in table:
            raise ArgumentError(f"verify is inside [{place}]: move it above all tables")
    fields = {k: v for k, v in config.table("the task", table, _KEYS).items() if v is not None}
    if (version := fields.pop("format", FORMAT)) != FORMAT:
        raise ArgumentError(f"It has format {version!r}, and this release reads {FORMAT}")
    if "instruction" not in fields:
        raise ArgumentError("The task has no instruction")
    for key, value in fields.items():
        if key in _TEXTS and isinstance(value, Mapping):
            fields[key] = read_text(_source(key, value, folder))
        elif key in ("files", "tests"):
            fields[key] = _files(key, value, folder)
        elif key in ("image", "verify_image"):
            fields[key] = config.image_beside(folder, value)
        elif key == "services":
            services = config.table(key, value).items()
            fields[key] = {k: _service(f"{key}.{k}", each, folder) for k, each in services}
    return Task(**{"name": name, **fields})
