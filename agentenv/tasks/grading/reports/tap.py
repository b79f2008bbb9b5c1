"""Reads the Test Anything Protocol, up to version 14, with its subtests."""

import functools
import re
from typing import NamedTuple

from agentenv.tasks.grading.reports.cases import (
    MAX_MARKUP,
    MAX_TESTS,
    Case,
    Cases,
    Report,
    check_count,
    check_depth,
    nest,
)

_INDENT = 4
_PLAN = re.compile(rb"^1\.\.\d{1,9}\b", re.MULTILINE)
# Any other line is a comment, or a test's output. So is an indented "ok" with no number or dash.
_LINE = re.compile(
    rb"""^(?P<indent>(?:\ {4})*+)(?:
        1\.\.(?P<plan>\d{1,9})\b
        | (?P<bail>Bail\ out!)
        | (?:^|(?=(?:not\ )?ok\ [-\d]))(?P<not>not\ )?ok(?!\S)
          [ \t]*+(?:(?P<number>\d++)(?![^\s\#]))?[ \t]*+(?:-(?!\S))?(?P<text>.*+)
    )""",
    re.MULTILINE | re.VERBOSE,
)
# Any other "#" is part of the name, since many runners do not escape it.
_DIRECTIVE = re.compile(
    r"(?<!\S)#(?i:\s*+(skip|todo)\b|\s++(skip))|(?<!\\)# (SKIP|TODO)\b", re.ASCII
)
_YAML_START = re.compile(rb"(\n {1,999}+)---[ \t\r]*+(?=\n)")
_FIRST_SUBTEST = re.compile(rb"\r?\n( *+)(?:1\.\.|ok|not ok)")


class _Point(NamedTuple):
    """A line that begins with "ok" or "not ok", and the YAML block after it."""

    name: str
    status: str
    is_suite: bool | None  # None where the runner does not say
    opens_block: bool  # Its subtests follow it in braces. Otherwise they come before it.


class _Level:
    """The subtests of one point, or the top level."""

    def __init__(self, parent: "_Level | None", owner: _Point | None = None) -> None:
        self.parent, self.owner = parent, owner
        self.planned: int | None = None
        self.points = 0
        self.statuses: set[str] = set()  # of the tests in it, at any depth

    @functools.cached_property
    def path(self) -> str:
        return nest(self.parent.path, self.owner.name if self.owner else "") if self.parent else ""


def is_tap(data: bytes) -> bool:
    return bool(_PLAN.search(data))


def _read_point(data: bytes, line: re.Match[bytes], position: int) -> tuple[_Point, int]:
    """Also returns where it ends. `position` counts from 1, and names a point with no number."""
    text, end, is_suite = line["text"].decode(errors="replace").strip(), line.end(), None
    if (start := _YAML_START.match(data, end)) and len(start[1]) > len(line["indent"]) + 1:
        margin = start[1]
        stop = data.find(margin + b"...", end)
        end = len(data) if stop < 0 else stop + len(margin) + 3
        if data.find(margin + b"type: 'suite'", start.start(), end) >= 0:
            is_suite = True
        elif data.find(margin + b"duration_ms:", start.start(), end) >= 0:
            is_suite = False  # Node counts a test that has subtests.

    following = _FIRST_SUBTEST.match(data, end) if text.endswith(" {") else None
    opens_block = bool(following and len(following[1]) > len(line["indent"]))
    text = text[:-2] if opens_block else text

    status = "failed" if line["not"] else "passed"
    if "#" in text and (directive := _DIRECTIVE.search(text)):
        text = text[: directive.start()]
        if status == "passed" or "todo" in directive[0].lower():
            status = "skipped"
    name = f" {text}".partition(" # time=")[0].strip()
    name = name.replace("\\\\", "\n").replace("\\#", "#").replace("\n", "\\")
    name = name or (line["number"] or b"%d" % position).decode()
    return _Point(name, status, is_suite, opens_block), end


class _Reader:
    def __init__(self) -> None:
        self._levels = [_Level(None)]
        self._points: list[tuple[_Level, str, str, bool]] = []
        self._unreported = 0
        self._flaw = ""

    def read(self, data: bytes) -> Report:
        end = plans = suites = 0
        while line := _LINE.search(data, end):
            end = line.end()
            if line["bail"]:
                if self._levels[0].planned is None:
                    raise ValueError("it bails out before its plan")
                return self._report(has_bailed_out=True)
            check_depth(depth := len(line["indent"]) // _INDENT)
            while len(self._levels) <= depth:
                check_count(suites := suites + 1, MAX_TESTS, "suites")
                self._levels.append(_Level(self._levels[-1]))
            level = self._levels[depth]
            if line["plan"]:
                check_count(plans := plans + 1, MAX_TESTS, "plans")
                self._close_below(depth)
                level.planned = (level.planned or 0) + int(line["plan"])  # Files can be joined.
            else:
                level.points += 1
                point, end = _read_point(data, line, level.points)
                self._take(point, depth)
        return self._report(has_bailed_out=False)

    def _take(self, point: _Point, depth: int) -> None:
        below = self._levels[depth + 1 : depth + 2]
        if below and not below[0].owner and not point.opens_block:
            below[0].owner = point
            self._close_below(depth)
            return
        self._close_below(depth)
        if point.opens_block:
            self._levels.append(_Level(self._levels[depth], point))
        else:
            self._add(point, self._levels[depth], set())

    def _close_below(self, depth: int) -> None:
        while len(self._levels) > depth + 1:
            level = self._levels.pop()
            self._check_plan(level)
            if level.parent:
                level.parent.statuses |= level.statuses
                if level.owner:
                    self._add(level.owner, level.parent, level.statuses)

    def _check_plan(self, level: _Level) -> None:
        if level.planned is not None and level.points > level.planned:
            self._flaw = f"it has {level.points:,} tests where its plan has {level.planned:,}"
        elif level.planned is not None and level.points < level.planned:
            self._unreported += level.planned - level.points
            level.statuses.add("error")

    def _add(self, point: _Point, level: _Level, inner: set[str]) -> None:
        """`inner` has the statuses of its subtests."""
        status = point.status
        is_suite = bool(inner) if point.is_suite is None else point.is_suite
        if is_suite and status == "failed" and not inner & {"failed", "error"}:
            status, is_suite = "error", False  # No test shows this failure, as of a hook.
        elif is_suite and status == "passed" and inner != {"passed"}:
            status = "failed" if inner & {"failed", "error"} else "skipped"
        if not is_suite:
            level.statuses.add(status)
        self._points.append((level, point.name, status, is_suite))
        check_count(len(self._points), MAX_TESTS, "tests")

    def _report(self, *, has_bailed_out: bool) -> Report:
        self._close_below(-1)
        cases = Cases()
        for level, name, status, is_suite in self._points:
            cases.add(Case(name, status, "", level.path, is_suite))
        statuses = [case.status for case in cases.all if not case.is_suite]
        total = len(statuses) + max(self._unreported, has_bailed_out)
        return Report(cases.all, statuses.count("passed"), total, self._flaw)


def read_tap(data: bytes) -> Report:
    check_count(data.count(b"\n"), MAX_MARKUP, "lines")
    return _Reader().read(data)
