"""`agentenv replay --shell`: says how an episode went, replays it, and opens a terminal."""

import argparse
import asyncio
import itertools
import json
from collections.abc import Callable, Iterator

from agentenv._host.config import whole_number
from agentenv.aio.base import EpisodeSandbox
from agentenv.cli.attach import attach, attach_to_verifier
from agentenv.cli.output import printable
from agentenv.engine.engine import Engine
from agentenv.errors import ArgumentError
from agentenv.evaluation.calls import title_of
from agentenv.evaluation.replaying import Replay
from agentenv.evaluation.trajectories import Row

_LISTED = 10  # episodes, failed tests, lines of the verifier's output, and steps

_AT_POLICY = "This is the policy's machine, with the last step not graded. `exit` leaves."
_AT_VERIFIER = "This is what the verifier sees. `verify` runs $TMPDIR/verify.sh, and `exit` leaves."


def only_episode(chosen: Callable[[], Iterator[tuple[int, Row]]]) -> tuple[int, Row]:
    """If there are several, the error lists some that did not succeed."""
    found = list(itertools.islice(chosen(), 2))
    if not found:
        raise ArgumentError("The recording has no such episode")
    if found[1:]:
        failed = (each for each in chosen() if not each[1]["success"])
        lines = [_summary(*each) for each in list(itertools.islice(failed, _LISTED)) or found]
        advice = "Choose one episode, with --episode N or --id ID. These are some:"
        raise ArgumentError("\n".join([advice, *lines]))
    if first := found[0][1]["first_step"]:
        raise ArgumentError(f"The recording has that episode only from its step {first}")
    return found[0]


def open_shell(engine: Engine, replay: Replay, number: int, arguments: argparse.Namespace) -> int:
    episode, names = replay.episode, _names_of(replay.events)
    count = names.index(place := _place(arguments, names)) + 1
    if arguments.grading and not engine.options.find_task(episode["task"]).verify.strip():
        raise ArgumentError(f"The task {episode['task']!r} has no verifier")
    _say(_summary(number, episode), *_verdict(episode), "", f"Replaying up to {place}.")
    for name, event in list(zip(names, replay.events, strict=True))[1:count][-_LISTED:]:
        _say(f"  {name}: {_first_line(title_of(event) if 'call' in event else event['action'])}")
    if differences := list(replay.play(count, grades_last=False)):
        _say("", f"The replay has {len(differences)} difference(s), first at {differences[0]}")
    sandbox = engine.sandbox(0)  # It raises if the replay has lost the machine.
    _say("", _AT_VERIFIER if arguments.grading else _AT_POLICY)
    asyncio.run(
        attach_to_verifier(engine) if arguments.grading else attach(EpisodeSandbox(sandbox))
    )
    return 0


def _names_of(events: list[Row]) -> list[str]:
    steps, calls = itertools.count(), itertools.count(1)
    return [f"call {next(calls)}" if "call" in each else f"step {next(steps)}" for each in events]


def _place(arguments: argparse.Namespace, names: list[str]) -> str:
    calls = sum(name.startswith("call") for name in names)
    if arguments.call is not None:
        if not calls:
            raise ArgumentError("That episode has no sandbox calls: use --step")
        return f"call {whole_number('--call', arguments.call, 1, calls)}"
    if arguments.step is not None:
        return f"step {whole_number('--step', arguments.step, 0, len(names) - calls - 1)}"
    return names[-1]


def _summary(number: int, episode: Row) -> str:
    named = f" (id {episode['episode_id']})" if episode["episode_id"] else ""
    ending = episode["failure_reason"] or "success"
    problem = f"{episode['task']}, seed {episode['seed']}"
    return f"Episode {number}{named}: {problem}, reward {episode['reward']:g}, {ending}"


def _verdict(episode: Row) -> Iterator[str]:
    """Why it got its reward, as it was recorded."""
    yield from filter(None, (episode["error"], episode["reward_reason"]))
    tests = json.loads(episode["tests"]).items()
    failed = (f"  {status}: {name}" for name, status in tests if status != "passed")
    yield from itertools.islice(failed, _LISTED)
    if last_lines := (episode["verifier_output"] or "").splitlines()[-_LISTED:]:
        yield "The verifier's last lines:"
        yield from (f"  {line}" for line in last_lines)


def _first_line(text: str) -> str:
    line = text.strip().partition("\n")[0][:100]
    return line if line == text.strip() else f"{line} ..."


def _say(*lines: str) -> None:
    print(printable("\n".join(lines)), flush=True)
