"""The three forms of a browser's action, each turned into commands for the driver."""

import json
import numbers
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import gymnasium
import numpy as np

from agentenv._host import config
from agentenv.engine.spaces import AnyText
from agentenv.envs.common import quoted_in
from agentenv.errors import ArgumentError, ArgumentTypeError

Command = list[Any]

MAX_CHARACTERS = 1 << 16
MAX_COMMANDS = 100
QUOTES = 4

# What each verb takes, as the structured form names it. A `?` may be left out.
VERBS = {
    "click": "target",
    "double_click": "target",
    "hover": "target",
    "type": "target? text",
    "press": "text",
    "select": "target text",
    "scroll": "amount target?",
    "drag": "target end",
    "goto": "text",
    "back": "",
    "wait": "amount?",
    "submit": "text?",
}

_NUMBER = r"-?\d{1,9}(?:\.\d{1,20})?"
_TOKEN = re.compile(rf'"(?:\\.|[^"\\])*"|{_NUMBER}, *{_NUMBER}(?!\S)|\S+')


class Actions:
    """Points are fractions of the viewport in a table, and the screenshot's pixels in text."""

    def __init__(
        self, viewport: tuple[int, int], screenshot: tuple[int, int], grid: tuple[int, int]
    ) -> None:
        self._viewport = viewport
        self._scale = [full / shown for full, shown in zip(viewport, screenshot, strict=True)]
        (columns, rows), (width, height) = grid, viewport
        self._menu: list[Command] = [
            *(
                ["click", [(x + 0.5) * width / columns, (y + 0.5) * height / rows]]
                for y in range(rows)
                for x in range(columns)
            ),
            *(["quote", number] for number in range(QUOTES)),
            ["press", "Tab"],
            ["press", "Enter"],
            ["scroll", -height / 2],
            ["scroll", height / 2],
            ["back"],
            ["submit"],
        ]

    def space(self, action_type: str) -> gymnasium.Space[Any]:
        spaces = gymnasium.spaces
        if config.one_of("action_type", action_type, ["text", "structured", "discrete"]) == "text":
            return AnyText()
        if action_type == "discrete":
            return spaces.Discrete(len(self._menu))
        point = spaces.Box(0, 1, (2,))
        return spaces.Dict(
            verb=spaces.Discrete(len(VERBS)),
            element=spaces.Discrete(1 << 16),
            point=point,
            end=point,
            amount=spaces.Box(-1, 1, ()),
            text=AnyText(),
        )

    def commands(self, action: Any, goal: str) -> list[Command]:
        """What makes no sense is refused in the observation, since a model may have written it."""
        if isinstance(action, str):
            return list(self._from_text(action))
        if isinstance(action, Mapping):
            try:
                return [self._from_table(action)]
            except (ValueError, TypeError, OverflowError) as error:
                return [["refuse", f"The action was not understood. {error}"]]
        if isinstance(action, np.ndarray) and action.size == 1:
            action = action.item()
        if not isinstance(action, numbers.Integral):
            raise ArgumentTypeError(
                f"An action is a str, a dict or a whole number, not {action!r:.80}"
            )
        command = self._menu[config.whole_number("the action", action, 0, len(self._menu) - 1)]
        if command[0] == "quote":
            return [["type", text] for text in quoted_in(goal)[command[1] :][:1]]
        return [command]

    def _from_table(self, action: Mapping[str, Any]) -> Command:
        config.table("the action", action, ["verb", "element", "point", "end", "amount", "text"])
        if not isinstance(verb := action.get("verb"), str):
            verb = list(VERBS)[config.whole_number("verb", verb, 0, len(VERBS) - 1)]
        given: dict[str, Any] = {}
        if element := action.get("element"):
            given["target"] = element if isinstance(element, str) else int(element)
        elif "point" in action:
            given["target"] = _point(action["point"], self._viewport)
        if "end" in action:
            given["end"] = _point(action["end"], self._viewport)
        if "text" in action:
            given["text"] = config.text("text", action["text"])[:MAX_CHARACTERS]
        if "amount" in action:  # in screens, or in seconds
            screen = self._viewport[1] if verb == "scroll" else 1
            given["amount"] = config.finite("amount", float(action["amount"])) * screen
        return _command(config.one_of("verb", verb, VERBS), given)

    def _from_text(self, text: str) -> Iterator[Command]:
        lines = [line.strip() for line in text[: MAX_CHARACTERS + 1].split("\n") if line.strip()]
        if len(text) > MAX_CHARACTERS or len(lines) > MAX_COMMANDS:
            yield [
                "refuse",
                f"An action has at most {MAX_COMMANDS} lines and {MAX_CHARACTERS} characters",
            ]
            return
        for line in lines:
            try:
                yield self._from_line(*line.split(maxsplit=1))
            except ArgumentError as error:
                yield ["refuse", f"{line!r:.80} was not understood. {error}"]
                return

    def _from_line(self, verb: str, rest: str = "") -> Command:
        slots = VERBS[config.one_of("verb", verb[:40].lower(), VERBS)].split()
        verb, tokens = verb.lower(), _TOKEN.findall(rest)
        if slots[:1] in (["text"], ["text?"]) and len(tokens) > 1:
            tokens = [rest]
        if len(tokens) > len(slots):
            raise ArgumentError(
                f"{verb} takes {' and '.join(slots) or 'nothing'}; put text in double quotes"
            )
        if len(tokens) < len(slots):
            slots = [slot for slot in slots if not slot.endswith("?")]
        named = zip((slot.rstrip("?") for slot in slots), tokens, strict=False)
        return _command(verb, {name: self._value(name, token) for name, token in named})

    def _value(self, name: str, token: str) -> Any:
        if name == "amount":
            if not re.fullmatch(_NUMBER, token):
                raise ArgumentError(f"{token!r:.40} is no number")
            return float(token)
        if name != "text" and (match := re.fullmatch(r"\[?(\d{1,9})\]?", token)):
            return int(match[1])
        if name != "text" and re.fullmatch(rf"{_NUMBER}, *{_NUMBER}", token):
            return _point(token.split(","), self._scale)
        if not re.fullmatch(r'".*"', token):
            return token
        with suppress(ValueError):
            return json.loads(token, strict=False)
        return token[1:-1]  # with a backslash that is no escape, as in a Windows path


def _point(point: Any, scale: Sequence[float]) -> list[float]:
    if np.shape(point) != (2,):
        raise ArgumentError(f"A point is x and y, not {point!r:.80}")
    return [config.finite("a point", float(at)) * by for at, by in zip(point, scale, strict=True)]


def _command(verb: str, given: Mapping[str, Any]) -> Command:
    slots = VERBS[verb].split()
    if missing := [slot for slot in slots if not slot.endswith("?") and slot not in given]:
        raise ArgumentError(f"{verb} needs its {missing[0]}")
    in_order = sorted(slots, key=lambda slot: slot.endswith("?"))
    return [verb, *(given[name] for slot in in_order if (name := slot.rstrip("?")) in given)]
