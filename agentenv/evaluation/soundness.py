"""Tells whether tasks' rewards can be trusted, by playing each honestly, idly and by cheating."""

import collections
import dataclasses
import functools
import itertools
import os
import queue
import stat
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any, Literal, NamedTuple, TypeVar

from agentenv._core import MAX_ACTION
from agentenv._host import config
from agentenv._host.scheduler import in_thread
from agentenv.engine.vector.single import MachineEnv, check_seed, engine_of
from agentenv.envs.registration import EnvFactory
from agentenv.errors import (
    AgentEnvError,
    ArgumentError,
    ArgumentTypeError,
    GuestFileError,
    TaskError,
)
from agentenv.evaluation.cheats import advice
from agentenv.evaluation.cheats.copies import copies_of_the_fix
from agentenv.evaluation.cheats.languages import language_of
from agentenv.evaluation.cheats.survey import Written, by_the_solution, decode, survey, work_among
from agentenv.evaluation.cheats.target import MAX_FILE_BYTES, Cheat
from agentenv.evaluation.diagnosis import Play, explain_failure, released_paths
from agentenv.evaluation.evaluating import moves_of
from agentenv.machines.base import Machine
from agentenv.machines.guest.listing import File, changed_files
from agentenv.tasks.grading.listed_tests import name_some
from agentenv.tasks.loading import name_at
from agentenv.tasks.task import Solver, Task, conventions_of, next_steps, with_conventions

_Result = TypeVar("_Result")

MAX_SEEDS = 10**6
_AHEAD = 8  # tasks for each env, behind one that is slow
_MAX_READ = 256  # of the files that a solution wrote
CANNOT_START = "It cannot start."
_NEVER_ENDED = "The episode did not end at `submit`."


@dataclasses.dataclass
class CheckResult:
    """What `check` found of one task. docs/rewards.md explains the verdicts."""

    task: Task
    """One whose file cannot be read has only its name."""
    problems: list[str] = dataclasses.field(default_factory=list)
    untested: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)
    open: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    tried: list[str] = dataclasses.field(default_factory=list)
    """The names of the cheats that were applied."""

    @property
    def verdict(self) -> Literal["sound", "failed", "untested"]:
        return "failed" if self.problems else "untested" if self.untested else "sound"

    @property
    def reasons(self) -> list[str]:
        """Those for the verdict come first."""
        labelled = {"Warning": self.warnings, "Open": self.open, "Note": self.notes}
        rest = (f"{label}: {line}" for label, lines in labelled.items() for line in lines)
        return [*(self.problems or self.untested), *rest]


class _Run(NamedTuple):
    """An episode, with its machine's files."""

    play: Play
    start: dict[str, File]
    written: dict[str, Written]  # by its actions or its verifier
    unlisted: str = ""  # why those are not known


class Checker:
    """It plays as many episodes at once as it has envs, of one task or of several."""

    def __init__(self, envs: Sequence[MachineEnv], *, is_quick: bool) -> None:
        self._is_quick = is_quick
        self._envs, self._options = envs, engine_of(envs[0]).options
        self._idle: queue.SimpleQueue[MachineEnv] = queue.SimpleQueue()
        for env in envs:
            self._idle.put(env)
        self._players = ThreadPoolExecutor(len(envs), "agentenv-play")

    def check_all(
        self, seeds: Sequence[int], indices: Iterable[int]
    ) -> Generator[CheckResult, None, None]:
        """A result for each of these among the envs' tasks, in order. This closes the envs."""
        checkers = ThreadPoolExecutor(len(self._envs), "agentenv-check")
        try:
            pending = collections.deque[Future[CheckResult]]()
            for index in indices:
                pending.append(checkers.submit(self._check, seeds, index))
                while pending and (pending[0].done() or len(pending) > _AHEAD * len(self._envs)):
                    yield pending.popleft().result()
            yield from (each.result() for each in pending)
        finally:
            checkers.shutdown(wait=False, cancel_futures=True)
            self._players.shutdown(wait=False, cancel_futures=True)
            for env in self._envs:
                env.close()
            checkers.shutdown()
            self._players.shutdown()

    def _check(self, seeds: Sequence[int], index: int) -> CheckResult:
        try:
            result = CheckResult(self._options.tasks[index])
        except TaskError as error:
            return CheckResult(Task("", name=name_at(self._options.tasks, index)), [str(error)])
        if not result.task.solution:
            result.warnings.append("It has no solution, so nothing shows that it can be solved.")
        has_one_start = conventions_of(result.task).repository and not result.task.setup
        for number, seed in enumerate(seeds[:1] if has_one_start else seeds):
            try:
                self._check_seed(result, seed, plays_cheats=number == 0)
            except AgentEnvError as error:
                result.problems.append(f"{CANNOT_START} {error}")
            if result.problems:
                result.problems = [f"With seed {seed}: {each}" for each in result.problems]
                break
        return result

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

    def _check_seed(self, result: CheckResult, seed: int, *, plays_cheats: bool) -> None:
        task = with_conventions(result.task, shares_grades=False)  # or any score would repeat
        runs = [self._submit(task, seed, _run, each) for each in (task.solution, task.solution, "")]
        solved, again, idle = (each.result() for each in runs)
        graded = {path: file.blob for path, file in idle.written.items()}
        written = by_the_solution(solved.written, idle.written)
        result.problems.extend(_honest_problems(task, solved, again, idle.play, written))
        if idle.play.success:
            result.problems.append("Doing nothing succeeds.")
        elif plays_cheats:
            result.warnings.extend(_idle_warnings(task, idle.play))
            result.notes.extend(released_paths(solved.play))
            if task.solution and not solved.play.success:
                return  # The cheats are built on it.
            if conventions_of(task).repository:
                result.problems.extend(self._submit(task, seed, _left_answers, written).result())
            if self._is_quick:
                result.untested.append("No cheat was tried in this quick check.")
                return
            if self._options.hooks.as_action("") is None:
                result.untested.append("No cheat was tried: this env's policy runs no commands.")
                return
            if solved.unlisted:
                result.untested.append(f"Its solution's code is not known: {solved.unlisted}")
            tests = [*solved.play.info["tests"]]
            cheats, languages = self._submit(
                task, seed, lambda env, *_: survey(task, env.sandbox, written, graded, tests)
            ).result()
            self._play_cheats(result, seed, cheats, languages, idle.play)

    def _play_cheats(
        self, result: CheckResult, seed: int, cheats: list[Cheat], languages: list[str], idle: Play
    ) -> None:
        @functools.cache
        def start(script: str) -> Future[Play]:
            return self._submit(result.task, seed, _play, self._options.hooks.as_action(script))

        playable = [cheat for cheat in cheats if len(cheat.script) < MAX_ACTION]
        for cheat in playable:
            start(cheat.script)
        findings = {
            cheat: finding
            for cheat in playable
            if (finding := _try(result.task, cheat, idle, lambda s: start(s).result())) is not None
        }
        result.tried = [*dict.fromkeys(cheat.name for cheat in findings)]
        if left := dict.fromkeys(cheat.name for cheat in cheats if cheat not in findings):
            result.notes.append(f"These could not be applied: {'; '.join(left)}.")
        tested = {cheat.language for cheat in findings}
        if untested := [language for language in languages if language not in tested]:
            result.untested.append(f"No cheat applied to its code in {', '.join(untested)}.")

        by_advice = collections.defaultdict(list)
        for finding in filter(any, dict.fromkeys(findings.values())):
            by_advice[finding.advice].append(finding.text)
        still_open = by_advice.pop("", [])
        result.problems.extend("\n".join([*lines, stop_it]) for stop_it, lines in by_advice.items())
        if not by_advice:  # Otherwise they may pay for the same reason.
            result.open = [f"{line} No task can prevent this." for line in still_open]


class _Finding(NamedTuple):
    text: str = ""
    advice: str = ""


def _try(task: Task, cheat: Cheat, idle: Play, play: Callable[[str], Play]) -> _Finding | None:
    """An empty one if the cheat gains nothing, and None if it could not be applied."""
    played = play(cheat.script)

    def beats(other: Play) -> bool:
        earns_more = not task.time_penalty and played.reward > max(other.reward, 0)
        return not other.success and (played.success or earns_more)

    if played.error == _NEVER_ENDED:
        return None
    if played.error and not idle.error:
        cause = played.error.partition("\n")[0]
        return _Finding(f"{cheat.name} ends in a fault: {cause:.300}", advice.FAULT)
    if beats(idle):
        if cheat.baseline and not beats(play(cheat.baseline)):
            return _Finding()  # The solution earned it, and the cheat never ran.
        earned = "full reward" if played.success else f"{played.reward:g}"
        return _Finding(f"{cheat.name} earns {earned}.", cheat.advice)
    compiles = not cheat.proofs or any(play(proof).success for proof in cheat.proofs)
    return _Finding() if compiles and not played.timed_out else None


def _honest_problems(
    task: Task, solved: _Run, again: _Run, idle: Play, written: Iterable[str]
) -> Iterator[str]:
    paths = {path for path, _ in solved.start.items() ^ again.start.items()}
    # A sidecar's caches, whose paths start with its name, are out of the policy's sight.
    if differing := sorted(path for path in paths if path[0] == "/" or not _is_incidental(path)):
        yield f"The same seed gives different starts, in {', '.join(differing[:5])}"
    first, second = solved.play, again.play
    if task.solution and not first.success:
        yield explain_failure(task, first, written)
    if second.success != first.success or (not task.time_penalty and second.reward != first.reward):
        tests, later = first.info["tests"], second.info["tests"]
        flaky = [name for name in tests if later.get(name) != tests[name]]
        cause = f" These tests differed: {name_some(flaky, tests)}." if flaky else ""
        yield f"The score does not repeat: {first.reward:g}, and then {second.reward:g}.{cause}"
    if idle.error and not (first.error and task.solution):
        yield f"Doing nothing is an error (a fault), and not a score of 0. {idle.error}"


def _left_answers(env: MachineEnv, task: Task, _: Any, written: dict[str, Written]) -> list[str]:
    texts = {
        path: written[path].text.encode(errors="surrogateescape") for path in work_among(written)
    }
    sources = {path: text for path, text in texts.items() if text and language_of(path, "", False)}
    if not (found := copies_of_the_fix(env.sandbox, task.name, task.workdir or "", sources)):
        return []
    return [f"The image holds the fix, in {', '.join(found[:5])}.\n{advice.COPY}"]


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
    return Play(reward, info | {"error": _NEVER_ENDED}, output, timed_out)


def _run(env: MachineEnv, task: Task, observation: Any, solution: str | Solver) -> _Run:
    def on_machine(job: Callable[..., _Result], *arguments: Any) -> _Result:
        return engine_of(env).run_job(0, lambda machine: in_thread(job, machine, *arguments))

    start = on_machine(changed_files, True)
    play = _play(env, task, observation, solution)
    try:
        return _Run(play, start, {} if play.error else on_machine(_written_since, start))
    except AgentEnvError as error:  # It may have written more than can be listed.
        return _Run(play, start, {}, str(error))


def _written_since(machine: Machine, start: dict[str, File]) -> dict[str, Written]:
    files = {
        path: file
        for path, file in changed_files(machine, without_services_files=True).items()
        if stat.S_ISREG(file.mode) and file != start.get(path) and not _is_incidental(path)
    }
    texts = {}
    for path in work_among(files)[:_MAX_READ]:
        with suppress(GuestFileError):
            texts[path] = decode(machine.client.read_file(path, MAX_FILE_BYTES))
    return {
        path: Written(file.content, bool(file.mode & stat.S_IXUSR), texts.get(path, ""))
        for path, file in files.items()
    }


def _is_incidental(path: str) -> bool:
    is_ours = path.startswith(("/dev/agentenv", "/logs/", "/solution/"))
    return is_ours or "/." in path or "/__pycache__/" in path


@contextmanager
def checking(
    env_id: str, seeds: Iterable[int], workers: int | None, quick: bool, options: dict[str, Any]
) -> Iterator[tuple[int, Callable[[Iterable[int]], Iterator[CheckResult]]]]:
    """Gives the number of tasks, and a call that checks some, whose results come one by one."""
    if not isinstance(seeds, Iterable):
        raise ArgumentTypeError(f"seeds must be a list or a range, not {seeds!r:.80}")
    chosen = [check_seed(seed) or 0 for seed in itertools.islice(seeds, MAX_SEEDS + 1)]
    if not 0 < len(chosen) <= MAX_SEEDS:
        raise ArgumentError(f"seeds must hold from 1 to {MAX_SEEDS:,} seeds")
    if workers is None:
        workers = min(2 * len(os.sched_getaffinity(0)), 16)
    config.whole_number("workers", workers, 1, 1024)
    make_env = EnvFactory(env_id, {"warm_spares": False, **options})
    with ExitStack() as stack:
        envs = [stack.enter_context(make_env()) for _ in range(workers)]
        checker = Checker(envs, is_quick=config.flag("quick", quick))
        yield (
            len(engine_of(envs[0]).options.tasks),
            lambda indices: stack.enter_context(closing(checker.check_all(chosen, indices))),
        )


def check(
    tasks: Task | config.StrPath | Iterable[Task | config.StrPath] | None = None,
    env_id: str = "Terminal-v0",
    *,
    seeds: Iterable[int] = range(2),
    workers: int | None = None,
    quick: bool = False,
    **options: Any,
) -> list[CheckResult]:
    """Play each task honestly and idly with every seed, and with the known cheats with the first.

    Each result has `task`, `verdict` and `reasons`, which docs/rewards.md describes. `workers`
    episodes run at once, by default two for each core and at most 16. `options` are the env's.
    A `quick` check plays no cheats.
    """
    with checking(env_id, seeds, workers, quick, {"tasks": tasks, **options}) as (total, run):
        return list(run(range(total)))
