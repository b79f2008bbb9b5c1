"""Names a task by its content."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from agentenv.errors import ImageError, TaskError
from agentenv.images.build_name import is_dockerfile_name, read_build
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
    return _kept(task, _KEPT, lambda: task)


def portable_digest_of(task: Task) -> str:
    """Like `digest_of`, but equal too where the task's folder lies elsewhere, and in releases that
    add fields."""
    return _kept(task, "_portable_digest", lambda: _portable(task))


def _kept(task: Task, name: str, content: Callable[[], Any]) -> str:
    if not (digest := vars(task).get(name)):
        try:
            digest = hashlib.sha256("\0".join(_words(content())).encode()).hexdigest()
        except (OSError, ImageError) as error:
            raise TaskError(f"Could not read its files: {error}") from error
        vars(task)[name] = digest
    return digest


def _given(task: Task) -> dict[str, Any]:
    """Without the defaults, a new field changes no digest."""
    fields = (f for f in dataclasses.fields(task) if getattr(task, f.name) != f.default)
    return {field.name: getattr(task, field.name) for field in fields}


def _portable(value: Any, key: str = "") -> Any:
    if isinstance(value, Task):
        return _portable(_given(value))
    if (defaults := getattr(value, "_field_defaults", None)) is not None:
        given = value._asdict().items()
        return _portable({k: v for k, v in given if k not in defaults or v != defaults[k]})
    if isinstance(value, Mapping):
        return {name: _portable(item, name) for name, item in value.items()}
    if key == "parser" and isinstance(value, tuple):  # Pickled code names its file.
        return None
    if isinstance(value, tuple | list):
        return list(map(_portable, value))
    if key in ("image", "verify_image") and isinstance(value, str) and value.startswith("/"):
        path, _, fragment = value.partition("#")
        build = read_build(Path(path), fragment)
        recipe = build.path.read_bytes() if is_dockerfile_name(build.path.name) else build.path.name
        return recipe, build.target, build.arguments
    return value


def _words(value: Any) -> Iterator[str]:
    if isinstance(value, Task):
        yield from _words(_given(value))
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
