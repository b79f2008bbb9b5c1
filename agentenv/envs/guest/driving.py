"""A driver's side of the guest agent: its lines, its framebuffer, and `submit`."""

import json
import mmap
import os
import socket
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

_MAX_ANSWER_BYTES = 65536


class Agent:
    def __init__(self, max_reply_bytes: int) -> None:
        """Takes over stdin and stdout, so that nothing else can read or write them by accident."""
        self.requests = open(os.dup(0), "rb")  # noqa: SIM115 (it lasts as long as we do)
        self._replies = open(os.dup(1), "wb")  # noqa: SIM115
        self._max_reply_bytes = max_reply_bytes
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        fd = os.environ.pop("AGENTENV_WINDOW_FD", None)
        self.framebuffer = mmap.mmap(int(fd), 0) if fd else None

    def draw(self, pixels: bytes) -> None:
        assert self.framebuffer
        self.framebuffer[: len(pixels)] = pixels

    def reply(self, texts: Mapping[str, str]) -> None:
        """If they do not fit, the longest loses its middle."""
        texts = dict(texts)
        while (excess := len(line := _encode(texts)) - self._max_reply_bytes) > 0:
            text = texts[key := max(texts, key=lambda key: len(texts[key]))]
            kept = max(int(len(text) * (1 - excess / len(_encode(text)))) - 40, 0) // 2
            texts[key] = f"{text[:kept]}\n[... cut ...]\n{text[len(text) - kept :]}"
        self._replies.write(line + b"\n")
        self._replies.flush()


def _encode(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode(errors="replace")


def submit(answer: object = "") -> None:
    """End the episode with this answer."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as agent:
        data = str(answer).encode(errors="replace")[:_MAX_ANSWER_BYTES]
        with suppress(BlockingIOError):  # An earlier answer stands.
            agent.sendto(data, "\0agentenv/submit")
