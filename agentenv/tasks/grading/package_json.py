"""A package.json is both the policy's work and the harness, since it has the test script."""

import json
from typing import Any

MAX_BYTES = 1 << 18

# With `name`, `bin` or a dependency, the policy's code could stand in for the test runner.
_POLICYS_KEYS = (
    *("main", "module", "browser", "exports", "imports", "type", "types", "typings", "files"),
    *("sideEffects", "version", "description", "keywords", "license", "author"),
)


def merged(submitted: bytes, original: bytes | None) -> bytes | None:
    """The original with the policy's entry points and description. None if it stays as it is.

    Returns `submitted` itself if that changes nothing else.
    """
    try:
        theirs, ours = json.loads(submitted), json.loads(original or "{}")
        if not (isinstance(theirs, dict) and isinstance(ours, dict)):
            return None
        result: dict[str, Any] = {
            key: source[key]
            for key in ours | theirs
            if key in (source := theirs if key in _POLICYS_KEYS else ours)
        }
        if result == theirs:
            return submitted
        # The order of `exports` matters, and equal dicts can differ in it.
        text = json.dumps(result, separators=(",", ":"))
        return None if text == json.dumps(ours, separators=(",", ":")) else f"{text}\n".encode()
    except (ValueError, RecursionError):
        return None
