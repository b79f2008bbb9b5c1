"""The browser's options and observations."""

import json
import urllib.parse
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from agentenv._host import config
from agentenv._host.network_rules import parse_address
from agentenv.engine.family import HookedFamily, Setting, Step, delay
from agentenv.engine.options import output_limit_of
from agentenv.engine.spaces import AnyText
from agentenv.envs.common import (
    Parts,
    equip,
    guest_command,
    guest_files,
    guest_tool,
    reply_texts,
    server_error,
    size_option,
)
from agentenv.envs.web_browser.actions import Actions
from agentenv.envs.web_browser.shop import shop_tasks
from agentenv.errors import ArgumentError
from agentenv.tasks.task import Task

_TEXTS = ("goal", "url", "tree", "message", "text")


class WebBrowser(HookedFamily):
    """The family in which an action drives Chromium."""

    first_action = "[]"
    surprises = ("slow", "http_error", "pop_up")

    def __init__(
        self,
        start_url: str | None = None,
        viewport_size: Any = (1280, 720),
        headless: bool = True,
        observe: str | Sequence[str] = ("goal", "url", "tree", "message", "screenshot"),
        screenshot_size: Any = None,
        action_type: str = "text",
        click_grid: Sequence[int] = (8, 8),
    ) -> None:
        viewport = size_option("viewport_size", viewport_size)
        width, height = size_option("screenshot_size", screenshot_size or viewport)
        if np.shape(click_grid) != (2,):
            raise ArgumentError(f"click_grid is the columns and the rows, not {click_grid!r:.80}")
        columns, rows = (config.whole_number("each of click_grid", n, 1, 256) for n in click_grid)

        screenshot = gymnasium.spaces.Box(0, 255, (height, width, 3), np.uint8)
        self._parts = Parts(
            observe, {"screenshot": screenshot, **{name: AnyText() for name in _TEXTS}}
        )
        self._actions = Actions(viewport, (width, height), (columns, rows))
        self._start_hosts = [] if start_url is None else _hosts_of(start_url)
        self._settings: dict[str, Any] = {
            "start_url": start_url,
            "viewport": viewport,
            "screenshot": (width, height),
            "headless": config.flag("headless", headless),
            "wants_tree": not {"tree", "text"}.isdisjoint(self._parts.names),
        }
        self.image = "browser" if headless else "browser-headed"
        self.observation_space = self._parts.space
        self.action_space = self._actions.space(action_type)

    def configure(self, options: dict[str, Any]) -> None:
        if "screenshot" in self._parts.names or options.get("render_mode"):
            self.frame_shape = (*self._settings["screenshot"][::-1], 3)
        options.setdefault("max_observation_bytes", 65536)
        settings = self._settings | {"max_reply_bytes": output_limit_of(options)}
        self.driver = f"exec {guest_command('browser', json.dumps(settings))}"

        if self._start_hosts and options.get("tasks") is None and not options.get("policy_file"):
            given = options.get("allowed_domains") or ()
            table = dict(given) if isinstance(given, Mapping) else {"agent": given}
            hosts = config.texts("allowed_domains", table.get("agent", ()))
            options["allowed_domains"] = table | {"agent": [*hosts, *self._start_hosts]}

    def tasks(self) -> Sequence[Task]:
        return [Task("", name="browse", verify="false")] if self._start_hosts else shop_tasks()

    def adapt(self, task: Task) -> Task:
        tool = guest_tool("browser", "browser.command")
        return equip(task, {**guest_files("driving.py", "browser/*.py"), **tool})

    def encode(self, action: Any, instruction: str) -> str:
        return json.dumps(self._actions.commands(action, instruction))

    def observe(self, step: Step) -> Any:
        said = reply_texts(step)
        url, tree = said.get("url", ""), said.get("tree", "")
        message = said.get("message", "") + step.notice
        opening = "" if step.number else f"Goal: {step.instruction}\n"
        text = f"{opening}{message}URL: {url}\n{tree}"
        parts = zip(_TEXTS, (step.instruction, url, tree, message, text), strict=True)
        return self._parts.pick({"screenshot": step.frame, **dict(parts)})

    def first_action_in(self, setting: Setting) -> str:
        return json.dumps([["emulate", setting.locale, setting.time_zone, setting.zoom]])

    def inject(self, kind: str, line: str, draw: float) -> str:
        commands = json.loads(line)
        if kind == "pop_up":
            commands.append(["pop_up", draw])
        elif kind == "slow":
            commands.insert(0, ["wait", delay(draw)])
        else:
            commands.insert(0, ["fail_next_page", (error := server_error(draw)), error.phrase])
        return json.dumps(commands)


def _hosts_of(url: str) -> list[str]:
    """A site's name is allowed whole. On an address or on this host, only its port is."""
    try:
        parts = urllib.parse.urlsplit(config.text("start_url", url))
        host, port = parts.hostname, parts.port or {"http": 80, "https": 443}.get(parts.scheme)
    except ValueError as error:
        raise ArgumentError(f"start_url {url!r:.80} is malformed: {error}") from None
    if parts.scheme not in ("http", "https") or not host:
        raise ArgumentError(f"start_url must start with http:// or https://, unlike {url!r:.80}")
    if host == "localhost":
        return [f"{each}:{port}" for each in (host, "127.0.0.1", "[::1]")]
    return [f"[{host}]:{port}" if parse_address(host) else host]
