"""What a build is told."""

import csv
import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path

from agentenv._host.network_rules import Allowlist
from agentenv.errors import ArgumentError

MAX_SECRET_BYTES = 500 << 10  # as in BuildKit

_SECRET_FORMS = "write it as id=NAME,src=FILE or id=NAME,env=VARIABLE"


@dataclasses.dataclass(frozen=True)
class BuildOptions:
    """The machine that runs a build's steps, and what `docker build` takes as flags."""

    backend: str
    kernel_image: Path | None = None
    network: Allowlist | None = None
    mem_size_mib: int = 2048
    arguments: Mapping[str, str] = dataclasses.field(default_factory=dict)
    jailer: int = 0
    target: str = ""
    context: Path | None = None
    refresh: bool = False  # pull and run again, whatever is cached
    keeps: bool = False  # from eviction, since whoever uses it may be unable to build it
    within: tuple[Path, ...] = ()  # the builds that this one is part of
    secrets: Mapping[str, bytes] = dataclasses.field(default_factory=dict, repr=False)  # by id
    variant: str = ""  # ends its label, to tell it from other builds of the same file and stage


def parse_secret(text: str) -> tuple[str, bytes]:
    """The id and the value that `--secret` names. An id alone is a variable, or else a file."""
    fields = _secret_fields(text)
    name, path, variable = fields["id"], fields.get("src"), fields.get("env")
    if not variable and fields.get("type") == "env":
        variable = path or name
    elif not variable and not path and "type" not in fields and name in os.environ:
        variable = name
    if variable:
        if variable not in os.environ:
            raise ArgumentError(f"The secret {name!r}: the variable {variable} is not set")
        value = os.fsencode(os.environ[variable])
    else:
        try:
            with open(os.path.expanduser(path or name), "rb") as file:
                value = file.read(MAX_SECRET_BYTES + 1)
        except OSError as error:
            raise ArgumentError(
                f"The secret {name!r}: could not read {path or name}: {error.strerror}"
            ) from None
    if len(value) > MAX_SECRET_BYTES:
        raise ArgumentError(f"The secret {name!r} is larger than {MAX_SECRET_BYTES >> 10} KiB")
    return name, value


def _secret_fields(text: str) -> dict[str, str]:
    """Its errors quote no value, which could be the secret itself, typed by mistake."""
    try:
        pairs = [field.partition("=") for field in next(csv.reader([text]))]
    except csv.Error:
        pairs = []
    fields = {}
    for key, has_value, value in pairs:
        if not has_value:
            raise ArgumentError(f"A secret has a field with no '=': {_SECRET_FORMS}")
        if key.lower() not in ("id", "type", "src", "source", "env"):
            raise ArgumentError(f"A secret has no option {key!r:.20}: {_SECRET_FORMS}")
        fields["src" if key.lower() == "source" else key.lower()] = value
    if not fields.get("id"):
        raise ArgumentError(f"A secret needs an id: {_SECRET_FORMS}")
    if fields.get("type", "file") not in ("file", "env"):
        raise ArgumentError(f"The type of the secret {fields['id']!r} must be file or env")
    return fields
