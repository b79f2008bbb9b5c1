"""One HTTP request and its redirects: cancellable, and with failures sorted for a retry."""

import concurrent.futures
import contextvars
import email.utils
import functools
import http.client
import io
import json
import socket
import ssl
import string
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import suppress
from http import HTTPStatus
from http.client import HTTPResponse
from typing import Any, NamedTuple, Self
from urllib.parse import quote, urljoin, urlsplit

from agentenv.images.waiting import slices

_TIMEOUT = 60
_MAX_REDIRECTS = 10
_CHUNK_BYTES = 1 << 18
_PORTS = {"http": 80, "https": 443}


class TransferError(Exception):
    """A request failed. If that `is_transient`, the same request may yet succeed."""

    def __init__(
        self, message: str, *, is_transient: bool = False, status: int = 0, retry_after: float = 0
    ) -> None:
        super().__init__(message)
        self.is_transient, self.status, self.retry_after = is_transient, status, retry_after


class NetworkError(TransferError):
    """No answer came, or only a part of one."""


class UnreachableError(NetworkError):
    """The host has never accepted a connection, so we are probably offline."""


class CertificateError(NetworkError):
    """This host does not trust the server's certificate."""


class Origin(NamedTuple):
    """What a login is bound to."""

    scheme: str
    authority: str  # with no default port

    @classmethod
    def of(cls, url: str) -> Self:
        parts = urlsplit(url)
        if parts.scheme not in _PORTS or not parts.hostname or "@" in parts.netloc:
            raise ValueError("expected http:// or https:// and a host, with no login")
        authority = parts.netloc.lower()
        is_default = parts.port == _PORTS[parts.scheme]
        return cls(parts.scheme, authority.rpartition(":")[0] if is_default else authority)


class _Reader(io.RawIOBase):
    """Reads a socket in slices of time. A socket's own file is spoilt by its first time-out."""

    def __init__(self, connection: socket.socket, file: io.IOBase) -> None:
        self._socket, self._file = connection, file  # The file keeps the socket open.

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            for seconds in slices(_TIMEOUT):
                self._socket.settimeout(seconds)
                with suppress(TimeoutError):
                    return self._socket.recv_into(buffer)
        finally:
            self._socket.settimeout(_TIMEOUT)  # A handshake follows a proxy's answer.
        raise TimeoutError(f"silent for {_TIMEOUT} s")

    def close(self) -> None:
        self._file.close()
        super().close()


class _Response(HTTPResponse):
    def __init__(self, connection: socket.socket, *arguments: Any, **options: Any) -> None:
        super().__init__(connection, *arguments, **options)
        self.fp = io.BufferedReader(_Reader(connection, self.fp))


class _ConnectError(OSError):
    """It failed before TLS began."""


class _Connection(http.client.HTTPConnection):
    response_class = _Response

    def connect(self) -> None:
        """Nothing interrupts a name's look-up, so a thread does this, and may be left behind."""
        connect = super().connect
        outcome: concurrent.futures.Future[None] = concurrent.futures.Future()

        def run() -> None:
            try:
                connect()
            except Exception as error:
                outcome.set_exception(error if self.sock else _ConnectError(str(error)))
            else:
                outcome.set_result(None)

        context = contextvars.copy_context()
        try:
            threading.Thread(None, context.run, "agentenv-connect", [run], daemon=True).start()
        except RuntimeError:  # Python starts none while it exits.
            run()
        try:
            any(concurrent.futures.wait([outcome], seconds).done for seconds in slices())
        except BaseException:
            outcome.add_done_callback(lambda _: self.close())
            raise
        outcome.result()


class _SecureConnection(_Connection, http.client.HTTPSConnection):
    pass


@functools.cache
def _tls(_: ssl.DefaultVerifyPaths) -> ssl.SSLContext:
    """Reading the system's certificates takes longer than most requests."""
    return ssl.create_default_context()


class _Handler(urllib.request.AbstractHTTPHandler):
    http_request = https_request = urllib.request.AbstractHTTPHandler.do_request_

    def http_open(self, request: urllib.request.Request) -> HTTPResponse:
        return self.do_open(_Connection, request)

    def https_open(self, request: urllib.request.Request) -> HTTPResponse:
        return self.do_open(
            _SecureConnection, request, context=_tls(ssl.get_default_verify_paths())
        )


class Client:
    """Remembers which hosts were once there. Threads may share one."""

    def __init__(self) -> None:
        self._reached: set[Origin] = set()
        self._opener = urllib.request.OpenerDirector()
        for handler in (urllib.request.ProxyHandler(), urllib.request.UnknownHandler(), _Handler()):
            self._opener.add_handler(handler)

    def open(
        self,
        url: str,
        headers: Mapping[str, str],
        authorizations: Mapping[Origin, str],
        form: bytes | None = None,
    ) -> HTTPResponse:
        """The answer after all redirects, whatever its status. A `form` makes it a POST."""
        for _ in range(_MAX_REDIRECTS + 1):
            origin = Origin.of(url)
            request = urllib.request.Request(url, form, dict(headers))
            # Blobs are often redirected to another company's storage, which must see no login.
            own = authorizations.get(origin) or authorizations.get(origin._replace(scheme="http"))
            if own:
                request.add_header("Authorization", own)
            response = self._send(request, origin)
            location = response.headers["Location"]
            if response.status not in (301, 302, 303, 307, 308) or not location:
                return response
            response.close()
            try:
                url = urljoin(url, quote(location, string.punctuation, "latin-1"))
                target = Origin.of(url)
            except ValueError as error:
                raise TransferError(f"{origin.authority} sent a bad redirect: {error}") from error
            if response.status not in (307, 308):
                form = None
            elif form and target != origin:
                raise TransferError(f"{origin.authority} redirected a login to another host")
        raise TransferError(f"{origin.authority} redirected more than {_MAX_REDIRECTS} times")

    def _send(self, request: urllib.request.Request, origin: Origin) -> HTTPResponse:
        try:
            response: HTTPResponse = self._opener.open(request, timeout=_TIMEOUT)
        except (OSError, http.client.HTTPException, ValueError) as error:
            cause = error.reason if isinstance(error, urllib.error.URLError) else error
            if isinstance(cause, _ConnectError) and origin not in self._reached:
                raise UnreachableError(f"{origin.authority}: {cause}") from error
            self._reached.add(origin)
            raise _network_error(origin, cause) from error
        self._reached.add(origin)
        return response


def _network_error(origin: Origin, cause: object) -> NetworkError:
    if isinstance(cause, ssl.SSLCertVerificationError):
        return CertificateError(f"{origin.authority}: {cause}")
    if isinstance(cause, ssl.SSLError):  # Only a cut may pass: the rest are disagreements.
        is_transient = isinstance(cause, ssl.SSLEOFError | ssl.SSLZeroReturnError)
    else:
        is_transient = isinstance(cause, OSError)
    said = str(cause) if isinstance(cause, OSError) else repr(cause)
    return NetworkError(f"{origin.authority}: {said:.200}", is_transient=is_transient)


def has_framing(response: HTTPResponse) -> bool:
    """Without it, the end of a body looks just like a cut."""
    return response.chunked or response.length is not None


def cut_error(response: HTTPResponse, why: object = "the connection closed") -> NetworkError:
    host = Origin.of(response.url).authority
    return NetworkError(f"{host}: the answer broke off: {why}", is_transient=True)


def body(response: HTTPResponse, limit: int) -> Iterator[bytes]:
    """Up to `limit` bytes, as they arrive, so that a cut loses none."""
    while limit > 0:
        try:
            chunk = response.read1(min(limit, _CHUNK_BYTES))
        except (OSError, http.client.HTTPException, ValueError) as error:
            raise cut_error(response, error) from error
        if not chunk:
            if response.length:
                raise cut_error(response)
            return
        limit -= len(chunk)
        yield chunk


def read_json(response: HTTPResponse, limit: int) -> tuple[Any, bytes]:
    """The document, and the bytes that it was parsed from."""
    host = Origin.of(response.url).authority
    if len(data := b"".join(body(response, limit + 1))) > limit:
        raise TransferError(f"{host} sent a document larger than {limit >> 20} MiB")
    try:
        return json.loads(data), data
    except (ValueError, RecursionError) as error:
        if not has_framing(response) and data[:1] in (b"", b"{"):
            raise cut_error(response) from error
        raise TransferError(f"{host} sent malformed JSON: {error}") from error


def status_error(response: HTTPResponse) -> TransferError:
    """Closes the response."""
    status, said = response.status, response.reason
    with response, suppress(TransferError, LookupError, TypeError):
        said = read_json(response, 1 << 20)[0]["errors"][0]["message"]
    message = f"{Origin.of(response.url).authority} answered {status}: {said!r:.200}"
    if retry_after := _retry_after(response):
        message += f", and asked for a wait of {retry_after:.0f} s"
    is_transient = status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS) or (
        status >= HTTPStatus.INTERNAL_SERVER_ERROR
    )
    return TransferError(message, is_transient=is_transient, status=status, retry_after=retry_after)


def _retry_after(response: HTTPResponse) -> float:
    def date(header: str) -> float | None:
        with suppress(ValueError, OverflowError):
            if parsed := email.utils.parsedate_tz(response.headers[header]):
                return email.utils.mktime_tz(parsed)
        return None

    if (value := response.headers.get("Retry-After", "").strip()).isdecimal():
        return float(value)
    # By the server's own clock, since ours may differ.
    return max((date("Retry-After") or 0) - (date("Date") or time.time()), 0)
