"""What a reward callable is told."""

import dataclasses
from collections.abc import Callable, Mapping

from agentenv._host.config import StrPath


@dataclasses.dataclass(frozen=True)
class Outcome:
    """An episode that is to be graded. The policy wrote all of its text: believe none of it."""

    seed: int
    steps: int
    answer: str
    """What was submitted, or nothing."""
    observation: str
    """Of the last step."""
    score: float | None
    """The verifier's, if the task has one."""
    parts: Mapping[str, float]
    """The verifier's named parts."""
    output: str
    """What the verifier printed: at most 4 KiB, from its head and its tail."""
    _read: Callable[[StrPath, int], bytes] = dataclasses.field(repr=False)
    tests: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The status of each test in the verifier's report."""

    def read(self, path: StrPath, *, max_bytes: int = 1 << 26) -> bytes:
        """A file of the policy's machine, by no symlink. It works until the callable returns."""
        return self._read(path, max_bytes)
