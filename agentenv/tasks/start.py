"""Turns a task into the launch spec of the machines that its episodes start on."""

import dataclasses
import hashlib
import posixpath
from collections.abc import Sequence

from agentenv.machines.guest.pipeline import Pipeline
from agentenv.machines.guest.profile import Profile
from agentenv.machines.guest.state import Service
from agentenv.machines.network.variables import proxy_variables
from agentenv.machines.provisioning.launch_spec import INSTRUCTION_SUFFIX, LaunchSpec, SetupStep
from agentenv.tasks import scripts
from agentenv.tasks.services import Services, neighbours_of, services_of
from agentenv.tasks.task import Files, Task, conventions_of, next_steps
from agentenv.tasks.uploads import stamp_of, upload

TESTS, LOGS = "/tests", "/logs/verifier"

# Every program and library that a verifier runs, and /etc, where ld.so.preload would go.
SYSTEM = ("/usr", "/etc", "/bin", "/sbin", "/lib", "/lib64")

_ACCOUNTS_TIMEOUT = 60
_INSTRUCTION_FILE = "/dev/shm/.agentenv-instruction"


@dataclasses.dataclass(frozen=True)
class _InstallFiles:
    """The part of a start that no seed changes."""

    profile: Profile
    accounts: Sequence[str]
    owner: str | None
    files: Files
    stamp: str  # so that a snapshot of the files as they once were is not taken for theirs
    prepare: str
    prepare_timeout: float

    def __call__(self, guest: Pipeline, seed: int) -> None:
        guest.set_profile(self.profile)
        folder = self.profile.directory
        if self.accounts:
            script = scripts.add_accounts(self.accounts)
            guest.run_script("Adding the accounts", script, _ACCOUNTS_TIMEOUT)
        upload(guest, self.files, folder)
        if self.owner:
            paths = (posixpath.relpath(posixpath.join(folder, path), folder) for path in self.files)
            tops = {path.split("/")[0] for path in paths} - {".."}
            script = scripts.give_to(self.owner, folder, sorted(tops))
            guest.run_script("Handing over the files", script, _ACCOUNTS_TIMEOUT)
        if self.prepare:
            guest.run_script("The preparation", self.prepare, self.prepare_timeout)


@dataclasses.dataclass(frozen=True)
class _StartServices:
    services: tuple[Service, ...]

    def __call__(self, guest: Pipeline, seed: int) -> None:
        guest.start_services(self.services)


@dataclasses.dataclass(frozen=True)
class _RunSetup:
    script: str
    timeout: float

    def __call__(self, guest: Pipeline, seed: int) -> None:
        # So that the same seed gives the same start, and the start does not give the seed away.
        script = f"RANDOM={int.from_bytes(hashlib.sha256(b'%d' % seed).digest()[:3])}; "
        script += (
            f"export INSTRUCTION_FILE={_INSTRUCTION_FILE}; : >$INSTRUCTION_FILE; {self.script}"
        )
        guest.run_script(f"The set-up, with seed {seed},", script, self.timeout, seed)
        guest.read_text(INSTRUCTION_SUFFIX, _INSTRUCTION_FILE, "$INSTRUCTION_FILE")
        guest.remove(_INSTRUCTION_FILE)


@dataclasses.dataclass(frozen=True)
class _MakeOpenFolder:
    """Harbor uploads a solution as root. Ours is an action, which any user must be able to take."""

    path: str

    def __call__(self, guest: Pipeline, seed: int) -> None:
        guest.make_directories([self.path], 0o777)


@dataclasses.dataclass(frozen=True)
class _Remove:
    path: str

    def __call__(self, guest: Pipeline, seed: int) -> None:
        guest.remove(self.path)


@dataclasses.dataclass(frozen=True)
class _StartShell:
    profile: Profile
    read_only: tuple[str, ...]
    driver: str = ""
    timeout: float = 0
    reads_startup_files: bool = True

    def __call__(self, guest: Pipeline, seed: int) -> None:
        # An image may lack these, and then the policy must not be the one to make them.
        guest.make_directories(path for path in self.read_only if path in (TESTS, LOGS, *SYSTEM))
        guest.set_profile(self.profile)  # Only now is its user sure to exist.
        guest.start_shell(self.read_only, startup_files=self.reads_startup_files)
        if self.driver:
            guest.start_driver(self.driver, self.timeout)


def _keep_shell(guest: Pipeline, seed: int) -> None:
    if not guest.state.has_shell:
        guest.start_shell()


def _fix_names(guest: Pipeline, seed: int) -> None:
    if guest.state.has_name_server:
        guest.fix_names()


def record_system(guest: Pipeline, seed: int) -> None:
    """The last step for a machine on which a verifier will run."""
    guest.record_system()


def _plain_profile(base: LaunchSpec) -> Profile:
    profile = Profile.of(base.machine.image.settings)
    return profile.with_variables(proxy_variables(base.network, "agent"))


def _task_profile(task: Task, base: LaunchSpec) -> Profile:
    proxy = proxy_variables(base.network, "agent", neighbours_of(task))
    profile = _plain_profile(base).with_variables({**proxy, **task.env})
    if not task.workdir:
        return profile
    folder = posixpath.join(base.machine.image.settings.workdir or "/", task.workdir)
    return profile._replace(directory=posixpath.normpath(folder))


def _hidden(task: Task) -> tuple[str, ...]:
    """The mount point of the tests, which the policy must not move."""
    return (TESTS,) if any(each.tests for each in (task, *next_steps(task))) else ()


def _policy_profile(task: Task, base: LaunchSpec) -> Profile:
    profile = _task_profile(task, base)
    return profile._replace(user=task.user or profile.user)


def _build_prelude(task: Task, base: LaunchSpec) -> str:
    return scripts.network_prelude(base.network, "build", neighbours_of(task))


def _setup_steps(task: Task, base: LaunchSpec) -> list[SetupStep]:
    if not task.setup:
        return []
    script = _build_prelude(task, base) + task.setup
    conventions = conventions_of(task)
    facts = scripts.image_facts(base.machine.image.settings) if conventions.tells_image else ""
    setup = _RunSetup(facts + script, task.setup_timeout)
    if conventions.solution_folder and _policy_profile(task, base).user not in ("", "0", "root"):
        return [_MakeOpenFolder(conventions.solution_folder), setup]
    return [setup]


def _installation(
    task: Task, base: LaunchSpec, services: Services, is_kept: bool
) -> list[SetupStep]:
    profile, lay_out = _task_profile(task, base), services.lay_out
    has_content = task.accounts or task.files or task.prepare or lay_out or services.others
    if not has_content and profile == _plain_profile(base):
        return []
    sources = [*task.files.values(), *(lay_out.sources if lay_out else ())]
    install = _InstallFiles(
        profile,
        task.accounts,
        task.user if task.user in task.accounts else None,
        task.files,
        stamp_of(sources) if is_kept else "",
        task.prepare and _build_prelude(task, base) + task.prepare,
        task.prepare_timeout,
    )
    return [lay_out, install] if lay_out else [install]


def _needs_record(task: Task) -> bool:
    """Whether a script with every power follows the policy on its machine."""
    has_own_machine = task.artifacts or task.verify_image
    return bool(next_steps(task) or (task.verify.strip() and not has_own_machine))


def launch_spec_for(
    task: Task, base: LaunchSpec, read_only: Sequence[str], driver: str, last: SetupStep | None
) -> LaunchSpec:
    """The steps that no seed changes come first, so that they can go in a snapshot."""
    profile, services = _policy_profile(task, base), services_of(task, base.machine)
    read_only = (*task.read_only, *services.read_only, *read_only, *_hidden(task))
    shell = _StartShell(profile, tuple(dict.fromkeys(read_only)), driver, task.prepare_timeout)
    setup = _setup_steps(task, base)

    keeps_processes, has_sidecars = base.machine.keeps_processes, bool(services.layout.sidecars)
    starts_slowly = driver or has_sidecars or any("health" in s for s in task.services.values())
    is_kept = bool(task.prepare or services.databases or (keeps_processes and starts_slowly))
    shared = _installation(task, base, services, is_kept)
    # Without its processes, only a database is sure to start again as it was.
    late = services.others if has_sidecars and not keeps_processes else ()
    if early := services.databases + (() if late else services.others):
        shared.append(_StartServices(early))
    own: list[SetupStep] = [*setup, shell]
    if driver and keeps_processes:
        shared, own = [*shared, shell], setup
    elif driver:
        own = [shell, *setup]
    elif not (shared or setup or read_only or last) and profile == _plain_profile(base):
        own = [_keep_shell] if task.verify.strip() else []  # That of a clean machine will do.
    if late:
        own.insert(0, _StartServices(late))
    if repository := conventions_of(task).repository:
        own[:0] = map(_Remove, repository.hidden)
    if last:
        own.append(last)
    if base.network.verifier:
        own.append(_fix_names)
    if _needs_record(task):
        own.append(record_system)
    if is_kept:
        return base._replace(prepare=tuple(shared), setup=tuple(own))
    return base._replace(setup=(*shared, *own))


def begin_next_step(guest: Pipeline, step: Task, base: LaunchSpec, seed: int) -> None:
    """Take the machine of a task with steps on to this one. Its processes keep running."""
    guest.clear_answer()
    before, profile = guest.state.profile, _policy_profile(step, base)
    upload(guest, step.files, profile.directory)
    for setup in _setup_steps(step, base):
        setup(guest, seed)
    if profile.user != before.user:
        guest.set_profile(before._replace(user=profile.user))
        guest.end_shell()


def clean_start_of(task: Task, played: LaunchSpec) -> LaunchSpec:
    """A new start of the same episode, on which its artifacts are graded."""
    steps = [step for step in played.setup if not isinstance(step, _Remove)]
    if conventions_of(task).repository:  # Its set's script activates what it needs.
        steps = [
            dataclasses.replace(step, reads_startup_files=False)
            if isinstance(step, _StartShell)
            else step
            for step in steps
        ]
    return played._replace(setup=(*steps, record_system))


def verifier_launch_spec_for(task: Task, base: LaunchSpec) -> LaunchSpec:
    """For a verifier's own machine. It has a policy's container too, for `untrusted`."""
    read_only = [path for path in task.read_only if path in (LOGS, *SYSTEM)]
    shell = _StartShell(_task_profile(task, base), (*read_only, *_hidden(task)))
    return base._replace(setup=(shell, _fix_names, record_system))
