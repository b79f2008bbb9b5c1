"""The names by which a trainer's servers and its recordings know episodes."""

import hashlib
import itertools
import numbers
import re
import secrets
from collections.abc import Iterator
from typing import Any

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


def default_ids() -> Iterator[str]:
    """None can be guessed from another. Asking the kernel for each would give up the GIL."""
    key = secrets.token_bytes(32)

    def id_of(number: int) -> str:
        return hashlib.blake2s(b"%d" % number, key=key, digest_size=16).hexdigest()

    return map(id_of, itertools.count())
