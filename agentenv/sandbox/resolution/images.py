"""Turns what a user calls an image into one in the cache."""

import dataclasses
import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path

from agentenv._host import config
from agentenv._host.text_files import TABLE_SUFFIXES
from agentenv.builder.build import build
from agentenv.builder.options import BuildOptions
from agentenv.builder.stage import Stage
from agentenv.builder.steps import SCRIPT_PATH, Run
from agentenv.errors import ArgumentError, ImageError, host_errors
from agentenv.images.aliases import follow_aliases
from agentenv.images.bootstrap import bootstrap
from agentenv.images.build_name import Build, is_dockerfile_name, read_build
from agentenv.images.cache import inventory, store
from agentenv.images.cache.folders import leasing
from agentenv.images.image import Image
from agentenv.images.recipe import image_recipes
from agentenv.images.reference import Reference
from agentenv.images.sources import import_path, minimal_image, pull
from agentenv.machines.guest.profile import Profile

DOCKERFILE_NAMES = ("Dockerfile", "Containerfile")
REPOSITORY_MEMORY_MIB = 4096  # unless the env says otherwise

_ID = re.compile(r"sha256:[0-9a-f]{8,64}")


def find_image(name: str, options: BuildOptions) -> Image:
    """This pulls or builds it, if the cache lacks it. Raises `ImageError`."""
    source = follow_aliases(name)
    try:
        with host_errors(f"get the image {name}"), leasing():
            image = _find(source, options, is_alias=source != name)
    except ImageError as error:
        raise ImageError(f"Image {name}: {error}") from error.__cause__
    if config.is_image_path(name) and source == name:  # The current directory may change.
        name = os.path.abspath(os.path.expanduser(name))
    again = functools.partial(find_image, name, dataclasses.replace(options, refresh=False))
    return dataclasses.replace(image, make_again=again)


def prepared(base: Image, scripts: Sequence[str], options: BuildOptions) -> Image:
    """The image of a repository's task. Each bash script adds a layer, with no network."""
    with host_errors("prepare the image"), leasing() as lease:
        stage = Stage(store.hold(base, lease), options)
        words, profile = ("bash", SCRIPT_PATH), Profile.of(base.settings)._replace(directory="/")
        where = "Preparing the task's repository"
        stage.steps = [Run(where, words, profile, each, has_network=False) for each in scripts]
        stage.settings = dataclasses.replace(base.settings, mem_size_mib=REPOSITORY_MEMORY_MIB)
        image = stage.build()
    return dataclasses.replace(
        image, make_again=functools.partial(prepared, base, scripts, options)
    )


def _find(source: str, options: BuildOptions, *, is_alias: bool) -> Image:
    recipe = source.removeprefix("agentenv/")
    if recipe == "minimal":
        return minimal_image()
    if recipe in image_recipes():
        return build(image_recipes()[recipe], options, find_image)
    if config.is_image_path(source):
        return _from_path(source, options)
    if source.partition(":")[0] == "debootstrap":
        return bootstrap(source.partition(":")[2], refresh=options.refresh)
    if _ID.fullmatch(source):
        if image := store.with_id(source, is_tagged=is_alias):
            return image
        raise ImageError(f"the cache holds no image with the id {source}")
    if not (reference := Reference.parse(source)):
        raise ArgumentError(f"The image {source!r:.100} is neither a reference nor a path")
    try:
        return pull(reference, refresh=options.refresh)
    except ImageError as error:
        raise ImageError(f"{error}{_hint(source)}") from error.__cause__


def cached_ids(name: str) -> set[str]:
    """Those of the listed images that it names. Unlike `find_image`, this fetches nothing."""
    source, rows = follow_aliases(name), inventory.listings()
    labels = {source, source.removeprefix("agentenv/")}
    if config.is_image_path(source):
        named = _locate(source)
        labels = {f"{named.path}#{named.target}{named.variant}".removesuffix("#")}
    elif source not in ("minimal", *image_recipes()):
        labels.add(str(Reference.parse(source) or source))
    if _ID.fullmatch(source):
        if len(ids := {row.id for row in rows if row.id.startswith(source)}) > 1:
            raise ImageError(f"{len(ids)} images have an id that starts with {source}")
    else:
        ids = {row.id for row in rows if row.source in labels}
    if not ids:
        raise ImageError(f"The cache holds no image {name}: see `agentenv image list`")
    return ids


def _hint(source: str) -> str:
    if os.path.exists(source):
        return f" For the file or folder of that name, write ./{source}."
    nearest = config.nearest(source, ["minimal", *image_recipes()]) if source.isalpha() else None
    return f" Did you mean {nearest!r}?" if nearest else ""


def _locate(source: str) -> Build:
    """The file or folder, and what follows a `#`."""
    path, tag = Path(os.path.expanduser(source)).absolute(), ""
    if not os.path.exists(path) and "#" in source:  # `Path.exists` raises for a long name.
        before, _, tag = source.rpartition("#")
        path = Path(os.path.expanduser(before)).absolute()
    path = next((path / name for name in DOCKERFILE_NAMES if (path / name).is_file()), path)
    return read_build(path, tag)


def _from_path(source: str, options: BuildOptions) -> Image:
    path, tag, context, arguments = named = _locate(source)
    if not path.exists():
        raise ImageError(f"{path} does not exist")
    is_recipe = path.suffix.lower() in TABLE_SUFFIXES
    if path.is_file() and (named.variant or is_recipe or is_dockerfile_name(path.name)):
        options = dataclasses.replace(
            options,
            target=tag or options.target,
            context=context or options.context,
            arguments={**arguments, **options.arguments},
            variant=named.variant,
        )
        return build(path, options, find_image)
    return import_path(path, tag, refresh=options.refresh)
