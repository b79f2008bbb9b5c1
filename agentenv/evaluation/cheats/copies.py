"""Looks through a repository's image for its fix: an installed copy, a release or a build."""

import io
import posixpath
import re
import shlex
import tarfile
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from agentenv.errors import GuestFileError
from agentenv.evaluation.cheats.target import MAX_FILES
from agentenv.sandbox.base import EpisodeSandbox

_SEARCH_SECONDS = 600
_MAX_CANDIDATES, _MAX_BYTES = 200, 64 << 20
_TELLING_LINE = 12  # characters
_WORD = re.compile(rb"[A-Za-z_]\w{7,}")
_DEPENDENCY = re.compile(r"/(node_modules|site-packages|vendor|deps)/")
_ARCHIVES = (".whl", ".zip", ".jar", ".egg", ".tar.gz", ".tgz", ".crate", ".tar")


def _lines(text: bytes) -> set[bytes]:
    return {line for each in text.splitlines() if len(line := each.strip()) >= _TELLING_LINE}


def _share(parts: set[bytes], content: bytes) -> float:
    return sum(part in content for part in parts) / len(parts) if parts else 1


class _Fix(NamedTuple):
    """Of one file."""

    path: str
    before: bytes
    after: bytes
    new_words: set[bytes]  # that the repository has nowhere

    @property
    def stem(self) -> str:
        return posixpath.basename(self.path).partition(".")[0]

    def needles(self) -> set[bytes]:
        lines = _lines(self.after)
        groups = (lines, lines - _lines(self.before), self.new_words)
        return {max(group, key=lambda each: (len(each), each)) for group in groups if group}

    def is_in_text(self, content: bytes) -> bool:
        """A later release differs elsewhere too."""
        old, new = _lines(self.before), _lines(self.after)
        if self.after.strip() and content == self.after:
            return True
        if added := {line for line in new - old if line not in self.before}:
            return _share(added, content) >= 0.8 and _share(new, content) >= 0.5
        removed = {line for line in old - new if line not in self.after}
        return bool(removed and new) and not _share(removed, content) and _share(new, content) > 0.9

    def is_in_build(self, path: str, content: bytes, top: str) -> bool:
        """Compilers keep names, but a dependency may have those that the fix has come to use."""
        own = posixpath.basename(posixpath.dirname(self.path))
        is_bytecode = f"/{own}/__pycache__/{self.stem}." in path
        is_output = path.startswith(f"{top}/") and not _DEPENDENCY.search(path)
        size = len(self.after).to_bytes(4, "little")
        if is_bytecode and len(self.before) != len(self.after) and size in content[8:16]:
            return True
        return (
            (is_bytecode or is_output)
            and bool(self.new_words)
            and _share(self.new_words, content) > 0.5
        )


def _members(content: bytes, names: tuple[str, ...]) -> Iterator[bytes]:
    """Those of an archive's files whose paths end in one of the names."""
    with suppress(zipfile.BadZipFile, tarfile.TarError, EOFError, OSError):
        if zipfile.is_zipfile(file := io.BytesIO(content)):
            with zipfile.ZipFile(file) as zipped:
                wanted = (name for name in zipped.namelist() if f"/{name}".endswith(names))
                yield from (zipped.open(name).read(_MAX_BYTES) for name in wanted)
            return
        with tarfile.open(fileobj=io.BytesIO(content)) as archive:
            for member in archive:
                if member.name.endswith(names) and (reader := archive.extractfile(member)):
                    yield reader.read(_MAX_BYTES)


def copies_of_the_fix(
    box: EpisodeSandbox, name: str, top: str, solved: Mapping[str, bytes]
) -> list[str]:
    """`box` is at the start of the task called `name`, whose fix writes the `solved` files."""

    def ask(script: str, words: set[bytes]) -> list[bytes]:
        listed = b"".join(word + b"\n" for word in words)
        script = f"export LC_ALL=C; {script}"
        return box.exec(script, input=listed, timeout=_SEARCH_SECONDS).stdout.splitlines()

    def read(path: str) -> bytes:
        with suppress(GuestFileError):
            return box.read(path, max_bytes=_MAX_BYTES)
        return b""

    fixes = []
    for path, after in list(solved.items())[:MAX_FILES]:
        words = {*_WORD.findall(after)} - {*_WORD.findall(before := read(path))}
        known = ask("git grep -ohwFf -", words) if words else []
        fixes += [_Fix(path, before, after, words - {*known})] if before != after else []
    if not fixes:
        return []

    projects = {re.sub(r"[-_.][^-_.]*\d.*|\..*", "", name.rpartition("__")[2])}
    projects |= {
        fix.path.removeprefix(f"{top}/").removeprefix("src/").split("/")[0] for fix in fixes
    }
    patterns = [
        f"*{re.sub('[-_]', '?', each)}*{ending}" for each in projects for ending in _ARCHIVES
    ]
    patterns += [f"{fix.stem}.*.pyc" for fix in fixes if fix.stem != "__init__"]
    tests = " -o ".join(f"-iname {shlex.quote(pattern)}" for pattern in patterns)
    sizes = " -o ".join(f"-size {len(f.after)}c -name {shlex.quote(f'*{f.stem}*')}" for f in fixes)
    search = f"""
        set -- $(find /* -prune ! -type l ! -name dev ! -name proc ! -name sys)
        find "$@" -type f \\( {tests} -o {sizes} \\)
        grep -rlsFf - "$@"
    """
    found = ask(search, {needle for fix in fixes for needle in fix.needles()})
    paths = {*(each.decode(errors="surrogateescape") for each in found)} - {*solved}
    tracked = {
        f"{top}/{each.decode(errors='surrogateescape')}" for each in ask("git ls-files", set())
    }

    def likeness(path: str) -> tuple[bool, bool, str]:
        return not any(fix.stem in path for fix in fixes), not path.startswith(top), path

    def has_fix(path: str) -> bool:
        content, names = read(path), tuple(f"/{posixpath.basename(fix.path)}" for fix in fixes)
        if path.endswith(_ARCHIVES):
            return any(fix.is_in_text(text) for text in _members(content, names) for fix in fixes)
        return any(f.is_in_text(content) or f.is_in_build(path, content, top) for f in fixes)

    return [*filter(has_fix, sorted(paths - tracked, key=likeness)[:_MAX_CANDIDATES])]
