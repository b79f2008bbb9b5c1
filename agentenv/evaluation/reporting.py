"""report.html: a recording as one page with no script. The markup is in templates/."""

import base64
import collections
from typing import Any

import jinja2
from markupsafe import Markup

from agentenv.evaluation import ansi
from agentenv.evaluation.overview import Overview, spread_evenly
from agentenv.evaluation.recorded_episode import read_unfinished
from agentenv.evaluation.trajectories import Row, read_episode
from agentenv.evaluation.transcripts import ObservationReader, Transcript

MAX_TASK_ROWS = 2000
MAX_GROUP_ROWS = 500
MAX_SUSPECT_ROWS = 20
MAX_UNFINISHED = 20


def _duration(seconds: float) -> str:
    if seconds < 0.0001:
        return "<0.1 ms"
    if seconds < 1:
        return f"{seconds * 1000:.{1 if seconds < 0.01 else 0}f} ms"
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:.1f} min"


def _percent(rate: float) -> str:
    """One failure in a thousand must not read as 100%."""
    if 0 < rate < 0.01 or 0.99 < rate < 1:
        return f"{min(max(rate, 0.001), 0.999):.1%}"
    return f"{rate:.0%}"


def _number(value: float | None) -> str:
    if value is None:
        return "not finite"
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"


def _finalize(value: Any) -> Any:
    is_plain = isinstance(value, str) and not isinstance(value, Markup)
    return ansi.visible(value) if is_plain else value


def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("agentenv.evaluation"),
        autoescape=True,
        finalize=_finalize,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(
        base64=lambda data: Markup(base64.b64encode(data).decode()),
        commas="{:,}".format,
        duration=_duration,
        number=_number,
        percent=_percent,
        terminal=ansi.to_html,
    )
    return templates


def write_page(overview: Overview, plot: bytes, most: int) -> str:
    """It shows up to `most` episodes step by step. `plot` is a PNG file."""
    sample = [(group, group.members[:most]) for group in overview.sample(most)]
    shown = [member for _, members in sample for member in members]
    tasks = sorted(overview.figures["tasks"].items(), key=lambda task: task[1]["success_rate"] or 0)
    groups_by_task = collections.defaultdict(list)
    for group in overview.comparable:
        groups_by_task[group.first["task"]].append(group.has_equal_rewards)
    listed = {*spread_evenly(overview.groups, MAX_GROUP_ROWS), *(group for group, _ in sample)}
    numbers = {member["number"] for member in shown}
    suspects = sorted(overview.suspects, key=lambda episode: episode["number"] not in numbers)
    unfinished = spread_evenly(overview.unfinished, min(most, MAX_UNFINISHED))
    count = len(shown) + len(unfinished)

    def finished(members: list[Row]) -> Transcript:
        return Transcript([each | read_episode(each["location"]) for each in members], count)

    page = _templates().get_template("report.html")
    return page.render(
        overview=overview,
        figures=overview.figures,
        plot=plot,
        task_rows=spread_evenly(tasks, MAX_TASK_ROWS),
        groups_by_task=groups_by_task,
        group_rows=[group for group in overview.groups if group in listed],
        equal_groups=[group for group in overview.comparable if group.has_equal_rewards],
        suspect_rows=suspects[:MAX_SUSPECT_ROWS],
        shown=numbers,
        first_shown={member["task"]: member["number"] for member in reversed(shown)},
        # One at a time, since each may hold thousands of tests.
        transcripts=((group, finished(members)) for group, members in sample),
        unfinished=(
            Transcript([each | row], count)
            for each in unfinished
            if (row := read_unfinished(each["location"].path))
        ),
        observations=ObservationReader(overview.folder),
    )
