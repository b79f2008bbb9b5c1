"""Reads a reward file: a number, named parts, or a test runner's report."""

import codecs
import itertools
import json
import re
from collections.abc import Mapping
from typing import Any

from agentenv._core import MAX_REWARD
from agentenv._host import config
from agentenv.tasks.grading.reports.cases import MAX_MARKUP, Report, check_count, check_depth
from agentenv.tasks.grading.reports.ctrf import read_ctrf
from agentenv.tasks.grading.reports.junit import read_junit
from agentenv.tasks.grading.reports.tap import is_tap, read_tap

__all__ = ["Report", "Score", "check_score", "read_reward_file"]

MAX_PARTS = 256

_NUMBER = re.compile(rb"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
_NOT_JSON_MARKUP = bytes(set(range(256)) - set(b'"[]{},'))

Score = float | dict[str, float]


def read_reward_file(written: bytes) -> Score | Report:
    """Raises ValueError or TypeError, with the reason."""
    if len(written) >= MAX_REWARD:
        raise ValueError(f"it is {MAX_REWARD >> 20} MiB or more")
    written = written.removeprefix(codecs.BOM_UTF8)
    data = written.strip()
    if len(data) < 400 and _NUMBER.fullmatch(data):
        return check_score(float(data))
    if data.startswith(b"{"):
        return _read_json(data)
    if data.startswith(b"<"):
        return read_junit(data)
    if is_tap(written):  # Its indentation has a meaning.
        return read_tap(written)
    if is_tap(data):
        return read_tap(data)
    raise ValueError("it is not a finite number, named parts in JSON, or a report of tests")


def _read_json(data: bytes) -> Score | Report:
    _check_json_limits(data)
    try:
        table = json.loads(data.decode(errors="replace"))
        results = table.get("results")
        return read_ctrf(results) if isinstance(results, dict) else check_score(table)
    except (json.JSONDecodeError, OverflowError) as error:
        raise ValueError(f"it is malformed JSON: {error}") from None


def _check_json_limits(data: bytes) -> None:
    """`json` has none, and its values take up to 30 times the room of their text."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    markup = unescaped.translate(None, _NOT_JSON_MARKUP).replace(b'""', b"")
    check_count(len(markup), MAX_MARKUP, "commas and brackets")
    brackets = b"".join(markup.split(b'"')[::2]).replace(b",", b"")  # those outside of strings
    check_depth(max(itertools.accumulate(1 if each in b"[{" else -1 for each in brackets)))


def check_score(score: Any) -> Score:
    def number(name: str, value: Any) -> float:
        is_truth = type(value).__name__ in ("bool", "bool_")
        return float(value) if is_truth else config.finite(name, value)

    if not isinstance(score, Mapping):
        return number("a reward", score)
    if not 0 < len(config.table("a reward", score)) <= MAX_PARTS:
        raise ValueError(f"a reward has from 1 to {MAX_PARTS} parts")
    return {name: number(f"the part {name!r:.80}", value) for name, value in score.items()}
