"""The header that tells the trainer's own servers which episode is calling."""

import string
from collections.abc import Iterable

Header = tuple[bytes, bytes]

NAME = b"Agentenv-Episode"

# WSGI and CGI cannot tell `_` from `-`, and some servers end a line at a lone CR.
_FOLD = bytes.maketrans(
    f"{string.ascii_uppercase}_\r".encode(), f"{string.ascii_lowercase}-\n".encode()
)
_FOLDED_NAME = NAME.translate(_FOLD)
_FORGED_LINE = b"\n%b:" % _FOLDED_NAME


class ForgeryError(Exception):
    """The guest wrote the header where it cannot be taken out."""


def stamped(headers: Iterable[Header], episode_id: str) -> list[Header]:
    """Without the guest's own, and with ours unless the id is empty."""
    kept = [header for header in headers if header[0].translate(_FOLD) != _FOLDED_NAME]
    return [*kept, (NAME, episode_id.encode())] if episode_id else kept


class Guard:
    """Looks through bytes that we do not parse, but that a lenient server may take for HTTP."""

    def __init__(self) -> None:
        self._tail = b"\n"

    def check(self, data: bytes) -> bytes:
        """Returns the stream's next bytes, unless they complete a line's start with the header."""
        if _FORGED_LINE in (seen := self._tail + data.translate(_FOLD, b" \t")):
            raise ForgeryError(f"it holds a line that starts with {NAME.decode()}:")
        self._tail = seen[-len(_FORGED_LINE) :]
        return data
