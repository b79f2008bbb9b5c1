"""The command `answer-is EXPECTED [TOLERANCE]`, for verifiers. The tolerance is relative."""

import math
import os
import re
import sys

TOLERANCE = 1e-3

_NUMBER = re.compile(r"[-+]?(\d{1,3}(,\d{3})+(\.\d*)?|\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.ASCII)


def _read(text: str) -> float | str:
    text = text.strip().casefold()
    return float(text.replace(",", "")) if _NUMBER.fullmatch(text) else text


def matches(answer: str, expected: str, tolerance: float = TOLERANCE) -> bool:
    given, wanted = _read(answer), _read(expected)
    if isinstance(given, str) or isinstance(wanted, str):
        return given == wanted
    return math.isclose(given, wanted, rel_tol=tolerance, abs_tol=1e-9)


if __name__ == "__main__":
    # A verifier that failed to work the answer out must not pass an empty one, or give a plain 0.
    if (
        len(sys.argv) not in (2, 3)
        or not sys.argv[1].strip()
        or not all(isinstance(_read(word), float) for word in sys.argv[2:])
    ):
        print("usage: answer-is EXPECTED [TOLERANCE]", file=sys.stderr)
        sys.exit(126)
    sys.exit(not matches(os.environ["ANSWER"], sys.argv[1], *map(float, sys.argv[2:])))
