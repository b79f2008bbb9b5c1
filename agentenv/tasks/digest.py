"""Names a task by its content."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from agentenv.errors import ImageError, TaskError
from agentenv.images.formats.archives import read_host_path
from agentenv.tasks.task import Task

_KEPT = "_digest"


def known_digest(task: Task) -> str | None:
    """Nothing, until `digest_of` has been asked."""
    return vars(task).get(_KEPT)


def digest_of(task: Task) -> str:
    """Equal for equal tasks, in any process. The first call reads the task's files.

    A callable counts by its name, and an image by what the task calls it.
    """
    if not (digest := known_digest(task)):
        try:
            digest = hashlib.sha256("\0".join(_words(task)).encode()).hexdigest()
        except (OSError, ImageError) as error:
            raise TaskError(f"Could not read its files: {error}") from error
        vars(task)[_KEPT] = digest
    return digest


def _words(value: Any) -> Iterator[str]:
    if isinstance(value, Task):  # Without the defaults, a new field changes no digest.
        given = (f for f in dataclasses.fields(value) if getattr(value, f.name) != f.default)
        yield from _words({field.name: getattr(value, field.name) for field in given})
    elif isinstance(value, Mapping):  # Its order counts, as a later file goes over an earlier.
        yield from _words(tuple(value.items()))
    elif isinstance(value, tuple | list):
        yield f"[{len(value)}]"
        for item in value:
            yield from _words(item)
    elif isinstance(value, Path):
        yield read_host_path(value).digest()
    elif isinstance(value, bytes):
        yield hashlib.sha256(value).hexdigest()
    elif isinstance(value, functools.partial):
        yield from _words(value.func)
    elif callable(value):
        named = value if hasattr(value, "__qualname__") else type(value)
        yield f"{named.__module__}:{named.__qualname__}"
    else:
        yield ascii(value)
