"""An episode's sandbox on Ray passes the tests of a local one, and those of its own."""

import hashlib
import os
import signal
import socket
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import agentenv
from tests.engine.vector import test_episode_sandbox as episodes
from tests.sandbox import test_file_calls as files
from tests.sandbox import test_forward as ports
from tests.sandbox import test_processes as processes
from tests.sandbox.test_forward import serve, server_program  # noqa: F401 (fixtures)
from tests.support import AMPLE, SLEEPERS, eventually
from tests.tasks.steps_task import write_steps_task

pytestmark = [pytest.mark.isolated, pytest.mark.filterwarnings("ignore")]

TASK = agentenv.Task("", verify='test "$ANSWER" = yes')


def share(module, *but):
    """Run its tests here too, with this module's fixtures."""
    names = {name for name in vars(module) if name.startswith("test_")}
    assert names >= set(but)
    globals().update({name: getattr(module, name) for name in sorted(names - set(but))})


# Those left out need a pool, a `Sandbox`'s own powers, or no machine.
share(episodes, "test_a_call_wakes_an_env_that_its_pool_has_paused")
share(files, "test_a_lying_archive_stays_inside_the_target", "test_a_lying_listing_is_refused")
share(
    ports,
    "test_a_closed_port_resets_its_client_and_the_forward_follows_a_reset",
    "test_the_guides_web_server_and_a_websocket",
)
share(
    processes,
    "test_a_scripts_time_out_ends_its_daemons_too",
    "test_closing_ends_the_calls_of_other_threads",
    "test_a_request_leads_nowhere_that_the_policy_cannot_go",
    "test_calls_on_the_shells_channel_take_turns",
)


class Single:
    """The first env of a vector env, with a single env's calls."""

    def __init__(self, envs, task=None):
        self.envs, self.task, self.unwrapped = envs, task, self

    def reset(self, seed=None):
        self.envs.reset(seed=seed, options={"task": self.task} if self.task else None)

    def step(self, action):
        self.envs.send([action], [0])
        return tuple(column[0] for column in self.envs.recv()[:4])

    @property
    def sandbox(self):
        return self.envs.sandbox(0)


def on_node(envs, function, env_id=0):
    """The result of `function(actor)` on that env's node."""
    return envs._remote._router.homes[env_id].ask("__ray_call__", function)


def waiting_calls(envs):
    return on_node(envs, lambda actor: len(actor._relay._tasks))


@pytest.fixture
def backend():
    return "namespace"


@pytest.fixture(scope="module")
def envs(nodes):
    """Shared, since making one takes seconds."""
    from agentenv import distributed

    options = {"backend": "namespace", "step_timeout": AMPLE, "max_episode_steps": None}
    with distributed.make_vec(
        "Terminal-v0", 2, tasks=[TASK], warm_spares=False, **options
    ) as shared:
        yield shared


@pytest.fixture
def box(envs, backend):
    (env := Single(envs)).reset()
    box = env.sandbox
    box.run = lambda command: SimpleNamespace(output=env.step(command)[0])
    box.snapshot = lambda processes: envs.fork(0, [1], processes=processes)
    yield box
    eventually(lambda: not waiting_calls(envs))


@pytest.fixture
def make_env(envs, make_remote, backend):
    def make(tasks, warm_spares=False, **options):
        return Single(make_remote(1, tasks=tasks, **options)) if options else Single(envs, *tasks)

    return make


@pytest.fixture
def make_envs(make_remote, monkeypatch, backend):
    def kill_machine(envs, env_id):
        def kill(actor):
            (process := actor._engine.episode(env_id).machine.process).kill()
            return process.has_exited(AMPLE)

        assert on_node(envs, kill, env_id)

    monkeypatch.setattr(episodes, "kill_machine", kill_machine)
    return lambda size: make_remote(size, tasks=[TASK])


def test_a_stale_one_reaches_no_later_episode_of_the_same_id(envs):
    envs.reset(options={"episode_id": ["same", "other"]})
    old, threads = envs.sandbox(0), ThreadPoolExecutor()
    with threads, old.spawn(["cat"]) as process, old.forward(8000) as port:
        waiting = threads.submit(process.wait)
        eventually(lambda: waiting_calls(envs))
        envs.reset(options={"episode_id": ["same", "other"]})
        for call in (waiting.result, lambda: process.stdin.write("x")):
            with pytest.raises(agentenv.UsageError, match="closed or reset"):
                call()
        with (
            pytest.raises(ConnectionResetError),
            socket.create_connection(("127.0.0.1", port)) as c,
        ):
            c.recv(1)
    old._episode.streams.is_closed = False  # as for a call that was already on its way
    with pytest.raises(agentenv.UsageError, match="closed or reset"):
        old.write("late", "")
    assert (envs.sandbox(0).episode_id, envs.sandbox(0).listdir()) == ("same", [])


def test_it_follows_a_fork_to_another_node(envs):
    envs.reset()
    assert len(set(envs.nodes)) == 2
    source, replaced = envs.sandbox(0), envs.sandbox(1)
    source.write("word", "before")
    envs.fork(0, [1])
    source.write("word", "after")
    assert [envs.sandbox(env_id).read("word") for env_id in (0, 1)] == [b"after", b"before"]
    assert envs.sandbox(1).episode_id not in (source.episode_id, replaced.episode_id)
    with pytest.raises(agentenv.UsageError, match="episode is gone"):
        replaced.read("word")


def test_a_tasks_next_step_forgets_the_submission(envs, nodes):
    (task,) = agentenv.load_tasks(write_steps_task(nodes.private / "steps"))
    (env := Single(envs, task)).reset()
    box = env.sandbox
    box.exec(next(iter(task.solution(""))))
    assert box.submitted
    assert (env.step("true")[2], box.submitted, box.exec("true").exit_code) == (False, False, 0)


def test_more_waiting_calls_than_the_actor_has_threads_delay_no_step(envs, box):
    with ThreadPoolExecutor(100) as threads, box.spawn(["sleep", "999"]) as process:
        waits = [threads.submit(process.wait) for _ in range(100)]
        eventually(lambda: waiting_calls(envs) == 100)
        assert (box.run("echo step").output, box.exec("echo call").stdout) == ("step\n", b"call\n")
        process.close()
        assert {wait.result() for wait in waits} == {-signal.SIGKILL}


def test_an_interrupt_kills_the_process(box):
    def interrupt():
        eventually(lambda: box.listdir())
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with ThreadPoolExecutor() as threads, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        threads.submit(interrupt)
        box.exec(">begun; sleep 999")
    eventually(lambda: not box.run(SLEEPERS).output)


def test_an_interrupted_read_loses_no_output(envs, box):
    def interrupt():
        eventually(lambda: waiting_calls(envs))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with box.spawn("read; seq 999999") as process, ThreadPoolExecutor() as threads:
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            threads.submit(interrupt)
            process.stdout.read(1)
        process.stdin.write("\n")
        assert list(map(int, process.stdout)) == list(range(1, 1_000_000))


def test_large_data_travels_in_batches(box, nodes):
    data, source, back = os.urandom(60 << 20), nodes.private / "large", nodes.private / "back"
    source.write_bytes(data)
    tracemalloc.start()
    box.upload(source, "large")
    box.download("large", back)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(data) / 2
    assert hashlib.md5(back.read_bytes()).digest() == hashlib.md5(data).digest()
    done = box.exec("tee /dev/stderr", input=(part := data[: 9 << 20]))
    assert (done.stdout == part, done.stderr == part) == (True, True)
    assert box.exec("exec <&-; head -c 9M large", input=part).stdout == part


def test_closing_the_env_ends_its_calls(make_remote):
    (envs := make_remote(1, tasks=[TASK])).reset()
    box = envs.sandbox(0)
    with ThreadPoolExecutor() as threads:
        running = threads.submit(box.exec, "sleep 999")
        eventually(lambda: waiting_calls(envs))
        envs.close()
        for call in (running.result, box.listdir):
            with pytest.raises(agentenv.UsageError, match=r"gone|closed"):
                call()


@pytest.mark.parametrize("lose", ["kill", pytest.param("cut", marks=pytest.mark.heavy)])
def test_a_lost_node_fails_only_its_own_calls(make_remote, nodes, lose):
    (envs := make_remote(2, tasks=[TASK])).reset()
    box, victim = envs.sandbox(0), envs.nodes[0]
    with ThreadPoolExecutor() as threads, box.spawn(["cat"]) as process:
        calls = [threads.submit(box.exec, "sleep 999"), threads.submit(process.stdout.read)]
        eventually(lambda: waiting_calls(envs) == 2)
        getattr(nodes, lose)(victim)
        assert envs.sandbox(1).exec("echo here").stdout == b"here\n"
        for call in (box.listdir, *(each.result for each in calls)):
            with pytest.raises(agentenv.MachineError, match=f"{victim[:12]} was lost"):
                call()
    assert envs.step(["true"] * 2)[3].tolist() == [True, False]
    with pytest.raises(agentenv.UsageError, match="no machine"):
        envs.sandbox(0)
    if lose == "cut":
        nodes.kill(victim)
    nodes.add()
