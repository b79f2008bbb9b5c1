"""One HTTP request and its redirects: cancellable, and with failures sorted for a retry."""

import base64
import email.utils
import functools
import json
import socket
import ssl
import string
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from http import HTTPStatus
from typing import Any, NamedTuple, Self
from urllib.parse import quote, unquote_to_bytes, urljoin, urlsplit

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.exceptions import HTTPError

from agentenv._host.threads import in_daemon_thread
from agentenv._host.workers import interrupted_by, slices, stop_if_cancelled

_TIMEOUT = 60
_MAX_REDIRECTS = 10
_KEPT_CONNECTIONS = 8  # to each origin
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


@contextmanager
def _cancellable(shut_down: Callable[[], None]) -> Iterator[None]:
    """For a read. A cancellation shuts its socket down, which must not pass for the body's end."""

    def interrupt() -> None:
        with suppress(OSError, RuntimeError, ValueError):  # It has just ended.
            shut_down()

    with interrupted_by(interrupt):
        stop_if_cancelled()
        try:
            yield
        finally:
            stop_if_cancelled()


class _ConnectError(Exception):
    """It failed before TLS began."""


class _Connection(HTTPConnection):
    def connect(self) -> None:
        """Nothing interrupts a name's look-up, so a thread does this, and may be left behind."""
        connecting = in_daemon_thread(super().connect)
        try:
            any(connecting.wait(seconds) for seconds in slices())
        except BaseException:
            connecting.on_done = self.close
            raise
        if connecting.error and not self.sock:
            raise _ConnectError(_cause_of(connecting.error))
        connecting.result()

    def getresponse(self) -> urllib3.HTTPResponse:  # type: ignore[override]
        with _cancellable(functools.partial(self.sock.shutdown, socket.SHUT_RD)):
            return super().getresponse()


class _SecureConnection(_Connection, HTTPSConnection):
    pass


class Response:
    """An answer whose body has yet to be read."""

    def __init__(self, raw: urllib3.BaseHTTPResponse, origin: Origin) -> None:
        self._raw, self.origin = raw, origin
        self.status, self.headers, self.length = raw.status, raw.headers, raw.length_remaining
        # Without it, the end of a body looks just like a cut.
        self.has_framing = raw.chunked or self.length is not None

    def header(self, name: str) -> str:
        """The first of that name, or nothing. A proxy may repeat one, and urllib3 joins them."""
        return next(iter(self.headers.getlist(name)), "")

    def body(self, limit: int) -> Iterator[bytes]:
        """Up to `limit` bytes, as they arrive, so that a cut loses none."""
        while limit > 0:
            try:
                with _cancellable(self._raw.shutdown):
                    chunk = self._raw.read1(min(limit, _CHUNK_BYTES), decode_content=False)
            except (HTTPError, ValueError) as error:
                raise self.cut_error(_cause_of(error)) from error
            if not chunk:
                return
            limit -= len(chunk)
            yield chunk

    def json(self, limit: int) -> tuple[Any, bytes]:
        """The document, and the bytes that it was parsed from."""
        host = self.origin.authority
        if len(data := b"".join(self.body(limit + 1))) > limit:
            raise TransferError(f"{host} sent a document larger than {limit >> 20} MiB")
        try:
            return json.loads(data), data
        except (ValueError, RecursionError) as error:
            if not self.has_framing and data[:1] in (b"", b"{"):
                raise self.cut_error() from error
            raise TransferError(f"{host} sent malformed JSON: {error}") from error

    def cut_error(self, why: object = "the connection closed") -> NetworkError:
        message = f"{self.origin.authority}: the answer broke off: {why}"
        return NetworkError(message, is_transient=True)

    def status_error(self) -> TransferError:
        status, said = self.status, self._raw.reason
        with suppress(TransferError, LookupError, TypeError):
            said = self.json(1 << 20)[0]["errors"][0]["message"]
        message = f"{self.origin.authority} answered {status}: {said!r:.200}"
        if wait := _retry_after(self):
            message += f", and asked for a wait of {wait:.0f} s"
        is_transient = status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS) or (
            status >= HTTPStatus.INTERNAL_SERVER_ERROR
        )
        return TransferError(message, is_transient=is_transient, status=status, retry_after=wait)

    def discard(self) -> None:
        """Close it. A short body is read first, so that its connection can serve again."""
        with self, suppress(TransferError):
            if self.length is not None and self.length < _CHUNK_BYTES:
                list(self.body(_CHUNK_BYTES))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._raw.close()


class Client:
    """Keeps connections open until `close`, and remembers which hosts were once there.

    Threads may share one. Given a `proxy`, it heeds neither `$https_proxy` nor `$no_proxy`.
    """

    def __init__(self, proxy: str = "") -> None:
        self._proxy = proxy
        self._reached: set[Origin] = set()
        self._managers: dict[Origin, urllib3.PoolManager] = {}
        self._pools = ExitStack()
        self.close = self._pools.close

    def open(
        self,
        url: str,
        headers: Mapping[str, str],
        authorizations: Mapping[Origin, str] = {},
        form: bytes | None = None,
    ) -> Response:
        """The answer after all redirects, whatever its status. A `form` makes it a POST."""
        # urllib3's own redirects know of one login only, and read each body with no limit.
        for _ in range(_MAX_REDIRECTS + 1):
            origin = Origin.of(url)
            # Blobs are often redirected to another company's storage, which must see no login.
            own = authorizations.get(origin) or authorizations.get(origin._replace(scheme="http"))
            response = self._send(url, {**headers, "Authorization": own} if own else headers, form)
            location = response.header("Location")
            if response.status not in (301, 302, 303, 307, 308) or not location:
                return response
            response.discard()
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

    def _send(self, url: str, headers: Mapping[str, str], form: bytes | None) -> Response:
        origin = Origin.of(url)
        if form:
            headers = {**headers, "Content-Type": "application/x-www-form-urlencoded"}
        try:
            raw = self._manager_for(origin).urlopen(
                "POST" if form else "GET",
                url,
                body=form,
                headers=headers,
                timeout=_TIMEOUT,
                redirect=False,
                retries=False,
                preload_content=False,
            )
        except (_ConnectError, HTTPError, ValueError) as error:
            if isinstance(error, _ConnectError) and origin not in self._reached:
                raise UnreachableError(f"{origin.authority}: {error}") from error
            self._reached.add(origin)
            raise _network_error(origin, _cause_of(error)) from error
        self._reached.add(origin)
        return Response(raw, origin)

    def _manager_for(self, origin: Origin) -> urllib3.PoolManager:
        if origin not in self._managers:
            manager = _new_manager(origin, self._proxy or _environments_proxy(origin))
            pool = self._pools.enter_context(manager.connection_from_url("://".join(origin)))
            pool.ConnectionCls = _SecureConnection if pool.scheme == "https" else _Connection
            self._managers[origin] = manager
        return self._managers[origin]


def _environments_proxy(origin: Origin) -> str:
    is_exempt = urllib.request.proxy_bypass(origin.authority)
    return "" if is_exempt else urllib.request.getproxies().get(origin.scheme, "")


def _new_manager(origin: Origin, proxy: str) -> urllib3.PoolManager:
    is_secure = origin.scheme == "https"
    options: dict[str, Any] = {"maxsize": _KEPT_CONNECTIONS}
    if is_secure:
        options["ssl_context"] = _tls(ssl.get_default_verify_paths())
    if not proxy:
        return urllib3.PoolManager(**options)
    scheme, _, rest = proxy.rpartition("://")
    login, _, address = rest.rpartition("@")
    if login:
        basic = base64.b64encode(unquote_to_bytes(login)).decode()
        options["proxy_headers"] = {"Proxy-Authorization": f"Basic {basic}"}
    # As in urllib, a tunnel is asked for in plain HTTP: people write https:// for such proxies too.
    scheme = "http" if is_secure or not scheme else scheme
    return urllib3.ProxyManager(f"{scheme}://{address}", **options)


@functools.cache
def _tls(_: ssl.DefaultVerifyPaths) -> ssl.SSLContext:
    """Reading the system's certificates takes longer than most requests."""
    return ssl.create_default_context()


def _cause_of(error: BaseException) -> BaseException:
    """What the socket, TLS or the parser said, without urllib3's wrappers."""
    if isinstance(error, HTTPError | _ConnectError):
        for inner in (error.__cause__, *error.args):
            if isinstance(inner, BaseException):
                return _cause_of(inner)
    return error


def _network_error(origin: Origin, cause: BaseException) -> NetworkError:
    if isinstance(cause, ssl.SSLCertVerificationError):
        return CertificateError(f"{origin.authority}: {cause}")
    if isinstance(cause, ssl.SSLError):  # Only a cut may pass: the rest are disagreements.
        is_transient = isinstance(cause, ssl.SSLEOFError | ssl.SSLZeroReturnError)
    else:
        is_transient = isinstance(cause, OSError)
    said = str(cause) if isinstance(cause, OSError) else repr(cause)
    return NetworkError(f"{origin.authority}: {said:.200}", is_transient=is_transient)


def _retry_after(response: Response) -> float:
    def date(header: str) -> float | None:
        with suppress(ValueError, OverflowError):
            if parsed := email.utils.parsedate_tz(response.header(header)):
                return email.utils.mktime_tz(parsed)
        return None

    if (value := response.header("Retry-After").strip()).isdecimal():
        return float(value)
    # By the server's own clock, since ours may differ. urllib3 would go by ours.
    return max((date("Retry-After") or 0) - (date("Date") or time.time()), 0)
