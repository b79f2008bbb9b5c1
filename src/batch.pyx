# cython: language_level=3, wraparound=False
"""The per-step loop: sends a batch of actions, and reads the replies into NumPy's rows.

An ordinary step starts and ends here. Anything else is handed to Python as an event.
"""

from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.exc cimport PyErr_CheckSignals
from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.errno cimport EINTR
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from mux cimport *

import os

import numpy as np

from agentenv.errors import UsageError

cdef enum:
    VERDICT_BYTES = 4096 + WIRE_MAX_REWARD
    # A signal that lands just before the wait, or on another thread, does not end it.
    SIGNAL_CHECK_MS = 200


cdef int check(int result) except -1:
    if result < 0:
        raise OSError(-result, os.strerror(-result))
    return 0


cdef class Batch:
    cdef mux mux
    cdef bint is_open, is_waiting
    cdef size_t output_limit
    cdef int grace_ms
    cdef uint32_t action_op
    cdef list payloads, verdicts  # what the links point into

    cdef readonly object rows, lengths, exit_codes, timed_out, cut_bytes, steps, deadlines
    cdef readonly object step_timeouts_ms, quiet_steps  # Steps from that number on are events.
    cdef readonly list texts, ready
    cdef uint8_t[:, ::1] _rows
    cdef int64_t[::1] _lengths, _exit_codes, _cut_bytes, _steps, _deadlines, _step_timeouts_ms, _quiet_steps
    cdef uint8_t[::1] _timed_out

    def __init__(self, size, *, row_bytes, output_limit, decode, grace_ms, action_op):
        if output_limit > row_bytes:
            raise ValueError("a reply must fit its row")
        self.output_limit = output_limit
        self.grace_ms = grace_ms
        self.action_op = action_op
        self.payloads = [None] * size
        self.verdicts = [None] * size
        self.texts = [""] * size if decode else None
        self.ready = []

        self._rows = self.rows = np.zeros((size, row_bytes), np.uint8)
        self._lengths = self.lengths = np.zeros(size, np.int64)
        self._exit_codes = self.exit_codes = np.zeros(size, np.int64)
        self._cut_bytes = self.cut_bytes = np.zeros(size, np.int64)
        self._steps = self.steps = np.zeros(size, np.int64)
        self._deadlines = self.deadlines = np.zeros(size, np.int64)
        self._step_timeouts_ms = self.step_timeouts_ms = np.zeros(size, np.int64)
        self._quiet_steps = self.quiet_steps = np.zeros(size, np.int64)
        self.timed_out = np.zeros(size, np.bool_)
        self._timed_out = self.timed_out.view(np.uint8)

        self.is_open = True
        check(mux_open(&self.mux, size))

    def __dealloc__(self):
        if self.is_open:
            mux_close(&self.mux)

    def close(self):
        """Safe from any thread. One that is waiting frees the multiplexer on its way out."""
        if self.is_waiting:
            self.wake()
        elif self.is_open:
            mux_close(&self.mux)
        self.is_open = False

    cdef int check_available(self) except -1:
        if not self.is_open:
            raise UsageError("The env is closed")
        if self.is_waiting:
            raise UsageError("Another thread is waiting on this env")
        return 0

    cdef link *link_of(self, size_t slot) except NULL:
        self.check_available()
        if slot >= self.mux.size:
            raise IndexError(f"no slot {slot}")
        return &self.mux.slots[slot].link

    def attach(self, uint32_t slot, int fd):
        self.detach(slot)
        check(mux_attach(&self.mux, slot, fd))

    def detach(self, uint32_t slot):
        cdef link *link = self.link_of(slot)
        if self.mux.slots[slot].in_flight or link.state == LINK_BROKEN:
            self.note_partial_reply(slot, link)
        mux_detach(&self.mux, slot)

    cdef void note_partial_reply(self, uint32_t slot, link *link) noexcept:
        if link.request.op == self.action_op and link.received > sizeof(wire_reply):
            self._lengths[slot] = max(self._lengths[slot], <int64_t>(link.received - sizeof(wire_reply)))
        link.received = 0

    def begin_episode(self, uint32_t slot, str observation, time_limit_ms):
        self._steps[slot] = self._cut_bytes[slot] = self._timed_out[slot] = 0
        self._exit_codes[slot] = -1
        self._deadlines[slot] = NEVER if time_limit_ms is None else now_ms() + time_limit_ms
        self.show(slot, observation)

    def show(self, uint32_t slot, str text):
        """Replace the slot's observation."""
        if self.texts is not None:
            self.texts[slot] = text
        else:
            self.write_row(slot, 0, text.encode("utf-8", "replace"))

    def append(self, uint32_t slot, str line):
        """Add a line to the slot's observation."""
        cdef int64_t length = self._lengths[slot]
        if length and self._rows[slot, length - 1] != b"\n":
            line = "\n" + line
        if self.texts is not None:
            self.texts[slot] += line
        else:
            self.write_row(slot, length, line.encode())

    cdef int write_row(self, uint32_t slot, int64_t start, bytes data) except -1:
        cdef int64_t length = min(len(data), self._rows.shape[1] - start)
        memcpy(&self._rows[slot, 0] + start, <const char *>data, length)
        return self.set_length(slot, start + length)

    cdef int set_length(self, uint32_t slot, int64_t length) except -1:
        # Past its length a row is always zero, so nothing older can show there.
        if length < self._lengths[slot]:
            memset(&self._rows[slot, length], 0, self._lengths[slot] - length)
        self._lengths[slot] = length
        return 0

    def send(self, list slots, list actions):
        """Send each action to its slot, or none of them if one is not a str."""
        cdef list payloads = [str.encode(action, "utf-8", "surrogatepass") for action in actions]
        cdef int64_t now = now_ms()
        cdef uint32_t slot
        cdef bytes payload
        cdef link *link
        for slot, payload in zip(slots, payloads):
            link = self.link_of(slot)
            link.request.op = self.action_op
            # One byte too many is enough for the guest to refuse it.
            link.request.length = min(len(payload), WIRE_MAX_ACTION + 1)
            link.request.timeout_ms = max(1, min(self._step_timeouts_ms[slot], self._deadlines[slot] - now))
            link.request.reply_limit = self.output_limit
            self.payloads[slot] = payload
            self._steps[slot] += 1
            self.submit(slot, link, payload, <char *>&self._rows[slot, 0])

    def verify(self, uint32_t slot, bytes script, uint64_t seed, int timeout_ms):
        """Start the verifier. Its reply leaves the slot's observation alone."""
        cdef link *link = self.link_of(slot)
        cdef bytes verdict = PyBytes_FromStringAndSize(NULL, VERDICT_BYTES)  # costs only what is written
        link.request.op = WIRE_VERIFY
        link.request.length = len(script)
        link.request.timeout_ms = timeout_ms
        link.request.reply_limit = VERDICT_BYTES
        link.request.arg = seed
        self.payloads[slot], self.verdicts[slot] = script, verdict
        self.submit(slot, link, script, verdict)

    cdef void submit(self, uint32_t slot, link *link, const char *payload, char *output) noexcept:
        mux_submit(&self.mux, slot, payload, output, link.request.timeout_ms + self.grace_ms)

    def wait(self, size_t count, timeout):
        """Wait once for `count` more replies, or an event. Ordinary steps join `ready`.

        Returns the events, each as (slot, errno, flags, status, arg, verifier's output or None).
        """
        cdef int64_t patience = SIGNAL_CHECK_MS
        cdef int result
        self.check_available()
        if timeout is not None and timeout * 1000 < patience:
            patience = int(timeout * 1000) + (timeout > 0)
        self.is_waiting = True
        with nogil:
            result = mux_wait(&self.mux, count, now_ms() + patience)
        self.is_waiting = False
        if not self.is_open:
            mux_close(&self.mux)
        self.check_available()
        if result != -EINTR:
            check(result)
        # Before any reply is taken, so that a KeyboardInterrupt loses none.
        PyErr_CheckSignals()

        cdef list events = []
        cdef int64_t now = now_ms()
        for index in range(self.mux.finished_count):
            self.take_reply(self.mux.finished[index], now, events)
        self.mux.finished_count = 0
        self.mux.urgent = False
        return events

    cdef int take_reply(self, uint32_t slot, int64_t now, list events) except -1:
        cdef link *link = &self.mux.slots[slot].link
        cdef wire_reply reply = link.reply
        if link.state == LINK_BROKEN:
            self.note_partial_reply(slot, link)
            events.append((slot, link.error, 0, 0, 0, None))
            return 0
        if link.request.op == WIRE_VERIFY:
            output, self.verdicts[slot] = self.verdicts[slot][:reply.length], None
            events.append((slot, 0, reply.flags, reply.status, reply.arg, output))
            return 0

        self.set_length(slot, reply.length)
        self._exit_codes[slot] = reply.status
        self._cut_bytes[slot] = <int64_t>reply.arg
        self._timed_out[slot] = reply.flags & WIRE_TIMED_OUT != 0
        if self.texts is not None:
            self.texts[slot] = PyUnicode_DecodeUTF8(<char *>&self._rows[slot, 0], reply.length, "replace")
        if reply.flags or self._steps[slot] >= self._quiet_steps[slot] or now >= self._deadlines[slot]:
            events.append((slot, 0, reply.flags, reply.status, reply.arg, None))
        else:
            self.ready.append(slot)
        return 0

    def fileno(self):
        self.check_available()
        return self.mux.poller

    def watched(self, int64_t ms):
        self.mux.last_seen = min(self.mux.last_seen + ms, now_ms())

    def out_of_time(self, uint32_t slot):
        return now_ms() >= self._deadlines[slot]

    def wake(self):
        """End a `wait`, from any thread."""
        if self.is_open:
            mux_wake(&self.mux)
