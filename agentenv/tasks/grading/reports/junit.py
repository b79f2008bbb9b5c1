"""Reads JUnit XML: one file, or several that were joined with `cat`.

The files are parsed inside an element of ours, where XML allows no DTD. So no entity can be
defined, and none is expanded.
"""

import re
from collections.abc import Iterator
from xml.parsers import expat

from agentenv.tasks.grading.reports.cases import (
    MAX_MARKUP,
    Case,
    Cases,
    Report,
    check_count,
    check_depth,
    nest,
)

_CHUNK = 1 << 20
_MAX_TAG = 16 << 20  # expat holds a whole tag, and scans it again with each chunk.

_MARKUP = re.compile(rb"[<&]")
_UNREAD = re.compile(rb"<(?:(?:\?xml|!DOCTYPE)\s[^<>&\[]*+>|!\[CDATA\[.*?]]>)", re.DOTALL)
# XML forbids control characters, surrogates, U+FFFE and U+FFFF. Runners write them all the same.
_CONTROLS = bytes(set(range(32)) - set(b"\t\n\r"))
_WITHOUT_CONTROLS = bytes.maketrans(_CONTROLS, b"?" * len(_CONTROLS))
_FORBIDDEN_REFERENCE = re.compile(
    rb"&#(?:x0*(?:[0-8bcef]|1[\da-f]|d[89a-f][\da-f]{2}|fff[ef]|[1-9a-f][\da-f]{5,}+)"
    rb"|0*(?:[0-8]|1[124-9]|2\d|3[01]|6553[45]|[1-9]\d{6,}+"
    rb"|5529[6-9]|55[3-9]\d\d|56\d{3}|57[0-2]\d\d|573[0-3]\d|5734[0-3]));",
    re.IGNORECASE,
)
_AS_ATTRIBUTE = str.maketrans(
    dict.fromkeys(_CONTROLS.decode() + "\ufffe\uffff", "?") | dict.fromkeys("\t\n\r", " ")
)
_NODE_COUNT = re.compile(r" (tests|pass) (\d{1,9}) ", re.ASCII)

# The first that a test has decides. Earlier tries, such as <flakyFailure>, decide nothing.
_STATUSES = {"todo": "skipped", "failure": "failed", "error": "error", "skipped": "skipped"}
_NOT_RUN = ("notrun", "disabled", "skipped")  # GoogleTest and CTest


def as_attribute(name: str) -> str:
    """What is read of a name that a runner wrote with its control characters as they were."""
    return name.translate(_AS_ATTRIBUTE)


def _chunks(data: bytes) -> Iterator[bytes]:
    """They hold only what XML allows. The data is cleaned in parts that split no reference."""
    start = 0
    while start < len(data):
        end = found.start() if (found := _MARKUP.search(data, start + _CHUNK)) else len(data)
        if (opening := data.rfind(b"<![CDATA[", start, end)) >= 0:
            if (closing := data.find(b"]]>", opening)) < 0:
                raise ValueError("it is malformed XML: a CDATA section does not end")
            end = max(end, closing + 3)
        chunk = _UNREAD.sub(b"", data[start:end]).replace(b"]]>", b"]]&gt;")  # Node leaves it bare.
        chunk = _FORBIDDEN_REFERENCE.sub(b"?", chunk.translate(_WITHOUT_CONTROLS))
        if not chunk.isascii():
            chunk = chunk.decode(errors="replace").encode()
            chunk = chunk.replace("\ufffe".encode(), b"?").replace("\uffff".encode(), b"?")
        yield from (chunk[at : at + _CHUNK] for at in range(0, len(chunk), _CHUNK))
        start = end


def _count(attributes: dict[str, str], name: str) -> int:
    value = attributes.get(name, "")
    return int(value) if value.isdecimal() and len(value) < 10 else 0


class _Reader:
    """expat's handlers."""

    def __init__(self) -> None:
        self._cases = Cases()
        self._passed = self._total = 0
        # For each open element: its attributes, its path, and its children's tags.
        self._open: list[tuple[dict[str, str], str, set[str]]] = []
        self._first_of_file = 0
        self._node_counts: dict[str, int] = {}

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        path = ""
        if self._open:
            check_depth(len(self._open))
            _, path, siblings = self._open[-1]
            if tag in _STATUSES:
                is_todo = tag == "skipped" and attributes.get("type") == "todo"
                siblings.add("todo" if is_todo else tag)
        if tag == "testsuite":
            path = nest(path, attributes.get("name", ""))
        self._open.append((attributes, path, set()))

    def end(self, tag: str) -> None:
        attributes, path, children = self._open.pop()
        if tag == "testcase":
            if attributes.get("status") in _NOT_RUN:
                children.add("skipped")
            status = next((_STATUSES[each] for each in _STATUSES if each in children), "passed")
            classname = attributes.get("classname", "")
            name = attributes.get("name") or classname  # Surefire's, for a class's failed set-up
            # Without a class, the suite is the runner's own, as in pytest's collection errors.
            self._cases.add(Case(name, status, classname, path if classname else ""))
        if len(self._open) == 1:
            self._count_file(attributes)

    def comment(self, text: str) -> None:
        if len(self._open) == 2 and (found := _NODE_COUNT.fullmatch(text)):
            self._node_counts[found[1]] = int(found[2])

    def _count_file(self, root: dict[str, str]) -> None:
        cases = self._cases.all[self._first_of_file :]
        statuses = [case.status for case in cases]
        passed, total = statuses.count("passed"), len(cases)
        if len(self._node_counts) == 2:
            # Node writes an empty suite as a test, and a test with subtests as a suite.
            passed, total = self._node_counts["pass"], self._node_counts["tests"]
        elif root.get("name") == "jest tests" and "tests" in root:
            # It writes `test.todo` like a pass but does not count it, and a broken file twice.
            broken = [case.name for case in cases if case.classname == "Test suite failed to run"]
            todo = total - len(broken) - _count(root, "tests")
            passed, total = passed - max(todo, 0), total - len(broken) + len(set(broken))
        elif _count(root, "errors") and "error" not in statuses:
            total += 1  # gotestsum has no test for a package that does not compile.
        self._passed += passed
        self._total += total
        self._first_of_file, self._node_counts = len(self._cases.all), {}

    def report(self) -> Report:
        named = [case for case in self._cases.all if case.name]
        was_interrupted = len(named) < len(self._cases.all)  # Then pytest has left tests out.
        return Report(named, 0 if was_interrupted else self._passed, self._total)


def read_junit(data: bytes) -> Report:
    check_count(data.count(b"<"), MAX_MARKUP, "XML tags")
    reader, parser = _Reader(), expat.ParserCreate("utf-8", intern=None)
    parser.StartElementHandler, parser.EndElementHandler = reader.start, reader.end
    parser.CommentHandler = reader.comment
    parser.Parse(chunk := b"<files>")
    fed, parsed, is_read = len(chunk), 0, False
    try:
        for chunk in _chunks(data):
            fed += len(chunk)
            parser.Parse(chunk)
            parsed = max(parsed, parser.CurrentByteIndex)  # It is -1 while expat waits for more.
            check_count(fed - parsed, _MAX_TAG, "bytes in one XML tag")
        is_read = True
        parser.Parse(b"</files>", True)
    except expat.ExpatError as error:
        stop = parser.ErrorByteIndex - (fed - len(chunk))
        if stop >= 2 and chunk.startswith(b"<!DOCTYPE", stop - 2):
            raise ValueError("it has a DTD, which can define XML entities") from None
        place = "its end" if is_read else repr(chunk[max(stop - 20, 0) :][:60])[1:]
        raise ValueError(
            f"it is malformed XML: {expat.ErrorString(error.code)}, at {place}"
        ) from None
    return reader.report()
