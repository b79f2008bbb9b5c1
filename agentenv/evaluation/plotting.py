"""report.png: bars with intervals for an evaluation, and learning curves for training."""

import collections
import io
import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from agentenv.evaluation.ansi import visible
from agentenv.evaluation.overview import Overview, spread_evenly
from agentenv.evaluation.trajectories import Row, read_rows

MAX_SCALARS = 5
MAX_TASKS = 24

_MAX_LABEL = 36
_BLUE, _PALE_BLUE, _AMBER, _INK = "#3b6fc4", "#a5bfe8", "#c9822b", "#1f2630"


def plot(overview: Overview) -> bytes:
    """A PNG file."""
    figure = Figure(layout="constrained")
    if overview.is_evaluation:
        _plot_evaluation(figure, overview)
    else:
        _plot_training(figure, overview)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_axisbelow(True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The page has the name in full.
        figure.savefig(png := io.BytesIO(), format="png", dpi=110)
    return png.getvalue()


def _label(name: str) -> str:
    name, half = " ".join(visible(name).split()), _MAX_LABEL // 2
    return name if len(name) <= _MAX_LABEL else f"{name[: half - 1]}…{name[-half:]}"


def _plot_evaluation(figure: Figure, overview: Overview) -> None:
    figures = overview.figures
    panels = ["steps"]
    if len(figures["tasks"]) > MAX_TASKS:
        panels.insert(0, "rates")
    if len(figures["pass_at"]) > 1:
        panels.insert(0, "pass_at")
    bars = min(len(figures["tasks"]), MAX_TASKS) + 1
    figure.set_size_inches(12, max(1.3 + 0.22 * bars, 2.1 * len(panels), 3))
    layout: Any = [["tasks", name] for name in panels]
    axes = figure.subplot_mosaic(layout, width_ratios=[3, 2], gridspec_kw={"wspace": 0.08})
    _plot_tasks(axes["tasks"], figures)
    _plot_lengths(axes["steps"], overview)
    if "pass_at" in axes:
        _plot_pass_at(axes["pass_at"], figures["pass_at"])
    if "rates" in axes:
        rates = [each["success_rate"] for each in figures["tasks"].values() if each["episodes"]]
        axes["rates"].hist(rates, 10, range=(0, 1), color=_PALE_BLUE, rwidth=0.9)
        axes["rates"].set(title="Tasks by success rate", ylabel="Tasks")
        axes["rates"].xaxis.set_major_formatter(PercentFormatter(1))
        axes["rates"].yaxis.set_major_locator(MaxNLocator(4, integer=True))


def _plot_tasks(axes: Axes, figures: Row) -> None:
    ranked = sorted(figures["tasks"].items(), key=lambda task: task[1]["success_rate"] or 0)
    rows = [("All tasks", figures), *spread_evenly(ranked, MAX_TASKS)]
    for at, (_, each) in enumerate(rows):
        if each["episodes"]:
            rate, (low, high) = each["success_rate"], each["interval"]
            axes.barh(at, rate, 0.7, color=_PALE_BLUE if at else _BLUE)
            below, above = max(rate - low, 0), max(high - rate, 0)
            axes.errorbar(rate, at, xerr=[[below], [above]], color=_INK, capsize=2.5, linewidth=1)
        text = f"{each['success_rate']:.0%}" if each["episodes"] else "none"
        axes.text(1.1, at, text, ha="right", va="center")
    if faulty := [(at, each) for at, (_, each) in enumerate(rows) if each["faults"]]:
        rates = [each["faults_as_failures"]["success_rate"] for _, each in faulty]
        marks = axes.scatter(
            rates, [at for at, _ in faulty], 30, _AMBER, marker="D", zorder=3, clip_on=False
        )
        axes.legend(
            [marks],
            ["With faults as failures"],
            loc="upper right",
            bbox_to_anchor=(1, 0),
            borderaxespad=1.6,
            frameon=False,
        )
    axes.set_yticks(range(len(rows)), [_label(name) for name, _ in rows], parse_math=False)
    axes.get_yticklabels()[0].set_fontweight("bold")
    title = "Success rate, with 95% intervals"
    if len(ranked) > MAX_TASKS:
        title += f"\n{MAX_TASKS} of {len(ranked):,} tasks, from the lowest to the highest"
    axes.set(title=title, xlim=(0, 1.1), ylim=(len(rows) - 0.4, -0.6), xticks=np.linspace(0, 1, 6))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="x", alpha=0.3)


def _plot_pass_at(axes: Axes, pass_at: dict[str, float]) -> None:
    ks = [k for k in pass_at if int(k).bit_count() == 1 or int(k) == len(pass_at)]
    bars = axes.bar(ks, [pass_at[k] for k in ks], color=_PALE_BLUE)
    axes.bar_label(bars, [f"{pass_at[k]:.0%}" for k in ks], fontsize=9)
    axes.set(title="pass@k", xlabel="k", ylim=(0, 1.15), yticks=[0, 0.5, 1])
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _plot_lengths(axes: Axes, overview: Overview) -> None:
    lengths = [episode["length"] for episode in overview.episodes if not episode["error"]]
    longest = max([1, *lengths])
    width = math.ceil(longest / 50)
    edges = np.arange(0.5, longest + width, width).tolist()
    axes.hist(lengths, edges, color=_PALE_BLUE, rwidth=0.9)
    axes.set(title="Steps in an episode", xlabel="Steps", ylabel="Episodes")
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))


def _plot_training(figure: Figure, overview: Overview) -> None:
    fair = [episode for episode in overview.episodes if not episode["error"]]
    curves: list[tuple[str, str, list[Any]]] = [("Reward", "episode", [e["reward"] for e in fair])]
    if overview.has_outcomes:
        curves.append(("Success rate", "episode", [e["success"] for e in fair]))
    if equal := [group.has_equal_rewards for group in overview.comparable]:
        curves.append(("Equal rewards", "group", equal))
    scalars = collections.defaultdict(list)
    for row in read_rows(overview.folder, "scalars"):
        scalars[row["name"]].append(np.nan if row["value"] is None else row["value"])
    names = sorted(scalars, key=lambda name: "loss" not in name)[:MAX_SCALARS]

    count = len(curves) + 1 + len(names)
    columns = 2 if count in (2, 4) else 3
    rows = math.ceil(count / columns)
    figure.set_size_inches(12, max(2.9 * rows, 3.8))
    panels = (figure.add_subplot(rows, columns, at + 1) for at in range(count))
    for at, curve in enumerate(curves):
        _plot_moving_mean(axes := next(panels), *curve)
        if at:
            axes.set_ylim(-0.02, 1.02)
            axes.yaxis.set_major_formatter(PercentFormatter(1))
    _plot_lengths(next(panels), overview)
    for name, axes in zip(names, panels, strict=True):
        axes.plot(scalars[name], color=_AMBER, marker="." if len(scalars[name]) < 50 else "")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        axes.set_title(_label(name), parse_math=False)
        axes.set_xlabel("Update")
        axes.grid(alpha=0.3)


def _plot_moving_mean(axes: Axes, title: str, unit: str, values: Sequence[float]) -> None:
    window = max(len(values) // 40, min(len(values) // 4, 10), 1)
    sums = np.cumsum([0, *values], dtype=float)
    means = (sums[window:] - sums[:-window]) / window
    marker = "." if len(means) < 50 else ""
    axes.plot(np.arange(window, len(values) + 1), means, color=_BLUE, marker=marker)
    axes.set_title(f"{title}, mean of {window} {unit}s" if window > 1 else title)
    axes.set_xlabel(unit.capitalize())
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    axes.grid(alpha=0.3)
