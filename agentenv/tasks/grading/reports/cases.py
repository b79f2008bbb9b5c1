"""What the readers of test reports return, and the limits that they share."""

from collections.abc import Sequence
from typing import NamedTuple

from agentenv._core import MAX_REWARD

MAX_TESTS = 500_000
MAX_DEPTH = 64
MAX_MARKUP = 5_000_000  # of TAP's lines, XML's tags, or JSON's commas and brackets
SEPARATOR = " > "

_MAX_PATH = 65_536


class Case(NamedTuple):
    """One test in a report."""

    name: str
    status: str  # passed, failed, error or skipped
    classname: str = ""  # JUnit's
    path: str = ""  # the suites around it, joined by SEPARATOR
    is_suite: bool = False  # Then it can be listed, but is not counted.

    @property
    def full_name(self) -> str:
        if self.classname == self.name:  # jest-junit
            return self.name.strip()
        return f"{self.classname}.{self.name}" if self.classname else self.nested_name

    @property
    def nested_name(self) -> str:
        return f"{self.path}{SEPARATOR}{self.name}" if self.path else self.name


class Report(NamedTuple):
    """What a test runner wrote. A skipped test has not passed: the policy's code can skip any."""

    cases: Sequence[Case]
    passed: int
    total: int
    flaw: str = ""  # why the counts mean nothing

    @property
    def share(self) -> float:
        if self.flaw:
            raise ValueError(self.flaw)
        if not 0 <= self.passed <= self.total or not self.total:
            raise ValueError(f"it reports {self.passed} passes of {self.total} tests")
        return self.passed / self.total


class Cases:
    """Collects a report's tests. A suite's name is written once, but is part of each test's."""

    def __init__(self) -> None:
        self.all: list[Case] = []
        self._characters = 0

    def add(self, case: Case) -> None:
        self.all.append(case)
        self._characters += len(case.name) + len(case.classname) + len(case.path)
        check_count(len(self.all), MAX_TESTS, "tests")
        check_count(self._characters, 2 * MAX_REWARD, "characters in its tests' full names")


def check_count(count: int, limit: int, things: str) -> None:
    if count > limit:
        raise ValueError(f"it has more than {limit:,} {things}")


def check_depth(depth: int) -> None:
    check_count(depth, MAX_DEPTH, "levels of nesting")


def nest(path: str, suite: str) -> str:
    """The path of the tests in a suite."""
    check_count(len(path) + len(suite), _MAX_PATH, "characters in a suite's full name")
    return f"{path}{SEPARATOR}{suite}" if path and suite else path or suite
