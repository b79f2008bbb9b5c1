"""envd's `/files`: downloads and uploads, and the signatures that stand in for a token."""

import asyncio
import base64
import gzip
import hashlib
import posixpath
import tempfile
import zlib
from collections.abc import Iterator
from typing import IO

from starlette.requests import HTTPConnection, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from agentenv.errors import host_errors
from agentenv.integrations.e2b.errors import ApiError
from agentenv.integrations.e2b.routes.bodies import MAX_UPLOAD_BYTES, Streamed, chunks_of, too_large
from agentenv.integrations.e2b.routes.caller import guest_of, user_of
from agentenv.integrations.e2b.routes.forms import Part, read_form
from agentenv.machines.guest.handles import CHUNK

MAX_METADATA_BYTES = 4096

_METADATA = "x-metadata-"
_SPOOL_BYTES = 1 << 20


def signature_of(request: HTTPConnection, token: str) -> bytes:
    """What a client with that token would have signed this request with."""
    query, is_read = request.query_params, request.scope["method"] != "POST"
    parts = [
        query.get("path", ""),
        "read" if is_read else "write",
        query.get("username", ""),
        token,
    ]
    parts += query.getlist("signature_expiration")[-1:]
    digest = hashlib.sha256(":".join(parts).encode(errors="replace")).digest()
    return b"v1_" + base64.b64encode(digest).rstrip(b"=")


async def download(request: Request) -> Response:
    guest, user = guest_of(request), await user_of(request)
    path = guest.resolve(user, request.query_params.get("path", ""))
    return Streamed(guest.filesystem.read(path), "application/octet-stream")


def _gunzip(packed: IO[bytes], plain: IO[bytes]) -> None:
    try:
        with gzip.open(packed) as unpacking:
            while chunk := unpacking.read(CHUNK):
                if plain.tell() + len(chunk) > MAX_UPLOAD_BYTES:
                    raise too_large(MAX_UPLOAD_BYTES)
                plain.write(chunk)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ApiError(400, f"The body is no whole gzip stream: {error}") from None


async def _receive(request: Request, spool: IO[bytes]) -> list[Part]:
    """Once all has arrived, so that a client that fails changes no file."""
    encoding = request.headers.get("content-encoding", "identity")
    is_form = (content_type := request.headers.get("content-type", "")).startswith("multipart/")
    if encoding not in (["identity"] if is_form else ["identity", "gzip"]):
        raise ApiError(400, f"This body cannot have the encoding {encoding!r:.40}")
    body = chunks_of(request, MAX_UPLOAD_BYTES)
    if is_form:
        return await read_form(content_type, body, spool)
    with tempfile.SpooledTemporaryFile(_SPOOL_BYTES) as packed:
        async for chunk in body:
            (packed if encoding == "gzip" else spool).write(chunk)
        if encoding == "gzip":
            packed.seek(0)
            await asyncio.to_thread(_gunzip, packed, spool)
    return [Part("", 0, spool.tell())]


def _content(spool: IO[bytes], part: Part) -> Iterator[memoryview]:
    spool.seek(part.start)
    for offset in range(part.start, part.end, CHUNK):
        yield memoryview(spool.read(min(CHUNK, part.end - offset)))


def _metadata_of(request: Request) -> dict[str, str]:
    headers = [pair for pair in request.headers.items() if pair[0].startswith(_METADATA)]
    if sum(len(name) + len(value) for name, value in headers) > MAX_METADATA_BYTES:
        raise ApiError(400, f"A file's metadata may take {MAX_METADATA_BYTES} bytes")
    return {name.removeprefix(_METADATA): value for name, value in headers}


async def upload(request: Request) -> Response:
    guest, user, metadata = guest_of(request), await user_of(request), _metadata_of(request)
    named, written = request.query_params.get("path"), []
    with host_errors("hold the upload"), tempfile.SpooledTemporaryFile(_SPOOL_BYTES) as spool:
        parts = await _receive(request, spool)
        if not parts or (named and len(parts) > 1) or not all(named or p.name for p in parts):
            raise ApiError(400, "Send one file with ?path=, or parts called file with names")
        for part in parts:
            path = guest.resolve(user, named or part.name)
            await guest.filesystem.write(path, _content(spool, part), user, metadata)
            entry = {"name": posixpath.basename(path), "type": "file", "path": path}
            written.append(
                entry | ({"metadata": metadata} if metadata else {})
            )  # SDK 2.20 has none.
    return JSONResponse(written)


ROUTES = [Route("/files", download), Route("/files", upload, methods=["POST"])]
