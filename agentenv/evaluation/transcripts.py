"""The episodes that a report shows in full, cut to sizes that a browser can open."""

import collections
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from agentenv.evaluation.calls import title_of
from agentenv.evaluation.trajectories import FRAME_NAME, NO_EXIT_CODE, Row, from_columns

MAX_PICTURE_BYTES = 64 << 20

# The episodes share these equally, so a report of fewer shows more of each.
MAX_CHARACTERS = 20_000_000
MAX_STEPS = 50_000
MAX_TESTS = 20_000

_MAX_DIFFERING_TESTS = 30
_MIN_CHARACTERS, _MIN_STEPS, _MIN_TESTS = 200, 10, 10


class Part(NamedTuple):
    """Some of an observation. It is a text or a PNG file, or neither if that is left out."""

    text: str = ""
    png: bytes = b""


class StepRow(NamedTuple):
    """One step of each member of a group, with None for a member that had ended."""

    number: int
    cells: list[Row | None]
    left_out_before: int

    @property
    def is_shared(self) -> bool:
        """As the start is, and the steps before a fork."""
        first, keys = self.cells[0], ("action", "observation", "exit_code", "reward", "calls")
        return all(first and cell and all(cell[k] == first[k] for k in keys) for cell in self.cells)


def _shorten(text: str, most: int) -> str:
    """A command's first lines and its last say the most."""
    if len(text) <= most:
        return text
    half = most // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters are left out]\n{text[-half:]}"


def _longest_that_fits(lengths: list[int], total: int) -> int:
    """The length to cut texts to, so that they add up to `total`. Short ones stay whole."""
    left = total
    for at, length in enumerate(sorted(lengths)):
        if length > (share := left // (len(lengths) - at)):
            return share
        left -= length
    return total


def _as_step(call: Row, number: int) -> Row:
    return {
        "number": number,
        "action": title_of(call),
        "observation": "".join(call.get(key, "") for key in ("output", "stderr", "error")),
        "observation_is_json": False,
        "exit_code": call.get("exit_code", NO_EXIT_CODE),
        "seconds": call["seconds"],
        "reward": 0,
    }


class Transcript:
    """A group's members, side by side, or one episode."""

    def __init__(self, members: Sequence[Row], episode_count: int) -> None:
        """Each member has its summary's columns, and its row's."""
        self.members = members
        self.max_tests = max(MAX_TESTS // episode_count, _MIN_TESTS)
        self._max_steps = max(MAX_STEPS // episode_count, _MIN_STEPS)
        characters = MAX_CHARACTERS // episode_count
        for member in self.members:
            self._prepare(member, characters)

    def _prepare(self, member: Row, characters: int) -> None:
        """The verifier's output may take a third of the characters, and the steps the rest."""
        third = max(characters // 3, _MIN_CHARACTERS)
        output = _shorten(member["verifier_output"] or "", third)
        self._add_calls(member["steps"])
        shown = [each for step in member["steps"] for each in (step, *step["shown_calls"])]
        lengths = [len(step[key]) for step in shown for key in ("action", "observation")]
        each = max(_longest_that_fits(lengths, characters - len(output)), _MIN_CHARACTERS)
        for step in shown:
            step["max_characters"], step["shown_action"] = each, _shorten(step["action"], each)
        member["steps"][-1]["reward_reason"] = ""  # It is the episode's, which is shown first.
        tests = json.loads(member["tests"])
        member.update(
            patch=_shorten(member["patch"], third),
            verifier_output=output,
            error=_shorten(member["error"].removesuffix(output.rstrip()) or member["error"], third),
            reward_parts=json.loads(member["reward_parts"]),
            seconds=sum(step["seconds"] for step in member["steps"][1:]),
            tests=tests,
            test_counts=collections.Counter(tests.values()).most_common(),
            passed=[test for test in tests.items() if test[1] == "passed"],
            not_passed=sorted(
                (test for test in tests.items() if test[1] != "passed"),
                key=lambda test: test[1] == "skipped",
            ),
        )

    def _add_calls(self, steps: list[Row]) -> None:
        """Of too many sandbox calls, the middle is left out."""
        calls = [(step, call) for step in steps for call in json.loads(step["calls"])]
        half = self._max_steps // 2
        for step in steps:
            step["shown_calls"], step["calls_left_out"] = [], 0
        for number, (step, call) in enumerate(calls, start=1):
            if number <= half or number > len(calls) - half:
                step["shown_calls"].append(_as_step(call, number))
            else:
                step["calls_left_out"] += 1

    def step_rows(self) -> Iterator[StepRow]:
        """Of too many, the middle is left out. Each member's last step stays."""
        counts, half = [len(member["steps"]) for member in self.members], self._max_steps // 2
        longest, previous = max(counts), -1
        for number in range(longest):
            if number < half or number >= longest - half or number + 1 in counts:
                cells = [
                    member["steps"][number] if number < count else None
                    for member, count in zip(self.members, counts, strict=True)
                ]
                yield StepRow(number, cells, number - previous - 1)
                previous = number

    def differing_tests(self) -> tuple[list[str], int]:
        """Tests that tell the members apart, the most failed first, and how many more do."""
        reports = [member["tests"] for member in self.members if member["tests"]]
        names = dict.fromkeys(name for tests in reports for name in tests)
        differing = [name for name in names if len({tests.get(name) for tests in reports}) > 1]

        def rank(name: str) -> tuple[int, bool, int]:
            seen = [tests.get(name) for tests in reports]
            return -seen.count("failed"), "passed" not in seen, seen.count("passed")

        differing.sort(key=rank)
        return differing[:_MAX_DIFFERING_TESTS], max(len(differing) - _MAX_DIFFERING_TESTS, 0)


class ObservationReader:
    """Splits observations into texts and pictures, until a page has enough pictures."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._bytes_left = MAX_PICTURE_BYTES

    def parts(self, step: Row) -> list[Part]:
        parts = self._split(from_columns("observation", step), "")
        return [part._replace(text=_shorten(part.text, step["max_characters"])) for part in parts]

    def _split(self, value: Any, label: str) -> Iterator[Part]:
        if isinstance(value, dict) and FRAME_NAME.fullmatch(str(value.get("frame"))):
            yield Part(png=self._read_frame(self._folder / value["frame"]))
        elif isinstance(value, dict):
            for key, part in value.items():
                yield from self._split(part, f"{key}: ")
        elif value != "":
            yield Part(label + (value if isinstance(value, str) else json.dumps(value)))

    def _read_frame(self, path: Path) -> bytes:
        with suppress(OSError):
            if self._bytes_left > 0 and not path.is_symlink():
                self._bytes_left -= len(png := path.read_bytes())
                return png
        return b""
