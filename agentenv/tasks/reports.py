"""Reads a reward file: a number, named parts, or a test runner's report."""

import json
import re
from collections.abc import Mapping
from typing import Any
from xml.etree import ElementTree

from agentenv import config
from agentenv._core import MAX_REWARD

MAX_PARTS = 256

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_TAP_PLAN = re.compile(r"^1\.\.(\d{1,9})\b", re.MULTILINE)
_TAP_PASS = re.compile(r"^ok\b(?!.*# *(?i:skip))", re.MULTILINE)


def read_score(written: bytes) -> float | dict[str, float]:
    """Raises ValueError or TypeError, with the reason."""
    if len(written) >= MAX_REWARD:
        raise ValueError("it is 1 MiB or more")
    text = written.decode("utf-8-sig", "replace").strip()
    if len(text) < 400 and _NUMBER.fullmatch(text):
        return check_score(float(text))
    try:
        if text.startswith("{"):
            table = json.loads(text)
            return (
                _ctrf_share(table) if isinstance(table.get("results"), dict) else check_score(table)
            )
        if text.startswith("<"):
            return _junit_share(text)
    except (LookupError, RecursionError, ElementTree.ParseError) as error:
        raise ValueError(f"it is malformed: {error!r}") from None
    if plan := _TAP_PLAN.search(text):
        return _share(len(_TAP_PASS.findall(text)), int(plan[1]))
    raise ValueError("it is not a finite number, named parts in JSON, or a report of tests")


def check_score(score: Any) -> float | dict[str, float]:
    def number(name: str, value: Any) -> float:
        is_truth = type(value).__name__ in ("bool", "bool_")
        return float(value) if is_truth else config.finite(name, value)

    if not isinstance(score, Mapping):
        return number("a reward", score)
    if not 0 < len(config.table("a reward", score)) <= MAX_PARTS:
        raise ValueError(f"a reward has from 1 to {MAX_PARTS} parts")
    return {name: number(f"the part {name!r:.80}", value) for name, value in score.items()}


def _share(passed: int, total: int) -> float:
    """A skipped test has not passed: the policy's code could skip them all."""
    if not 0 <= passed <= total or not total:
        raise ValueError(f"it reports {passed} passes of {total} tests")
    return passed / total


def _ctrf_share(report: Any) -> float:
    return _share(report["results"]["summary"]["passed"], report["results"]["summary"]["tests"])


def _junit_share(text: str) -> float:
    if "<!ENTITY" in text:  # A few of them can stand for gigabytes.
        raise ValueError("it defines XML entities")
    cases = list(ElementTree.fromstring(text).iter("testcase"))
    if not all(case.get("name") for case in cases):  # pytest was interrupted, and left tests out.
        return 0.0
    failed = [case for case in cases if {c.tag for c in case} & {"failure", "error", "skipped"}]
    return _share(len(cases) - len(failed), len(cases))
