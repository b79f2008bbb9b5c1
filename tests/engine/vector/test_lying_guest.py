"""A guest agent that lies harms only its own env."""

import dataclasses
import mmap
import os
import socket
import struct
import threading
import time
from contextlib import suppress

import pytest

from agentenv._core import channel, lib
from agentenv._host.scheduler import in_thread
from tests.support import machine_of

REQUEST, REPLY = struct.Struct("=4I2Q"), struct.Struct("=3IiQ")
MOST = (1 << 32) - 1


def reply(id_, data=b"", flags=0, status=0, arg=0):
    return REPLY.pack(id_, len(data), flags, status, arg) + data


def endless(id_, pause):
    yield REPLY.pack(id_, 4000, 0, 0, 0)
    while not time.sleep(pause):
        yield b"x" * (1 if pause else 1 << 16)


LIES = {
    "huge length": lambda id_: [REPLY.pack(id_, MOST, 0, 0, 0), b"x" * 99999],
    "wrong id": lambda id_: [reply(id_ + 1)],
    "two replies": lambda id_: [reply(id_, b"a") * 2],
    "half a header": lambda id_: [reply(id_)[:9]],
    "no reply": lambda id_: [],
    "a flood": lambda id_: endless(id_, 0),
    "endless postponement": lambda id_: [reply(id_, flags=lib.WIRE_POSTPONED, arg=9999)] * 999,
    "a trickle": lambda id_: endless(id_, 0.05),
    "every flag": lambda id_: [reply(id_, b"\xff", MOST, -(1 << 31), (1 << 64) - 1)],
}


def impersonate(connection, lie, at_verdict):
    with connection, connection.makefile("rb") as requests, suppress(OSError, struct.error):
        while True:
            id_, length, op, *_ = REQUEST.unpack(requests.read(REQUEST.size))
            requests.read(length)
            is_honest = at_verdict and op != lib.WIRE_VERIFY
            for piece in [reply(id_, flags=lib.WIRE_SUBMITTED)] if is_honest else lie(id_):
                connection.sendall(piece)


def start_liar(make_envs, monkeypatch, *, impersonate):
    """Env 0 is on a recycled machine, whose channel leads to the returned thread.

    The host's end is the same on both backends. Only the liar's limits are short.
    """
    monkeypatch.setattr(channel, "GRACE_SECONDS", 0.3)
    envs = make_envs(2, obs_type="array", warm_spares=False)
    honest = envs._engine.options.tasks[0]
    hasty = dataclasses.replace(honest, limits={"step_timeout": 0.1}, verify_timeout=0.1)
    envs.reset()
    supervisors = {machine_of(envs, env_id).process.pid for env_id in range(2)}
    envs.reset(options={"task": [hasty, honest]})
    assert machine_of(envs).process.pid in supervisors
    envs.send(["echo kept"], [1])
    envs.recv()

    ours, theirs = socket.socketpair()
    with ours:
        envs._engine.run_job(
            0, lambda machine: in_thread(os.dup2, ours.fileno(), machine.channel.fd, False)
        )
    (liar := threading.Thread(target=impersonate, args=[theirs], daemon=True)).start()
    return envs, liar


def check_that_only_it_failed(envs, liar, is_fault=True):
    _, rewards, terminated, truncated, info = envs.recv()
    assert (rewards[0], terminated[0]) == (0, not is_fault)
    assert truncated[0] == bool(info["error"][0]) == is_fault
    assert envs._buffer.text(1) == "kept\n"

    rows, rewards, *_ = envs.step([None, "submit yes"])
    assert (rows[0].tobytes().rstrip(b"\0"), rewards.tolist()) == (b"Say yes.", [0, 1])
    assert envs.step(["submit yes", None])[1].tolist() == [1, 0]
    liar.join()


@pytest.mark.parametrize("backend", ["namespace"])
@pytest.mark.parametrize("at_verdict", [False, True], ids=["step", "verdict"])
@pytest.mark.parametrize("lie", LIES)
def test_its_row_is_truncated_and_recovers(make_envs, monkeypatch, lie, at_verdict):
    envs, liar = start_liar(
        make_envs, monkeypatch, impersonate=lambda end: impersonate(end, LIES[lie], at_verdict)
    )
    envs.send(["submit yes"], [0])
    # One flag says that the policy has wrecked the machine.
    check_that_only_it_failed(envs, liar, is_fault=lie != "every flag")


FULL, OPEN = 2, 1
PAGES = {
    "huge length": lambda id_: (FULL, REPLY.pack(id_, MOST, 0, 0, 0)),
    "past the page": lambda id_: (FULL, REPLY.pack(id_, 4065, 0, 0, 0)),
    "wrong id": lambda id_: (FULL, reply(id_ + 1)),
    "no such state": lambda id_: (MOST, reply(id_)),
    "no reply": lambda id_: (OPEN, b""),
}


@pytest.mark.parametrize("backend", ["namespace"])
@pytest.mark.parametrize("lie", PAGES)
def test_a_lie_in_the_mailbox_is_as_harmless(make_envs, monkeypatch, lie):
    offered, written = threading.Event(), threading.Event()

    def lie_in_the_mailbox(connection):
        with connection:
            while not offered.is_set():
                request, pages, _, _ = socket.recv_fds(connection, 4096, 1)
                id_ = REQUEST.unpack_from(request)[0]
                if pages:
                    offered.set()
                else:
                    connection.sendall(reply(id_))
                    written.set()
            with open(pages[0], "r+b") as file, mmap.mmap(file.fileno(), 0) as page:
                with pytest.raises(PermissionError):
                    file.truncate(0)
                state, header = PAGES[lie](id_)
                page[: 8 + len(header)] = struct.pack("=I4x", state) + header
            written.set()
            connection.recv(1)

    envs, liar = start_liar(make_envs, monkeypatch, impersonate=lie_in_the_mailbox)
    while envs.send(["true"], [0]) or (written.wait() and not offered.is_set()):
        written.clear()
        assert not envs.recv()[3][0]
    check_that_only_it_failed(envs, liar)
