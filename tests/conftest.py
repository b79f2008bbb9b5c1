import ctypes
import fcntl
import gc
import os
import platform
import signal
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

import agentenv
from agentenv._host.userns.files import remove_guest_files
from agentenv._host.userns.ids import choose_id_map
from agentenv.machines.firecracker import templates
from agentenv.machines.firecracker.host import find_firecracker, find_kernel, require_kvm
from agentenv.machines.namespace.cgroups import find_parents
from tests.s3 import location, s3, s3_server  # noqa: F401
from tests.support import AMPLE, EMULATED, Site, descendants, eventually, has_only_loopback

PR_SET_CHILD_SUBREAPER = 36
TRAINERS_FILES = ("SB3-", "torchinductor_")
EXCUSES = ("needs a newer Firecracker", "Linux 6.6")


def pytest_configure():
    # Orphans then become our children, where the leak check sees them.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # A run in the background inherits an ignored Ctrl-C.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_itemcollected(item):
    for suite in ("slow", "heavy"):
        if EMULATED and item.get_closest_marker(f"{suite}_when_emulated"):
            item.add_marker(suite)
    if item.get_closest_marker("heavy_if_slow") and item.get_closest_marker("slow"):
        item.add_marker("heavy")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Emulated hosts that run side by side each take a share."""
    index, count = map(int, os.environ.get("SHARE", "0/1").split("/"))
    items[:] = items[index::count]


def pytest_runtest_setup(item):
    if item.get_closest_marker("isolated") and not has_only_loopback():
        pytest.skip("Run this under tools/loopback-only, as root.")
    if item.get_closest_marker("firecracker"):
        try:
            require_kvm(), find_firecracker(), find_kernel(None)
        except agentenv.HostError as error:
            pytest.skip(str(error))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    strict = os.environ.get("CI") and platform.machine() == "x86_64"
    if report.skipped and strict and not any(each in str(report.longrepr) for each in EXCUSES):
        report.outcome, report.longrepr = "failed", f"CI allows no skip: {report.longrepr}"
    return report


@pytest.fixture(scope="session", autouse=True)
def promoted_default_image(request):
    """An emulated start from the common template takes seconds. Other images and sizes use it."""
    if EMULATED and any(test.get_closest_marker("firecracker") for test in request.session.items):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(templates, "PROMOTION_STARTS", 0)
            agentenv.Sandbox(backend="firecracker").close()


def _ownerless_cgroups():
    """One that is locked belongs to another run, or shows among our descriptors."""
    for parent in find_parents().values():
        for path in parent.glob("agentenv*"):
            with suppress(OSError), ExitStack() as stack:
                stack.callback(os.close, fd := os.open(path, os.O_RDONLY))
                fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
                yield path


def _holdings(temporary, test):
    descriptors = []
    for name in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):
            descriptors.append(os.readlink(f"/proc/self/fd/{name}"))
    mounts = Path("/proc/self/mountinfo").read_text().splitlines()
    return {
        "processes": descendants(),
        "descriptors": sorted(d for d in descriptors if not d.endswith(".ttf")),  # matplotlib's
        # Those in the folders of a suite that runs beside this one are not ours.
        "mounts": [m for m in mounts if "/pytest-of-" not in m or f"{temporary.parent}/" in m],
        "temporary files": [n for n in os.listdir(temporary) if not n.startswith(TRAINERS_FILES)],
        # Firecracker makes none, and the other backend's tests may be running beside it.
        "cgroups": set(() if test.get_closest_marker("firecracker") else _ownerless_cgroups()),
    }


@pytest.fixture(autouse=True)
def nothing_is_left(request, monkeypatch, tmp_path_factory):
    temporary = tmp_path_factory.mktemp("tmpdir")
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.delenv("AGENTENV_BACKEND", raising=False)
    monkeypatch.setenv("AGENTENV_ALIASES", str(tmp_path_factory.mktemp("aliases") / "aliases.toml"))
    before = _holdings(temporary, request.node)
    yield temporary
    if _holdings(temporary, request.node) != before:
        gc.collect()  # A snapshot holds its files for as long as anything refers to it.
        after = _holdings(temporary, request.node)
        new = after.pop("cgroups") - before.pop("cgroups")
        assert after == before
        # A suite that runs beside this one sweeps up those of the trainers that it has killed.
        eventually(lambda: not any(path.exists() for path in new))


@pytest.fixture(params=["namespace", pytest.param("firecracker", marks=pytest.mark.firecracker)])
def backend(request):
    return request.param


@pytest.fixture
def closing():
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def box(backend):
    with agentenv.Sandbox(backend=backend) as sandbox:
        yield sandbox


@pytest.fixture
def defaults(backend):
    """Options for an env whose task is quick to start, and passes on `submit yes`."""
    task = agentenv.Task("Say yes.", verify='test "$ANSWER" = yes')
    return {"backend": backend, "tasks": [task], "step_timeout": AMPLE}


@pytest.fixture
def make_env(defaults, closing):
    return lambda **options: closing(agentenv.make("Terminal-v0", **defaults | options))


@pytest.fixture
def make_envs(defaults, closing):
    return lambda size, **options: closing(
        agentenv.make_vec("Terminal-v0", size, **defaults | options)
    )


@pytest.fixture
def play(make_env):
    """Plays one episode of a task, and returns its last step."""
    env = make_env(warm_spares=False)

    def play(task, *actions, seed=None):
        env.reset(seed=seed, options={"task": task})
        return [env.step(action) for action in actions][-1]

    return play


@pytest.fixture(autouse=True)
def at_the_end(nothing_is_left):
    """Takes a call to make after the fixtures that a test names have closed, in any order."""
    with ExitStack() as stack:
        yield stack.callback


@pytest.fixture
def own_cache(monkeypatch, tmp_path_factory, at_the_end):
    """An empty cache. It has no Firecracker."""
    home = tmp_path_factory.mktemp("cache") / "home"
    monkeypatch.setenv("AGENTENV_HOME", str(home))
    monkeypatch.setenv("AGENTENV_BACKEND", "namespace")
    at_the_end(remove_guest_files, home, choose_id_map())
    return home


@pytest.fixture
def many_ids(backend):
    return backend == "firecracker" or choose_id_map().count > 1


@pytest.fixture
def site(tmp_path, closing):
    """A web server on loopback, for the files in `site.folder`."""
    return closing(Site(tmp_path / "site"))


@pytest.fixture(scope="session")
def inetd(tmp_path_factory):
    """A server for the default image, which has none."""
    path = tmp_path_factory.mktemp("inetd") / "inetd"
    source = Path(__file__).parent / "tasks/services/inetd.c"
    subprocess.run(["cc", "-Wall", "-Wextra", source, "-o", path], check=True)
    return path


@pytest.fixture
def make_family(closing):
    """An env of any family, on `namespace` unless it says otherwise."""

    def make(env_id, num_envs=None, **options):
        options = {"backend": "namespace", "step_timeout": AMPLE, "warm_spares": False} | options
        if num_envs:
            return closing(agentenv.make_vec(env_id, num_envs, **options))
        return closing(agentenv.make(env_id, **options))

    return make
