"""Scripted policies for some of MiniWoB++. They see only the goal and the accessibility tree."""

import json
import re
from collections.abc import Callable, Generator
from typing import Any

from agentenv.envs.common import quoted_in
from agentenv.tasks.task import Solver

Play = Generator[str, Any, None]


def _elements(seen: Any, role: str) -> list[tuple[str, str]]:
    """The id and name of each element with this role."""
    found = re.findall(rf'\[(\d+)\] {role}\b(?: ("(?:\\.|[^"\\])*"))?', seen["tree"])
    return [(id_, json.loads(name or '""')) for id_, name in found]


def _click(seen: Any, role: str, name: str) -> str:
    """The last of that name, as the goal comes first and may repeat it."""
    return f"click {[id_ for id_, each in _elements(seen, role) if each == name][-1]}"


def _fill(seen: Any, *texts: str) -> str:
    boxes = zip(_elements(seen, "textbox"), texts, strict=False)
    typing = [f"type {id_} {json.dumps(text)}" for (id_, _), text in boxes]
    return "\n".join([*typing, f"click {_elements(seen, 'button')[-1][0]}"])


def _tick(seen: Any, role: str) -> str:
    wanted = seen["goal"].removeprefix("Select ").removesuffix(" and click Submit.").split(", ")
    clicks = [f"click {id_}" for id_, name in _elements(seen, role) if name in wanted]
    return "\n".join([*clicks, 'click "Submit"'])


def _choose(seen: Any) -> str:
    item = seen["goal"].removeprefix("Select ").partition(" from the list")[0]
    return f'select {_elements(seen, "combobox")[0][0]} "{item}"\nclick "Submit"'


def _focus(seen: Any) -> str:
    nth = int(match[0]) if (match := re.search(r"\d", seen["goal"])) else 1
    return f"click {_elements(seen, 'textbox')[nth - 1][0]}"


def _change_case(seen: Any) -> str:
    text = quoted_in(seen["goal"])[0]
    return _fill(seen, text.lower() if "lower" in seen["goal"] else text.upper())


def _quote(seen: Any) -> str:
    return quoted_in(seen["goal"])[0]


def _in_one_step(decide: Callable[[Any], str]) -> Solver:
    def solve(first: Any) -> Play:
        yield decide(first)

    return solve


def _expand_and_submit(first: Any) -> Play:
    yield f"click {_elements(first, 'tab')[0][0]}\nwait 0.5"
    yield 'click "Submit"'


_DECISIONS: dict[str, Callable[[Any], str]] = {
    "choose-list": _choose,
    "click-button": lambda seen: _click(seen, "button", _quote(seen)),
    "click-checkboxes": lambda seen: _tick(seen, "checkbox"),
    "click-checkboxes-large": lambda seen: _tick(seen, "checkbox"),
    "click-checkboxes-transfer": lambda seen: _tick(seen, "checkbox"),
    "click-dialog": lambda seen: 'click "Close"',
    "click-dialog-2": lambda seen: _click(
        seen, "button", {"x": "Close"}.get(_quote(seen), _quote(seen))
    ),
    "click-option": lambda seen: _tick(seen, "radio"),
    "click-tab": lambda seen: f'click "{seen["goal"].removeprefix("Click on ").rstrip(".")}"',
    "click-test": lambda seen: 'click "Click Me!"',
    "enter-password": lambda seen: _fill(seen, _quote(seen), _quote(seen)),
    "enter-text": lambda seen: _fill(seen, _quote(seen)),
    "enter-text-2": _change_case,
    "enter-text-dynamic": lambda seen: _fill(seen, _quote(seen)),
    "focus-text": _focus,
    "focus-text-2": _focus,
    "login-user": lambda seen: _fill(seen, *quoted_in(seen["goal"])),
}
SOLUTIONS: dict[str, Solver] = {
    "click-collapsible": _expand_and_submit,
    **{name: _in_one_step(decide) for name, decide in _DECISIONS.items()},
}
