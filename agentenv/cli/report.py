"""Turn a recording into report.png, with its curves, and report.html, with its episodes."""

import argparse
import json
from pathlib import Path

from agentenv._storage import write_whole
from agentenv.cli.flags import add_json_flag
from agentenv.config import whole_number
from agentenv.errors import host_errors
from agentenv.evaluation.reporting import draw_curves, write_page


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, help="the recording's folder")
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="default: the recording's")
    parser.add_argument(
        "--episodes", type=int, default=100, metavar="N", help="to show; default: 100"
    )
    add_json_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    most = whole_number("--episodes", arguments.episodes, 0, 10_000)
    folder, out = arguments.path.absolute(), arguments.out or arguments.path
    curves = draw_curves(folder)
    page = write_page(folder, curves, most).encode(errors="replace")
    written = {"curves": out / "report.png", "page": out / "report.html"}
    with host_errors("write the report"):
        out.mkdir(parents=True, exist_ok=True)
        write_whole(written["curves"], curves)
        write_whole(written["page"], page)
    print(
        json.dumps(written, default=str)
        if arguments.json
        else "\n".join(map(str, written.values()))
    )
    return 0
