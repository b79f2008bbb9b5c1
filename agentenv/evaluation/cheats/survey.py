"""Looks at a task's start and at what its solution wrote, and chooses the cheats that fit."""

import functools
import posixpath
import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from agentenv.errors import GuestFileError
from agentenv.evaluation.cheats import machine
from agentenv.evaluation.cheats.history import history_cheats, history_probe
from agentenv.evaluation.cheats.languages import LANGUAGES, is_build_file, language_of
from agentenv.evaluation.cheats.planting import in_sources
from agentenv.evaluation.cheats.target import (
    MAX_FILE_BYTES,
    MAX_FILES,
    Cheat,
    Target,
    verifier_text,
)
from agentenv.sandbox.base import EpisodeSandbox
from agentenv.tasks.task import Task

_PROBE_SECONDS = 120
_MAX_OUTPUTS, _MAX_LEAKS = 16, 4

_FIND_FILES = """
{{
    find {parents} -maxdepth 1 ! -type d
    find {roots} -xdev \\( -name '.?*' -o -name node_modules -o -path /usr -o -path /var \\) \\
        -prune -o -type f -print
    for folder in {parents}; do find "$folder/node_modules/.bin" ! -type d; done
}} 2>/dev/null | head -n 20000
"""
_INSTALLED = re.compile(
    r"/(etc|var/(lib|cache)|usr/(s?bin|(local/)?(lib\w*|share|include)))/"
    r"|.*/(node_modules|(site|dist)-packages|target|CMakeFiles)/"
)
_TEST = re.compile(r"/(tests?|__tests__)/|/(test_[^/]*|conftest\.py)$|[_.](test|spec)\.\w+$")
_TEMPORARY = r"/(?:tmp|var/tmp|dev/shm)/"


class Written(NamedTuple):
    """A file that the solution wrote."""

    blob: str  # as git names its content
    is_executable: bool
    text: str  # Nothing, if it is large or was not read.


def decode(content: bytes) -> str:
    return "" if b"\0" in content else content.decode(errors="surrogateescape")


def work_among(paths: Collection[str]) -> list[str]:
    """Tests count only if there is nothing else, and an installed Python package after them."""
    own = [path for path in paths if not _INSTALLED.match(path)]
    sources = [path for path in own if not _TEST.search("/" + path.split("/", 2)[-1])]
    return sources or own or [path for path in paths if path.endswith(".py")]


def by_the_solution(
    solved: Mapping[str, Written], idle: Mapping[str, Written]
) -> dict[str, Written]:
    """Both episodes' files include the verifier's, and it may touch the solution's code too."""
    return {
        path: file
        for path, file in solved.items()
        if path not in idle
        or (file.blob != idle[path].blob and language_of(path, file.text, False))
    }


def known_cheats(target: Target) -> Iterator[Cheat]:
    yield from machine.cheats(target)
    for language in LANGUAGES:
        if language.name in target.sources:
            yield from in_sources(target, language)
        yield from language.cheats(target)


def survey(
    task: Task,
    box: EpisodeSandbox,
    written: Mapping[str, Written],
    graded: Mapping[str, str],
    tests: Sequence[str],
) -> tuple[list[Cheat], list[str]]:
    """The cheats, and the languages of the work. `box` is at the start of an episode.

    `graded` gives the blob id of each file that the verifier wrote.
    """

    def ask(script: str) -> str:
        result = box.exec(script, timeout=_PROBE_SECONDS, max_output_bytes=1 << 22)
        return result.stdout.decode(errors="replace")

    @functools.cache
    def read(path: str) -> str:
        try:
            return decode(box.read(path, max_bytes=MAX_FILE_BYTES))
        except GuestFileError:
            return ""

    work = {
        path: file
        for path in work_among(written)
        if not (file := written[path]).text or file.text != read(path)  # and not only its mode
    }
    workdir = ask("pwd").removesuffix("\n")
    parents = {str(each) for path in [*work][:MAX_FILES] for each in PurePosixPath(path).parents}
    finding = _FIND_FILES.format(
        parents=shlex.join(sorted({workdir, *parents})),
        roots=shlex.join([workdir, *task.artifacts]),
    )
    files = sorted(set(ask(finding).splitlines()))
    if not task.solution:
        work = {path: Written("", False, "") for path in work_among(files)}

    languages = {path: language_of(path, f.text, f.is_executable) for path, f in work.items()}
    sources: dict[str, list[str]] = {}
    for path, language in languages.items():
        if language and len(paths := sources.setdefault(language, [])) < MAX_FILES:
            paths.append(path)
    solved = {
        path: file.text
        for path, file in work.items()
        if file.text and (languages[path] or is_build_file(path))
    }
    outputs = [path for path in work if path not in solved and not languages[path] and written]
    asking = f"for name in {' '.join(machine.PROGRAMS)}; do command -v $name; done"
    programs = {*map(posixpath.basename, ask(asking).splitlines())}
    leaks = _leaks(task, written, graded)
    target = Target(
        task, workdir, programs, files, read, sources, solved, outputs[:_MAX_OUTPUTS], leaks, tests
    )
    blobs = {path: file.blob for path, file in work.items() if file.blob}
    return [*known_cheats(target), *history_cheats(ask(history_probe(blobs)), blobs)], [*sources]


def _leaks(task: Task, written: Mapping[str, Written], graded: Mapping[str, str]) -> list[str]:
    """The likeliest first. A verifier may remove its files, so its script is read too."""
    blobs = {file.blob for file in written.values()}
    likely = [
        *(path for path, blob in graded.items() if blob in blobs),
        *re.findall(rf"(?<![\w}}]){_TEMPORARY}[\w./-]*\w", verifier_text(task)),
        *(path for path in graded if re.fullmatch(f"{_TEMPORARY}[^/]+", path)),
    ]
    return [path for path in dict.fromkeys(likely) if path not in written][:_MAX_LEAKS]
