"""Turn a recording into report.png, with its plots, and report.html, with its episodes."""

import argparse
import json
from pathlib import Path

from agentenv._host.config import whole_number
from agentenv._host.storage import write_whole
from agentenv.cli.flags import add_json_flag
from agentenv.errors import host_errors, needs_extra
from agentenv.evaluation.overview import Overview


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, help="the recording's folder")
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="default: the recording's")
    parser.add_argument(
        "--episodes", type=int, default=100, metavar="N", help="to show; default: 100"
    )
    parser.add_argument("--task", metavar="NAME", help="only this task's episodes")
    add_json_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    most = whole_number("--episodes", arguments.episodes, 0, 10_000)
    with needs_extra("report"):
        from agentenv.evaluation.plotting import plot
        from agentenv.evaluation.reporting import write_page
    overview = Overview(arguments.path.absolute(), arguments.task)
    out, png = arguments.out or arguments.path, plot(overview)
    page = write_page(overview, png, most).encode(errors="replace")
    written = {"curves": out / "report.png", "page": out / "report.html"}
    with host_errors("write the report"):
        out.mkdir(parents=True, exist_ok=True)
        write_whole(written["curves"], png)
        write_whole(written["page"], page)
    paths = {name: str(path) for name, path in written.items()}
    print(json.dumps(paths) if arguments.json else "\n".join(paths.values()))
    return 0
