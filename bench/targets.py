"""Reads targets.toml: the rows of each table in the report."""

import dataclasses
import tomllib
from pathlib import Path
from typing import Literal

Unit = Literal["time", "rate", "bytes"]


@dataclasses.dataclass(frozen=True)
class Row:
    """targets.toml describes the fields."""

    measure: str
    ours: str
    unit: Unit = "time"
    field: str = ""
    baseline: str = ""
    baseline_name: str = ""
    baseline_field: str = ""
    at_least: float | None = None
    at_most: float | None = None
    at_most_mib: float | None = None
    at_most_seconds: float | None = None
    in_readme: bool = False

    @property
    def has_target(self) -> bool:
        return {self.at_least, self.at_most, self.at_most_mib, self.at_most_seconds} != {None}


Tables = dict[str, list[Row]]


def read() -> Tables:
    tables = tomllib.loads(Path(__file__).with_name("targets.toml").read_text())
    return {name: [Row(**row) for row in rows] for name, rows in tables.items()}


def compared_together(tables: Tables) -> list[list[str]]:
    """The benchmarks that rows link to each other, in sets that share none."""
    sets: list[list[str]] = []
    for row in (row for rows in tables.values() for row in rows):
        if row.baseline not in ("", row.ours):
            pair = [row.ours, row.baseline]
            linked = [names for names in sets if set(pair) & set(names)]
            merged = [name for names in (*linked, pair) for name in names]
            sets = [*(names for names in sets if names not in linked), list(dict.fromkeys(merged))]
    return sets
