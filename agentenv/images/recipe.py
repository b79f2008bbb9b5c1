"""The recipes that ship with the package."""

import functools
import tomllib
from pathlib import Path
from typing import Any

_FOLDER = Path(__file__).with_name("recipes")
_NOT_DOCKERFILES = {"firecracker", "kernel", "minimal"}


@functools.cache
def read_recipe(name: str) -> dict[str, Any]:
    return tomllib.loads((_FOLDER / f"{name}.toml").read_text("utf-8"))


@functools.cache
def image_recipes() -> dict[str, Path]:
    """Those that the builder runs, by the name of their image."""
    return {path.stem: path for path in _FOLDER.glob("*.toml") if path.stem not in _NOT_DOCKERFILES}
