"""Draws each ratio beside its target."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from bench import tables
from bench.results import Comparison

_MET, _MISSED = "#2a7f62", "#c9822b"


def draw(bars: Mapping[str, Comparison], path: Path) -> None:
    """A cost that has an upper limit is drawn as its inverse, so that longer is always better."""
    figure = Figure(figsize=(11, 0.32 * len(bars) + 1), layout="constrained")
    axes = figure.subplots()
    axes.set_xscale("log")
    ends = []
    for place, comparison in enumerate(bars.values()):
        row, value = comparison.row, comparison.value
        power = 1 if row.at_most is None else -1
        target = (row.at_least or row.at_most or 1) ** power
        length = value**power if value else target
        if value:
            axes.barh(place, length, color=_MISSED if comparison.is_missed else _MET)
        axes.scatter(target, place, marker="|", s=250, color="black", zorder=3)
        note = (tables.ratio(comparison) or tables.NOT_MEASURED) + ", missed" * comparison.is_missed
        axes.text(max(length, target) * 1.08, place, note, va="center")
        ends += [length, target]
    axes.set_yticks(range(len(bars)), [label.replace("`", "") for label in bars])
    axes.set_ylim(len(bars) - 0.4, -0.6)
    axes.set_xlim(min(ends) / 2, max(ends) * 4)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel("Times better than the baseline. The mark is the target.")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)
