"""A whole build: its stages, each made only if it is needed, and the images they start from."""

import dataclasses
import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from agentenv._host import config
from agentenv._host.filetree import FileTree
from agentenv._host.text_files import TABLE_SUFFIXES, read_text
from agentenv.builder import dockerfile, words
from agentenv.builder.context import read_context
from agentenv.builder.dockerfile import Instruction
from agentenv.builder.instructions import Interpreter, declare
from agentenv.builder.options import BuildOptions
from agentenv.builder.recipes import Recipe, read_recipe
from agentenv.builder.stage import Stage, blaming
from agentenv.errors import ArgumentError, ImageError
from agentenv.images.cache import catalog, store
from agentenv.images.cache.draft import files_of
from agentenv.images.cache.staging import Staging
from agentenv.images.image import Image
from agentenv.images.oci import ARCHITECTURE
from agentenv.images.recipe import image_recipes
from agentenv.images.sources import as_docker_means_it

FindImage = Callable[[str, BuildOptions], Image]  # for the images that a build starts from

MAX_STAGES = 32
MAX_NESTED_BUILDS = 4

# The one platform that a build can have: the host's.
_PLATFORM = f"linux/{ARCHITECTURE}"
_PLATFORM_ARGUMENTS = {
    f"{side}{what}": value
    for side in ("BUILD", "TARGET")
    for what, value in {"PLATFORM": _PLATFORM, "OS": "linux", "ARCH": ARCHITECTURE}.items()
}
_SYNONYMS = {"x86_64": "amd64", "x86-64": "amd64", "aarch64": "arm64"}
_SPECIFIER = re.compile(r"linux|linux/([\w-]+)(?:/(?:v?[\d.]+)?)?|([\w-]+)")


def _is_native(specifier: str) -> bool:
    """As in containerd, case does not matter, and a half that is left out is the host's."""
    if not (match := _SPECIFIER.fullmatch(specifier.lower())):
        return False
    architecture = match[1] or match[2] or ARCHITECTURE
    return _SYNONYMS.get(architecture, architecture) == ARCHITECTURE


class _Part(NamedTuple):
    start: Instruction
    base: str
    name: str
    instructions: list[Instruction]
    arguments: dict[str, str]


class _Build:
    def __init__(
        self,
        path: Path,
        recipe: Recipe | None,
        options: BuildOptions,
        place: Path,
        find_image: FindImage,
    ) -> None:
        self.options = options
        self.place = place
        self.global_arguments = dict(_PLATFORM_ARGUMENTS)
        self._path = path
        self._recipe = recipe
        self._find_image = find_image
        self._parts: list[_Part] = []
        self._built: dict[int, Image] = {}
        self._visible = 0  # A stage can use only those before it.
        for instruction in dockerfile.parse(recipe.dockerfile if recipe else read_text(path)):
            with blaming(instruction):
                self._sort(instruction)
        if not 0 < len(self._parts) <= MAX_STAGES:
            raise ImageError(f"There must be from 1 to {MAX_STAGES} FROM instructions")

    def _sort(self, instruction: Instruction) -> None:
        expand = functools.partial(words.expand, variables=self.global_arguments)
        if instruction.name == "FROM":
            for flag, value in instruction.flags:
                if flag != "platform" or not _is_native(expand(value)):
                    raise ImageError(f"--{flag}={value:.40} cannot be had on {_PLATFORM}")
            match [expand(word) for word in words.split(instruction.text)]:
                case [base]:
                    self._parts.append(_Part(instruction, base, "", [], {}))
                case [base, keyword, name] if keyword.upper() == "AS":
                    self._parts.append(_Part(instruction, base, name.lower(), [], {}))
                case _:
                    raise ImageError("expected FROM IMAGE, or FROM IMAGE AS NAME")
        elif self._parts:
            self._parts[-1].instructions.append(instruction)
        elif instruction.name == "ARG":
            declare(instruction, self.global_arguments, expand, self.options.arguments, {})
        else:
            raise ImageError("only ARG may come before the first FROM")

    def result(self) -> Image:
        names, target = [part.name for part in self._parts], self.options.target.lower()
        if target and target not in names:
            raise ImageError(
                f"There is no stage {target!r}{config.suggest(target, filter(None, names))}"
            )
        image = self._stage(names.index(target) if target else len(names) - 1)
        for stage in self._built.values() if self.options.keeps else ():
            catalog.keep(store.remember(("stage", stage.id), stage))
        return image

    def _stage(self, index: int) -> Image:
        if index not in self._built:
            part, outer, self._visible = self._parts[index], self._visible, index
            with blaming(part.start):
                stage = Stage(
                    None if part.base == "scratch" else self._image(part.base), self.options
                )
            if (parent := self._index_of(part.base)) is not None:
                part.arguments.update(self._parts[parent].arguments)
            interpreter = Interpreter(stage, self, part.arguments)
            for instruction in part.instructions:
                with blaming(instruction):
                    interpreter.follow(instruction)
            self._built[index], self._visible = stage.build(), outer
        return self._built[index]

    def _index_of(self, name: str) -> int | None:
        parts = enumerate(self._parts[: self._visible])
        return next(
            (at for at, part in parts if name and name.lower() in (part.name, str(at))), None
        )

    def _image(self, name: str) -> Image:
        if (index := self._index_of(name)) is not None:
            return self._stage(index)
        if self._recipe and name == "bootstrap":
            return self._recipe.bootstrap(refresh=self.options.refresh)
        options = dataclasses.replace(
            self.options,
            arguments={},
            secrets={},
            target="",
            context=None,
            variant="",
            within=(*self.options.within, self._path),
        )
        try:
            return self._find_image(as_docker_means_it(name), options)
        except ArgumentError as error:
            raise ImageError(str(error)) from error

    def files_of(self, source: str | None) -> FileTree:
        return files_of(self._image(source)) if source else self._context

    @functools.cached_property
    def _context(self) -> FileTree:
        if self._recipe:
            return self._recipe.context(self.place)
        return read_context(self.options.context or self._path.parent, self._path)


def build(path: Path, options: BuildOptions, find_image: FindImage) -> Image:
    """`path` is a Dockerfile or a recipe. Every step that can be is taken from the cache."""
    if path in options.within or len(options.within) > MAX_NESTED_BUILDS:
        raise ImageError(f"{path} is built from itself, or from over {MAX_NESTED_BUILDS} others")
    label = f"{path}#{options.target}{options.variant}".removesuffix("#")

    def make(recipe: Recipe | None) -> Image:
        with Staging() as staging:
            return _Build(path, recipe, options, staging.path, find_image).result()

    if path.suffix.lower() not in TABLE_SUFFIXES:
        return store.remember(label, make(None), label=label, origin=path)
    recipe = read_recipe(path)
    if path in image_recipes().values():
        label = path.stem
    return store.cached(
        label,
        lambda: recipe.finish(make(recipe)),
        stamp=(recipe, sorted(options.arguments.items())),
        label=label,
        origin=None if label == path.stem else path,
        refresh=options.refresh,
    )
