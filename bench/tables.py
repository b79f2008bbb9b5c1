"""Results as Markdown."""

import math
import re
from collections.abc import Iterable, Sequence

from bench.results import MIB, Comparison, Results
from bench.targets import Row, Unit

NOT_MEASURED = "not measured"


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def quantity(cost: float | None, unit: Unit) -> str:
    if cost is None:
        return NOT_MEASURED
    if unit == "rate":
        return f"{number(1 / cost)}/s"
    if unit == "bytes":
        return f"{cost / 1024:.0f} KiB" if 0 < cost < MIB / 10 else f"{cost / MIB:,.1f} MiB"
    scale, name = (1, "s") if cost >= 1 else (1e3, "ms") if cost >= 1e-4 else (1e6, "µs")
    return f"{number(cost * scale)} {name}"


def ratio(comparison: Comparison) -> str:
    row, value = comparison.row, comparison.value
    if value is None or not row.baseline:
        return ""
    if row.at_most_mib is not None:
        return f"{quantity(value, 'bytes')} more"
    return f"{number(value)}x" if row.at_most is None else f"costs {number(value)}x"


def _each_round(comparison: Comparison) -> str:
    if not comparison.row.baseline:
        return ""
    is_size = comparison.row.at_most_mib is not None
    return ", ".join(f"{each / MIB:.1f}" if is_size else number(each) for each in comparison.rounds)


def _verdict(comparison: Comparison) -> str:
    row = comparison.row
    if row.at_least is not None:
        target = f"{row.at_least:g}x"
    elif row.at_most is not None:
        target = f"at most {row.at_most:g}x"
    elif row.at_most_mib is not None:
        target = f"at most {row.at_most_mib:g} MiB{' more' if row.baseline else ''}"
    elif row.at_most_seconds is not None:
        target = f"at most {row.at_most_seconds:g} s"
    else:
        return ""
    if comparison.value is None:
        return f"{target}, {NOT_MEASURED}"
    return f"{target}, {'**missed**' if comparison.is_missed else 'met'}"


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head, *body = (f"| {' | '.join(cells)} |" for cells in (heads, *rows))
    return "\n".join([head, "|---" * len(heads) + "|", *body])


def _reasons(comparisons: Iterable[Comparison]) -> str:
    reasons = dict.fromkeys(each.why_missing for each in comparisons if each.why_missing)
    return f"\n\nNot measured: {' '.join(reasons)}" if reasons else ""


def comparisons(results: Results, rows: Iterable[Row], *, with_rounds: bool = True) -> str:
    def cells(each: Comparison) -> list[str]:
        row = each.row
        baseline = row.baseline and f"{quantity(each.baseline, row.unit)}, {row.baseline_name}"
        rounds = [_each_round(each)] * with_rounds
        ours = quantity(each.ours, row.unit)
        return [row.measure, ours, baseline, ratio(each), *rounds, _verdict(each)]

    compared = [results.compare(row) for row in rows]
    heads = ["Measure", "agentenv", "Baseline", "Ratio", *["Rounds"] * with_rounds, "Target"]
    return _table(heads, map(cells, compared)) + _reasons(compared)


def figures(results: Results, rows: Iterable[Row]) -> str:
    """A latency gets its percentiles, by nearest rank among the samples of all rounds."""

    def cells(each: Comparison) -> list[str]:
        row, samples = each.row, sorted(results.samples(each.row.ours))
        if row.unit != "time" or row.field or not samples:
            return [row.measure, quantity(each.ours, row.unit), "", ""]
        ranked = (samples[math.ceil(len(samples) * percent / 100) - 1] for percent in (50, 99))
        return [row.measure, *(quantity(one, "time") for one in ranked), f"{len(samples):,}"]

    measured = [results.compare(row) for row in rows]
    return _table(["Measure", "p50", "p99", "Samples"], map(cells, measured)) + _reasons(measured)


def counts(results: Results) -> str:
    rows = [
        ["" if place else f"`test_{name}`", label, number(value)]
        for name, table in results.counts().items()
        for place, (label, value) in enumerate(table.items())
    ]
    return _table(["Benchmark", "Measure", "Count"], rows) if rows else f"Counts: {NOT_MEASURED}."


def host(results: Results, backend: str) -> str:
    if not (run := results.runs.get(backend)):
        return f"The `{backend}` backend: {NOT_MEASURED}."
    info = run["machine_info"]
    cores = f"{info['cpu']['count']} core{'s' * (info['cpu']['count'] != 1)}"
    linux = "Linux " + re.sub(r"(\d+\.\d+).*", r"\1", info["release"])
    what = f"Firecracker {info['firecracker']}" if backend == "firecracker" else f"`{backend}`"
    if info["emulated"]:
        return (
            f"{what} ran on a host that QEMU emulates, with {cores} and {linux}.\n"
            "**Its timings are emulated: compare them only with each other.**"
        )
    cpu = re.sub(r"\((R|TM)\)", "", info["cpu"].get("brand_raw", info["machine"]))
    return f"{what} ran on {cores} ({cpu}), with {linux} and Python {info['python_version']}."


def score(compared: Sequence[Comparison]) -> str:
    """How all the targets fared, for a page that shows only some."""
    missed = sum(each.is_missed for each in compared)
    unknown = sum(each.value is None for each in compared)
    met = len(compared) - missed - unknown
    return f"Of {len(compared)} targets: {met} met, {missed} missed, {unknown} {NOT_MEASURED}."
