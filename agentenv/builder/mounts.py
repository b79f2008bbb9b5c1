"""Reads `RUN --mount`."""

import csv
import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from agentenv._host import config
from agentenv._host.filetree import FileTree, Node
from agentenv.errors import ImageError

_SYNONYMS = {
    "src": "source",
    "dst": "target",
    "destination": "target",
    "readonly": "ro",
    "readwrite": "rw",
}
_COMMON = ("type", "target", "source", "id", "ro", "rw")
_OPTIONS = {
    "bind": (*_COMMON, "from"),
    "cache": (*_COMMON, "from", "sharing", "mode", "uid", "gid"),
    "secret": (*_COMMON, "env", "required", "mode", "uid", "gid"),
    "tmpfs": (*_COMMON, "size"),
}
_SWITCHES = ("ro", "rw", "required")
_TRUE, _FALSE = ("1", "t", "true"), ("0", "f", "false")


class Files(NamedTuple):
    """A bind mount, or a tmpfs."""

    target: str
    node: Node
    is_read_only: bool

    @property
    def key(self) -> object:
        return "files", self.target, self.node.digest(), self.is_read_only


class Secret(NamedTuple):
    """Only names its value. A step that was built with it is found again without."""

    target: str  # empty for no file
    id: str
    variable: str  # empty for none
    is_required: bool
    permissions: int
    uid: int
    gid: int

    @property
    def key(self) -> object:
        return "secret", *self


Mount = Files | Secret


def is_below(path: str, folder: str) -> bool:
    return path.startswith(f"{folder}/")


def read_mounts(
    texts: Sequence[str],
    absolute: Callable[[str], str],
    files_of: Callable[[str | None], FileTree],
) -> tuple[list[Mount], list[str]]:
    """Returns the mounts, and the targets of those of `type=cache`.

    A cache only saves time, so the command runs as well with a plain folder in its place.
    """
    mounts: list[Mount] = []
    caches = []
    for options in map(_read_options, texts):
        if options["type"] == "secret":
            mounts.append(_secret(options, absolute))
        elif options["type"] != "cache":
            mounts.append(_files(options, absolute, files_of))
        elif options.get("target"):
            caches.append(absolute(options["target"]))
    # Another mount would hide a folder of the image.
    inner = [
        path
        for path in caches
        if any(is_below(path, each.target) for each in mounts if each.target)
    ]
    mounts += [Files(path.rstrip("/"), Node.directory(0o1777), False) for path in inner]
    return mounts, [path for path in caches if path not in inner]


def _read_options(text: str) -> dict[str, str]:
    try:
        fields = next(csv.reader([text]))
    except csv.Error as error:
        raise ImageError(f"--mount={text:.60} cannot be read: {error}") from None
    options = {"type": "bind"}
    for field in filter(None, fields):
        name, has_value, value = field.partition("=")
        name = _SYNONYMS.get(name.lower(), name.lower())
        if not has_value and name not in _SWITCHES:
            raise ImageError(f"--mount: expected NAME=VALUE, not {field!r:.60}")
        if name in ("ro", "rw"):  # The last of them wins.
            options.pop("rw" if name == "ro" else "ro", None)
        options[name] = value if has_value else "true"
    kind = options["type"] = options["type"].lower()
    if kind not in _OPTIONS:
        raise ImageError(
            f"--mount=type={kind:.40} is not supported: only {', '.join(_OPTIONS)} are"
        )
    for name in options:
        if name not in _OPTIONS[kind]:
            hint = config.suggest(name[:40], _OPTIONS[kind])
            raise ImageError(f"--mount=type={kind} has no option {name!r:.40}{hint}")
    return options


def _switch(options: Mapping[str, str], name: str, *, default: bool) -> bool:
    if name not in options:
        return default
    if (value := options[name].lower()) not in _TRUE + _FALSE:
        raise ImageError(f"--mount: {name} must be true or false, not {options[name]!r:.40}")
    return value in _TRUE


def _id(options: Mapping[str, str], name: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", value := options.get(name, "0")):
        raise ImageError(f"--mount: {name} must be a number, not {value!r:.40}")
    return int(value)


def _files(
    options: Mapping[str, str],
    absolute: Callable[[str], str],
    files_of: Callable[[str | None], FileTree],
) -> Files:
    is_bind = options["type"] == "bind"
    is_read_only = _switch(options, "ro", default=not _switch(options, "rw", default=not is_bind))
    target = absolute(options.get("target", "")).rstrip("/") or "/"
    if not is_bind:
        return Files(target, Node.directory(0o1777), is_read_only)
    source = options.get("source", "")
    if not (node := files_of(options.get("from")).get(posixpath.normpath(f"/{source}"))):
        raise ImageError(f"--mount: {source!r:.200} is not among the files to mount from")
    return Files(target, node, is_read_only)


def _secret(options: Mapping[str, str], absolute: Callable[[str], str]) -> Secret:
    if options.get("id") and options.get("source"):
        raise ImageError("--mount: a secret has an id or a source, but not both")
    target = options.get("target", "")
    name = options.get("id") or options.get("source") or posixpath.basename(target.rstrip("/"))
    if not name:
        raise ImageError("--mount: a secret needs an id or a target")
    variable = (options["env"] or name) if "env" in options else ""
    if "=" in variable:
        raise ImageError(f"--mount: {variable!r:.60} is not the name of a variable")
    if not target and not variable:
        target = f"/run/secrets/{posixpath.basename(name)}"
    if not re.fullmatch("0*[0-7]{1,4}", mode := options.get("mode", "400")):
        raise ImageError(f"--mount: mode must be octal, not {mode!r:.40}")
    return Secret(
        target and (absolute(target).rstrip("/") or "/"),
        name,
        variable,
        _switch(options, "required", default=False),
        int(mode, 8) & 0o777,
        _id(options, "uid"),
        _id(options, "gid"),
    )
