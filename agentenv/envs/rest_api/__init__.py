"""`RestAPI-v0`: an action is an HTTP request to a service in the guest. See docs/rest.md."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from agentenv._host import config
from agentenv.engine.family import HookedFamily, Step
from agentenv.engine.options import output_limit_of
from agentenv.engine.spaces import AnyText
from agentenv.engine.vector.env import MachineVectorEnv
from agentenv.engine.vector.single import MachineEnv
from agentenv.envs.common import Parts, server_error
from agentenv.envs.rest_api import messages
from agentenv.envs.rest_api.shop import shop_tasks
from agentenv.errors import ArgumentTypeError
from agentenv.tasks.scripts import printf
from agentenv.tasks.task import Task

_MAX_ANSWER = 16384  # characters, of up to four bytes each
_TEXTS = ("goal", "headers", "body", "text")


class RestAPI(HookedFamily):
    """The guest agent's own `tcp` command is the client, so an image needs none."""

    image = "python"
    surprises = ("slow", "http_error")

    def __init__(
        self,
        observe: str | Sequence[str] = ("goal", "status", "headers", "body"),
        action_type: str = "text",
    ) -> None:
        status = gymnasium.spaces.Discrete(1000)
        self._parts = Parts(observe, {"status": status, **{name: AnyText() for name in _TEXTS}})
        self.observation_space = self._parts.space
        self.action_space = AnyText()
        if config.one_of("action_type", action_type, ["text", "structured"]) == "structured":
            method = gymnasium.spaces.Discrete(len(messages.METHODS))
            self.action_space = gymnasium.spaces.Dict(
                method=method, path=AnyText(), headers=AnyText(), body=AnyText()
            )

    def configure(self, options: dict[str, Any]) -> None:
        options.setdefault("max_observation_bytes", 65536)
        self._limit = output_limit_of(options) // 2 * 2  # what the guest agent keeps whole
        self._client = f'tcp "${{API_PORT:-8000}}" {self._limit}'
        request = r"GET %s HTTP/1.0\r\nHost: localhost\r\n\r\n"
        self.first_action = (
            f"""test -z "$API_DOCS" || printf '{request}' "$API_DOCS" | {self._client}"""
        )

    def tasks(self) -> Sequence[Task]:
        return shop_tasks()

    def encode(self, action: Any, instruction: str) -> str:
        if not isinstance(action, str | Mapping):
            raise ArgumentTypeError(f"An action is a str or a dict, not {action!r:.80}")
        if isinstance(action, str):
            if match := re.fullmatch(r"(?is)submit(?:\s+(.*))?", action.strip()):
                return f"submit {shlex.quote((match[1] or '')[:_MAX_ANSWER])}"
            if match := re.fullmatch(r"(?i)wait\s+([0-9]{1,6}(\.[0-9]+)?)", action.strip()):
                return f"sleep {match[1]}"
        try:
            if isinstance(action, str):
                request = messages.from_text(action)
            else:
                request = messages.from_table(action)
        except (ValueError, TypeError) as error:  # A model wrote it, so it is told.
            return printf(f"The request was not sent: {error}\n".encode(errors="replace"))
        return f"{printf(request)} | {self._client}"

    def inject(self, kind: str, line: str, draw: float) -> str:
        if not line.endswith(self._client):
            return line
        if kind == "slow":
            return super().inject(kind, line, draw)
        status = server_error(draw)
        head = f"HTTP/1.1 {status.value} {status.phrase}\r\nRetry-After: 1\r\n\r\n"
        return printf(f"{head}{status.phrase}\n".encode())

    def observe(self, step: Step) -> Any:
        status, headers, body = messages.read_response(step.output)
        body += ("\n[The rest was cut.]\n" if len(step.output) >= self._limit else "") + step.notice
        opening = "" if step.number else f"{step.instruction}\n\n"
        head = f"{status}\n{headers}\n" if status else ""
        text = opening + head + body
        parts = zip(_TEXTS, (step.instruction, headers, body, text), strict=True)
        return self._parts.pick({"status": np.int64(status), **dict(parts)})


class RestAPIEnv(MachineEnv):
    """`RestAPI-v0`."""

    family = RestAPI


class RestAPIVectorEnv(MachineVectorEnv):
    """`RestAPI-v0`, as a vector env."""

    family = RestAPI
