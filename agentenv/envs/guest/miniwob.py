"""Serves MiniWoB++'s pages, and lets only their own scripts run.

Some of them put typed text into the page as HTML. Without this, a policy could type a script that
sets the reward.
"""

import base64
import functools
import hashlib
import html.parser
import http.server
from pathlib import Path

PORT = 8001
FOLDER = "/srv/miniwob"

# Handlers that the flight pages' own scripts write into them.
_BUILT_AT_RUN_TIME = ("Alaska.datepickrDone();", "Alaska.modal.remove();", "return false")


class _Scripts(html.parser.HTMLParser):
    def __init__(self, page: str) -> None:
        super().__init__()
        self.found: set[str] = set()
        self.feed(page)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.found.update(value for name, value in attrs if value and name.startswith("on"))

    def handle_data(self, data: str) -> None:
        if self.lasttag == "script":
            self.found.add(data)


def _policy(page: Path) -> str:
    text = page.read_text("utf-8", "replace") if page.suffix == ".html" and page.is_file() else ""
    scripts = _Scripts(text).found.union(_BUILT_AT_RUN_TIME)
    hashes = (base64.b64encode(hashlib.sha256(each.encode()).digest()).decode() for each in scripts)
    # jQuery would pass a typed <script> to eval. The colour picker needs that, and lacks jQuery.
    keywords = ["self", "unsafe-hashes", *(["unsafe-eval"] if "jscolor" in text else [])]
    return "script-src " + " ".join(
        f"'{word}'" for word in [*keywords, *(f"sha256-{h}" for h in hashes)]
    )


class Handler(http.server.SimpleHTTPRequestHandler):
    extensions_map = {".html": "text/html; charset=utf-8"}  # noqa: RUF012

    def end_headers(self) -> None:
        self.send_header("Content-Security-Policy", _policy(Path(self.translate_path(self.path))))
        super().end_headers()


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128  # A page asks for all its files at once.


if __name__ == "__main__":
    Server(("127.0.0.1", PORT), functools.partial(Handler, directory=FOLDER)).serve_forever()
