"""An `ObjectStore` on one of fsspec's drivers."""

import collections
import functools
import itertools
import re
import time
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, TypeVar
from urllib.parse import unquote

import fsspec

from agentenv._host.object_store import CHUNK_BYTES, ObjectStore, draft_of
from agentenv._host.threads import Future, in_daemon_thread
from agentenv.errors import ArgumentError, HostError

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# For one request with its retries. Those of s3fs are nested, and can add up to half an hour.
REQUEST_SECONDS = 120.0

_REQUESTS_AT_ONCE = 4
_RETRY_PAUSES = (0.1, 1.0)
_KEYS_PER_DELETE = 1000
_LASTING = (FileNotFoundError, PermissionError)
_PASSWORD = re.compile(r"^[^/]*//[^:/]*:(.*)@")


def open_url(option: str, url: str) -> ObjectStore:
    try:
        driver = fsspec.get_filesystem_class(protocol := url.partition("://")[0])
    except ValueError:
        raise ArgumentError(f"{option} has {protocol}://, for which fsspec has no driver") from None
    except ImportError as error:
        raise HostError(f"{option} needs fsspec's driver for {protocol}://. {error}") from None
    return (_S3Store if hasattr(driver, "call_s3") else _Store)(url, is_async=driver.async_impl)


def _parts(chunks: Iterable[bytes | memoryview]) -> Iterator[bytes]:
    """Each has `CHUNK_BYTES` but the last, which may be empty."""
    part = bytearray()
    for chunk in chunks:
        rest = memoryview(chunk).cast("B") if len(chunk) else memoryview(b"")
        while len(rest) >= (room := CHUNK_BYTES - len(part)):
            yield b"".join([part, rest[:room]])
            part, rest = bytearray(), rest[room:]
        part += rest
        rest.release()
    yield bytes(part)


class _Store(ObjectStore):
    """The asynchronous drivers are those of object stores. They retry by themselves, serve any
    number of threads, and show an object only when it is whole."""

    def __init__(self, url: str, *, is_async: bool) -> None:
        self._url, self._is_async = url, is_async
        password = match[1] if (match := _PASSWORD.match(url)) else ""
        self.url, _, query = url.replace(f":{password}@", "@", 1).partition("?")
        # A parser that stumbles over a password quotes a piece of it.
        pieces = {query, unquote(password), *re.split("[/?#@:]", password)} - {""}
        self._secrets = sorted(pieces, key=len, reverse=True)

    @contextmanager
    def _naming_errors(self, name: str) -> Iterator[None]:
        """Drivers raise their own libraries' errors, and may quote the URL."""
        try:
            yield
        except Exception as error:
            kind = next((each for each in _LASTING if isinstance(error, each)), OSError)
            said = f"{type(error).__name__}: {error}".removesuffix(": ")
            for secret in self._secrets:
                said = said.replace(secret, "***")
            raise kind(f"{self.url.rstrip('/')}/{name}: {said}") from None

    def _call(self, name: str, request: Callable[[Any, str], _Result]) -> _Result:
        """`request` gets the driver and the name's path, and may be repeated."""

        def attempt() -> _Result:
            # fsspec keeps a connection for each process, or for each thread if it cannot be shared.
            files, root = fsspec.url_to_fs(self._url)
            files.invalidate_cache()  # Others outdate its listings.
            try:
                return request(files, f"{root.rstrip('/')}/{name}".rstrip("/"))
            except Exception as error:
                if not (self._is_async or isinstance(error, _LASTING)):
                    files.clear_instance_cache()  # The connection may be broken.
                raise

        with self._naming_errors(name):
            for seconds in () if self._is_async else _RETRY_PAUSES:
                try:
                    return attempt()
                except _LASTING:
                    raise
                except Exception:
                    time.sleep(seconds)
            return attempt()

    def _map(
        self, function: Callable[[_Item], _Result], items: Iterable[_Item]
    ) -> Generator[_Result, None, None]:
        """Several at once, if the driver can. It ends only when no call is running."""
        if not self._is_async:
            yield from map(function, items)
            return
        running = collections.deque[Future[_Result]]()
        try:
            for item in items:
                running.append(in_daemon_thread(function, item))
                if len(running) == _REQUESTS_AT_ONCE:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        finally:
            for call in running:
                call.wait()

    def write(self, name: str, chunks: Iterable[bytes | memoryview]) -> None:
        if len(first := next(parts := _parts(chunks))) < CHUNK_BYTES:
            self._put(name, first)
        else:
            self._upload(name, itertools.chain([first], filter(None, parts)))

    def _put(self, name: str, data: bytes) -> None:
        if self._is_async:
            self._call(name, lambda files, at: files.pipe_file(at, data, timeout=REQUEST_SECONDS))
            return
        with self._drafting(name) as draft:
            self._call(draft, lambda files, path: files.pipe_file(path, data))

    def _upload(self, name: str, parts: Iterator[bytes]) -> None:
        """Not every driver can discard an open file."""
        with self._drafting(name) as draft:
            file = self._call(draft, lambda files, path: files.open(path, "wb"))
            try:
                for part in parts:
                    with self._naming_errors(name):
                        file.write(part)
            except BaseException:
                with suppress(Exception):
                    file.close()
                raise
            with self._naming_errors(name):
                file.close()

    @contextmanager
    def _drafting(self, name: str) -> Iterator[str]:
        draft = draft_of(name)
        if not self._is_async:
            folder = name.rpartition("/")[0]
            self._call(folder, lambda files, path: files.makedirs(path, exist_ok=True))
        try:
            yield draft
            self._call(name, lambda files, path: files.mv(path + draft.removeprefix(name), path))
        except BaseException:
            with suppress(OSError):
                self.remove([draft])
            raise

    def read(self, name: str, start: int, size: int) -> bytes:
        def request(files: Any, path: str) -> bytes:
            # Drivers differ in what they do past the end, and some miss a broken transfer.
            if (end := min(start + size, files.size(path))) <= start:
                return b""
            if len(data := files.cat_file(path, start=start, end=end)) != end - start:
                raise OSError(f"it gave {len(data)} bytes of {end - start}")
            return bytes(data)

        return self._call(name, request)

    def chunks(self, name: str) -> Generator[bytes, None, None]:
        yield (chunk := self.read(name, 0, CHUNK_BYTES))
        starts = itertools.count(CHUNK_BYTES, CHUNK_BYTES)
        with closing(self._map(lambda at: self.read(name, at, CHUNK_BYTES), starts)) as rest:
            while len(chunk) == CHUNK_BYTES:
                yield (chunk := next(rest))

    def sizes(self, folder: str) -> dict[str, int]:
        with suppress(FileNotFoundError):
            entries = self._call(folder, lambda files, path: files.ls(path, detail=True))
            found = (each for each in entries if each["type"] == "file")
            return {each["name"].rpartition("/")[2]: each["size"] for each in found}
        return {}

    def remove(self, names: Collection[str]) -> None:
        def remove_one(name: str) -> None:
            with suppress(FileNotFoundError):
                self._call(name, lambda files, path: files.rm_file(path))

        list(self._map(remove_one, names))


class _S3Store(_Store):
    """The files of s3fs send one part at a time with no deadline, and its `rm` takes names for
    patterns and ignores refusals. So this makes those requests itself, through s3fs."""

    def _request(self, method: str, name: str, **fields: Any) -> Any:
        def request(files: Any, path: str) -> Any:
            bucket, _, key = path.partition("/")
            return files.call_s3(method, Bucket=bucket, Key=key, timeout=REQUEST_SECONDS, **fields)

        return self._call(name, request)

    def _upload(self, name: str, parts: Iterator[bytes]) -> None:
        upload = self._request("create_multipart_upload", name)["UploadId"]
        request = functools.partial(self._request, name=name, UploadId=upload)

        def send(part: tuple[int, bytes]) -> dict[str, Any]:
            answer = request("upload_part", PartNumber=part[0], Body=part[1])
            return {"PartNumber": part[0], "ETag": answer["ETag"]}

        try:
            sent = list(self._map(send, enumerate(parts, start=1)))
            request("complete_multipart_upload", MultipartUpload={"Parts": sent})
        except BaseException:
            with suppress(OSError):
                request("abort_multipart_upload")
            raise

    def read(self, name: str, start: int, size: int) -> bytes:
        def request(files: Any, path: str) -> bytes:
            end = start + max(size, 1)  # An empty range would ask for all.
            try:
                data: bytes = files.cat_file(path, start=start, end=end, timeout=REQUEST_SECONDS)
            except OSError as error:
                if "(InvalidRange)" in str(error.__cause__):
                    return b""
                raise
            return data[:size]

        return self._call(name, request)

    def sizes(self, folder: str) -> dict[str, int]:
        def request(files: Any, path: str) -> dict[str, int]:
            bucket, _, prefix = f"{path}/".partition("/")
            sizes: dict[str, int] = {}
            fields = {"Bucket": bucket, "Prefix": prefix, "Delimiter": "/"}
            while True:
                page = files.call_s3("list_objects_v2", timeout=REQUEST_SECONDS, **fields)
                sizes |= {at["Key"][len(prefix) :]: at["Size"] for at in page.get("Contents", ())}
                if not page.get("IsTruncated"):
                    return {name: size for name, size in sizes.items() if name}
                fields["ContinuationToken"] = page["NextContinuationToken"]

        return self._call(folder, request)

    def remove(self, names: Collection[str]) -> None:
        def request(batch: list[str], files: Any, root: str) -> None:
            bucket, _, prefix = f"{root}/".partition("/")
            keys = {"Objects": [{"Key": prefix + name} for name in batch], "Quiet": True}
            done = files.call_s3(
                "delete_objects", Bucket=bucket, Delete=keys, timeout=REQUEST_SECONDS
            )
            for each in done.get("Errors", ()):
                if each["Code"] != "NoSuchKey":
                    raise OSError(f"could not remove {each['Key']}: {each['Code']}")

        names = list(names)
        for at in range(0, len(names), _KEYS_PER_DELETE):
            self._call("", functools.partial(request, names[at : at + _KEYS_PER_DELETE]))
