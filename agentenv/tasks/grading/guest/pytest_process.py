"""Where `safe-pytest` runs the tests: `python -c SOURCE SOURCE PYTHONPATH ARGUMENT...`.

For each test, stdout gets a line `[NODE_ID, STATUS]`. The last is `[null, STATUS]`, for canaries:
tests that pass only if every test is made to. All of pytest's own output goes to stderr.

The second SOURCE is saved as a plug-in, which xdist's workers load too. Its hooks are the
functions below that begin with `pytest_`.
"""

import sys

if __name__ == "__main__" and not sys.path[0]:
    del sys.path[0]  # The working directory must not stand in for the modules below.

import contextlib
import inspect
import json
import os
import stat
import tempfile
import traceback
import unittest
from typing import IO, Any

import pytest
from _pytest.reports import TestReport
from _pytest.runner import CallInfo, call_and_report

_PLUGIN = "agentenv_safe_pytest"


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
    if TestReport.from_item_and_call(canary, CallInfo.from_call(canary.runtest, "call")).passed:
        return "passed"
    # Now through the hooks. Some plug-ins cannot bear a test with no set-up, and fail it unrun.
    try:
        return call_and_report(canary, "call", log=False).outcome
    except Exception:
        return "failed"


def _is_raised_by_the_tests(error: BaseException, item: Any) -> bool:
    """And not by the code under test, which could skip every subtest that it would fail."""
    if isinstance(error.__context__, unittest.SkipTest):  # pytest raises its own in its place.
        error = error.__context__
    files = [
        frame.f_code.co_filename
        for frame, _ in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("_pytest", "unittest")
    ]
    if not files:
        return False
    code = getattr(inspect.unwrap(getattr(item, "function", _fail)), "__code__", None)
    root = getattr(item.config, "rootpath", None) or item.config.rootdir
    path = files[-1].split(f"{root}/", 1)[-1]
    return (
        files[-1] == getattr(code, "co_filename", None)
        or path == item.nodeid.partition("::")[0]
        or bool({"conftest.py", "test", "tests"} & set(path.split("/")))
    )


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_runtest_makereport(item: Any, call: Any) -> Any:
    report = (yield).get_result()
    if report.skipped and call.excinfo:
        report.is_skipped_by_the_tests = _is_raised_by_the_tests(call.excinfo.value, item)


@pytest.hookimpl(hookwrapper=True)
def pytest_runtestloop(session: Any) -> Any:
    yield
    if hasattr(session.config, "workeroutput"):
        session.config.workeroutput["canaries"] = _run_canaries(session.items)


@pytest.hookimpl(trylast=True)
def pytest_unconfigure(config: Any) -> None:
    if hasattr(config, "workeroutput"):
        _exit(0)


def _exit(status: int) -> None:
    """Python would wait for the threads and processes that the tests have left."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)


def _keep_pipes_from_forks() -> None:
    """xdist learns that a worker has ended when its pipes close. So far, it has no others."""
    pipes = []
    for fd in range(3, 16):
        with contextlib.suppress(OSError):
            if stat.S_ISFIFO(os.fstat(fd).st_mode):
                pipes.append(fd)

    def let_go() -> None:
        while pipes:
            null = os.open("/dev/null", os.O_RDWR)
            os.dup2(null, pipes.pop(), inheritable=False)
            os.close(null)

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=let_go)


class Reporter:
    """A plug-in for the main process, to which xdist's workers send their reports."""

    def __init__(self, events: IO[str]) -> None:
        self._events = events
        self._running: dict[tuple[str, Any], str] = {}
        self._finished: set[str] = set()
        self._distributed: dict[str, None] = {}
        self._canaries: list[str] = []

    def _emit(self, name: "str | None", status: str) -> None:
        print(json.dumps([name, status]), file=self._events, flush=True)

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            self._emit(report.nodeid, "error" if report.failed else "skipped")

    def pytest_runtest_logreport(self, report: Any) -> None:
        """A test has passed once its call and its teardown have, and no subtest has failed."""
        is_subtest = type(report).__name__.lower() == "subtestreport"
        if is_subtest and (report.passed or getattr(report, "is_skipped_by_the_tests", False)):
            return
        key = (report.nodeid, getattr(report, "node", None))
        if report.failed:
            self._running[key] = "error" if report.when in ("setup", "teardown") else "failed"
        elif report.skipped and self._running.get(key, "passed") == "passed":
            self._running[key] = "skipped"
        elif report.when == "call" and report.passed:
            self._running.setdefault(key, "passed")
        has_ended = report.when not in ("setup", "call")  # It is "???" if a worker has crashed.
        if has_ended and key in self._running:
            self._emit(report.nodeid, self._running.pop(key))
            self._finished.add(report.nodeid)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: "list[str]") -> None:
        self._distributed.update(dict.fromkeys(ids))

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if "canaries" in getattr(node, "workeroutput", ()):
            self._canaries.append(node.workeroutput["canaries"])

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtestloop(self, session: Any) -> Any:
        yield
        items = getattr(session, "items", [])
        for name in self._distributed or [item.nodeid for item in items]:
            if name not in self._finished:  # The run was cut short.
                self._emit(name, "skipped")
        if not self._distributed:
            self._emit(None, _run_canaries(items))
        elif self._canaries:  # Otherwise no worker has got to its end.
            self._emit(None, "passed" if "passed" in self._canaries else "failed")


def main(source: str, import_path: str, arguments: "list[str]") -> int:
    events = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    with tempfile.TemporaryDirectory() as folder:
        with open(os.path.join(folder, f"{_PLUGIN}.py"), "w") as file:
            file.write(source)
        paths = [*filter(None, import_path.split(":")), folder]
        os.environ["PYTHONPATH"] = ":".join(paths)  # Early xdist's workers get no `sys.path`.
        sys.path[:0] = [folder, os.getcwd(), *map(os.path.abspath, paths[:-1])]
        return pytest.main(["-p", _PLUGIN, *arguments], plugins=[Reporter(events)])


if __name__ == "__main__":
    _exit(main(sys.argv[1], sys.argv[2], sys.argv[3:]))
elif "PYTEST_XDIST_WORKER" in os.environ:
    _keep_pipes_from_forks()
