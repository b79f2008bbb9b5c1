"""Rewrites a service in Compose's long syntax, so that files can be merged key by key."""

import os
import posixpath
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from agentenv._host import config
from agentenv.tasks.compose.values import Table, items, naming, refusal, scalar

_MOUNT_MODES = "ro rw z Z cached delegated consistent private rprivate nocopy"


def beside(folder: Path, path: Any) -> str:
    """`~` is left for `inside` to refuse."""
    typed = config.text("the path", path)
    return typed if typed.startswith("~") else os.path.normpath(folder / typed)


def _pairs(value: Any, folder: Path) -> Table:
    if isinstance(value, dict):
        return {scalar(k): None if each is None else scalar(each) for k, each in value.items()}
    split = (each.partition("=") for each in config.texts("the entries", value))
    return {name: each if equals else None for name, equals, each in split}


def _names(value: Any, default: Table) -> Table:
    if isinstance(value, dict):
        return {name: each or default for name, each in config.table("the value", value).items()}
    return dict.fromkeys(config.texts("the names", value), default)


def _build(value: Any, folder: Path) -> Table:
    build = dict(config.table("build", {"context": value} if isinstance(value, str) else value))
    if (context := build.get("context")) is not None:
        if re.match(r"\w+://|git@|github\.com/", scalar(context)):
            raise refusal(f"the remote context {context}")
        build["context"] = beside(folder, context)
    return build | {"args": _pairs(build.get("args") or {}, folder)}


def _env_files(value: Any, folder: Path) -> list[Table]:
    files = [each if isinstance(each, dict) else {"path": each} for each in items(value)]
    return [each | {"path": beside(folder, each.get("path"))} for each in files]


def _hosts(value: Any, folder: Path) -> list[tuple[str, str]]:
    if isinstance(value, dict):
        return [(scalar(k), scalar(each)) for k, listed in value.items() for each in items(listed)]
    entries = config.texts("the hosts", value)
    return [each.partition("=" if "=" in each else ":")[::2] for each in entries]


def _short_volume(text: str) -> Table:
    match text.split(":"):
        case [target]:
            return {"type": "volume", "target": target}
        case [source, target, *rest] if source and len(rest) < 2:
            modes = rest[0].split(",") if rest else []
            for mode in modes:
                config.one_of("mode", mode, _MOUNT_MODES.split())
            kind = "bind" if source.startswith((".", "/", "~")) else "volume"
            mount = {"type": kind, "source": source, "target": target, "read_only": "ro" in modes}
            return mount | {"volume": {"nocopy": "nocopy" in modes}}
    raise refusal(repr(text), "is not SOURCE:TARGET[:MODE]")


def _volumes(value: Any, folder: Path) -> Table:
    mounts = {}
    for each in items(value):
        mount = dict(config.table("a volume", _short_volume(each) if type(each) is str else each))
        if mount.get("type") == "bind":
            mount["source"] = beside(folder, mount.get("source"))
        mounts[target_of(mount.get("target"))] = mount
    return mounts


def _grants(value: Any, parent: str) -> Table:
    grants = [each if isinstance(each, dict) else {"source": each} for each in items(value)]
    return {
        target_of(posixpath.join(parent, scalar(each.get("target") or each.get("source")))): each
        for each in grants
    }


def target_of(value: Any) -> str:
    if not config.text("the target", value).startswith("/") or not value.strip("/."):
        raise refusal(f"the target {value!r}", "is not an absolute path below /")
    return posixpath.normpath(f"/{value.lstrip('/')}")


# Mounts become tables by target, which is what Compose merges them by.
_FORMS: dict[str, Callable[[Any, Path], Any]] = {
    "build": _build,
    "configs": lambda value, _: _grants(value, "/"),
    "depends_on": lambda value, _: _names(value, {"condition": "service_started"}),
    "env_file": _env_files,
    "environment": _pairs,
    "extra_hosts": _hosts,
    "networks": lambda value, _: _names(value, {}),
    "secrets": lambda value, _: _grants(value, "/run/secrets"),
    "sysctls": _pairs,
    "tmpfs": lambda value, _: items(value),
    "volumes": _volumes,
}


def in_long_syntax(service: Any, folder: Path) -> dict[str, Any]:
    """Its paths become absolute, by `folder`."""
    long = dict(config.table("the service", service or {}))
    for key, value in long.items():
        if key in _FORMS and value is not None:
            with naming(key):
                long[key] = _FORMS[key](value, folder)
    return long
