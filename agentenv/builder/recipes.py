"""A recipe is a Dockerfile whose downloads the host makes, from its own apt and pip sources."""

import dataclasses
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from agentenv._host import config
from agentenv._host.filetree import FileTree
from agentenv._host.text_files import read_table
from agentenv.errors import AgentEnvError, ImageError
from agentenv.images.bootstrap import bootstrap
from agentenv.images.formats.archives import read_host_path
from agentenv.images.image import Image

# That of the oldest Debian that we run on. Ask only for wheels that suit any Python.
_PYTHON_VERSION = "3.11"


class Recipe(NamedTuple):
    """A recipe file's fields."""

    dockerfile: str = "FROM bootstrap"
    suite: str = ""
    packages: tuple[str, ...] = ()
    wheels: tuple[str, ...] = ()
    mem_size_mib: int | None = None

    def bootstrap(self, *, refresh: bool) -> Image:
        return bootstrap(self.suite, self.packages, refresh=refresh)

    def context(self, place: Path) -> FileTree:
        """It holds only the folder `wheels`."""
        folder = place / "wheels"
        folder.mkdir()
        if self.wheels:
            argv = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
            argv += ["--python-version", _PYTHON_VERSION, "--dest", str(folder), "--", *self.wheels]
            done = subprocess.run(argv, capture_output=True, text=True, check=False)
            if done.returncode:
                raise ImageError(f"pip could not get the wheels: {done.stderr[-2000:].strip()}")
        tree = FileTree()
        tree.put("/wheels", read_host_path(folder))
        return tree

    def finish(self, image: Image) -> Image:
        size = self.mem_size_mib or image.settings.mem_size_mib
        return dataclasses.replace(
            image, settings=dataclasses.replace(image.settings, mem_size_mib=size)
        )


def read_recipe(path: Path) -> Recipe:
    checks: dict[str, Callable[[str, Any], Any]] = {
        "dockerfile": config.text,
        "suite": config.text,
        "packages": config.texts,
        "wheels": config.texts,
        "mem_size_mib": config.mebibytes,
    }
    table = read_table(path)
    try:
        fields: Any = {
            k: checks[k](k, v) for k, v in config.table("the recipe", table, checks).items()
        }
    except AgentEnvError as error:
        raise ImageError(f"{path}: {error}") from None
    return Recipe(**fields)
