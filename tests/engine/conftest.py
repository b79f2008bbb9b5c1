import http.server
import threading

import pytest

from tests.support import AMPLE, Site

# The proxy's address in a set-up's $http_proxy holds the password of its phase.
_GET = r"""
login=${http_proxy#http://}; exec 3<>/dev/tcp/127.0.0.1/61080
printf 'GET %s HTTP/1.1\r\nHost: x\r\nProxy-Authorization: Basic %s\r\n\r\n' \
    URL "$(printf %s "${login%@*}" | base64 -w0)" >&3
read -r _ <&3; exec 3<&-
"""


class Gate:
    """Holds up whoever waits at it, a set-up too, until the test opens it."""

    def __init__(self, closing, folder):
        self.arrivals, self._opened = [], threading.Event()
        gate = self

        class Handler(http.server.SimpleHTTPRequestHandler):
            def do_GET(self):
                gate.wait()
                self.send_error(404)

        site = closing(Site(folder, handler=Handler))
        self.script = _GET.replace("URL", f"{site.url}/")
        self.domains = {"build": [f"127.0.0.1:{site.port}"]}

    def wait(self):
        self.arrivals.append(threading.current_thread())
        assert self._opened.wait(AMPLE)

    def open(self):
        self._opened.set()


@pytest.fixture
def gate(closing, tmp_path):
    yield (gate := Gate(closing, tmp_path / "gate"))
    gate.open()
