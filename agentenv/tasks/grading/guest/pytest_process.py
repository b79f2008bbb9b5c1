"""The process in which `safe-pytest` runs the tests: `python -c SOURCE PYTHONPATH ARGUMENT...`.

For each test, stdout gets a line `[NODE_ID, STATUS]`. The last is `[null, STATUS]`, for canaries:
tests that pass only if every test is made to. All of pytest's own output goes to stderr.
"""

import sys

if __name__ == "__main__":
    del sys.path[0]  # The working directory must not stand in for the modules below.

import json
import os
import unittest
from typing import IO, Any

import pytest
from _pytest.reports import TestReport
from _pytest.runner import CallInfo, call_and_report


def _fail() -> None:
    raise AssertionError


class _UnittestCanaries(unittest.TestCase):
    def test_equal(self) -> None:
        self.assertEqual(1, 2)  # noqa: PT009 (it tests unittest's own)

    def test_true(self) -> None:
        self.assertTrue(False)  # noqa: PT009


def _run_canaries(items: "list[Any]") -> str:
    """They are no part of the session: they set no fixture up, and pytest does not count them."""
    for name in ("test_equal", "test_true"):
        result = unittest.TestResult()
        _UnittestCanaries(name)(result)
        if result.wasSuccessful():
            return "passed"
    module = next(filter(None, (item.getparent(pytest.Module) for item in reversed(items))), None)
    if not module:
        return "skipped"
    canary = pytest.Function.from_parent(module, name=f"test_{os.urandom(4).hex()}", callobj=_fail)
    try:
        return call_and_report(canary, "call", log=False).outcome
    except Exception:  # Some plug-ins, such as rerunfailures, cannot bear a test with no set-up.
        call = CallInfo.from_call(canary.runtest, "call")
        return TestReport.from_item_and_call(canary, call).outcome


class Reporter:
    """A pytest plug-in."""

    def __init__(self, events: IO[str]) -> None:
        self._events = events
        self._running: dict[str, str] = {}
        self._finished: set[str] = set()

    def _emit(self, name: "str | None", status: str) -> None:
        print(json.dumps([name, status]), file=self._events, flush=True)

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            self._emit(report.nodeid, "error" if report.failed else "skipped")

    def pytest_runtest_logreport(self, report: Any) -> None:
        """A test has passed once its call and its teardown have."""
        name = report.nodeid
        if report.failed or report.skipped:
            is_error = report.failed and report.when != "call"
            self._running[name] = "error" if is_error else report.outcome
        elif report.when == "call" and report.passed:
            self._running.setdefault(name, "passed")
        if report.when == "teardown" and name in self._running:
            self._emit(name, self._running.pop(name))
            self._finished.add(name)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtestloop(self, session: Any) -> Any:
        yield
        for item in session.items:
            if item.nodeid not in self._finished:  # The run was cut short.
                self._emit(item.nodeid, "skipped")
        self._emit(None, _run_canaries(session.items))


def main(import_path: str, arguments: "list[str]") -> int:
    events = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    os.environ["PYTHONPATH"] = import_path
    sys.path[:0] = [os.getcwd(), *map(os.path.abspath, filter(None, import_path.split(":")))]
    return pytest.main(arguments, plugins=[Reporter(events)])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))
