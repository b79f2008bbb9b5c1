"""Downloads that outlast a busy server or a bad link: retried with back-off, and resumed."""

import random
import re
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from http import HTTPStatus
from typing import TypeVar

from agentenv._host.workers import pause
from agentenv.images.http.connections import Response, TransferError

ATTEMPTS = 8  # in a row that bring no new byte
MAX_BACK_OFF_SECONDS = 30
MAX_RETRY_AFTER_SECONDS = 60

Source = Callable[[Mapping[str, str]], Response]  # makes a new request, with these headers

_Item = TypeVar("_Item")


class GaveUpError(Exception):
    """Holds the last failure of each source."""

    def __init__(self, failures: Sequence[TransferError]) -> None:
        super().__init__("; ".join(map(str, failures)))
        self.failures = failures


def fetch(sources: Sequence[Source], read: Callable[[Response], _Item]) -> _Item:
    """Each attempt starts afresh, since the document may have changed meanwhile."""

    def attempt(source: Source) -> Generator[_Item, None, None]:
        with source({}) as response:
            if not HTTPStatus.OK <= response.status < HTTPStatus.PARTIAL_CONTENT:
                raise response.status_error()
            yield read(response)

    [item] = _persist(sources, attempt)
    return item


def stream(
    sources: Sequence[Source], limit: int, size: int | None = None
) -> Generator[bytes, None, None]:
    """Up to `limit` bytes of a file that never changes. It may prove shorter than `size`."""
    return _persist(sources, _Download(limit, size).resume)


def _persist(
    sources: Sequence[Source], attempt: Callable[[Source], Generator[_Item, None, None]]
) -> Generator[_Item, None, None]:
    """Goes round the sources until an attempt ends well. Whatever one yields is progress."""
    failures: dict[Source, TransferError] = {}
    hopeful, rounds = list(sources), 0
    while True:
        retry_after = 0.0
        for source in hopeful.copy():
            has_progressed = False
            try:
                with closing(attempt(source)) as items:
                    for item in items:
                        has_progressed, rounds = True, 0
                        yield item
                return
            except TransferError as error:
                failures[source] = error
            if not failures[source].is_transient:
                hopeful.remove(source)
                continue
            retry_after = max(retry_after, failures[source].retry_after)
            if has_progressed:  # A mirror that works is not left for one cut.
                break
        rounds += 1
        if not hopeful or rounds == ATTEMPTS:
            raise GaveUpError(list(failures.values()))
        # Jitter keeps the trainers of a cluster from coming back all at once. The module's own
        # generator is the user's, who may have seeded it.
        back_off = min(2 ** (rounds - 1), MAX_BACK_OFF_SECONDS)
        back_off *= random.SystemRandom().uniform(0.5, 1)
        pause(max(back_off, min(retry_after, MAX_RETRY_AFTER_SECONDS)))


class _Download:
    def __init__(self, limit: int, size: int | None) -> None:
        self._limit, self._size = limit, size
        self._position = 0
        self._bad_at_ranges: set[Source] = set()
        self._doubtful_end: int | None = None

    def resume(self, source: Source) -> Generator[bytes, None, None]:
        is_done = False
        while not is_done:
            is_ranged = self._position > 0 and source not in self._bad_at_ranges
            with source({"Range": f"bytes={self._position}-"} if is_ranged else {}) as response:
                start, total = _content_range(response)
                is_refused = response.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE
                if response.status not in (200, 206) and not (is_refused and is_ranged):
                    raise response.status_error()
                if is_refused and total is not None and total <= self._position:
                    return
                if start is not None and start <= self._position:
                    is_done = yield from self._read(response, start, total)
                elif is_ranged:
                    self._bad_at_ranges.add(source)
                else:
                    raise response.status_error()

    def _read(
        self, response: Response, offset: int, total: int | None
    ) -> Generator[bytes, None, bool]:
        """Returns whether the file has ended."""
        before = self._position
        try:
            for chunk in response.body(self._limit - offset):
                # A server may start earlier than it was asked to.
                new = chunk[self._position - offset :]
                offset += len(chunk)
                if new:
                    self._position = offset
                    yield new
        except TransferError:
            if self._position != self._size:
                raise
        if self._position in (self._size, self._limit):
            return True
        if response.status == HTTPStatus.PARTIAL_CONTENT:
            if total is not None and self._position >= total:
                return True
            if self._position > before:  # Some servers cap the length of a range.
                return False
            raise response.cut_error("the range held nothing new")
        if response.has_framing or self._size is None or offset == self._doubtful_end:
            return True
        self._doubtful_end = offset  # To end there twice is no accident.
        raise response.cut_error()


def _content_range(response: Response) -> tuple[int | None, int | None]:
    """Where the body starts in the file, and the file's size, as far as the server says."""
    header = response.header("Content-Range").strip()
    if match := re.fullmatch(r"bytes[ =](?:(\d{1,20})-\d+|\*)/(?:(\d{1,20})|\*)", header):
        start, total = (int(each) if each else None for each in match.groups())
        return start, total
    return 0 if response.status == HTTPStatus.OK else None, None
