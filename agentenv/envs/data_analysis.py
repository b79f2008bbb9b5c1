"""`DataAnalysis-v0`: an action is a cell of Python. docs/data.md is the guide."""

import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from agentenv._host import config
from agentenv.engine.family import HookedFamily, Setting, Step, delay
from agentenv.engine.options import output_limit_of
from agentenv.engine.spaces import AnyText
from agentenv.engine.vector.env import MachineVectorEnv
from agentenv.engine.vector.single import MachineEnv
from agentenv.envs.common import (
    GUEST,
    Parts,
    equip,
    guest_command,
    guest_files,
    guest_tool,
    reply_texts,
    size_option,
)
from agentenv.errors import ArgumentError, ArgumentTypeError
from agentenv.tasks.task import Task

_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".sqlite", ".db")
_MAX_CELL = 1 << 17
_HOW = (
    "Each action is a cell of Python. A table is a DataFrame of its name, and sql(QUERY) reads it "
    "from SQLite. Answer with submit(VALUE).\n"
)

# By name: the question, and an expression that answers it.
_QUESTIONS = {
    "total-revenue": (
        "What is the total revenue, as price times units?",
        "(sales.price * sales.units).sum()",
    ),
    "mean-rating": (
        "What is the mean rating, among the sales that have one?",
        "sales.rating.mean()",
    ),
    "best-store": (
        "Which store has the highest revenue?",
        "(sales.price * sales.units).groupby(sales.store).sum().idxmax()",
    ),
    "regional-revenue": (
        "What is the revenue of the stores in the north?",
        'sql("SELECT sum(price * units) FROM sales JOIN stores USING (store) '
        "WHERE region = 'north'\").iat[0, 0]",
    ),
    "monthly-spread": (
        "What is the sample standard deviation of the units sold in each month?",
        "sales.units.groupby(sales.date.str[:7]).sum().std()",
    ),
    "price-effect": (
        "What is the slope of the least-squares line of units against price?",
        "np.polyfit(sales.price, sales.units, 1)[0]",
    ),
}


@functools.cache
def _sales_tasks() -> tuple[Task, ...]:
    def sales(word: str) -> str:
        return f"python3 -IS - {word} <<'END'\n{(GUEST / 'sales.py').read_text('utf-8')}END\n"

    return tuple(
        Task(
            f"{question} Be within 0.1%.",
            name=name,
            setup=sales("start"),
            verify=f'answer-is "$({sales(name)})"',
            solution=f"submit({solution})",
        )
        for name, (question, solution) in _QUESTIONS.items()
    )


class DataAnalysis(HookedFamily):
    """The family in which an action is a cell of Python."""

    image = "data"
    first_action = '""'

    def __init__(
        self,
        tables: config.StrPath | Sequence[config.StrPath] = (),
        observe: str | Sequence[str] = ("text", "plot"),
        plot_size: Any = (640, 480),
        table_options: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        self._tables = _find_tables(tables)
        self._table_options = _check_table_options({} if table_options is None else table_options)
        self._plot_size = width, height = size_option("plot_size", plot_size)
        plot = gymnasium.spaces.Box(0, 255, (height, width, 3), np.uint8)
        self._parts = Parts(observe, {"text": AnyText(), "plot": plot})
        self.observation_space, self.action_space = self._parts.space, AnyText()

    def configure(self, options: dict[str, Any]) -> None:
        if "plot" in self._parts.names or options.get("render_mode"):
            self.frame_shape = (*self._plot_size[::-1], 3)
        if self._tables and options.get("tasks") is None:  # A task can bring tables of its own.
            names = [path.name for path in self._tables.values()]
            config.table("table_options", self._table_options, names)
        settings = {
            "plot_size": self._plot_size,
            "max_reply_bytes": output_limit_of(options),
            "table_options": self._table_options,
        }
        self.driver = f"exec {guest_command('analysis', json.dumps(settings))}"

    def tasks(self) -> Sequence[Task]:
        if self._tables:
            return [Task("Explore the tables.", name="explore", verify="false")]
        return _sales_tasks()

    def adapt(self, task: Task) -> Task:
        tool = guest_tool("answer-is", "analysis.answer_is")
        driver = guest_files("driving.py", "analysis/*.py")
        return equip(task, {**driver, **tool, **self._tables})

    def encode(self, action: Any, instruction: str) -> str:
        if len(super().encode(action, instruction)) > _MAX_CELL:
            action = f"print('The cell was not run: it is longer than {_MAX_CELL} characters.')"
        return json.dumps(action)

    def observe(self, step: Step) -> Any:
        opening = "" if step.number else f"{step.instruction}\n{_HOW}"
        text = opening + "".join(reply_texts(step).values())
        return self._parts.pick({"text": text + step.notice, "plot": step.frame})

    def as_action(self, script: str) -> str:
        return f"import os; os.system({script!r})"

    def first_action_in(self, setting: Setting) -> str:
        update = f"__import__('os').environ.update({dict(setting.variables)!r})"
        return json.dumps(f"{update}; __import__('time').tzset()")

    def inject(self, kind: str, line: str, draw: float) -> str:
        if json.loads(line).strip() == "submit":
            return line
        if kind == "failure":
            return json.dumps("raise BlockingIOError(11, 'Resource temporarily unavailable')")
        return json.dumps(f"__import__('time').sleep({delay(draw)})\n{json.loads(line)}")


def _find_tables(given: Any) -> dict[str, Path]:
    """Files, or folders of them."""
    found: dict[str, Path] = {}
    for each in given if isinstance(given, list | tuple) else [given]:
        path = config.as_path("tables", each)
        files = [
            file
            for file in (sorted(path.iterdir()) if path.is_dir() else [path])
            if file.suffix.lower() in _SUFFIXES and file.is_file()
        ]
        if not files:
            raise ArgumentError(f"tables: {path} is no {', '.join(_SUFFIXES)} file, and holds none")
        for file in files:
            if found.setdefault(f"/app/data/{file.name}", file) != file:
                raise ArgumentError(f"tables: two files are called {file.name}")
    return found


def _check_table_options(given: Any) -> dict[str, Any]:
    checked = {}
    for file, options in config.table("table_options", given).items():
        if "/" in file or not file.lower().endswith(_SUFFIXES):
            raise ArgumentError(
                f"Each key of table_options is a file's name, such as 'sales.csv': {file!r:.80}"
            )
        name = f"table_options[{file!r}]"
        checked[file] = _as_json(name, config.table(name, options))
    return checked


def _as_json(name: str, value: Any) -> Any:
    """An option of pandas, as it is sent to the guest. A type goes by its name."""
    if isinstance(value, Mapping):
        return {k: _as_json(f"{name}[{k!r}]", v) for k, v in config.table(name, value).items()}
    if isinstance(value, list | tuple):
        return [_as_json(name, each) for each in value]
    if isinstance(value, type) and value in (str, int, float, bool, object):
        return value.__name__
    if isinstance(value, str | int | float | None):
        return value
    raise ArgumentTypeError(
        f'{name} must be plain data, such as "int32" or a list of names, not {value!r:.80}'
    )


class DataAnalysisEnv(MachineEnv):
    """`DataAnalysis-v0`."""

    family = DataAnalysis


class DataAnalysisVectorEnv(MachineVectorEnv):
    """`DataAnalysis-v0`, as a vector env."""

    family = DataAnalysis
