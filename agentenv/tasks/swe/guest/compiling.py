"""Compiles the files named on stdin into a store, and installs the hook that reads it.

The arguments are the store's folder and the hook's text. It runs on Python 3.5 and later.
"""

import marshal
import os
import re
import site
import struct
import sys
import warnings
from importlib.util import MAGIC_NUMBER, cache_from_source

MAX_SOURCE_BYTES = 32 << 20

# pytest compiles tests in its own way, and few of the others are ever imported.
SELDOM_IMPORTED = re.compile(r"(^|/)(tests?|docs?|examples?|benchmarks?)/|(^|/)test_[^/]*$")


def store_one(store: str, path: str) -> None:
    """A file that makes the compiler warn is left out, so that each episode sees the warning."""
    with open(path, "rb") as file:
        source = file.read()
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        code = compile(source, path, "exec", dont_inherit=True)
    if not warned:
        target = store + cache_from_source(path)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        start = MAGIC_NUMBER + bytes(4 if sys.version_info >= (3, 7) else 0)
        with open(target, "wb") as entry:
            entry.write(struct.pack("<I", len(source)) + source + start + marshal.dumps(code))


def install_hook(store: str, text: str) -> None:
    code = marshal.dumps(compile(text, "<bytecode hook>", "exec", optimize=2))
    line = "import marshal, sys; sys.hexversion == {} and exec(marshal.loads({!r}), {!r})\n"
    folder = next(filter(os.path.isdir, site.getsitepackages()))
    with open(folder + "/agentenv-bytecode.pth", "w") as hook:
        hook.write(line.format(sys.hexversion, code, {"STORE": store}))


def main(store: str, hook: str) -> None:
    names = os.fsdecode(sys.stdin.buffer.read()).split("\0")[:-1]
    paths, total = [], 0
    for name in sorted(names, key=lambda name: name.count("/")):
        path = os.path.abspath(name)
        if not SELDOM_IMPORTED.search(name) and os.path.isfile(path):
            total += os.path.getsize(path)
            paths += [path] if total <= MAX_SOURCE_BYTES else []
    if not paths:
        return
    is_child = not os.fork()
    for path in paths[is_child::2]:
        try:
            store_one(store, path)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            continue
    if not is_child:
        os.wait()
        install_hook(store, hook)


if __name__ == "__main__":
    main(*sys.argv[1:])
