"""Reads a reward file: a number, named parts, or a test runner's report."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from xml.etree import ElementTree

from agentenv import config
from agentenv._core import MAX_REWARD

MAX_PARTS = 256

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_TAP_PLAN = re.compile(r"^1\.\.(\d{1,9})\b", re.MULTILINE)
_TAP_TEST = re.compile(r"^(not )?ok\b *(\d*)(?: - )?(.*)", re.MULTILINE)
_TAP_SKIP = re.compile(r"# *skip", re.IGNORECASE)
_JUNIT_TAGS = {"failure": "failed", "error": "error", "skipped": "skipped"}
_CTRF_STATUSES = {
    "passed": "passed",
    "failed": "failed",
    "skipped": "skipped",
    "pending": "skipped",
}

Score = float | dict[str, float]


class Case(NamedTuple):
    """One test in a report."""

    name: str
    status: str  # passed, failed, error or skipped
    suite: str = ""  # JUnit's classname

    @property
    def full_name(self) -> str:
        return f"{self.suite}.{self.name}" if self.suite else self.name


class Report(NamedTuple):
    """What a test runner wrote. A skipped test has not passed: the policy's code can skip any."""

    cases: Sequence[Case]
    passed: int
    total: int

    @property
    def share(self) -> float:
        if not 0 <= self.passed <= self.total or not self.total:
            raise ValueError(f"it reports {self.passed} passes of {self.total} tests")
        return self.passed / self.total


def read_reward_file(written: bytes) -> Score | Report:
    """Raises ValueError or TypeError, with the reason."""
    if len(written) >= MAX_REWARD:
        raise ValueError("it is 1 MiB or more")
    text = written.decode("utf-8-sig", "replace").strip()
    if len(text) < 400 and _NUMBER.fullmatch(text):
        return check_score(float(text))
    try:
        if text.startswith("{"):
            table = json.loads(text)
            results = table.get("results")
            return _read_ctrf(results) if isinstance(results, dict) else check_score(table)
        if text.startswith("<"):
            return _read_junit(text)
    except (LookupError, OverflowError, RecursionError, ElementTree.ParseError) as error:
        raise ValueError(f"it is malformed: {error!r}") from None
    if plan := _TAP_PLAN.search(text):
        return _read_tap(text, int(plan[1]))
    raise ValueError("it is not a finite number, named parts in JSON, or a report of tests")


def check_score(score: Any) -> Score:
    def number(name: str, value: Any) -> float:
        is_truth = type(value).__name__ in ("bool", "bool_")
        return float(value) if is_truth else config.finite(name, value)

    if not isinstance(score, Mapping):
        return number("a reward", score)
    if not 0 < len(config.table("a reward", score)) <= MAX_PARTS:
        raise ValueError(f"a reward has from 1 to {MAX_PARTS} parts")
    return {name: number(f"the part {name!r:.80}", value) for name, value in score.items()}


def _count_passed(cases: Sequence[Case]) -> int:
    return sum(case.status == "passed" for case in cases)


def _read_ctrf(results: dict[str, Any]) -> Report:
    tests = results.get("tests")
    cases = [
        Case(
            str(test["name"]).encode(errors="replace").decode(),  # JSON can hold half a character.
            _CTRF_STATUSES.get(str(test.get("status")), "error"),
        )
        for test in (tests if isinstance(tests, list) else ())
        if isinstance(test, dict) and "name" in test
    ]
    return Report(cases, results["summary"]["passed"], results["summary"]["tests"])


def _read_junit(text: str) -> Report:
    if "<!ENTITY" in text:  # A few of them can stand for gigabytes.
        raise ValueError("it defines XML entities")

    def status_of(element: ElementTree.Element) -> str:
        tags = {child.tag for child in element}
        if element.get("status") in ("notrun", "disabled", "skipped"):  # GoogleTest and CTest
            tags.add("skipped")
        return next((status for tag, status in _JUNIT_TAGS.items() if tag in tags), "passed")

    elements = list(ElementTree.fromstring(text).iter("testcase"))
    cases = [
        Case(name, status_of(element), element.get("classname", ""))
        for element in elements
        if (name := element.get("name"))
    ]
    was_interrupted = len(cases) < len(elements)  # Then pytest has left tests out.
    return Report(cases, 0 if was_interrupted else _count_passed(cases), len(elements))


def _read_tap(text: str, planned: int) -> Report:
    cases = []
    for failed, number, rest in _TAP_TEST.findall(text):
        status = "failed" if failed else "skipped" if _TAP_SKIP.search(rest) else "passed"
        cases.append(Case(f" {rest}".partition(" #")[0].strip() or number, status))
    return Report(cases, _count_passed(cases), planned)
