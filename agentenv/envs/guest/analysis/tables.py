"""Reads the tables of an episode, as people and spreadsheets save them."""

import codecs
import csv
import io
import keyword
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import pandas as pd

FOLDER = Path("/app/data")

_SNIFFED_ROWS = 200
_OUR_NAMES = ("np", "pd", "db", "sql", "submit")

csv.field_size_limit(1 << 30)


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")


def _has_decimal_commas(column: list[str]) -> bool:
    """`1,234` could be either number. `1,5` and `1,2345` can only be fractions."""
    is_numeric = all(re.fullmatch(r"[-+]?\d+(,\d+)?", cell) for cell in column)
    return is_numeric and any(re.search(r",(\d{1,2}|\d{4,})$", cell) for cell in column)


def _read_csv(path: Path) -> pd.DataFrame:
    text = _decode(path.read_bytes()).replace("\r\n", "\n").replace("\r", "\n")
    if declared := re.match(r"sep=(.)\n", text):  # Excel's own note
        text = text[declared.end() :]
    sample = text.split("\n", _SNIFFED_ROWS)[:_SNIFFED_ROWS]

    def fit(separator: str) -> tuple[int, int]:
        """How many rows have the commonest width above one, and that width."""
        widths = [len(row) for row in csv.reader(sample, delimiter=separator) if len(row) > 1]
        return max(((widths.count(width), width) for width in widths), default=(0, 1))

    separator = max(";\t|,", key=fit) if any(fit(each)[0] for each in ";\t|,") else ","
    count, width = fit(separator)
    rows = [
        row for row in csv.reader(io.StringIO(text), delimiter=separator) if "".join(row).strip()
    ]
    if 2 * count > len(rows[:_SNIFFED_ROWS]):  # A title above the header fills few of its cells.
        first = next((at for at, row in enumerate(rows) if 2 * sum(map(bool, row)) > width), 0)
        rows = rows[first:] if width > 2 or len(rows[0]) < width else rows
    for at in range(len(rows[0])) if rows else ():
        cells = [row for row in rows[1:] if at < len(row) and row[at].strip()]
        if _has_decimal_commas([row[at].strip() for row in cells]):
            for row in cells:
                row[at] = row[at].replace(",", ".")
    csv.writer(filled := io.StringIO()).writerows(rows)
    filled.seek(0)
    frame = pd.read_csv(filled, skipinitialspace=True, index_col=False)
    return frame.rename(columns=str.strip)


def _as_variable(name: str) -> str:
    name = re.sub(r"\W", "_", name)
    return (
        name
        if name.isidentifier() and not keyword.iskeyword(name) and name not in _OUR_NAMES
        else f"_{name}"
    )


def read_tables(path: Path) -> Iterator[tuple[str, pd.DataFrame]]:
    if path.suffix.lower() in (".csv", ".tsv"):
        yield _as_variable(path.stem), _read_csv(path)
    elif path.suffix.lower() in (".json", ".jsonl"):
        text = io.StringIO(_decode(path.read_bytes()))
        yield _as_variable(path.stem), pd.read_json(text, lines=path.suffix.lower() == ".jsonl")
    elif path.suffix.lower() in (".sqlite", ".db"):
        with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as source:
            for (name,) in source.execute("SELECT name FROM sqlite_master WHERE type = 'table'"):
                quoted = name.replace('"', '""')
                yield _as_variable(name), pd.read_sql(f'SELECT * FROM "{quoted}"', source)
