"""Many handles at once, their limits, and what one that misbehaves can harm."""

import errno
import gc
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

import agentenv
from agentenv._core import channel, lib
from agentenv.machines.guest import streams
from tests.engine.vector.test_lying_guest import LIES, REPLY, REQUEST, reply
from tests.support import BRIEFLY, SLEEPERS, eventually, with_longer_limits

on_namespace = pytest.mark.parametrize("backend", ["namespace"])


def pipes_of_agent(box):
    """Those of handles have high numbers."""
    script = "for fd in /proc/1/fd/{2[6-9]?,25[6-9],[3-9]??}; do [[ -p $fd ]] && echo; done | wc -l"
    return int(box.run(script, trusted=True).output)


@pytest.mark.heavy_when_emulated
def test_200_processes_run_at_once(box):
    def talk(number):
        with box.spawn(["cat"]) as process:
            process.stdin.write(b"%d\n" % number)
            line = process.stdout.readline()
            all_run.wait()
            process.stdin.close()
            return process.pid, int(line), process.wait()

    all_run = threading.Barrier(200, timeout=280)
    with ThreadPoolExecutor(200) as threads:
        pids, numbers, codes = zip(*threads.map(talk, range(200)), strict=True)
    assert (len(set(pids)), list(numbers), set(codes)) == (200, list(range(200)), {0})
    eventually(lambda: not pipes_of_agent(box))


@on_namespace
def test_past_each_limit_a_call_is_refused(backend, closing, monkeypatch):
    box = closing(agentenv.Sandbox(backend=backend))
    for limit, options, message in (
        (lib.WIRE_MAX_HANDLES, {}, "at most 512 handles"),
        (64, {"pty": (24, 80)}, "of which a machine has 64"),
    ):
        with ExitStack() as stack:
            for _ in range(limit):
                command = ["cat"] if options else ["true"]
                stack.enter_context(box.spawn(command, **options))
            with pytest.raises(agentenv.GuestFileError, match=message):
                box.spawn(["true"], **options)
            assert box.run("echo alive", trusted=True).output == "alive\n"

    monkeypatch.setattr(streams, "MAX_WAITING_CALLS", 1)
    with ThreadPoolExecutor() as threads, box.spawn(["sleep", "999"]) as process:
        waiting = threads.submit(process.wait)
        eventually(lambda: box._machine.streams._busy)
        with pytest.raises(agentenv.UsageError, match="At most 1 calls"):
            process.poll()
        process.kill()
        assert waiting.result() == -9


@pytest.mark.heavy_when_emulated
def test_processes_count_against_max_processes(backend, closing):
    box = closing(agentenv.Sandbox(backend=backend, max_processes=16))
    with ExitStack() as stack, pytest.raises(BlockingIOError, match="max_processes of 16"):
        [stack.enter_context(box.spawn(["cat"])) for _ in range(16)]
    eventually(lambda: box.run("echo $(echo alive)").output == "alive\n")


@pytest.mark.slow_when_emulated
def test_a_reader_that_stops_blocks_only_its_own_writer(box):
    with (
        box.spawn("seq 200000; >finished") as process,
        box.spawn("yes >&2 & echo calm; wait") as flood,
    ):
        assert process.stdout.readline() == b"1\n"
        assert flood.stderr.read(1 << 18) == b"y\n" * (1 << 17)
        assert (flood.stdout.readline(), box.exec("ls").stdout) == (b"calm\n", b"")
        assert box.run("ls").output == ""
        assert process.stdout.read().split() == [b"%d" % n for n in range(2, 200001)]


@on_namespace
def test_a_flood_ends_at_its_time_out_and_starves_nothing(box):
    with ThreadPoolExecutor() as threads:
        command = "yes & until [[ -e go ]]; do sleep 0.01; done; echo heard >&2; kill %"
        flood = threads.submit(box.exec, command, max_output_bytes=4096)
        assert box.run("echo step; >go").output == "step\n"
        assert flood.result().stderr == b"heard\n"
    done = box.exec(["yes"], timeout=BRIEFLY, max_output_bytes=4096)
    assert (done.timed_out, len(done.stdout) <= 4096) == (True, True)


@pytest.mark.slow_when_emulated
def test_a_dropped_process_runs_on_and_leaves_nothing(box):
    box.spawn("cat; seq 30000; until [[ -e go ]]; do >waiting; sleep 0.05; done")
    box.spawn(["sleep", "999"], timeout=BRIEFLY)
    gc.collect()
    eventually(lambda: box.run("ls").output == "waiting\n")
    box.write("go", "")
    eventually(lambda: not pipes_of_agent(box) and not box.run(SLEEPERS).output)


@on_namespace
def test_an_interrupted_call_loses_no_output_and_leaves_no_process(box, monkeypatch):
    def interrupt(op):
        async def make_then_interrupt(connection, call, wait):
            answer = await make(connection, call, wait)
            if call.op != op:
                return answer
            monkeypatch.setattr(streams._Connection, "make", make)
            raise KeyboardInterrupt

        monkeypatch.setattr(streams._Connection, "make", make_then_interrupt)
        return pytest.raises(KeyboardInterrupt)

    make = streams._Connection.make
    with box.spawn(["cat"]) as process:
        with interrupt(lib.WIRE_EXCHANGE):
            process.stdin.write(b"one ")
        process.stdin.write(b"two\n")
        with interrupt(lib.WIRE_EXCHANGE):
            process.stdout.readline()
        assert process.stdout.readline() == b"one two\n"
    with interrupt(lib.WIRE_SPAWN):
        box.exec(["sleep", "999"])
    eventually(lambda: not pipes_of_agent(box) and not box.run(SLEEPERS).output)


@pytest.mark.slow_when_emulated
def test_a_handle_outlives_snapshots_and_a_pause(box):
    """Each cuts the connections while bytes are on their way in both directions."""
    done, lines = threading.Event(), []

    def write():
        while not done.is_set():
            lines.append(b"%d\n" % len(lines) * 1000)
            process.stdin.write(lines[-1])
        process.stdin.close()

    with ThreadPoolExecutor() as threads, box.spawn(["cat"]) as process:
        writing, reading = threads.submit(write), threads.submit(process.stdout.read)
        eventually(lambda: len(lines) > 2)
        box.snapshot(processes="drop")
        box.pause()
        assert process.poll() is None
        with pytest.raises(agentenv.UsageError, match="paused"):
            box.exec("true")
        box.resume()
        count = len(lines)
        eventually(lambda: len(lines) > count + 2)
        done.set()
        assert (writing.result(), reading.result(), process.wait()) == (None, b"".join(lines), 0)


@pytest.mark.heavy_when_emulated
def test_a_time_out_stands_still_during_a_pause(box):
    def attempt(seconds):
        with box.spawn(["sleep", "999"], timeout=seconds) as process:
            box.pause()
            time.sleep(seconds)
            box.resume()
            return process.poll() is None and process.wait()

    assert with_longer_limits(attempt) == 124


@on_namespace
def test_a_process_that_is_closed_during_a_pause_ends_after_it(box):
    with box.spawn(["sleep", "999"]):
        box.pause()
    box.resume()
    eventually(lambda: not box.run(SLEEPERS).output)


@pytest.mark.firecracker
@pytest.mark.slow
def test_a_process_carries_on_in_a_fork_where_no_one_reads_it(closing):
    box = closing(agentenv.Sandbox(backend="firecracker"))
    with box.spawn("until [[ -e go ]]; do sleep 0.1; done; seq 30000; >finished") as process:
        (child,) = map(closing, box.fork())
        child.exec(">go")
        eventually(lambda: child.run("ls").output == "finished\ngo\n")
        assert (process.poll(), box.listdir()) == (None, [])


@on_namespace
def test_a_fork_that_shares_files_keeps_its_parents_handles(backend, closing):
    box = closing(agentenv.Sandbox(backend=backend, copy_on_write=True))
    with box.spawn(["echo", "unread"]) as process:
        process.wait()
        closing(*box.fork())
        assert process.stdout.read() == b"unread\n"
    closing(*box.fork())
    assert box.exec("echo restarted").stdout == b"restarted\n"


def test_streams_are_served_while_a_long_step_waits_for_the_trainer(make_envs):
    envs = make_envs(1, max_observation_bytes=1 << 20, warm_spares=False)
    envs.reset()
    envs.send([f"head -c 900000 /dev/zero | tr '\\0' x; >done # {'x' * 500_000}"])
    assert envs.sandbox(0).exec("echo sending").stdout == b"sending\n"
    while not envs.sandbox(0).listdir() and not envs.recv(timeout=0)[0]:
        continue
    assert envs.sandbox(0).exec("echo receiving").stdout == b"receiving\n"


STREAM_LIES = LIES | {
    "no time-out": lambda id_: [reply(id_)],
    "endless output": lambda id_: [reply(id_, b"x", lib.WIRE_EXITED)],
    "input taken twice": lambda id_: [reply(id_, arg=1 << 40)],
}


@on_namespace
@pytest.mark.parametrize("lie", STREAM_LIES)
def test_a_lie_harms_only_its_own_stream(box, monkeypatch, lie):
    def answer(connection):
        with connection, connection.makefile("rb") as requests, suppress(OSError, struct.error):
            while True:
                id_, length, op, *_ = REQUEST.unpack(requests.read(REQUEST.size))
                requests.read(length)
                is_lie = op == lib.WIRE_EXCHANGE
                for piece in STREAM_LIES[lie](id_) if is_lie else [REPLY.pack(id_, 0, 0, 0, 0)]:
                    connection.sendall(piece)

    with box.spawn(["cat"]) as honest, ThreadPoolExecutor() as threads:
        ours, theirs = socket.socketpair()
        threads.submit(answer, theirs)
        box._machine.streams._idle.append(streams._Connection(ours, b""))
        with monkeypatch.context() as patch:
            patch.setattr(channel, "GRACE_SECONDS", 0.2)
            with pytest.raises(agentenv.MachineError):
                box.exec("true", input=b"x", timeout=0.1)
        with suppress(OSError):
            ours.shutdown(socket.SHUT_RDWR)
        box._machine.streams.suspend()
        box._machine.streams.resume()
        honest.stdin.write(b"kept\n")
        assert (honest.stdout.readline(), box.run("echo too").output) == (b"kept\n", "too\n")


@on_namespace
def test_a_machine_that_dies_fails_its_calls(box):
    with box.spawn(["sleep", "999"]) as process:
        box._machine.process.kill()
        with pytest.raises(agentenv.MachineError, match="died"):
            process.wait()
    with pytest.raises(agentenv.MachineError, match="died"):
        box.exec("true")
    box.reset()
    with pytest.raises(OSError, match="nope") as raised:
        box.stat("nope")
    assert raised.value.errno == errno.ENOENT
