"""Actions as HTTP requests, and responses as observations. h11 checks and parses them."""

import json
import re
import string
import urllib.parse
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import h11

from agentenv._host import config
from agentenv.errors import ArgumentError

METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS")
MAX_BYTES = 1 << 18

_OURS = ("connection", "content-length", "transfer-encoding", "expect")

Headers = list[tuple[str, str]]


def _read_headers(text: str) -> Headers:
    pairs = [line.partition(":") for line in text.splitlines() if line.strip()]
    if wrong := [name for name, colon, _ in pairs if not colon]:
        raise ArgumentError(f"{wrong[0]!r:.80} is no header. Leave an empty line before the body.")
    return [(name.strip(), value.strip()) for name, _, value in pairs]


def from_text(text: str) -> bytes:
    """A line `METHOD PATH`, any headers, an empty line, and the body."""
    head, *body = re.split(r"\r?\n\r?\n|\n(?=[{[])", text.lstrip(), maxsplit=1)
    first, _, headers = head.partition("\n")
    if not (match := re.fullmatch(r"([A-Za-z]+) +(\S+)(?: +HTTP/1\.[01])?", first.strip())):
        raise ArgumentError(
            "its first line must be METHOD PATH, `wait SECONDS` or `submit [ANSWER]`."
        )
    return _build(match[1].upper(), match[2], _read_headers(headers), "".join(body))


def from_table(action: Mapping[str, Any]) -> bytes:
    config.table("the action", action, ["method", "path", "headers", "body"])
    method = action.get("method", "GET")
    headers, body = action.get("headers", ""), action.get("body", "")
    if not isinstance(method, str):
        method = METHODS[config.whole_number("method", method, 0, len(METHODS) - 1)]
    if isinstance(headers, str):
        listed = _read_headers(headers)
    else:
        listed = [(name, str(value)) for name, value in config.table("headers", headers).items()]
    path = config.text("path", action.get("path"))
    content = body if isinstance(body, str | bytes) else json.dumps(body)
    return _build(method.upper(), path, listed, content)


def _build(method: str, target: str, headers: Headers, body: str | bytes) -> bytes:
    data = body if isinstance(body, bytes) else body.encode(errors="replace")
    path = re.sub(r"^https?://[^/?]*/?", "/", target)  # There is only the one service.
    if not path.startswith("/"):
        raise ArgumentError("the path must start with /.")
    if len(data) + len(path) + len(str(headers)) > MAX_BYTES:
        raise ArgumentError(f"it is longer than {MAX_BYTES >> 10} KiB.")
    defaults = {"Host": "localhost"}
    if data.lstrip().startswith((b"{", b"[")):
        defaults["Content-Type"] = "application/json"
    given = {name.lower() for name, _ in headers}
    sent = [(name, value) for name, value in defaults.items() if name.lower() not in given]
    sent += [(name, value) for name, value in headers if name.lower() not in _OURS]
    sent += [("Content-Length", str(len(data))), ("Connection", "close")]
    try:
        request = h11.Request(
            method=method,
            target=urllib.parse.quote(path, string.punctuation, errors="replace"),
            headers=[
                (name.encode("ascii"), value.encode(errors="replace")) for name, value in sent
            ],
        )
    except (h11.LocalProtocolError, UnicodeError) as error:
        raise ArgumentError(f"{error!s:.200}.") from None
    return (h11.Connection(h11.CLIENT).send(request) or b"") + data


def read_response(output: bytes) -> tuple[int, str, str]:
    """The status, headers and body, as far as they came. With no response, 0 and the output."""
    client = h11.Connection(h11.CLIENT, max_incomplete_event_size=len(output) + 1)
    client.send(h11.Request(method="GET", target="/", headers=[("Host", "localhost")]))
    client.receive_data(output)
    status, headers, body = 0, b"", []
    with suppress(h11.ProtocolError):
        while isinstance(
            event := client.next_event(), h11.InformationalResponse | h11.Response | h11.Data
        ):
            if isinstance(event, h11.Response):
                status = event.status_code
                headers = b"".join(b"%s: %s\n" % header for header in event.headers.raw_items())
            elif isinstance(event, h11.Data):
                body.append(event.data)
    content = b"".join(body) if status else output
    return (status, headers.decode(errors="replace"), content.decode(errors="replace"))
