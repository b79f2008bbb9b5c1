# cython: language_level=3, wraparound=False
"""The per-step loop: sends a batch of actions, and reads the replies into NumPy's rows.

An ordinary step starts and ends here. Anything else is an event for the engine.
"""

from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.errno cimport EINTR
from libc.stdint cimport int64_t, uint8_t, uint32_t
from libc.string cimport memcpy, memset
from posix.unistd cimport getpid

from mux cimport *

import collections
import os

import numpy as np

from agentenv.errors import ArgumentTypeError, UsageError

cdef enum:
    # A signal that lands just before the wait, or on another thread, does not end it.
    SIGNAL_CHECK_MS = 200


cdef int check(int result) except -1:
    if result < 0:
        raise OSError(-result, os.strerror(-result))
    return 0


include "slots.pxi"


cdef class Batch(SlotTable):
    """A slot table whose machines are on this host, with the buffer that their replies go to."""

    cdef size_t output_limit
    cdef int grace_ms
    cdef uint32_t action_op
    cdef list payloads  # what the links point into
    cdef list unusual  # of each env: its last step's (errno, flags), if that was an event

    cdef readonly object rows, lengths, exit_codes, timed_out, cut_bytes
    cdef readonly object step_timeouts_ms, time_limits_ms
    cdef readonly object step_limits  # Steps from this number on are events.
    cdef readonly list texts
    cdef uint8_t[:, ::1] _rows
    cdef int64_t[::1] _lengths, _exit_codes, _cut_bytes
    cdef int64_t[::1] _step_timeouts_ms, _time_limits_ms, _step_limits
    cdef uint8_t[::1] _timed_out

    def __init__(self, size, *, row_bytes, output_limit, decode, grace_ms, has_driver):
        if output_limit > row_bytes:
            raise ValueError("a reply must fit its row")
        self.output_limit = output_limit
        self.grace_ms = grace_ms
        self.action_op = WIRE_DRIVE if has_driver else WIRE_RUN
        self.payloads, self.unusual = [None] * size, [None] * size
        self.texts = [""] * size if decode else None

        self._rows = self.rows = np.zeros((size, row_bytes), np.uint8)
        self._lengths = self.lengths = np.zeros(size, np.int64)
        self._exit_codes = self.exit_codes = np.zeros(size, np.int64)
        self._cut_bytes = self.cut_bytes = np.zeros(size, np.int64)
        self._step_timeouts_ms = self.step_timeouts_ms = np.zeros(size, np.int64)
        self._time_limits_ms = self.time_limits_ms = np.zeros(size, np.int64)
        self._step_limits = self.step_limits = np.zeros(size, np.int64)
        self.timed_out = np.zeros(size, np.bool_)
        self._timed_out = self.timed_out.view(np.uint8)
        super().__init__(size)

    cdef link *link_of(self, size_t env_id) except NULL:
        self.check_available()
        if env_id >= self.mux.size:
            raise IndexError(f"no env {env_id}")
        return &self.mux.slots[env_id].link

    def attach(self, uint32_t env_id, int fd, bint shares_memory):
        """Take over a machine's channel, until `detach`. Its guest agent may share our memory."""
        self.detach(env_id)
        check(mux_attach(&self.mux, env_id, fd, shares_memory and self.action_op == WIRE_RUN))

    def detach(self, uint32_t env_id):
        cdef link *link = self.link_of(env_id)
        if self.mux.slots[env_id].in_flight or link.state == LINK_BROKEN:
            self.note_partial_reply(env_id, link)
        mux_detach(&self.mux, env_id)

    cdef void note_partial_reply(self, uint32_t env_id, link *link) noexcept:
        cdef int64_t body = <int64_t>link.received - <int64_t>sizeof(wire_reply)
        self._lengths[env_id] = max(self._lengths[env_id], body)
        link.received = 0

    def show(self, uint32_t env_id, str text):
        """Replace the env's observation by one that no action caused."""
        self._cut_bytes[env_id] = self._timed_out[env_id] = 0
        self._exit_codes[env_id] = -1
        if self.texts is not None:
            self.texts[env_id] = text
        else:
            self.write_row(env_id, 0, text.encode("utf-8", "replace"))

    def append(self, uint32_t env_id, str line):
        """Add a line to the env's observation."""
        cdef int64_t length = self._lengths[env_id]
        if length and self._rows[env_id, length - 1] != b"\n":
            line = "\n" + line
        if self.texts is not None:
            self.texts[env_id] += line
        else:
            self.write_row(env_id, length, line.encode())

    cdef int write_row(self, uint32_t env_id, int64_t start, bytes data) except -1:
        cdef int64_t length = min(len(data), self._rows.shape[1] - start)
        memcpy(&self._rows[env_id, 0] + start, <const char *>data, length)
        return self.set_length(env_id, start + length)

    cdef int set_length(self, uint32_t env_id, int64_t length) except -1:
        # Past its length a row is always zero, so nothing older can show there.
        if length < self._lengths[env_id]:
            memset(&self._rows[env_id, length], 0, self._lengths[env_id] - length)
        self._lengths[env_id] = length
        return 0

    cdef int64_t time_left_ms(self, uint32_t env_id, int64_t now) except? -1:
        return self._time_limits_ms[env_id] - (now - self._started_ms[env_id])

    def is_out_of_time(self, uint32_t env_id):
        return self.time_left_ms(env_id, now_ms()) <= 0

    cdef int begin_steps(self, list env_ids, list actions) except -1:
        cdef list payloads = [str.encode(action, "utf-8", "surrogatepass") for action in actions]
        cdef int64_t now = now_ms(), timeout_ms
        cdef uint32_t env_id
        cdef bytes payload
        cdef link *link
        for env_id, payload in zip(env_ids, payloads):
            link = self.link_of(env_id)
            self.transition(env_id, STEPPING)
            timeout_ms = max(1, min(self._step_timeouts_ms[env_id], self.time_left_ms(env_id, now)))
            link.request.op = self.action_op
            # One byte too many is enough for the guest to refuse it.
            link.request.length = min(len(payload), WIRE_MAX_ACTION + 1)
            link.request.timeout_ms = timeout_ms
            link.request.reply_limit = self.output_limit
            self.payloads[env_id], self.unusual[env_id] = payload, None
            mux_submit(&self.mux, env_id, payload, <char *>&self._rows[env_id, 0], timeout_ms + self.grace_ms)
        return 0

    cdef int take_replies(self) except -1:
        cdef int64_t now = now_ms()
        cdef size_t count = self.mux.finished_count
        self.mux.finished_count, self.mux.urgent = 0, False
        for index in range(count):
            self.take_reply(self.mux.finished[index], now)
        return 0

    cdef int take_reply(self, uint32_t env_id, int64_t now) except -1:
        cdef link *link = &self.mux.slots[env_id].link
        cdef wire_reply reply = link.reply
        if self.states[env_id] != STEPPING:
            return 0
        if link.state == LINK_BROKEN:
            self.note_partial_reply(env_id, link)
            self.unusual[env_id] = link.error, 0
            self.events.append(env_id)
            return 0

        self._started_ms[env_id] += link.postponed_ms
        self.set_length(env_id, reply.length)
        self._exit_codes[env_id] = reply.status
        self._cut_bytes[env_id] = <int64_t>reply.arg
        self._timed_out[env_id] = reply.flags & WIRE_TIMED_OUT != 0
        if self.texts is not None:
            self.texts[env_id] = PyUnicode_DecodeUTF8(<char *>&self._rows[env_id, 0], reply.length, "replace")
        if reply.flags or self._steps[env_id] >= self._step_limits[env_id] or self.time_left_ms(env_id, now) <= 0:
            self.unusual[env_id] = 0, reply.flags
            self.events.append(env_id)
        else:
            self.transition(env_id, READY)
        return 0

    def unusual_reply(self, uint32_t env_id):
        """The (errno, flags) of a step that is an event, or None while the step is in flight."""
        return self.unusual[env_id]
