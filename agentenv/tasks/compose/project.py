"""Compose files, interpolated and merged into one project."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from agentenv._host import config
from agentenv._host.frozen import Frozen
from agentenv._host.text_files import read_table
from agentenv.tasks.compose.long_syntax import beside, in_long_syntax
from agentenv.tasks.compose.values import Table, inside, keys, naming, refusal
from agentenv.tasks.compose.variables import Variables

_SECTIONS = ("services", "networks", "volumes", "configs", "secrets")
_MAX_EXTENDS = 8

# The places in a service where a later value replaces an earlier one whole.
_REPLACED = {("command",), ("entrypoint",), ("healthcheck", "test")}
_ENTRIES_REPLACED = {("environment",), ("build", "args"), ("volumes",), ("configs",), ("secrets",)}


def _merged(under: Any, over: Any, place: tuple[str, ...] = ()) -> Any:
    if place in _REPLACED or place[:-1] in _ENTRIES_REPLACED:
        return over
    if isinstance(under, dict) and isinstance(over, dict):
        return under | {k: _merged(under.get(k), each, (*place, k)) for k, each in over.items()}
    if isinstance(under, list) and isinstance(over, list):
        return under + over
    return under if over is None else over


class Project:
    """`base` is a document that lies under the files. Their paths start at `folder`, and may not
    lead out of `root`. Each of those two is the first file's folder by default."""

    def __init__(
        self,
        paths: Sequence[Path],
        *,
        base: Mapping[str, Any] = Frozen(),
        variables: Mapping[str, str] = Frozen(),
        folder: Path | None = None,
        root: Path | None = None,
    ) -> None:
        self.folder = (folder or paths[0].parent).resolve()
        self.root, self.variables = (root or self.folder).resolve(), Variables(variables)
        self.sections: dict[str, dict[str, Any]] = {name: {} for name in _SECTIONS}
        self._paths = paths
        self._origins: dict[str, list[Path]] = {}
        self._read = functools.cache(self._document)
        if (dotenv := self.folder / ".env").is_file():
            self.variables.defaults = self.variables.read(inside(self.root, dotenv), {})
        with naming(self.where()):
            self._add(self._checked(base))
        for path in paths:
            document = self._read(path)
            with naming(path):
                self._add(document)
            for name in document["services"]:
                self._origins.setdefault(name, []).append(path)

    def where(self, service: str = "") -> str:
        files = " and ".join(map(str, self._origins.get(service, self._paths))) or "Compose"
        return f"{files}: service {service}" if service else files

    def declared(self, section: str, name: Any) -> Any:
        if config.text("the name", name) in self.sections[section]:
            return self.sections[section][name]
        raise refusal(repr(name), f"is not declared among the top-level {section}")

    def shared_name(self, section: str, name: str) -> str:
        """Volumes or networks with one `name` are one, and go by the first's key."""
        entries = self.sections[section]
        if not (own := entries.get(name, {}).get("name")):
            return name
        return min(key for key, each in entries.items() if each.get("name") == own)

    def _document(self, path: Path) -> Table:
        content = read_table(path, is_yaml_1_2=True)
        with naming(path):
            return self._checked(content)

    def _checked(self, content: Table) -> Table:
        given = keys("the file", content, " ".join(["name version", *_SECTIONS]), "include models")
        sections = {name: config.table(name, given.get(name, {})) for name in _SECTIONS}
        interpolated: Table = self.variables.interpolate(sections)
        return interpolated

    def _add(self, document: Table) -> None:
        for section, entries in self.sections.items():
            for name, entry in document[section].items():
                with naming(f"{section.removesuffix('s')} {name}"):
                    if section == "services":
                        entry = self._service(document, name, self.folder)
                    entries[name] = _merged(entries.get(name), config.table(name, entry or {}))

    def _service(self, document: Table, name: str, folder: Path, depth: int = 0) -> Any:
        service = in_long_syntax(document["services"][name], folder)
        if not (link := service.pop("extends", None)):
            return service
        if depth == _MAX_EXTENDS:
            raise refusal("extends", f"forms a cycle, or a chain of over {_MAX_EXTENDS}")
        with naming("extends"):
            link = keys("extends", {"service": link} if type(link) is str else link, "service file")
            if "file" in link:
                path = inside(self.root, beside(folder, link["file"]))
                document, folder = self._read(path), path.parent
            parent = config.one_of("service", link.get("service"), document["services"])
        return _merged(self._service(document, parent, folder, depth + 1), service)
