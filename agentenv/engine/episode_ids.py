"""The names by which a trainer's servers and its recordings know episodes."""

import hashlib
import numbers
import re
import secrets
from typing import Any, NamedTuple, Self

from agentenv.errors import ArgumentError, ArgumentTypeError

_FITS_A_HEADER = re.compile(r"(?! )[ -~]{1,256}(?<! )")


def check_episode_id(value: Any) -> str | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, str | numbers.Integral):
        raise ArgumentTypeError(f"episode_id must be a str or an int, not {value!r:.80}")
    if not _FITS_A_HEADER.fullmatch(text := str(value)):
        raise ArgumentError(
            "episode_id must be 1 to 256 printable ASCII characters, with no space at either end: "
            f"{text!r:.80}"
        )
    return text


class EpisodeIds(NamedTuple):
    """One env's default ids. None can be guessed from another, but they repeat after a load.

    Asking the kernel for each would give up the GIL.
    """

    key: str
    used: int = 0

    @classmethod
    def random(cls) -> Self:
        return cls(secrets.token_hex(16))

    def upcoming(self, seed: int) -> str:
        text = b"%d %d" % (self.used, seed)
        return hashlib.blake2s(text, key=self.key.encode(), digest_size=16).hexdigest()
