"""Sets tasks aside, so that a policy can be judged on ones that it never saw."""

import hashlib
from collections.abc import Sequence

from agentenv._host import config
from agentenv.errors import ArgumentError
from agentenv.tasks.loading import files_of, name_at
from agentenv.tasks.task import Task


def split(tasks: Sequence[Task], held_out: float = 0.2) -> tuple[Sequence[Task], Sequence[Task]]:
    """The training tasks, and about this share of held-out ones.

    A task's side depends on its name alone: not on the order, the other tasks or the release.
    """
    if not 0 <= config.finite("held_out", held_out) <= 1:
        raise ArgumentError(f"held_out is a share from 0 to 1, not {held_out}")
    sides: tuple[list[int], list[int]] = ([], [])
    for index in range(len(tasks)):
        digest = hashlib.sha256(name_at(tasks, index).encode(errors="replace")).digest()
        sides[int.from_bytes(digest[:6]) < held_out * (1 << 48)].append(index)

    def pick(side: list[int]) -> Sequence[Task]:
        if files := files_of(tasks):
            return files.only(files.names[index] for index in side)
        return [tasks[index] for index in side]

    return pick(sides[0]), pick(sides[1])
