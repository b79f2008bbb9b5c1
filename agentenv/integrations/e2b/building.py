"""Turns a client's steps into an image, with the builder that Dockerfiles use. All of it blocks."""

import dataclasses
import posixpath
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from pydantic import BaseModel, Field

from agentenv._host.filetree import Node
from agentenv._host.userns.ids import choose_id_map
from agentenv.builder import words
from agentenv.builder.context import find
from agentenv.builder.modes import read_chmod
from agentenv.builder.options import BuildOptions
from agentenv.builder.stage import Stage
from agentenv.builder.steps import Account, Copy, Folder, Run
from agentenv.errors import ImageError, host_errors
from agentenv.images.aliases import follow_aliases
from agentenv.images.cache import store
from agentenv.images.cache.draft import files_of
from agentenv.images.cache.folders import leasing
from agentenv.images.cache.staging import Staging
from agentenv.images.formats.archives import plain_tar, read_tar, reading
from agentenv.images.image import Image
from agentenv.images.recipe import image_recipes
from agentenv.images.reference import Reference
from agentenv.images.sources import pull
from agentenv.integrations.e2b.accounts import parse_users
from agentenv.integrations.e2b.errors import ApiError
from agentenv.integrations.e2b.settings import Settings
from agentenv.machines.capabilities import CAPABILITIES
from agentenv.machines.guest.profile import Profile
from agentenv.sandbox.resolution.images import find_image

BUILT_IN = ("base", "code-interpreter-v1")
DEFAULT_USER = "user"
DIGEST = "[0-9a-f]{16,128}"

_ARGUMENT_COUNTS = {"RUN": (1, 2), "COPY": (2, 4), "WORKDIR": (1, 1), "USER": (1, 2)}
_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_NAME = re.compile(r"[A-Za-z_][\w.-]{0,31}", re.ASCII)


class Step(BaseModel):
    """As the SDKs send it."""

    type: str
    args: list[str] = []
    files_hash: str | None = Field(None, alias="filesHash", pattern=f"^{DIGEST}$")
    force: bool | None = False

    def __str__(self) -> str:
        return f"{self.type} {' '.join(self.args)}"[:200].strip()


def is_tagged(name: str) -> bool:
    return follow_aliases(name) != name


def find_base(name: str, settings: Settings, options: BuildOptions) -> Image:
    """The image that a client names. Only the operator's own aliases can lead to a path."""
    if is_tagged(name) or name in {f"agentenv/{each}" for each in ("minimal", *image_recipes())}:
        return find_image(name, dataclasses.replace(options, refresh=False))
    if name in BUILT_IN:
        return find_base("agentenv/e2b", settings, options)
    if not (reference := Reference.parse(name)):
        raise ApiError(400, f"{name!r:.100} is no reference to an image")
    if str(reference) == "e2bdev/base:latest":
        return find_base("base", settings, options)
    if reference.registry not in settings.registries:
        raise ApiError(
            403,
            f"The image {name} is neither tagged on this host nor from an allowed registry: "
            f"serve with --registry {reference.registry}",
        )
    return pull(reference, refresh=options.refresh)


def with_default_user(base: Image, options: BuildOptions, *, runs_as_it: bool) -> Image:
    """E2B's images all have the account. A host that maps one id can only run as root."""
    stage = Stage(base, dataclasses.replace(options, refresh=False))
    if runs_as_it:
        can_be_user = CAPABILITIES[options.backend].has_own_ids or choose_id_map().count > 1
        user = DEFAULT_USER if can_be_user else ""
        stage.settings = dataclasses.replace(stage.settings, user=user)
        if not can_be_user:
            _move_roots_home(stage, base)
    stage.steps.append(Account("The default user", DEFAULT_USER, may_sudo=True))
    return stage.build()


def _move_roots_home(stage: Stage, base: Image) -> None:
    """To the default user's, where clients expect both commands and relative paths to start."""
    home = f"/home/{DEFAULT_USER}"
    others = [row for row in _passwd(base).splitlines() if not row.startswith(b"root:")]
    rows = [f"root:x:0:0:root:{home}:/bin/bash".encode(), *others]
    passwd = Node.file(b"".join(row + b"\n" for row in rows))
    stage.steps.append(Copy("Root's home", [("passwd", passwd)], "/etc/passwd", None))
    _set_variables(stage, ["HOME", home])


def _passwd(image: Image) -> bytes:
    return (files_of(image).get("/etc/passwd") or Node.file(b"")).read()


def ready_made(name: str, settings: Settings, options: BuildOptions) -> Image:
    """For a name that stands for a template with no build. It is not kept from eviction."""
    with host_errors(f"get the image {name}"), leasing():
        base = find_base(name, settings, options)
        image = recorded(with_default_user(base, options, runs_as_it=name in BUILT_IN))
    return dataclasses.replace(image, make_again=lambda: ready_made(name, settings, options))


def recorded(image: Image) -> Image:
    """From now on the cache can find it by its id."""
    return store.remember(("e2b", image.id), image)


def take_step(
    image: Image, step: Step, options: BuildOptions, upload_path: Callable[[str], Path]
) -> Image:
    """Within `leasing`."""
    kind, arguments, stage = step.type.upper(), step.args, Stage(image, options)
    least, most = _ARGUMENT_COUNTS.get(kind, (0, len(arguments)))
    if not least <= len(arguments) <= most or any("\0" in word for word in arguments):
        raise ImageError(f"{kind} takes {least} to {most} arguments, with no NUL")
    first, second, *rest = arguments + [""] * 4
    with Staging() as staging:
        match kind:
            case "RUN":
                stage.steps.append(_run(image, str(step), first, second))
            case "COPY":
                if not (step.files_hash and (archive := upload_path(step.files_hash)).exists()):
                    raise ImageError(f"{step}: its files were not uploaded")
                sources = _sources(archive, first, staging.path)
                target = _absolute(image, second)
                if len(sources) > 1 or posixpath.basename(second) in ("", "."):
                    target = target.rstrip("/") + "/"
                owner, chmod = _owner(stage, rest[0]), read_chmod(rest[1]) if rest[1] else None
                stage.steps.append(Copy(str(step), sources, target, owner, chmod))
            case "ENV" | "ARG":
                _set_variables(stage, arguments)
            case "WORKDIR":
                path = _absolute(image, first)
                stage.steps.append(Folder(str(step), path, _owner(stage)))
                stage.settings = dataclasses.replace(stage.settings, workdir=path)
            case "USER":
                if _NAME.fullmatch(first) and first != "root":
                    stage.steps.append(Account(str(step), first, may_sudo=second == "true"))
                stage.settings = dataclasses.replace(stage.settings, user=first)
            case _:
                raise ImageError(f"The step {kind:.40} is not supported")
        return stage.build()


def _folder(image: Image, user: str = "") -> str:
    """With no WORKDIR, steps start at their user's home."""
    if image.settings.workdir:
        return image.settings.workdir
    name, files = (user or image.settings.user or "root").partition(":")[0], files_of(image)
    passwd = _passwd(image).decode(errors="replace")
    homes = (each.home for each in parse_users(passwd) if name in (each.name, str(each.uid)))
    return next(filter(files.get, homes), "/")


def _absolute(image: Image, path: str) -> str:
    return "/" + posixpath.normpath(posixpath.join(_folder(image), path)).lstrip("/")


def _owner(stage: Stage, given: str = "") -> str:
    return given or stage.settings.user or "root"


def _run(image: Image, where: str, command: str, user: str) -> Run:
    variables = image.settings.variables
    # A login shell sets a PATH of its own.
    restore = 'PATH="$E2B_PATH:$PATH"; unset E2B_PATH; ' if "PATH" in variables else ""
    variables |= {"E2B_PATH": variables["PATH"]} if restore else {}
    profile = Profile(_folder(image, user), user or image.settings.user).with_variables(variables)
    return Run(where, ("/bin/bash", "-l", "-c", restore + command), profile)


def _set_variables(stage: Stage, arguments: Sequence[str]) -> None:
    """Names and values take turns. A value's variables are expanded, and its quotes stay."""
    names, variables = arguments[::2], stage.settings.variables
    if len(arguments) % 2 or not all(name and "=" not in name for name in names):
        raise ImageError("ENV takes a name and a value for each variable")
    for name, value in zip(names, arguments[1::2], strict=True):
        variables[name] = words.expand(value, {"PATH": _DEFAULT_PATH, **variables}, as_heredoc=True)
    env = tuple(map("=".join, variables.items()))
    stage.settings = dataclasses.replace(stage.settings, env=env)


def _sources(archive: Path, pattern: str, place: Path) -> list[tuple[str, Node]]:
    """The archive has only what the pattern matched. As in E2B, a pattern stands for the folder
    before its first wildcard, so files keep their places below that."""
    with reading("The uploaded archive"):
        tree = read_tar(plain_tar(archive, place))
    if node := tree.get(pattern, follow=False):
        return [(posixpath.basename(pattern), node)]
    fixed = re.split(r"[*?[{]", pattern)[0]
    return find(tree, pattern if fixed == pattern else posixpath.dirname(fixed))
