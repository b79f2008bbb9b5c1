"""ADD of a URL. The host fetches it, through the proxy that the build's machines use."""

import re
import socket
import stat
from collections.abc import Mapping
from contextlib import closing
from http import HTTPStatus
from pathlib import Path

from agentenv._host.filetree import Extent, Node
from agentenv._host.network_rules import Allowlist, Rules
from agentenv.errors import ImageError
from agentenv.images.formats.archives import MAX_BYTES, spill
from agentenv.images.http import transfers
from agentenv.images.http.connections import Client, Response, UnreachableError
from agentenv.machines.network.proxy import EgressProxy


def download(url: str, checksum: str, allowlist: Allowlist | None, place: Path) -> Node:
    def request(headers: Mapping[str, str]) -> Response:
        response = client.open(url, headers)
        if response.status == HTTPStatus.BAD_GATEWAY:  # So the proxy says that we are offline.
            with response:
                raise UnreachableError(str(response.status_error()))
        return response

    listener = socket.create_server(("127.0.0.1", 0))
    client = Client(f"http://127.0.0.1:{listener.getsockname()[1]}")
    try:
        proxy = EgressProxy(listener, Rules(build=allowlist), phases=["build"])
        with closing(proxy), closing(client):
            file, sha256 = transfers.fetch(
                [request], lambda response: spill(response.body(MAX_BYTES + 1), place, url)
            )
    except (OSError, ValueError, transfers.GaveUpError) as error:
        is_refused = re.search(r"\b403\b", str(error))
        hint = ". Is its host in allowed_domains, for the build?" if is_refused else ""
        raise ImageError(f"could not get it: {error}{hint}") from None
    if checksum not in ("", f"sha256:{sha256}"):
        raise ImageError(f"it has the checksum sha256:{sha256}")
    size = file.stat().st_size
    return Node(stat.S_IFREG | 0o600, size=size, content=[Extent(0, size, file, 0)])
