"""Reads the tables of an episode into DataFrames."""

import codecs
import io
import json
import keyword
import re
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import pandas as pd

from .delimited import read_delimited, separator_of

FOLDER = Path("/app/data")

_OUR_NAMES = ("np", "pd", "db", "sql", "submit")


def decode(data: bytes) -> str:
    """Unicode, or else Windows-1252. The libraries that guess misread short or rare text."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        return data.removeprefix(codecs.BOM_UTF8).decode("cp1252", "replace")


def _as_variable(name: str) -> str:
    name = re.sub(r"\W", "_", name)
    return (
        name
        if name.isidentifier() and not keyword.iskeyword(name) and name not in _OUR_NAMES
        else f"_{name}"
    )


def _read_text_file(path: Path, options: Mapping[str, Any] | None) -> pd.DataFrame:
    suffix, text = path.suffix.lower(), decode(path.read_bytes())
    source = path if options and "encoding" in options else io.StringIO(text)
    if suffix in (".json", ".jsonl"):
        return pd.read_json(source, **{"lines": suffix == ".jsonl", **(options or {})})
    if options is None:
        return read_delimited(text)
    if options.keys().isdisjoint(("sep", "delimiter", "delim_whitespace")):
        options = {"sep": separator_of(text), **options}
    return pd.read_csv(source, **options)


def read_tables(
    path: Path, options: Mapping[str, Any] | None = None
) -> Iterator[tuple[str, pd.DataFrame]]:
    """Each table of a file, with its variable's name. `options` go to pandas' reader."""
    if (suffix := path.suffix.lower()) not in (".csv", ".tsv", ".json", ".jsonl", ".sqlite", ".db"):
        return
    if not path.is_file():  # Reading a FIFO would wait for ever.
        raise ValueError("it is not a regular file")
    if suffix not in (".sqlite", ".db"):
        yield _as_variable(path.stem), _read_text_file(path, options)
        return
    with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as source:
        for (name,) in source.execute("SELECT name FROM sqlite_master WHERE type = 'table'"):
            quoted = name.replace('"', '""')
            table = pd.read_sql_query(f'SELECT * FROM "{quoted}"', source, **(options or {}))
            yield _as_variable(name), table
