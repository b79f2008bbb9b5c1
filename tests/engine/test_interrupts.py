"""Ctrl-C, other signals and stops of the trainer."""

import os
import signal
import sys
import threading
import time

import numpy as np
import pytest

import agentenv
from agentenv import Task
from agentenv._core import channel
from agentenv.machines.usage import machine_metrics
from tests.support import AMPLE, agent_pid, descendants, eventually, machine_of, start_python

TASK = Task(
    "Say yes.",
    setup="echo yes >word",
    verify='test "$ANSWER" = "$(<word)"',
    reward=lambda outcome: outcome.score * (outcome.read("word") == b"yes\n"),
)


def start_steps(envs):
    envs.reset()
    envs.send(["submit yes", "exit"])


def end_one(envs):
    envs.reset()
    envs.step(["submit yes", ""])


# Each as what comes first, and the call that is interrupted.
CALLS = {
    "reset": (start_steps, lambda envs: envs.reset()),
    "reset of a group": (end_one, lambda envs: envs.reset(seed=1, options={"group_size": 2})),
    "step": (end_one, lambda envs: envs.step(["echo hi", "submit yes"])),
    "recv": (start_steps, lambda envs: envs.recv(2)),
    "fork": (lambda envs: envs.reset(), lambda envs: envs.fork(0, [1])),
}


def interrupt_at_a_new_line(call, seen):
    """Raise KeyboardInterrupt at the first line that is not in `seen`. Returns that line."""
    struck = []

    def trace(frame, event, _):
        line = frame.f_code.co_filename, frame.f_lineno
        if event == "line" and line not in seen and line[0] != __file__:
            seen.add(line)
            struck.append(line)
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return struck[0]
    finally:
        sys.settrace(None)
    assert not struck, "The interrupt was swallowed."
    return None


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *(
            pytest.param(name, "NextStep", marks=pytest.mark.slow)
            for name in ("reset", "step", "recv", "fork")
        ),
        pytest.param("reset of a group", "NextStep", marks=pytest.mark.heavy),
        pytest.param("recv", "SameStep", marks=pytest.mark.heavy),
    ],
)
def test_a_keyboard_interrupt_at_every_line(name, mode):
    """The trainer's thread runs the same lines on both backends."""
    (prepare, call), seen = CALLS[name], set()
    options = {"backend": "namespace", "tasks": [TASK], "step_timeout": AMPLE}
    with agentenv.make("Terminal-v0", **options, warm_spares=False):  # It keeps the launcher.
        held, line = (descendants(), len(os.listdir("/proc/self/fd"))), True
        while line:
            with agentenv.make_vec("Terminal-v0", 2, autoreset_mode=mode, **options) as envs:
                prepare(envs)
                line = interrupt_at_a_new_line(lambda: call(envs), seen)
                if in_flight := envs._engine.table.pending_count:
                    assert len(envs.recv(2, timeout=AMPLE)[0]) == in_flight, line
                assert envs.reset()[0] == ("Say yes.",) * 2, line
                assert envs.step(["submit yes", "submit no"])[1].tolist() == [1, 0], line
                eventually(lambda: len(machine_metrics._seen) <= 4)  # two envs, and their spares
            assert (descendants(), len(os.listdir("/proc/self/fd"))) == held, line
    assert len(seen) > 100


def test_an_interrupt_in_a_reward_callable_loses_nothing(make_envs):
    interrupts = [KeyboardInterrupt]

    def reward(outcome):
        if outcome.answer == "second" and interrupts:
            raise interrupts.pop()
        return len(outcome.answer)

    envs = make_envs(3, tasks=[Task("", reward=reward)], warm_spares=False)
    envs.reset()
    with pytest.raises(KeyboardInterrupt):
        envs.step(["submit first", "submit second", "echo third"])
    texts, rewards, *_, info = envs.recv(3)
    results = dict(zip(info["env_id"], zip(texts, rewards, strict=True), strict=True))
    assert results == {0: ("", 5), 1: ("", 6), 2: ("third\n", 0)}


def test_a_reward_callable_may_reset_another_env():
    def reward(outcome):
        return envs.reset(options={"reset_mask": np.array([False, True])})[0][1] == "Go."

    with agentenv.make_vec(
        "Terminal-v0", 2, backend="namespace", tasks=[Task("Go.", reward=reward)]
    ) as envs:
        envs.reset()
        envs.send(["submit"], [0])
        assert envs.recv()[1].tolist() == [1]


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize("is_async", [False, True])
def test_an_exit_in_the_background_is_a_fault(kind, is_async):
    def reward(outcome):
        raise kind

    async def judge(outcome):
        reward(outcome)

    task = Task("", reward=judge if is_async else reward)
    with agentenv.make("Terminal-v0", backend="namespace", tasks=[task], reward_workers=1) as env:
        for _ in range(2):
            env.reset()
            assert kind.__name__ in env.step("submit")[4]["error"]


def test_a_finalizer_may_close_an_env_on_the_schedulers_thread():
    with agentenv.Sandbox(backend="namespace") as other:
        held, pool = descendants(), agentenv.Pool("Terminal-v0", 1, backend="namespace")
        box = agentenv.Sandbox(backend="namespace")
        for closed in (pool, box):
            other._provisioner.jobs.scheduler.post(closed.close)
        eventually(lambda: descendants() == held and not agentenv._host.scheduler._closing)
        other.reset()


@pytest.fixture
def profiler():
    """A signal for this thread every 10 ms."""
    previous, done = signal.signal(signal.SIGUSR1, lambda *_: None), threading.Event()

    def tick(thread=threading.get_ident()):  # noqa: B008
        while not done.wait(0.01):
            signal.pthread_kill(thread, signal.SIGUSR1)

    (ticker := threading.Thread(target=tick)).start()
    yield
    done.set()
    ticker.join()
    signal.signal(signal.SIGUSR1, previous)


@pytest.mark.slow_when_emulated
def test_a_deadline_holds_under_a_periodic_signal(box, monkeypatch, profiler):
    monkeypatch.setattr(channel, "GRACE_SECONDS", 0.2)
    os.kill(agent_pid(box._machine), signal.SIGSTOP)
    with pytest.raises(agentenv.MachineError, match="stopped answering"):
        box.run("true", 0.2)


def test_a_steps_deadline_holds_under_a_periodic_signal(monkeypatch, profiler):
    monkeypatch.setattr(channel, "GRACE_SECONDS", 0.2)
    with agentenv.make("Terminal-v0", backend="namespace", step_timeout=0.2) as env:
        env.reset()
        os.kill(agent_pid(machine_of(env)), signal.SIGSTOP)
        assert env.step("true")[4]["error"] == "The machine stopped answering"


@pytest.mark.slow
@pytest.mark.heavy_when_emulated
def test_a_stop_of_the_trainer_is_not_the_guests_silence(backend):
    """The trainer stops itself once the guest has the command, for longer than the deadline."""
    code = f"""
        import agentenv, os, signal, threading
        from agentenv._core import channel
        from tests.support import agent_pid
        with agentenv.Sandbox(backend={backend!r}) as box:
            box.run("head -c 5000000 /dev/zero >big", 999)
            box._machine.client.begin("cat big", 999, 1 << 23)
            link = box._machine.channel
            link.advance()
            os.kill(agent_pid(box._machine), signal.SIGSTOP)
            channel.GRACE_SECONDS = 0

            def stop():
                print(agent_pid(box._machine), flush=True)
                os.kill(os.getpid(), signal.SIGSTOP)

            threading.Timer(0.1, stop).start()
            print(len(link.finish(DEADLINE).data))
    """
    deadline = AMPLE / 4 if backend == "firecracker" else 4
    with start_python(code.replace("DEADLINE", str(deadline))) as trainer:
        machine = int(trainer.stdout.readline())
        os.waitpid(trainer.pid, os.WUNTRACED)
        os.kill(machine, signal.SIGCONT)
        time.sleep(deadline + 0.5)
        trainer.send_signal(signal.SIGCONT)
        assert trainer.stdout.read() == "5000000\n"
