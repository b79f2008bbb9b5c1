"""The recipes that ship with the package."""

import functools
import tomllib
from pathlib import Path
from typing import Any


@functools.cache
def read_recipe(name: str) -> dict[str, Any]:
    return tomllib.loads((Path(__file__).with_name("recipes") / f"{name}.toml").read_text("utf-8"))
