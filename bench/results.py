"""The saved results of the benchmarks, and how they compare with baselines and targets."""

import json
import re
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from bench.targets import Row

BACKENDS = ("namespace", "firecracker")
ROUNDS = 3
MIB = 1 << 20


def parse_name(test: str) -> tuple[str, int]:
    """`test_steps[round2-ours]` is round 2 of `steps[ours]`."""
    function, _, parameters = test.removeprefix("test_").removesuffix("]").partition("[")
    ids = parameters.split("-")
    number = next((each for each in ids if re.fullmatch(r"round\d+", each)), "round1")
    rest = "-".join(each for each in ids if each != number)
    return f"{function}[{rest}]" if rest else function, int(number.removeprefix("round"))


class Comparison(NamedTuple):
    """A row's figures. Each cost is the median of its rounds."""

    row: Row
    ours: float | None
    baseline: float | None
    rounds: list[float]  # what each round gave for the figure that the target is about
    why_missing: str

    @property
    def value(self) -> float | None:
        return statistics.median(self.rounds) if self.rounds else None

    @property
    def is_missed(self) -> bool:
        row, value = self.row, self.value
        return value is not None and (
            (row.at_least is not None and value < row.at_least)
            or (row.at_most is not None and value > row.at_most)
            or (row.at_most_mib is not None and value > row.at_most_mib * MIB)
            or (row.at_most_seconds is not None and value > row.at_most_seconds)
        )


class Results:
    """Of both backends, from pytest-benchmark's files in a folder. Either may be missing."""

    def __init__(self, folder: Path) -> None:
        self.runs: dict[str, dict[str, Any]] = {}
        self._rounds: dict[str, dict[int, dict[str, Any]]] = {}
        self._not_measured: dict[str, str] = {}
        for backend in BACKENDS:
            if (path := folder / f"{backend}.json").exists() and path.stat().st_size:
                self.runs[backend] = run = json.loads(path.read_text())
                self._not_measured |= run["not_measured"]
                for result in run["benchmarks"]:
                    name, number = parse_name(result["name"])
                    if name not in self._not_measured:
                        self._rounds.setdefault(name, {})[number] = result

    def is_emulated(self, backend: str) -> bool:
        return backend in self.runs and self.runs[backend]["machine_info"]["emulated"]

    def samples(self, name: str) -> list[float]:
        """Seconds for one reset, step, child or frame, in each repetition of each round."""
        return [each for result in self._rounds.get(name, {}).values() for each in _times(result)]

    def counts(self) -> dict[str, dict[str, float]]:
        firsts = {name: next(iter(rounds.values())) for name, rounds in self._rounds.items()}
        extras = {name: result["extra_info"] for name, result in firsts.items()}
        return {name: extra["counts"] for name, extra in extras.items() if "counts" in extra}

    def compare(self, row: Row) -> Comparison:
        ours = self._costs(row.ours, row.field)
        theirs = self._costs(row.baseline, row.baseline_field or row.field)
        rounds = [
            _relate(row, cost, theirs[number]) if row.baseline else cost
            for number, cost in sorted(ours.items())
            if number in theirs or not row.baseline
        ]
        reason = self._not_measured.get(row.ours) or self._not_measured.get(row.baseline, "")
        return Comparison(row, _median(ours), _median(theirs), rounds, reason)

    def _costs(self, name: str, field: str) -> dict[int, float]:
        return {
            number: result["extra_info"][field] if field else statistics.median(_times(result))
            for number, result in self._rounds.get(name, {}).items()
        }


def _times(result: dict[str, Any]) -> list[float]:
    return [seconds / result["extra_info"].get("count", 1) for seconds in result["stats"]["data"]]


def _median(costs: dict[int, float]) -> float | None:
    return statistics.median(costs.values()) if costs else None


def _relate(row: Row, ours: float, baseline: float) -> float:
    if row.at_most_mib is not None:
        return ours - baseline
    return baseline / ours if row.at_most is None else ours / baseline
