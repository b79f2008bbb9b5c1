"""Prints the saved results of the benchmarks, and writes them into the docs."""

import argparse
import re
from collections.abc import Mapping
from pathlib import Path

from bench import chart, tables, targets
from bench.results import BACKENDS, Comparison, Results

ROOT = Path(__file__).parents[1]
PAGES = ("README.md", "docs/performance.md")

_BLOCK = re.compile(r"(<!-- bench/report\.py: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def backend_of(block: str) -> str:
    return "firecracker" if block.startswith("firecracker") else "namespace"


def sections(results: Results, rows: targets.Tables) -> dict[str, str]:
    """The blocks of the performance page, by the names in their markers."""
    blocks = {f"{backend}-host": tables.host(results, backend) for backend in BACKENDS}
    for name, table in rows.items():
        render = tables.figures if name.endswith("-figures") else tables.comparisons
        blocks[name] = render(results, table)
    return blocks | {"firecracker-counts": tables.counts(results)}


def summary(results: Results, rows: targets.Tables) -> str:
    every_row = [row for table in rows.values() for row in table]
    parts = [
        tables.host(results, "namespace"),
        tables.comparisons(results, [row for row in every_row if row.in_readme], with_rounds=False),
        tables.score([results.compare(row) for row in every_row if row.has_target]),
    ]
    if results.is_emulated("firecracker"):
        parts[-1] += " Firecracker has been timed only under emulation."
    return "\n\n".join(parts)


def bars(results: Results, rows: targets.Tables) -> dict[str, Comparison]:
    def label(row: targets.Row, backend: str) -> str:
        where = f"{backend}, emulated" if results.is_emulated(backend) else backend
        return f"{row.measure}, against {row.baseline_name} ({where})"

    return {
        label(row, backend_of(name)): results.compare(row)
        for name, table in rows.items()
        for row in table
        if row.at_least or row.at_most
    }


def fill(page: str, blocks: Mapping[str, str]) -> str:
    """Blank lines keep a table apart from the markers, or Markdown would not render it."""
    return _BLOCK.sub(lambda found: f"{found[1]}\n{blocks[found[2]]}\n\n{found[3]}", page)


def write_docs(results: Results, rows: targets.Tables, root: Path) -> None:
    blocks = sections(results, rows) | {"summary": summary(results, rows)}
    pages = {root / name: (root / name).read_text() for name in PAGES}
    marked = {found[2] for page in pages.values() for found in _BLOCK.finditer(page)}
    if unmatched := marked ^ blocks.keys():
        raise SystemExit(f"These lack a marker or a table: {', '.join(sorted(unmatched))}")
    for path, page in pages.items():
        path.write_text(fill(page, blocks))
    chart.draw(bars(results, rows), root / "docs/performance.png")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    parser.add_argument("folder", type=Path, help="holds namespace.json and firecracker.json")
    parser.add_argument("--backend", choices=BACKENDS, help="print only this one's figures")
    parser.add_argument("--write", action="store_true", help="also rewrite the docs")
    arguments = parser.parse_args()

    results, rows = Results(arguments.folder), targets.read()
    if not results.runs:
        parser.error(f"{arguments.folder} holds no results: run `make bench`")
    for backend in [arguments.backend] if arguments.backend else BACKENDS:
        blocks = [
            text for name, text in sections(results, rows).items() if backend_of(name) == backend
        ]
        print(f"\n## {backend}", *blocks, sep="\n\n")
    if arguments.write:
        write_docs(results, rows, ROOT)


if __name__ == "__main__":
    main()
