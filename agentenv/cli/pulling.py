"""Gets many images into the cache at once: those that are named, and those of tasks."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from agentenv._host import config
from agentenv._host.network_rules import Allowlist
from agentenv._host.text_files import TABLE_SUFFIXES, read_table
from agentenv._host.threads import in_daemon_thread
from agentenv.builder.recipes import Recipe
from agentenv.engine.security_policy import SecurityPolicy
from agentenv.errors import AgentEnvError, TaskError
from agentenv.images.cache import catalog, store
from agentenv.sandbox.resolution.images import DOCKERFILE_NAMES
from agentenv.sandbox.resolution.machines import image_for
from agentenv.tasks.loading import is_rows_file, load_tasks, name_at
from agentenv.tasks.services import sidecar_images
from agentenv.tasks.task import Task

_IN_IMAGE_FOLDERS = {*DOCKERFILE_NAMES, "oci-layout", "manifest.json", "bin", "usr"}


class Pulled(NamedTuple):
    """Each by the name of an image, or of a task that could not be read."""

    ids: dict[str, str]
    failed: dict[str, str]
    evicted: list[str]  # by later ones of the same pull


class _Wanted(NamedTuple):
    vm: config.VmConfig
    network: Allowlist | None


def _names_tasks(source: str) -> bool:
    if os.path.isfile(source):
        is_table = Path(source).suffix.lower() in TABLE_SUFFIXES
        is_task = is_table and not read_table(Path(source)).keys() <= set(Recipe._fields)
        return is_task or is_rows_file(Path(source))
    if not os.path.isdir(source):
        return False
    names = set(os.listdir(source))
    if names & _IN_IMAGE_FOLDERS:
        return any(f"task{suffix}" in names for suffix in TABLE_SUFFIXES)
    with suppress(TaskError):
        return bool(load_tasks(source))
    return False


def _read_tasks(paths: Iterable[str], parsers: object, failed: dict[str, str]) -> Iterable[Task]:
    for path in paths:
        tasks = load_tasks(path, parsers=parsers)
        for index in range(len(tasks)):
            try:
                yield tasks[index]
            except TaskError as error:
                failed[name_at(tasks, index)] = str(error)


def pull_all(
    sources: Sequence[str],
    task_paths: Sequence[str],
    backend: str,
    policy: SecurityPolicy,
    parsers: object,
) -> Pulled:
    """One that fails does not stop the others."""
    ids: dict[str, str] = {}
    failed: dict[str, str] = {}
    task_paths = [*task_paths, *filter(_names_tasks, sources)]
    wanted = {
        name: _Wanted(config.VmConfig(backend=backend, image=name), policy.network.build)
        for name in sources
        if name not in task_paths
    }
    for task in _read_tasks(task_paths, parsers, failed):
        for name in map(
            str, filter(None, (task.image, task.verify_image, *sidecar_images(task).values()))
        ):
            vm = config.VmConfig.take_from({**task.limits, "backend": backend, "image": name})
            wanted.setdefault(name, _Wanted(vm, policy.network_for(task).build))

    pending = iter(wanted)  # shared by the workers

    def work() -> None:
        for name in pending:
            try:
                ids[name] = image_for(*wanted[name]).id
            except AgentEnvError as error:
                failed[name] = str(error)
            bar.update()

    with tqdm(total=len(wanted), disable=None, leave=False, unit="image") as bar:
        for worker in [in_daemon_thread(work) for _ in range(store.MAX_AT_ONCE)]:
            worker.result()
    in_order = {name: ids[name] for name in wanted if name in ids}
    evicted = [name for name in in_order if not catalog.own().image(ids[name])]
    return Pulled(in_order, failed, evicted)
