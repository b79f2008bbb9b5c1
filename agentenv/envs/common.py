"""What the built-in families share."""

import dataclasses
import functools
import json
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any

import gymnasium

from agentenv._host import config
from agentenv.engine.family import Step
from agentenv.errors import ArgumentError
from agentenv.tasks.start import SYSTEM
from agentenv.tasks.task import Files, Solver, Task

GUEST = Path(__file__).with_name("guest")

GUEST_HOME = "/opt/agentenv"
_SHOP_PORT = 8000
_SIZE = re.compile(r"(\d{1,5}) *[xX] *(\d{1,5})")


@functools.cache
def guest_files(*patterns: str) -> Files:
    matches = (path for each in patterns for path in sorted(GUEST.glob(each)))
    paths = [GUEST / "__init__.py", *matches]
    return {f"{GUEST_HOME}/guest/{path.relative_to(GUEST)}": path.read_bytes() for path in paths}


def guest_command(module: str, *arguments: str, alone: bool = False) -> str:
    """Nothing that the policy can change is on its path. One that stands `alone` starts sooner."""
    code = f"import runpy, sys; sys.path.append({GUEST_HOME!r}); "
    code += f"runpy.run_module('guest.{module}', run_name='__main__', alter_sys=True)"
    return shlex.join(["python3", "-IBu" + ("S" if alone else ""), "-c", code, *arguments])


def guest_tool(name: str, module: str) -> Files:
    return {f"/usr/local/bin/{name}": f'#!/bin/sh\nexec {guest_command(module, alone=True)} "$@"\n'}


def equip(task: Task, files: Files) -> Task:
    """Add a family's programs, and keep the policy from changing them or what they run on."""
    read_only = dict.fromkeys([*task.read_only, *SYSTEM, GUEST_HOME])
    return dataclasses.replace(task, files={**files, **task.files}, read_only=list(read_only))


def guest_server(module: str, port: int) -> dict[str, Any]:
    """As a task's service."""
    command = f"exec {guest_command(module, alone=True)}"
    return {"command": command, "health": f"tcp {port}", "timeout": 600}


def shop_task(name: str, server: str, solution: Solver, *, setup: str = "", **fields: Any) -> Task:
    return Task(
        fields.pop("instruction", ""),
        name=name,
        files=guest_files("shop/*.*"),
        services={"shop": guest_server(f"shop.{server}", _SHOP_PORT)},
        setup=f"{guest_command('shop.goals', 'start', name, alone=True)} >$INSTRUCTION_FILE{setup}",
        verify=guest_command("shop.goals", "grade", name, alone=True),
        solution=solution,
        **fields,
    )


def server_error(draw: float) -> HTTPStatus:
    return HTTPStatus((429, 500, 502, 503, 504)[int(draw * 5)])


def quoted_in(text: str) -> list[str]:
    return re.findall(r'"([^"]*)"', text)


def size_option(name: str, value: Any) -> tuple[int, int]:
    """A width and a height, as a pair, a table or "1280x720"."""
    if isinstance(value, str) and (match := _SIZE.fullmatch(value.strip())):
        value = [int(match[1]), int(match[2])]
    elif isinstance(value, Mapping):
        sides = config.table(name, value, ["width", "height"])
        value = [sides.get("width"), sides.get("height")]
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ArgumentError(
            f"{name} must be a width and a height, such as (1280, 720): {value!r:.80}"
        )
    width, height = (config.whole_number(f"each side of {name}", side, 16, 4096) for side in value)
    return width, height


def reply_texts(step: Step) -> dict[str, str]:
    """A driver's answer. Anything but a table, such as its last words, is the `message`."""
    with suppress(ValueError, RecursionError, AttributeError):
        table = json.loads(step.output)
        return {key: text for key, text in table.items() if isinstance(text, str)}
    return {"message": step.text}


class Parts:
    """The option `observe`: a list of names gives a Dict space, and one name that part's own."""

    def __init__(self, observe: Any, spaces: Mapping[str, gymnasium.Space[Any]]) -> None:
        self._is_bare = isinstance(observe, str)
        names = [observe] if self._is_bare else config.texts("observe", observe)
        self.names = [config.one_of("part of observe", name, spaces) for name in names]
        if not names:
            raise ArgumentError("observe is empty")
        chosen = {name: spaces[name] for name in names}
        self.space = spaces[observe] if self._is_bare else gymnasium.spaces.Dict(chosen)

    def pick(self, parts: Mapping[str, Any]) -> Any:
        return parts[self.names[0]] if self._is_bare else {name: parts[name] for name in self.names}
