"""Reads the Common Test Report Format."""

from typing import Any

from agentenv.tasks.grading.reports.cases import SEPARATOR, Case, Cases, Report

_STATUSES = {"passed": "passed", "failed": "failed", "skipped": "skipped", "pending": "skipped"}


def _text(value: Any) -> str:
    return str(value).encode(errors="replace").decode()  # JSON can hold half a character.


def read_ctrf(results: dict[str, Any]) -> Report:
    summary, tests, cases = results.get("summary"), results.get("tests"), Cases()
    if not isinstance(summary, dict) or not all(
        isinstance(summary.get(key), int | float) for key in ("passed", "tests")
    ):
        raise ValueError("its summary lacks the numbers `passed` and `tests`")
    for test in tests if isinstance(tests, list) else ():
        if isinstance(test, dict) and "name" in test:
            suite = test.get("suite") or ""
            path = SEPARATOR.join(map(_text, suite)) if isinstance(suite, list) else _text(suite)
            name, status = _text(test["name"]), _STATUSES.get(str(test.get("status")), "error")
            # Some reporters have put the suites in the name already.
            cases.add(Case(name, status, path="" if name.startswith(path + SEPARATOR) else path))
    return Report(cases.all, summary["passed"], summary["tests"])
