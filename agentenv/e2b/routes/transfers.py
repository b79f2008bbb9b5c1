"""envd's `/files`: downloads and uploads, and the signatures that stand in for a token."""

import asyncio
import base64
import gzip
import hashlib
import posixpath
import tempfile
import zlib
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from typing import IO

from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import HTTPConnection, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from agentenv.backends.handles import CHUNK
from agentenv.e2b.errors import ApiError
from agentenv.e2b.routes.bodies import MAX_UPLOAD_BYTES, Streamed, chunks_of, too_large
from agentenv.e2b.routes.caller import guest_of, user_of
from agentenv.errors import host_errors

MAX_FILES = 10_000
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


@asynccontextmanager
async def _received(request: Request) -> AsyncIterator[list[tuple[str, IO[bytes]]]]:
    """Each file's name and content. All has arrived, so a client that fails changes no file."""
    encoding = request.headers.get("content-encoding", "identity")
    is_form = request.headers.get("content-type", "").startswith("multipart/")
    if encoding not in (["identity"] if is_form else ["identity", "gzip"]):
        raise ApiError(400, f"This body cannot have the encoding {encoding!r:.40}")
    if is_form:
        chunks = chunks_of(request, MAX_UPLOAD_BYTES)
        try:
            form = await MultiPartParser(request.headers, chunks, max_files=MAX_FILES).parse()
        except (MultiPartException, ValueError) as error:
            raise ApiError(400, f"The form is malformed: {error!s:.200}") from None
        try:
            files = [part for part in form.getlist("file") if isinstance(part, UploadFile)]
            yield [(part.filename or "", part.file) for part in files]
        finally:
            await form.close()
        return
    with (
        tempfile.SpooledTemporaryFile(_SPOOL_BYTES) as body,
        tempfile.SpooledTemporaryFile(_SPOOL_BYTES) as plain,
    ):
        async for chunk in chunks_of(request, MAX_UPLOAD_BYTES):
            body.write(chunk)
        if encoding == "gzip":
            body.seek(0)
            await asyncio.to_thread(_gunzip, body, plain)
        yield [("", plain if encoding == "gzip" else body)]


def _chunks(file: IO[bytes]) -> Iterator[memoryview]:
    file.seek(0)
    while chunk := file.read(CHUNK):
        yield memoryview(chunk)


def _metadata_of(request: Request) -> dict[str, str]:
    headers = [pair for pair in request.headers.items() if pair[0].startswith(_METADATA)]
    if sum(len(name) + len(value) for name, value in headers) > MAX_METADATA_BYTES:
        raise ApiError(400, f"A file's metadata may take {MAX_METADATA_BYTES} bytes")
    return {name.removeprefix(_METADATA): value for name, value in headers}


async def upload(request: Request) -> Response:
    guest, user, metadata = guest_of(request), await user_of(request), _metadata_of(request)
    named, written = request.query_params.get("path"), []
    with host_errors("hold the upload"):
        async with _received(request) as files:
            if not files or (named and len(files) > 1) or not all(named or n for n, _ in files):
                raise ApiError(400, "Send one file with ?path=, or parts called file with names")
            for name, file in files:
                path = guest.resolve(user, named or name)
                await guest.filesystem.write(path, _chunks(file), user, metadata)
                entry = {"name": posixpath.basename(path), "type": "file", "path": path}
                written.append({**entry, "metadata": metadata})
    return JSONResponse(written)


ROUTES = [Route("/files", download), Route("/files", upload, methods=["POST"])]
