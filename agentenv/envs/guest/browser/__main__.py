"""Answers the policy's steps, and the `browser` command of set-ups and verifiers."""

import base64
import io
import json
import os
import select
import socket
import sys
import time
from contextlib import suppress
from typing import Any

from PIL import Image

from ..driving import Agent, submit
from . import accessibility
from .command import ADDRESS
from .devtools import OutOfTimeError, RefusedError
from .randomization import RandomizedActions
from .tabs import Tabs

# The sandbox is the machine. One process for all frames lets the tree include them.
_FLAGS = [
    "--remote-debugging-pipe",
    "--no-sandbox",
    "--no-zygote",
    "--disable-gpu",
    "--in-process-gpu",
    "--log-level=3",
    "--user-data-dir=/dev/shm/browser/profile",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-breakpad",
    "--disable-site-isolation-trials",
    "--mute-audio",
    "--disable-smooth-scrolling",
    "--disable-renderer-backgrounding",
    "--disable-background-timer-throttling",
    "--disable-back-forward-cache",
    "--disable-popup-blocking",
    "--force-color-profile=srgb",
    "--lang=en-US",
    "--enable-features=NetworkServiceInProcess2,CDPScreenshotNewSurface",
]

# After a time-out, the guest agent waits 7 s for our answer.
_LOOK_AFTER_STOP, _LOOK_AFTER_CLOSE = 2.5, 3.5


def _chromium(settings: dict[str, Any]) -> list[str]:
    flags = [*_FLAGS, "--window-size={},{}".format(*settings["viewport"])]
    if proxy := os.environ.get("http_proxy"):
        local = os.environ["no_proxy"].replace("::1", "[::1]").replace(",", ";")
        flags += [f"--proxy-server={proxy}", f"--proxy-bypass-list=<-loopback>;{local}"]
    program = ["chromium-headless-shell"] if settings["headless"] else ["xvfb-run", "chromium"]
    return [*program, *flags, "about:blank"]


class Driver:
    def __init__(self, settings: dict[str, Any]) -> None:
        os.environ["HOME"] = os.environ["TMPDIR"] = "/dev/shm/browser"
        os.makedirs(os.environ["HOME"], exist_ok=True)
        self._settings = settings
        self._agent = Agent(settings["max_reply_bytes"])
        self._tabs = Tabs(_chromium(settings), settings["viewport"])
        if not settings["headless"]:
            self._tabs.measure_screen()
        self._actions = RandomizedActions(self._tabs)
        self._end_condition = "false"
        self._start_url = settings["start_url"]

    def serve(self) -> None:
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(ADDRESS)
            listener.listen()
            self._agent.reply(self._look())
            requests, messages = self._agent.requests, self._tabs.devtools.messages
            while True:
                watched: list[Any] = [requests, listener, messages]
                readable = select.select(watched, [], [])[0]
                if messages in readable:
                    self._tabs.devtools.receive()
                elif listener in readable:
                    self._obey(listener.accept()[0])
                elif line := requests.readline():
                    self._agent.reply(self._step(json.loads(line)))
                else:
                    return

    def _step(self, commands: list[list[Any]]) -> dict[str, str]:
        self._tabs.begin_step()
        if self._start_url:
            commands, self._start_url = [["goto", self._start_url], *commands], None
        try:
            self._act(commands)
            return self._look()
        except OutOfTimeError:
            return self._recover()

    def _act(self, commands: list[list[Any]]) -> None:
        for name, *arguments in commands:
            try:
                getattr(self._actions, name)(*arguments)
            except RefusedError as error:
                self._tabs.tell(f"{error}.")
                name = "refuse"
            if self._tabs.settle(f"!!({self._end_condition})"):
                submit()
                return
            if name in ("refuse", "submit"):
                return

    def _recover(self) -> dict[str, str]:
        tabs, devtools = self._tabs, self._tabs.devtools
        with suppress(OutOfTimeError, RefusedError):
            tabs.stop()
            devtools.deadline = time.monotonic() + _LOOK_AFTER_STOP
            return self._look()
        devtools.deadline = time.monotonic() + _LOOK_AFTER_CLOSE
        tabs.close(tabs.current)
        tabs.tell("The tab did not answer, and was closed.")
        return self._look()

    def _look(self) -> dict[str, str]:
        tree = ""
        for _ in range(3):  # A tab can crash, or leave its page, while we look.
            with suppress(RefusedError):
                tree = accessibility.as_text(self._tabs) if self._settings["wants_tree"] else ""
                if self._agent.framebuffer:
                    self._draw()
                break
        messages, self._tabs.messages = self._tabs.messages, []
        return {
            "url": self._tabs.current.url,
            "tree": tree,
            "message": "".join(f"{m}\n" for m in messages),
        }

    def _draw(self) -> None:
        png = self._tabs.call("Page.captureScreenshot", format="png", optimizeForSpeed=True)["data"]
        picture = Image.open(io.BytesIO(base64.b64decode(png))).convert("RGB")
        self._agent.draw(
            picture.resize(self._settings["screenshot"], Image.Resampling.BOX).tobytes()
        )

    def _obey(self, client: socket.socket) -> None:
        """A page cannot open this socket, so only a task's scripts get here."""
        with suppress(OSError), client, client.makefile("rb") as lines:
            self._tabs.begin_step()
            status, output = 0, ""
            words = json.loads(lines.readline())
            try:
                for verb, argument in zip(words[::2], words[1::2], strict=True):
                    output += self._obey_one(verb, argument)
            except (RefusedError, OutOfTimeError, ValueError) as error:
                status, output = 1, f"{output}{error}\n"
            client.sendall(f"{status}{output}".encode(errors="replace"))

    def _obey_one(self, verb: str, argument: str) -> str:
        if verb == "open":
            self._open(argument)
        elif verb == "end-when":
            self._end_condition = argument
        elif verb == "assert":
            if not self._tabs.evaluate(f"!!({argument})"):
                raise RefusedError(f"It is not so that {argument}")
        elif verb == "eval":
            value = self._tabs.evaluate(argument)
            self._tabs.settle()
            if value is not None:
                return f"{value if isinstance(value, str) else json.dumps(value)}\n"
        else:
            raise ValueError(f"Unknown verb {verb!r}: use open, eval, assert or end-when")
        return ""

    def _open(self, url: str) -> None:
        """It must not fail quietly: the policy would be blamed for a page that it never had."""
        self._start_url, tab = None, self._tabs.current
        came = self._actions.goto(url)
        self._tabs.settle()
        if not came or tab not in self._tabs:
            raise RefusedError(f"{url} could not be opened. {' '.join(self._tabs.messages)}")


if __name__ == "__main__":
    Driver(json.loads(sys.argv[1])).serve()
