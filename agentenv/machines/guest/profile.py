"""The directory, user and variables that a guest's programs start with."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from agentenv._core import lib
from agentenv._host.config import StrPath
from agentenv._host.filetree import MAX_PATH_BYTES
from agentenv.errors import ArgumentError, ArgumentTypeError, TaskError
from agentenv.images.image import Settings

_TOOLS = "/dev/agentenv"


class Profile(NamedTuple):
    """A working directory, a user and variables."""

    directory: str = "/app"
    user: str = ""  # the policy's; scripts always run as root
    variables: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(settings.workdir or "/app", settings.user, tuple(settings.variables.items()))

    @classmethod
    def from_json(cls, fields: Any) -> Self:
        directory, user, variables = fields
        return cls(directory, user, tuple(map(tuple, variables)))

    def with_variables(self, variables: Mapping[str, str]) -> Self:
        return self._replace(variables=tuple({**dict(self.variables), **variables}.items()))

    def resolve(self, path: StrPath) -> str:
        """A user's path in the guest, made absolute."""
        if not isinstance(path, str | os.PathLike):
            raise ArgumentTypeError(f"path must be a str, not {type(path).__name__}")
        name = os.path.join(self.directory, path)
        if "\0" in name or len(os.fsencode(name)) > MAX_PATH_BYTES:
            raise ArgumentError(
                f"A path has no NUL and at most {MAX_PATH_BYTES} bytes: {path!r:.80}"
            )
        return name

    def encode(self) -> bytes:
        # `submit` stays within reach, whatever the PATH.
        variables = [f"{k}={_TOOLS}:{v}" if k == "PATH" else f"{k}={v}" for k, v in self.variables]
        user = "" if self.user in ("root", "0") else self.user
        payload = b"".join(os.fsencode(word) + b"\0" for word in (self.directory, user, *variables))
        if len(payload) > lib.WIRE_MAX_PROFILE or len(variables) > lib.WIRE_MAX_VARIABLES:
            raise TaskError(
                f"There may be at most {lib.WIRE_MAX_VARIABLES} variables, "
                f"of {lib.WIRE_MAX_PROFILE >> 10} KiB in all"
            )
        return payload
