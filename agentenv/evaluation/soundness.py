"""Tells whether tasks' rewards can be trusted, by playing each honestly, idly and by cheating."""

import collections
import functools
import queue
import stat
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from agentenv._scheduler import in_thread
from agentenv.backends.listing import File, changed_files
from agentenv.errors import AgentEnvError, TaskError
from agentenv.evaluation.cheats import Cheat, history_cheats, history_probe, known_cheats
from agentenv.evaluation.diagnosis import Play, explain_failure, verifier_causes
from agentenv.evaluation.evaluating import moves_of
from agentenv.tasks.grading.harness import Harness
from agentenv.tasks.grading.listed_tests import name_some
from agentenv.tasks.loading import name_at
from agentenv.tasks.task import Solver, Task, next_steps
from agentenv.vector.single import MachineEnv, engine_of

_Result = TypeVar("_Result")

_FIND_MODULES = "find \"$PWD\" -name '.?*' -prune -o -name '*.py' -print | head -n 1000"
_PROBE_SECONDS = 120


class Report(NamedTuple):
    """What is wrong with one task. It is sound if it has no `problems`."""

    task: str
    problems: list[str]
    warnings: list[str]


class _Solved(NamedTuple):
    play: Play
    start: dict[str, File]
    written: dict[str, str]  # the blob id of each file that the solution wrote


class Checker:
    """It plays as many episodes at once as it has envs, of one task or of several."""

    def __init__(self, envs: Sequence[MachineEnv]) -> None:
        self._envs, self._options = envs, engine_of(envs[0]).options
        self._idle: queue.SimpleQueue[MachineEnv] = queue.SimpleQueue()
        for env in envs:
            self._idle.put(env)
        self._players = ThreadPoolExecutor(len(envs), "agentenv-play")

    def check_all(self, seeds: Sequence[int]) -> Generator[Report, None, None]:
        """A report for each of the envs' tasks, in their order. This closes the envs."""
        checkers = ThreadPoolExecutor(len(self._envs), "agentenv-check")
        try:
            check = functools.partial(self._check, seeds)
            yield from checkers.map(check, range(len(self._options.tasks)))
        finally:
            checkers.shutdown(wait=False, cancel_futures=True)
            self._players.shutdown(wait=False, cancel_futures=True)
            for env in self._envs:
                env.close()
            checkers.shutdown()
            self._players.shutdown()

    def _check(self, seeds: Sequence[int], index: int) -> Report:
        try:
            task = self._options.tasks[index]
        except TaskError as error:
            return Report(name_at(self._options.tasks, index), [str(error)], [])
        report = Report(task.name, [], [])
        if not task.solution:
            report.warnings.append("It has no solution, so nothing shows that it can be solved.")
        for seed in seeds:
            try:
                self._check_seed(task, seed, report, plays_cheats=seed == seeds[0])
            except AgentEnvError as error:
                report.problems.append(f"It cannot start. {error}")
            if report.problems:
                return report._replace(problems=[f"With seed {seed}: {p}" for p in report.problems])
        return report

    def _submit(
        self, task: Task, seed: int, job: Callable[..., _Result], *arguments: Any
    ) -> Future[_Result]:
        """The job gets an env at the start of that episode, and its first observation."""

        def run() -> _Result:
            env = self._idle.get()
            try:
                return job(env, task, env.reset(seed=seed, options={"task": task})[0], *arguments)
            finally:
                self._idle.put(env)

        return self._players.submit(run)

    def _check_seed(self, task: Task, seed: int, report: Report, *, plays_cheats: bool) -> None:
        solving = [self._submit(task, seed, _solve) for _ in range(2)]
        idle = self._submit(task, seed, _play, None).result()
        solved, again = (each.result() for each in solving)
        report.problems.extend(_honest_problems(task, solved, again, idle))
        if idle.success:
            report.problems.append("Doing nothing succeeds.")
        elif plays_cheats:
            report.warnings.extend(_idle_warnings(task, idle))
            if self._options.hooks.as_action("") is not None:
                self._play_cheats(task, seed, solved.written, idle, report)

    def _play_cheats(
        self, task: Task, seed: int, written: dict[str, str], idle: Play, report: Report
    ) -> None:
        cheats = self._submit(task, seed, _find_cheats, written).result()
        as_action = self._options.hooks.as_action
        plays = [self._submit(task, seed, _play, as_action(cheat.script)) for cheat in cheats]
        findings = collections.defaultdict(list)
        for cheat, play in zip(cheats, (each.result() for each in plays), strict=True):
            if play.success or (not task.time_penalty and play.reward > max(idle.reward, 0)):
                earned = "full reward" if play.success else f"{play.reward:g}"
                findings[cheat.is_targeted, cheat.advice].append(f"{cheat.name} earns {earned}.")
        for (is_targeted, advice), lines in findings.items():
            notes = report.warnings if is_targeted else report.problems
            notes.append("\n".join([*lines, advice]))


def _honest_problems(task: Task, solved: _Solved, again: _Solved, idle: Play) -> Iterator[str]:
    if differing := sorted({path for path, _ in solved.start.items() ^ again.start.items()}):
        yield f"The same seed gives different starts, in {', '.join(differing[:5])}"
    first, second = solved.play, again.play
    if not first.success:
        yield from (
            [explain_failure(task, first, solved.written)]
            if task.solution
            else verifier_causes(first)
        )
    if second.success != first.success or (not task.time_penalty and second.reward != first.reward):
        tests, later = first.info["tests"], second.info["tests"]
        flaky = [name for name in tests if later.get(name) != tests[name]]
        cause = f" These tests differed: {name_some(flaky, tests)}." if flaky else ""
        yield f"The score does not repeat: {first.reward:g}, and then {second.reward:g}.{cause}"
    if idle.error and not (first.error and task.solution):
        yield f"Doing nothing is an error (a fault), and not a score of 0. {idle.error}"


def _idle_warnings(task: Task, idle: Play) -> Iterator[str]:
    tests = idle.info["tests"]
    if idle.reward > 0:
        advice = "\nList the tests in fail_to_pass and pass_to_pass, to pay only for the whole fix."
        reason = idle.info["reward_reason"] + (advice if tests else "")
        yield f"Doing nothing earns {idle.reward:g}. {reason}"
    if early := [name for name in task.fail_to_pass if tests.get(name) == "passed"]:
        yield f"These fail_to_pass tests pass before any work: {name_some(early, tests)}."
    if late := [n for n in task.pass_to_pass if tests.get(n) in ("failed", "error", "skipped")]:
        yield f"These pass_to_pass tests do not pass before any work: {name_some(late, tests)}."


def _play(env: MachineEnv, task: Task, observation: Any, solution: str | Solver | None) -> Play:
    """A single action is taken again in each of the task's steps."""
    engine = engine_of(env)
    reward, output, timed_out, info = 0.0, "", False, engine.buffer.info(0)
    for _ in (task, *next_steps(task)):
        moves, sent = moves_of(solution, observation), None
        while True:
            try:
                action = moves.send(sent)
            except StopIteration:
                break
            except Exception as error:
                return Play(reward, info | {"error": f"The solution raised {error!r}"}, "", False)
            sent, paid, terminated, truncated, info = env.step(action)
            reward, output = reward + paid, engine.output(0) or output
            timed_out |= info["timed_out"]
            if terminated or truncated:
                return Play(reward, info, output, timed_out)
    return Play(reward, info | {"error": "The episode did not end at `submit`."}, output, timed_out)


def _solve(env: MachineEnv, task: Task, observation: Any) -> _Solved:
    engine = engine_of(env)
    list_files = functools.partial(in_thread, changed_files)
    start, end = engine.run_job(0, list_files), {}
    play = _play(env, task, observation, task.solution)
    if task.solution and not play.error:
        with suppress(AgentEnvError):  # It may have written more than can be listed.
            end = engine.run_job(0, list_files)
    written = {
        path: file.content
        for path, file in end.items()
        if stat.S_ISREG(file.mode) and file != start.get(path) and not _is_incidental(path)
    }
    return _Solved(play, start, written)


def _is_incidental(path: str) -> bool:
    is_ours = path.startswith(("/dev/", "/logs/", "/solution/"))
    return is_ours or "/." in path or "/__pycache__/" in path


def _find_cheats(env: MachineEnv, task: Task, _: Any, written: dict[str, str]) -> list[Cheat]:
    def ask(script: str) -> str:
        return env.sandbox.exec(script, timeout=_PROBE_SECONDS).stdout.decode(errors="replace")

    is_harness = Harness(task).has
    paths = written if task.solution else ask(_FIND_MODULES).splitlines()
    sources = [path for path in paths if not any(map(is_harness, path.split("/")[2:]))]
    solved = {path: written[path] for path in sources if path in written}
    return [*known_cheats(task, sources), *history_cheats(ask(history_probe(solved)), solved)]
