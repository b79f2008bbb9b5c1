"""Plays a fixed list of episodes to their ends, so that short ones are never over-counted."""

import collections
import inspect
import tempfile
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from agentenv._host import config
from agentenv._host.storage import OwnedDirectory
from agentenv.engine.info_buffer import StepResult
from agentenv.engine.request import EpisodeRequest
from agentenv.engine.vector.single import MachineEnv, check_seed, engine_of, last_actions
from agentenv.envs.registration import EnvFactory
from agentenv.errors import ArgumentError, ArgumentTypeError, ImageError, MachineError, TaskError
from agentenv.evaluation.recorded_episode import RecordedEpisode, Seat, SingleRecord
from agentenv.evaluation.recording import describe
from agentenv.evaluation.statistics import SUMMARISED, summarise
from agentenv.evaluation.trajectories import Row, Writer, group_of_attempts, read_rows
from agentenv.tasks.loading import name_at
from agentenv.tasks.task import Solver, Task

Policy = Callable[[Any], Any] | str
Moves = Generator[Any, Any, None]
Jobs = collections.deque[tuple[int, int, int]]  # each a task's index, a seed and an attempt

MAX_EPISODES = 10_000_000


def moves_of(solution: str | Solver | None, first: Any) -> Moves:
    """It submits in the end, if its actions did not."""
    if callable(solution):
        yield from solution(first)
    elif solution:
        yield solution
    yield "submit"


def _moves(policy: Policy, env: MachineEnv, task: Task, first: Any) -> Moves:
    yield from _own_moves(policy, env, task, first)
    for action in last_actions(env):  # noqa: UP028 (a list's iterator has no `send`)
        yield action


def _own_moves(policy: Policy, env: MachineEnv, task: Task, first: Any) -> Moves:
    if policy == "solution":
        yield from moves_of(task.solution, first)
        return
    decide: Any = (lambda _: env.action_space.sample()) if policy == "random" else policy
    if inspect.isgenerator(action := decide(first)):
        yield from moves_of(lambda _: action, first)
        return
    while True:
        action = decide((yield action))


def _play(
    policy: Policy, env: MachineEnv, writer: Writer, index: int, seed: int, attempt: int
) -> None:
    tasks = engine_of(env).options.tasks
    name, began = name_at(tasks, index), time.monotonic()
    about, group = {"task": name, "seed": seed}, group_of_attempts(name, seed)
    try:
        task = tasks[index]
        if policy == "solution" and not task.solution:
            raise TaskError(f"The task {task.name!r} has no solution")
        observation, _ = env.reset(seed=seed, options={"task": task})
    except (TaskError, ImageError, MachineError) as error:
        info, seconds = StepResult.failed_start(error)._asdict(), time.monotonic() - began
        RecordedEpisode.new(writer, Seat(), about, group=group).finish(
            "", "", 0, True, info, seconds
        )
        return
    env.action_space.seed(seed + (attempt << 64))
    record, sent = SingleRecord(writer, engine_of(env)), None
    with closing(record), closing(_moves(policy, env, task, observation)) as moves:
        record.start(observation, about, began, seed, group)
        while True:
            action = moves.send(sent)
            sent_at, step = time.monotonic(), env.step(action)
            record.add(action, step, sent_at)
            sent, _, terminated, truncated, _ = step
            if terminated or truncated:
                return


def _recorded(folder: Path, wanted: Iterable[tuple[str, int]], attempts: int) -> Iterator[Row]:
    """The first attempts at the wanted problems, with only the columns that are summarised."""
    left = dict.fromkeys(wanted, attempts)
    for episode in read_rows(folder):
        if left.get(problem := (episode["task"], episode["seed"])):
            left[problem] -= 1
            yield {key: episode[key] for key in SUMMARISED}


def evaluate(
    policy: Policy,
    env_id: str = "Terminal-v0",
    *,
    seeds: Iterable[int] = range(4),
    attempts: int = 1,
    workers: int = 1,
    path: config.StrPath | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Play every task with every seed, `attempts` times. docs/evaluation.md describes the result.

    `policy` maps an observation to an action, or is a generator function like a task's solution, or
    is "solution" or "random". Each of the `workers` calls it from a thread of its own. With a
    `path`, the episodes are recorded there, and those already there are not played again.
    """
    if not callable(policy) and policy not in ("solution", "random"):
        raise ArgumentError(
            f'The policy must be "solution", "random" or a function, not {policy!r:.80}'
        )
    if not isinstance(seeds, Iterable):
        raise ArgumentTypeError(f"seeds must be a list or a range, not {seeds!r:.80}")
    config.whole_number("attempts", attempts, 1, 1000)
    config.whole_number("workers", workers, 1, 1024)
    make_env = EnvFactory(env_id, options)

    with ExitStack() as stack:
        envs = [stack.enter_context(make_env()) for _ in range(workers)]
        problems = _list_problems(envs[0], seeds, attempts)
        if path is None:
            path = stack.enter_context(OwnedDirectory(Path(tempfile.gettempdir()))).path
        about = describe(envs[0].spec) | {"policy": _name_of(policy)}
        writer = stack.enter_context(closing(Writer(config.as_path("path", path), about)))

        done = collections.Counter(
            (e["task"], e["seed"]) for e in _recorded(writer.folder, problems, attempts)
        )
        jobs = collections.deque(
            (index, key[1], attempt)
            for key, index in problems.items()
            for attempt in range(done[key], attempts)
        )
        total = len(problems) * attempts
        bar = stack.enter_context(
            tqdm(total=total, initial=done.total(), disable=None, leave=False, unit="episode")
        )

        def work(env: MachineEnv) -> None:
            while job := _take(jobs):
                _fetch_ahead(env, jobs, workers)
                _play(policy, env, writer, *job)
                bar.update()

        with ThreadPoolExecutor(workers, "agentenv-eval") as threads:
            try:
                for finished in as_completed([threads.submit(work, env) for env in envs]):
                    finished.result()
            except BaseException:
                jobs.clear()
                writer.close()  # first, so that no episode that we cut short is kept as a fault
                for env in envs:
                    env.close()
                raise
        return summarise(_recorded(writer.folder, problems, attempts)) | {"resumed": done.total()}


def _name_of(policy: Policy) -> str:
    named: Any = policy if hasattr(policy, "__qualname__") else type(policy)
    return policy if isinstance(policy, str) else f"{named.__module__}:{named.__qualname__}"


def _fetch_ahead(env: MachineEnv, jobs: Jobs, workers: int) -> None:
    """The image of the job that is due once each worker has finished one."""
    engine = engine_of(env)
    with suppress(IndexError, TaskError):
        index, seed, _ = jobs[workers - 1]
        engine.fetch_images(0, EpisodeRequest(seed, engine.options.tasks[index]))


def _take(jobs: Jobs) -> tuple[int, int, int] | None:
    try:
        return jobs.popleft()
    except IndexError:
        return None


def _list_problems(
    env: MachineEnv, seeds: Iterable[int], attempts: int
) -> dict[tuple[str, int], int]:
    """Each task's index, by its name and a seed. A seed goes through all tasks before the next."""
    tasks = engine_of(env).options.tasks
    names = [name_at(tasks, index) for index in range(len(tasks))]
    if repeated := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise ArgumentError(f"Each task needs its own name, unlike {repeated[0]!r}")
    problems: dict[tuple[str, int], int] = {}
    for seed in seeds:
        problems |= {(name, check_seed(seed) or 0): index for index, name in enumerate(names)}
        if len(problems) * attempts > MAX_EPISODES:
            raise ArgumentError(f"That is more than {MAX_EPISODES:,} episodes")
    if not problems:
        raise ArgumentError("seeds is empty")
    return problems
