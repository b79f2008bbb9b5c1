"""Turns a run's pytest-benchmark files into a table against the targets, and a chart.

python -m bench.report FOLDER
"""

import json
import statistics
import sys
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure


class Comparison(NamedTuple):
    measure: str
    ours: str
    baseline: str
    baseline_name: str
    target: float
    unit: str = "time"  # or "rate", or "cpu"


def read_targets() -> dict[str, list[Comparison]]:
    tables = tomllib.loads(Path(__file__).with_name("targets.toml").read_text())
    return {backend: [Comparison(**row) for row in rows] for backend, rows in tables.items()}


def cost(result: dict[str, Any], unit: str) -> float:
    """Seconds for one reset, step, child or frame."""
    extra = result["extra_info"]
    total = extra["trainer_cpu"] if unit == "cpu" else result["stats"]["median"]
    return float(total / extra.get("count", 1))


def show(seconds: float, unit: str = "time") -> str:
    if unit == "rate":
        return f"{1 / seconds:,.0f}/s"
    scale, name = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-4 else (1e6, "µs")
    return f"{seconds * scale:.3g} {name}"


def other_figures(results: dict[str, Any]) -> list[str]:
    lines = []
    for name, result in results.items():
        extra, times = result["extra_info"], result["stats"]["data"]
        if "pss" in extra:
            memory = [f"{extra[key] / 2**20:.1f} MiB" for key in ("pss", "host_memory")]
            lines.append(f"| {name} | PSS {memory[0]}; with the kernel's share {memory[1]} |")
        elif "count" in extra:
            each = cost(result, "time")
            lines.append(f"| {name} | {show(each)} each, {show(each, 'rate')} |")
        else:
            p99 = statistics.quantiles(times, n=100, method="inclusive")[-1]
            lines.append(f"| {name} | p50 {show(statistics.median(times))}, p99 {show(p99)} |")
    return ["| Benchmark | Result |", "|---|---|", *lines]


def draw(bars: list[tuple[str, float, float]], target: Path) -> None:
    labels, ratios, targets = zip(*reversed(bars), strict=True)
    figure = Figure(figsize=(9, 0.38 * len(bars) + 1.2), layout="constrained")
    axes = figure.subplots()
    colours = ["#2a7f62" if r >= t else "#c9822b" for r, t in zip(ratios, targets, strict=True)]
    axes.barh(labels, ratios, color=colours, log=True)
    axes.scatter(targets, labels, marker="|", s=300, color="black", label="target", zorder=3)
    for label, ratio, goal in zip(labels, ratios, targets, strict=True):
        axes.text(max(ratio, goal) * 1.08, label, f"{ratio:.3g}x", va="center")
    axes.set_xlim(0.3, 2 * max(*ratios, *targets))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel("Times faster than the baseline (green: target met)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper right", frameon=False, markerscale=0.6)
    figure.savefig(target, dpi=100)


def main(folder: Path) -> None:
    bars = []
    for backend, comparisons in read_targets().items():
        if not (path := folder / f"{backend}.json").exists() or not path.stat().st_size:
            continue
        run = json.loads(path.read_text())
        results = {result["name"].removeprefix("test_"): result for result in run["benchmarks"]}
        title = f"{backend}, emulated" if run["machine_info"]["emulated"] else backend
        print(
            f"\n## {title}\n\n| Measure | agentenv | Baseline | Ratio | Target |\n"
            "|---|---|---|---|---|"
        )
        for row in comparisons:
            if row.ours in results and row.baseline in results:
                ours, theirs = (cost(results[name], row.unit) for name in (row.ours, row.baseline))
                verdict = "met" if theirs / ours >= row.target else "**missed**"
                print(
                    f"| {row.measure} | {show(ours, row.unit)} "
                    f"| {show(theirs, row.unit)} ({row.baseline_name}) "
                    f"| {theirs / ours:.3g}x | {row.target:.2g}x, {verdict} |"
                )
                label = f"{row.measure} vs {row.baseline_name} ({title})"
                bars.append((label, theirs / ours, row.target))
        print("", *other_figures(results), sep="\n")
    draw(bars, folder / "chart.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
