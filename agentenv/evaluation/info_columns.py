"""Turns an env's info, which may hold anything, into columns that each have one type."""

import json
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from agentenv.evaluation.trajectories import NO_EXIT_CODE, Row, finite_or_none

STEP_KEYS = ("exit_code", "reward_reason")


def as_text(value: Any) -> str:
    """It has no lone surrogate, which Arrow refuses even as an escape."""
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    if value is None or (isinstance(value, numbers.Number | np.bool_) and not value):
        return ""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return "" if _is_empty(value) else as_text(str(value))


def _is_empty(value: Any) -> bool:
    return isinstance(value, list | tuple | Mapping) and not value


def as_integer(value: Any) -> int | None:
    try:
        return int(value)
    except (TypeError, ValueError, OverflowError):
        return None


def _as_exit_code(value: Any) -> int:
    is_code = isinstance(value, int | np.integer) and abs(int(value)) < 1 << 63
    return int(value) if is_code else NO_EXIT_CODE


def _as_flag(value: Any) -> bool:
    try:
        return bool(value)
    except (TypeError, ValueError, RuntimeError):  # as for an array of many
        return False


def _as_number(value: Any) -> float | None:
    try:
        return finite_or_none(float(value))
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None


def _as_json_object(value: Any, convert: Any) -> str:
    """As text, since Arrow would make a column of each key, and give an empty list no type."""
    items = value.items() if isinstance(value, Mapping) else ()
    return json.dumps({str(name): convert(each) for name, each in items})


def step_columns(info: Mapping[str, Any]) -> Row:
    """A step has a reason of its own, since a dense task grades every step."""
    return {
        "exit_code": _as_exit_code(info.get("exit_code")),
        "reward_reason": as_text(info.get("reward_reason")),
    }


def outcome_columns(info: Mapping[str, Any]) -> Row:
    """How an episode ended, and why it got its reward, from the info of its last step."""
    return {
        "success": _as_flag(info.get("success", info.get("is_success"))),
        "failure_reason": as_text(info.get("failure_reason")),
        "error": as_text(info.get("error")),
        "reward_reason": as_text(info.get("reward_reason")),
        "reward_parts": _as_json_object(info.get("reward_parts"), _as_number),
        "verifier_output": as_text(info.get("verifier_output")),
        "tests": _as_json_object(info.get("tests"), str),
        "patch": as_text(info.get("patch")),
    }
