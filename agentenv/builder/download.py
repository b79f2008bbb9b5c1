"""ADD of a URL. The host fetches it, through the proxy that the build's machines use."""

import http.client
import socket
import stat
import urllib.error
import urllib.parse
import urllib.request
from base64 import b64encode
from contextlib import closing
from pathlib import Path

from agentenv._host.filetree import Extent, Node
from agentenv._host.network_rules import Allowlist, Rules
from agentenv.errors import ImageError
from agentenv.images.formats.archives import spill
from agentenv.machines.network.proxy import EgressProxy, proxy_variables

_TIMEOUT = 60


class _ThroughProxy(urllib.request.BaseHandler):
    """Unlike ProxyHandler, it heeds no `no_proxy`, which would lead round the allowlist."""

    handler_order = 100

    def __init__(self, port: int, rules: Rules) -> None:
        self._address = f"127.0.0.1:{port}"
        url = urllib.parse.urlsplit(proxy_variables(rules, "build")["http_proxy"])
        self._login = b64encode(f"{url.username}:{url.password}".encode()).decode()

    def http_open(self, request: urllib.request.Request) -> None:
        request.set_proxy(self._address, "http")
        request.add_header("Proxy-Authorization", f"Basic {self._login}")

    https_open = http_open


def download(url: str, checksum: str, allowlist: Allowlist | None, place: Path) -> Node:
    rules = Rules(build=allowlist or Allowlist())
    listener = socket.create_server(("127.0.0.1", 0))
    opener = urllib.request.OpenerDirector()  # with no handler for file: or ftp:
    opener.add_handler(_ThroughProxy(listener.getsockname()[1], rules))
    opener.add_handler(urllib.request.HTTPErrorProcessor())
    for name in ("HTTP", "HTTPS", "HTTPRedirect", "HTTPDefaultError", "Unknown"):
        opener.add_handler(getattr(urllib.request, f"{name}Handler")())

    try:
        with closing(EgressProxy(listener, rules)), opener.open(url, timeout=_TIMEOUT) as response:
            file, sha256 = spill(iter(lambda: response.read(1 << 18), b""), place, url)
            if response.length:
                raise http.client.IncompleteRead(b"", response.length)
    except (OSError, ValueError, http.client.HTTPException) as error:
        if isinstance(error, urllib.error.HTTPError):
            error.close()
        hint = ". Is its host in allowed_domains, for the build?" if "403" in str(error) else ""
        raise ImageError(f"could not get it: {error}{hint}") from None
    if checksum not in ("", f"sha256:{sha256}"):
        raise ImageError(f"it has the checksum sha256:{sha256}")
    size = file.stat().st_size
    return Node(stat.S_IFREG | 0o600, size=size, content=[Extent(0, size, file, 0)])
