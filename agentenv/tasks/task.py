"""The description of a task."""

import dataclasses
import posixpath
from collections.abc import Iterable, Sequence

from agentenv import config
from agentenv.errors import ArgumentError, ArgumentTypeError

MAX_TEXT_BYTES = 1 << 20
MAX_READ_ONLY_PATHS = 256


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task:
    """A goal, with the shell scripts that prepare and grade it. docs/tasks.md is the guide.

    Attributes:
        instruction: The first observation.
        setup: Runs before the episode, and sees `AGENTENV_SEED`.
        verify: Runs after it, and also sees `ANSWER`. Status 0 is reward 1, and 1 to 125 is
            reward 0. A number written to `$REWARD_FILE` overrides both.
        solution: One action that earns full reward.
        name: Reported as `info["task"]`.
        image: Replaces the env's image for this task.
        read_only: Absolute paths that the policy cannot change, rename or replace.
        setup_timeout: In seconds.
        verify_timeout: In seconds.
    """

    instruction: str = dataclasses.field(kw_only=False)
    setup: str = ""
    verify: str = ""
    solution: str = ""
    name: str = "task"
    image: str | None = None
    read_only: Sequence[str] = ()
    setup_timeout: float = 60
    verify_timeout: float = 60

    def __post_init__(self) -> None:
        for field in ("instruction", "name", "setup", "verify", "solution"):
            _check_text(field, getattr(self, field))
        if self.image is not None:
            config.text("image", self.image)
        config.seconds("setup_timeout", self.setup_timeout)
        config.seconds("verify_timeout", self.verify_timeout)
        object.__setattr__(self, "read_only", _clean_paths(self.read_only))
        for field in ("setup", "verify", "solution"):  # as read from a file saved on Windows
            script = getattr(self, field).removeprefix("\ufeff").replace("\r\n", "\n")
            object.__setattr__(self, field, script)


def _check_text(field: str, value: str) -> None:
    try:
        data = config.text(field, value).encode()
    except UnicodeEncodeError as error:
        raise ArgumentError(f"{field} is not valid Unicode: {error}") from None
    if len(data) > MAX_TEXT_BYTES or b"\0" in data:
        raise ArgumentError(f"{field} must be at most 1 MiB, with no NUL")


def _clean_paths(paths: Sequence[str]) -> tuple[str, ...]:
    if isinstance(paths, str) or not isinstance(paths, Iterable):
        raise ArgumentTypeError(f"read_only must be a list of paths, not {paths!r}")
    cleaned = []
    for path in paths:
        _check_text("a read_only path", path)
        clean = "/" + posixpath.normpath(path).lstrip("/")
        if not path.startswith("/") or clean == "/" or len(clean) > 1024:
            raise ArgumentError(f"A read_only path is absolute, below /, and short: {path!r:.80}")
        cleaned.append(clean)
    if len(cleaned) > MAX_READ_ONLY_PATHS:
        raise ArgumentError(f"read_only has more than {MAX_READ_ONLY_PATHS} paths")
    return tuple(cleaned)
