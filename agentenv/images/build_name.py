"""A build as an image's name: `DOCKERFILE#STAGE?context=FOLDER&arg.NAME=VALUE`."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, urlencode

from agentenv._host.frozen import Frozen
from agentenv.errors import ArgumentError


class Build(NamedTuple):
    path: Path
    target: str = ""
    context: Path | None = None  # None is the Dockerfile's folder.
    arguments: Mapping[str, str] = Frozen()

    @property
    def variant(self) -> str:
        """For the end of its label. It is a digest, since an argument may be a secret."""
        query = _query(self)
        return query and f"?{hashlib.sha256(query.encode()).hexdigest()[:12]}"


def is_dockerfile_name(name: str) -> bool:
    return bool(re.search(r"(?i)(docker|container)file", name))


def _query(build: Build) -> str:
    pairs = [("context", str(build.context))] if build.context else []
    pairs += [(f"arg.{name}", value) for name, value in sorted(build.arguments.items())]
    return urlencode(pairs, errors="surrogateescape")


def name_of(build: Build) -> str:
    """Its paths must be absolute. A context marks a file of any name as a Dockerfile."""
    context = build.context or build.path.parent
    is_implied = context == build.path.parent and is_dockerfile_name(build.path.name)
    query = _query(build._replace(context=None if is_implied else context))
    return f"{build.path}#{build.target}{query and '?'}{query}".removesuffix("#")


def read_build(path: Path, fragment: str) -> Build:
    """`fragment` is what follows the name's `#`."""
    target, _, query = fragment.partition("?")
    given = dict(parse_qsl(query, keep_blank_values=True, errors="surrogateescape"))
    context = given.pop("context", None)
    if unknown := [key for key in given if not key.startswith("arg.")]:
        raise ArgumentError(f"A build takes context and arg.NAME, not {unknown[0]!r:.80}")
    arguments = Frozen((key.removeprefix("arg."), value) for key, value in given.items())
    return Build(path, target, path.parent / context if context else None, arguments)
