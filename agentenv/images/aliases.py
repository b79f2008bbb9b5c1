"""Names that stand for other images, kept in a TOML file that people may edit and share."""

import fcntl
import json

from agentenv._host.storage import write_whole
from agentenv._host.text_files import read_table, read_text
from agentenv.errors import ArgumentError
from agentenv.images.cache.catalog import aliases_file, keep_tags
from agentenv.images.reference import Reference

_MAX_HOPS = 16


def read_aliases() -> dict[str, str]:
    path = aliases_file()
    table = read_table(path) if path.exists() else {}
    for name, target in table.items():
        if not isinstance(target, str):
            raise ArgumentError(f'{path}: write each alias as "NAME" = "IMAGE", unlike {name!r}')
    return table


def _canonical(name: str) -> str:
    """Spellings of one reference agree, but a bare `python` stays the recipe's name."""
    reference = Reference.parse(name) if set(name) & set(":/") else None
    return str(reference or name)


def follow_aliases(name: str) -> str:
    aliases = {_canonical(key): target for key, target in read_aliases().items()}
    for _ in range(_MAX_HOPS):
        if (target := aliases.get(_canonical(name))) is None:
            return name
        name = str(aliases_file().parent / target) if target.startswith(".") else target
    raise ArgumentError(f"{aliases_file()}: the alias {name!r} leads back to itself")


def set_alias(name: str, target: str | None) -> None:
    """Change one line, so that the user's comments stay."""
    path = aliases_file()
    if path.suffix != ".toml":
        raise ArgumentError(f"Only a TOML file can be changed from here: edit {path}")
    with path.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        old = {key for key in read_aliases() if _canonical(key) == _canonical(name)}
        lines = read_text(path).splitlines() if path.stat().st_size else []
        lines = [line for line in lines if line.partition("=")[0].strip(" \t\"'") not in old]
        if target is not None:
            lines.append(" = ".join(json.dumps(s, ensure_ascii=False) for s in (name, target)))
        elif not old:
            raise ArgumentError(f"There is no alias {name!r}")
        write_whole(path, "".join(f"{line}\n" for line in lines))
    keep_tags()
