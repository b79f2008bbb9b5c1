"""Collects calls to a guest agent, for the C core to make in one job."""

import errno
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence

from agentenv._core import lib
from agentenv._core.channel import Reply, Request
from agentenv.errors import (
    TaskError,
)
from agentenv.machines.guest.api import FILES_SECONDS, OUTPUT_BYTES, GuestApi, blame_task
from agentenv.machines.guest.sidecars import nul_ended
from agentenv.machines.guest.state import GuestState

_EXIT_SECONDS = 30


class WithheldError(Exception):
    """A review has found changes to the verifier's tools, and its pipeline has stopped there."""

    def __init__(self, paths: Sequence[str]) -> None:
        super().__init__()
        self.paths = paths


def paths_in(review: Reply) -> list[str]:
    """Those that it withholds."""
    return [] if review.failed else [*map(os.fsdecode, review.data.split(b"\0")[:-1])]


class Pipeline(GuestApi):
    """Calls for `Machine.execute`. What they return goes to `outputs`, under the given `key`."""

    def __init__(self, state: GuestState) -> None:
        self.state = state
        self.outputs: dict[str, Reply] = {}
        self.may_block = False
        self._parts: list[Iterable[Request]] = []

    def __iter__(self) -> Iterator[Request]:
        return itertools.chain.from_iterable(self._parts)

    def add(self, request: Request) -> None:
        self._parts.append([request])

    def add_all(self, requests: Iterable[Request], *, may_block: bool) -> None:
        self._parts.append(requests)
        self.may_block |= may_block

    def _keep(self, key: str, request: Request) -> None:
        outputs = self.outputs

        def keep(reply: Reply) -> None:
            request.on_reply(reply)
            outputs[key] = reply

        self.add(request._replace(on_reply=keep))

    def first_action(self, key: str, action: str, limit: int, timeout: float) -> None:
        """For the driver, if there is one. Its time is not the policy's."""

        def check(reply: Reply) -> None:
            if reply.checked().shell_lost:
                raise TaskError(f"The env's first action failed:\n{reply.text}".rstrip())

        op = lib.WIRE_DRIVE if self.state.driver else lib.WIRE_RUN
        fatal = lib.WIRE_FAILED | lib.WIRE_SHELL_LOST
        self._keep(key, Request(op, action.encode(), 0, limit, timeout, fatal, on_reply=check))
        self.clear_clock()

    def read_text(self, key: str, path: str, what: str) -> None:
        """Of at most 1 MiB, or nothing if it is gone. `what` names the file in the error."""

        def check(reply: Reply) -> None:
            if reply.failed and reply.status != errno.ENOENT:
                raise TaskError(f"Could not read {what}: {reply.text}")

        def check_end(reply: Reply) -> None:
            if reply.data and not reply.failed:
                raise TaskError(f"Could not read {what}: it is larger than 1 MiB")

        read = Request(lib.WIRE_READ, os.fsencode(path), fatal_flags=0)
        self._keep(key, read._replace(limit=lib.WIRE_CHUNK, on_reply=check))
        self.add(read._replace(arg=lib.WIRE_CHUNK, on_reply=check_end))

    def inspect(self, key: str, script: str) -> None:
        """Run a trusted script for its output, however it ends."""
        self._keep(key, Request(lib.WIRE_SCRIPT, script.encode(), limit=1 << 16))

    def act(self, action: str, timeout: float) -> None:
        """As the policy would, and however it ends."""
        run = Request(lib.WIRE_RUN, action.encode(), timeout=timeout, fatal_flags=0)
        self.add(run._replace(on_reply=lambda _: None))

    def record_system(self) -> None:
        """Verifiers get the programs and libraries as they are now."""

        def check(reply: Reply) -> None:
            if reply.status != errno.ENOSYS:  # A saved VM runs the guest agent of its release.
                blame_task(reply)

        self.add(Request(lib.WIRE_RECORD, timeout=FILES_SECONDS, fatal_flags=0, on_reply=check))

    def review(self, key: str, released: Iterable[str], *, isolates: bool, stops: bool) -> None:
        """Before `verify`. `released` are patterns of the tools that are the policy's to change.

        If it `stops`, it raises `WithheldError` where the policy has changed others.
        """

        def check(reply: Reply) -> None:
            if stops and (reply.status or reply.failed):
                raise WithheldError(paths_in(reply))

        request = Request(lib.WIRE_REVIEW, nul_ended([*released]), isolates, 1 << 16, FILES_SECONDS)
        fatal = lib.WIRE_FAILED if stops else 0
        self._keep(
            key, request._replace(fatal_flags=fatal, needs_zero_status=stops, on_reply=check)
        )

    def ask_about_disk(self, key: str) -> None:
        """The reply has a status if the host's disk has been full."""
        self._keep(key, Request(lib.WIRE_DISK))

    def verify(self, key: str, script: bytes, seed: int, timeout: float) -> None:
        """However the verifier ends, that is for its grader to judge."""
        verify = Request(lib.WIRE_VERIFY, script, seed, OUTPUT_BYTES + lib.WIRE_MAX_REWARD, timeout)
        self._keep(key, verify._replace(fatal_flags=0, on_reply=lambda _: None))

    def read_answer(self, key: str) -> None:
        """What the policy submitted."""
        self._keep(key, Request(lib.WIRE_ANSWER, limit=lib.WIRE_MAX_ANSWER))

    def clear_answer(self) -> None:
        """Forget what the policy submitted, so that it can submit again."""
        self.add(Request(lib.WIRE_ANSWER, arg=lib.WIRE_ANSWER_FORGET))

    def end_shell(self) -> None:
        """The next action starts another, with the profile as it is then."""
        self.add(Request(lib.WIRE_RUN, b"builtin exit", timeout=_EXIT_SECONDS))

    def read_clock(self, key: str) -> None:
        """The reply's `arg` is the milliseconds that actions have taken since the last reading."""
        self._keep(key, Request(lib.WIRE_CLOCK))

    def clear_clock(self) -> None:
        """After actions that were not the episode's own, so that no time penalty counts them."""
        self.add(Request(lib.WIRE_CLOCK))
