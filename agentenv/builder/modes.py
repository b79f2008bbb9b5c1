"""`--chmod`, in octal or in the symbols of chmod(1). As in BuildKit, there is no umask."""

import re
import stat

from agentenv.errors import ImageError

Chmod = int | str

_CLAUSE = re.compile(r"([ugoa]*)((?:[-+=](?:[ugo]|[rwxXst]*))+)")
_ACTION = re.compile(r"([-+=])([^-+=]*)")
_CLASSES = {"u": 0o4700, "g": 0o2070, "o": 0o0007, "a": 0o6777}
_BITS = {"r": 0o444, "w": 0o222, "x": 0o111, "s": 0o6000, "t": stat.S_ISVTX}
_SHIFTS = {"u": 6, "g": 3, "o": 0}


def read_chmod(text: str) -> Chmod:
    if re.fullmatch("0*[0-7]{1,4}", text):
        return int(text, 8)
    if not all(map(_CLAUSE.fullmatch, text.split(","))):
        raise ImageError(f"--chmod={text:.40} is neither octal, up to 7777, nor like u=rwX,go=rX")
    return text


def changed_mode(mode: int, chmod: Chmod) -> int:
    """Both modes have the file's type in them."""
    if isinstance(chmod, int):
        return stat.S_IFMT(mode) | chmod
    is_searchable = stat.S_ISDIR(mode) or bool(mode & 0o111)  # before any change
    for classes, actions in _CLAUSE.findall(chmod):
        reach = sum(bits for name, bits in _CLASSES.items() if name in classes)
        if not classes or "a" in classes:
            reach = _CLASSES["a"]
        for operator, symbols in _ACTION.findall(actions):
            bits = _named_bits(symbols, mode, takes_x=is_searchable or operator == "-")
            # BuildKit follows BSD, where the sticky bit is not that of the others.
            bits &= reach if reach == _CLASSES["o"] else reach | stat.S_ISVTX
            if operator == "=":
                mode &= ~(reach & 0o777 if symbols in _SHIFTS else reach)
            mode = mode & ~bits if operator == "-" else mode | bits
    return mode


def _named_bits(symbols: str, mode: int, *, takes_x: bool) -> int:
    if symbols in _SHIFTS:
        return (mode >> _SHIFTS[symbols] & 0o7) * 0o111
    return sum(_BITS[symbol] for symbol in set(symbols.replace("X", "x" if takes_x else "")))
