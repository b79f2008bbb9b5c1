"""A recording as a picture of its curves, and as one page for reading its episodes."""

import base64
import collections
import io
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from agentenv.errors import lacks_extra
from agentenv.evaluation.trajectories import FRAME_NAME, Row, from_columns, read_header, read_rows

MAX_SCALARS = 5
MAX_PICTURE_BYTES = 64 << 20


# No script can run and nothing can load, even if some text were to slip through unescaped.
_HEAD = """<!doctype html><html lang=en><meta charset=utf-8>
<meta http-equiv=Content-Security-Policy
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name=viewport content="width=device-width"><title>{title}</title><style>
body {{ max-width: 60rem; margin: 2rem auto; padding: 0 1rem; font: 15px/1.4 sans-serif }}
details {{ border-top: 1px solid #ccd; padding: .4rem 0 }}
summary {{ cursor: pointer }}
summary b {{ display: inline-block; width: 7rem; color: #b3261e }}
summary b.success {{ color: #1b7045 }}
h3 {{ margin: 1rem 0 .2rem; font-size: 90%; color: #556 }}
pre {{ margin: .2rem 0; padding: .5rem; max-height: 24rem; overflow: auto; white-space: pre-wrap;
  overflow-wrap: anywhere; background: #f4f5f7 }}
pre.action {{ background: #e3ecfb }}
img {{ max-width: 100%; max-height: 40rem }}
details img {{ border: 1px solid #ccd; max-height: 24rem }}
</style><h1>{title}</h1>
"""


def _smoothed(values: Sequence[float], window: int) -> Any:
    """The mean of each run of `window` values."""
    sums = np.cumsum([0, *values], dtype=float)
    return (sums[window:] - sums[:-window]) / window


def draw_curves(folder: Path) -> bytes:
    try:
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator
    except ImportError as error:
        raise lacks_extra("report", error) from None
    fair = [(e["reward"], e["success"], e["length"]) for e in read_rows(folder) if not e["error"]]
    rewards, successes, lengths = zip(*fair, strict=True) if fair else ((), (), ())
    scalars = collections.defaultdict(list)
    for row in read_rows(folder, "scalars"):
        scalars[row["name"]].append(np.nan if row["value"] is None else row["value"])
    names = sorted(scalars, key=lambda name: "loss" not in name)[:MAX_SCALARS]

    rows = 1 + bool(names) + (len(names) > 3)
    figure = Figure(figsize=(12, 3.2 * rows), layout="constrained")
    panels = iter(figure.subplots(rows, 3).flat)
    window, numbers = max(len(fair) // 40, min(len(fair) // 4, 10), 1), np.arange(1, len(fair) + 1)
    for title, values in (("Reward", rewards), ("Success rate", successes)):
        (axes := next(panels)).plot(numbers[window - 1 :], _smoothed(values, window))
        axes.set(
            title=f"{title}, mean of {window} episodes" if window > 1 else title, xlabel="Episode"
        )
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    axes.set_ylim(-0.02, 1.02)
    longest = max(lengths, default=1)
    (axes := next(panels)).hist(lengths, np.linspace(0.5, longest + 0.5, min(longest, 50) + 1))
    axes.set(title="Steps in an episode", xlabel="Steps", ylabel="Episodes")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    for name in names:
        (axes := next(panels)).plot(
            scalars[name], color="#c9822b", marker=("." if len(scalars[name]) < 50 else "")
        )
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
        axes.set_title(name, parse_math=False)
        axes.set_xlabel("Update")
    for axes in panels:
        axes.remove()
    figure.savefig(png := io.BytesIO(), format="png", dpi=90)
    return png.getvalue()


def _picture(png: bytes, description: str) -> str:
    return f'<img alt="{description}" src="data:image/png;base64,{base64.b64encode(png).decode()}">'


class _Page:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._room = MAX_PICTURE_BYTES

    def _value(self, value: Any, label: str = "") -> Iterator[str]:
        if isinstance(value, dict) and FRAME_NAME.fullmatch(str(value.get("frame"))):
            with suppress(OSError):
                if self._room > 0 and not (path := self._folder / value["frame"]).is_symlink():
                    self._room -= len(png := path.read_bytes())
                    yield _picture(png, "A frame")
                    return
            yield "<p>A picture is left out."
        elif isinstance(value, dict):
            for key, part in value.items():
                yield from self._value(part, f"{key}: ")
        elif value != "":
            text = value if isinstance(value, str) else json.dumps(value)
            yield f"<pre>\n{escape(label + text)}</pre>"

    def episode(self, number: int, episode: Row) -> Iterator[str]:
        verdict = "success" if episode["success"] else episode["failure_reason"] or "ended"
        facts = f"#{number} {episode['task']}, seed {episode['seed']}: "
        facts += f"reward {episode['reward']:.3g} in {episode['length']} steps"
        yield f"<details><summary><b{' class=success' * episode['success']}>{escape(verdict)}</b>"
        yield f"{escape(facts)}</summary>"
        for at, step in enumerate(episode["steps"]):
            earned = f", reward {step['reward']:.3g}" if step["reward"] else ""
            yield f"<h3>{f'Step {at}' if at else 'Start'}{earned}</h3>"
            if at:
                yield f"<pre class=action>\n{escape(step['action'])}</pre>"
            yield from self._value(from_columns("observation", step))
        yield from self._value(episode["error"], "Error: ")
        yield "</details>"


def write_page(folder: Path, curves: bytes, most: int) -> str:
    """It shows `most` episodes, spread evenly from the first to the last."""
    total = sum(1 for _ in read_rows(folder))
    shown = set(np.linspace(0, total - 1, min(most, total)).round().astype(int).tolist())
    page = _Page(folder)
    parts = [
        _HEAD.format(
            title=escape(f"{read_header(folder).get('env_id') or 'Episodes'}: {folder.name}")
        ),
        _picture(curves, "The curves"),
        f"<h2>{len(shown):,} of {total:,} episodes</h2>",
    ]
    for number, episode in enumerate(read_rows(folder)):
        if number in shown:
            parts += page.episode(number, episode)
    return "\n".join(parts)
