"""A guest agent that lies harms only its own env."""

import dataclasses
import os
import socket
import struct
import threading
import time
from contextlib import suppress

import pytest

from agentenv._core import channel, lib
from agentenv._scheduler import in_thread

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


@pytest.mark.parametrize("backend", ["namespace"])
@pytest.mark.parametrize("at_verdict", [False, True], ids=["step", "verdict"])
@pytest.mark.parametrize("lie", LIES)
def test_its_row_is_truncated_and_recovers(make_envs, monkeypatch, lie, at_verdict):
    """The host's end is the same on both backends. Only the liar's limits are short."""
    monkeypatch.setattr(channel, "GRACE_SECONDS", 0.3)
    envs = make_envs(2, obs_type="array")
    honest = envs._engine.options.tasks[0]
    hasty = dataclasses.replace(honest, limits={"step_timeout": 0.1}, verify_timeout=0.1)
    envs.reset(options={"task": [hasty, honest]})
    envs.send(["echo kept"], [1])
    envs.recv()

    ours, theirs = socket.socketpair()
    with ours:
        envs._engine.local.run_job(
            0, lambda machine: in_thread(os.dup2, ours.fileno(), machine.channel.fd, False)
        )
    liar = threading.Thread(target=impersonate, args=[theirs, LIES[lie], at_verdict])
    liar.start()
    envs.send(["submit yes"], [0])
    _, rewards, terminated, truncated, info = envs.recv()
    assert (rewards[0], terminated[0], truncated[0], bool(info["error"][0])) == (0, 0, 1, True)
    assert envs._buffer.text(1) == "kept\n"

    rows, rewards, *_ = envs.step([None, "submit yes"])
    assert (rows[0].tobytes().rstrip(b"\0"), rewards.tolist()) == (b"Say yes.", [0, 1])
    assert envs.step(["submit yes", None])[1].tolist() == [1, 0]
    liar.join()
