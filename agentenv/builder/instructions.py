"""What each instruction does to its stage."""

import dataclasses
import posixpath
import re
import tarfile
import urllib.parse
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from agentenv._host import config
from agentenv._host.filetree import FileTree, Node
from agentenv.builder import words
from agentenv.builder.context import find
from agentenv.builder.dockerfile import Instruction
from agentenv.builder.modes import read_chmod
from agentenv.builder.mounts import read_mounts
from agentenv.builder.options import BuildOptions
from agentenv.builder.stage import Stage
from agentenv.builder.steps import SCRIPT_PATH, Copy, Folder, Run
from agentenv.errors import ImageError
from agentenv.images.formats.archives import plain_tar, read_tar, reading, spill
from agentenv.machines.guest.profile import Profile

_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_MAX_VARIABLES_BYTES = 1 << 17

# These describe a container to the outside, and change nothing within.
_DESCRIPTIVE = ("EXPOSE", "LABEL", "MAINTAINER", "STOPSIGNAL")
_FLAGS = {
    "RUN": ("mount", "network"),
    "COPY": ("from", "chown", "chmod", "link"),
    "ADD": ("chown", "chmod", "link", "checksum"),
    "HEALTHCHECK": ("interval", "timeout", "start-period", "start-interval", "retries"),
}


class Surroundings(Protocol):
    """What a stage's instructions need of the whole build."""

    options: BuildOptions
    place: Path
    global_arguments: dict[str, str]

    def files_of(self, source: str | None) -> FileTree:
        """Of a stage or an image, or else of the build's folder."""


class Interpreter:
    """Turns one stage's instructions into settings and steps."""

    def __init__(self, stage: Stage, build: Surroundings, arguments: dict[str, str]) -> None:
        self._stage = stage
        self._build = build
        self._arguments = arguments
        self._has_cmd = False
        self._handlers: dict[str, Callable[[Instruction], None]] = {
            "ARG": self._arg,
            "ENV": self._env,
            "WORKDIR": self._workdir,
            "VOLUME": self._volume,
            "USER": lambda instruction: self._set(user=self._expand(instruction.text)),
            "SHELL": self._shell,
            "RUN": self._run,
            "COPY": self._copy,
            "ADD": self._copy,
            "CMD": self._cmd,
            "ENTRYPOINT": self._entrypoint,
            "HEALTHCHECK": self._healthcheck,
            **dict.fromkeys(_DESCRIPTIVE, lambda _: None),
        }

    def follow(self, instruction: Instruction) -> None:
        name = instruction.name
        if name not in self._handlers:
            nearest = config.nearest(name[:40], self._handlers)
            raise ImageError(
                f"{name:.40} is not supported" + (f"; did you mean {nearest}?" if nearest else "")
            )
        for flag, _ in instruction.flags:
            if flag not in _FLAGS.get(name, ()):
                raise ImageError(f"{name} --{flag} is not supported")
        if not instruction.text or (instruction.json_words == [] and name in _FLAGS):
            raise ImageError(f"{name} needs an argument")
        self._handlers[name](instruction)

    @property
    def _variables(self) -> dict[str, str]:
        return {**self._arguments, **self._stage.settings.variables}

    def _expand(self, text: str, *, as_heredoc: bool = False) -> str:
        return words.expand(text, {"PATH": _DEFAULT_PATH, **self._variables}, as_heredoc=as_heredoc)

    def _set(self, **settings: Any) -> None:
        self._stage.settings = dataclasses.replace(self._stage.settings, **settings)

    def _absolute(self, path: str) -> str:
        """A final slash stays, since it makes the target a folder."""
        whole = posixpath.normpath(posixpath.join(self._stage.settings.workdir or "/", path))
        return (
            "/"
            + whole.lstrip("/")
            + ("/" if posixpath.basename(path) in ("", ".") and whole != "/" else "")
        )

    def _arg(self, instruction: Instruction) -> None:
        given, inherited = self._build.options.arguments, self._build.global_arguments
        declare(instruction, self._arguments, self._expand, given, inherited)

    def _env(self, instruction: Instruction) -> None:
        typed = words.split(instruction.text)
        if "=" not in typed[0]:  # the old form, `ENV NAME the rest of the line`
            typed = ["=".join(instruction.text.split(maxsplit=1))]
        if wrong := [word for word in typed if word.find("=") < 1]:
            raise ImageError(f"expected NAME=VALUE, not {wrong[0]!r:.80}")
        pairs = (word.split("=", 1) for word in typed)
        added = {self._expand(name): self._expand(value) for name, value in pairs}
        env = tuple(f"{k}={value}" for k, value in (self._stage.settings.variables | added).items())
        if sum(map(len, env)) > _MAX_VARIABLES_BYTES:
            raise ImageError(f"the variables take more than {_MAX_VARIABLES_BYTES >> 10} KiB")
        self._set(env=env)

    def _make_folder(self, instruction: Instruction, path: str, owner: str | None) -> None:
        self._stage.steps.append(Folder(str(instruction), path, owner))

    def _workdir(self, instruction: Instruction) -> None:
        path = self._absolute(self._expand(instruction.text)).rstrip("/") or "/"
        self._make_folder(instruction, path, self._stage.settings.user or None)
        self._set(workdir=path)

    def _volume(self, instruction: Instruction) -> None:
        for word in instruction.json_words or words.split(instruction.text):
            self._make_folder(instruction, self._absolute(self._expand(word)), None)

    def _shell(self, instruction: Instruction) -> None:
        if not instruction.json_words:
            raise ImageError('write it as ["program", "argument", ...]')
        self._set(shell=tuple(instruction.json_words))

    def _in_shell(self, text: str) -> tuple[str, ...]:
        return (*(self._stage.settings.shell or ("/bin/sh", "-c")), text)

    def _command(self, instruction: Instruction) -> tuple[str, ...]:
        listed = instruction.json_words
        return self._in_shell(instruction.text) if listed is None else tuple(listed)

    def _cmd(self, instruction: Instruction) -> None:
        self._has_cmd = True
        self._set(cmd=self._command(instruction))

    def _entrypoint(self, instruction: Instruction) -> None:
        """It drops the command of the base image."""
        self._set(
            entrypoint=self._command(instruction), cmd=self._stage.settings.cmd * self._has_cmd
        )

    def _healthcheck(self, instruction: Instruction) -> None:
        kind, rest, *_ = *instruction.text.split(maxsplit=1), ""
        if kind.upper() not in ("CMD", "NONE"):
            raise ImageError("expected CMD or NONE")
        self._set(healthcheck=self._command(instruction._replace(text=rest)) if rest else ())

    def _run(self, instruction: Instruction) -> None:
        flags = [(flag, self._expand(value)) for flag, value in instruction.flags]
        if (network := dict(flags).get("network", "default")) not in ("default", "none"):
            raise ImageError(
                f"RUN --network={network:.40} is not supported: only none and default are"
            )
        texts = [value for flag, value in flags if flag == "mount"]
        mounts, caches = read_mounts(texts, self._absolute, self._build.files_of)
        for path in caches:
            self._make_folder(instruction, path, self._stage.settings.user or None)
        command, script, documents = self._command(instruction), "", instruction.heredocs
        if documents and instruction.text == documents[0].marker:
            script = documents[0].body * documents[0].body.startswith("#!")
            command = (SCRIPT_PATH,) if script else self._in_shell(documents[0].body)
        elif documents:
            bodies = "".join(f"{each.body}{each.name}\n" for each in documents)
            command = self._in_shell(f"{instruction.text}\n{bodies}")
        settings = self._stage.settings
        profile = Profile(settings.workdir or "/", settings.user).with_variables(self._variables)
        self._stage.steps.append(
            Run(str(instruction), command, profile, script, tuple(mounts), network != "none")
        )

    def _copy(self, instruction: Instruction) -> None:
        flags = {flag: self._expand(value) for flag, value in instruction.flags}
        *typed, target = instruction.json_words or words.split(instruction.text)
        if not typed:
            raise ImageError("expected a source and a target")
        chmod = read_chmod(flags["chmod"]) if flags.get("chmod") else None
        sources = [found for word in typed for found in self._sources(instruction, word, flags)]
        target = self._absolute(self._expand(target))
        if len(sources) > 1:
            target = target.rstrip("/") + "/"
        self._stage.steps.append(Copy(str(instruction), sources, target, flags.get("chown"), chmod))

    def _sources(
        self, instruction: Instruction, word: str, flags: Mapping[str, str]
    ) -> list[tuple[str, Node]]:
        for marker, name, body, expands in instruction.heredocs:
            if marker == word:
                text = self._expand(body, as_heredoc=True) if expands else body
                return [(name, Node.file(text.encode()))]
        source, build = self._expand(word), self._build
        if instruction.name == "COPY":
            return find(build.files_of(flags.get("from")), source)
        if re.match(r"git@|(git|ssh)://|https?://[^#]*\.git(#|$)", source):
            raise ImageError("ADD of a git repository is not supported: use RUN git clone")
        if re.match(r"https?://", source):
            from agentenv.builder.download import download  # urllib3 is slow to import.

            node = download(source, flags.get("checksum", ""), build.options.network, build.place)
            return [(posixpath.basename(urllib.parse.urlsplit(source).path) or "download", node)]
        if "checksum" in flags:
            raise ImageError("--checksum is only for a URL")
        return [
            (name, _unpacked(node, build.place))
            for name, node in find(build.files_of(None), source)
        ]


def declare(
    instruction: Instruction,
    arguments: dict[str, str],
    expand: Callable[[str], str],
    given: Mapping[str, str],
    inherited: Mapping[str, str],
) -> None:
    """Follow an ARG."""
    for word in words.split(instruction.text):
        name, has_default, default = word.partition("=")
        value = given.get(name, expand(default) if has_default else inherited.get(name))
        if value is not None:
            arguments[name] = value


def _unpacked(node: Node, place: Path) -> Node:
    """ADD unpacks a tar archive, and copies anything else."""
    if not node.is_file or not any(next(node.chunks(), b"")[: tarfile.BLOCKSIZE]):
        return node
    file = spill(node.chunks(), place, "Reading")[0]
    with reading("The file"):
        return read_tar(plain_tar(file, place)).root if tarfile.is_tarfile(file) else node
