"""Runs as Python starts. Where an import finds no bytecode, it gets that of the store.

An entry holds its source too, and serves only a file that is equal to it. The bytecode is then
written where Python would have written it, so a listing shows the same files as without the store.
"""

import sys

TYPE_CHECKING = False  # It may import nothing that Python has not.
if TYPE_CHECKING:
    from typing import Any

    STORE = ""

Loader = sys.modules["_frozen_importlib_external"].SourceFileLoader
read = Loader.get_data


def stored(loader: "Any", path: str) -> "Any":
    entry, source = read(loader, STORE + path), read(loader, loader.path)
    length = len(source).to_bytes(4, "little")
    if not entry.startswith(length + source):
        return None
    start = len(length) + len(source)
    code = start + (8 if sys.hexversion >= 0x03070000 else 4)
    time = (int(loader.path_stats(loader.path)["mtime"]) & 0xFFFFFFFF).to_bytes(4, "little")
    return entry[start:code] + time + length + entry[code:]


def get_data(loader: "Any", path: "Any") -> "Any":
    try:
        return read(loader, path)
    except FileNotFoundError:
        data = str(path).endswith(".pyc") and stored(loader, path)
        if not data:
            raise
    if not sys.dont_write_bytecode:
        loader._cache_bytecode(loader.path, path, data)  # noqa: SLF001 (as its import would)
    return data


Loader.get_data = get_data
