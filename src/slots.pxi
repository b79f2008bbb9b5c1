# The state of every env, and the one place where the trainer's thread waits.
#
# No call runs Python code between its changes, so an interrupt finds each one done or not begun.

cpdef enum SlotState:
    EMPTY  # has no episode
    RESETTING
    READY  # waits for an action
    STEPPING
    GRADING
    DONE  # The episode is over.


cdef bint may_follow(SlotState old, SlotState new) noexcept:
    if new == RESETTING:
        return old == EMPTY
    if new == READY or new == DONE:
        return old == RESETTING or old == STEPPING or old == GRADING
    if new == STEPPING:
        return old == READY
    return new == EMPTY or old == STEPPING


cdef class SlotTable:
    """Each env's state, step count and episode clock.

    An env is pending from a reset or an action until its result has been delivered. `ready` lists
    those whose result is in, and `events` those that the engine must look at. `calls` are for the
    trainer's thread to make.
    `forward(env_ids, actions)` takes each batch of actions, and must not run Python code.
    """

    cdef mux mux
    cdef readonly bint is_open
    cdef bint is_waiting
    cdef int pid
    cdef object forward
    cdef uint8_t[::1] states, pending
    cdef int64_t[::1] _steps
    cdef int64_t[::1] _started_ms  # when the trainer got the instruction, plus the time that does not count
    cdef double[::1] _ready_at

    cdef readonly object steps
    cdef readonly object ready_at  # when each env's last result came in, by `time.monotonic`
    cdef readonly object events, calls
    cdef readonly list ready
    cdef readonly Py_ssize_t pending_count
    cdef readonly bint awaits_all  # The wait that is under way needs every pending env.

    def __init__(self, size, forward=None):
        self.forward, self.pid = forward, getpid()
        self.states, self.pending = np.zeros((2, size), np.uint8)
        self._steps = self.steps = np.zeros(size, np.int64)
        self._ready_at = self.ready_at = np.zeros(size)
        self._started_ms = np.zeros(size, np.int64)
        self.events, self.calls, self.ready = collections.deque(), collections.deque(), []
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

    def check_usable(self):
        self.check_available()
        if self.pid != getpid():
            raise UsageError("The env belongs to the parent process; make one in this process")

    def state(self, uint32_t env_id):
        return <SlotState>self.states[env_id]

    def is_pending(self, uint32_t env_id):
        return self.pending[env_id] != 0

    cpdef int transition(self, uint32_t env_id, SlotState new) except -1:
        """The only way in which a state changes. EMPTY drops a result that is on its way."""
        cdef SlotState old = <SlotState>self.states[env_id]
        cdef bint was_pending = self.pending[env_id]
        if not may_follow(old, new) or (old == READY and was_pending and new != EMPTY):
            raise AssertionError(f"Env {env_id} cannot go from state {<int>old} to {<int>new}")
        if new == READY or new == DONE:
            self.ready.append(env_id)
            self._ready_at[env_id] = now_ns() / 1e9
        elif new == RESETTING:
            self.events.append(env_id)  # Its machine may be there already.
            self._steps[env_id], self._started_ms[env_id] = 0, NEVER
        elif new == STEPPING:
            self._steps[env_id] += 1
        elif was_pending and (old == READY or old == DONE):
            self.ready.remove(env_id)
        self.states[env_id], self.pending[env_id] = new, new != EMPTY
        self.pending_count += (new != EMPTY) - was_pending
        return 0

    def check_send(self, list env_ids, bint restarts_done):
        """Raise unless all can be sent to. Returns those whose episode is over."""
        cdef uint32_t env_id
        cdef list over = []
        self.check_usable()
        for env_id in env_ids:
            if self.pending[env_id]:
                raise UsageError(f"Env {env_id} has a step in flight: call recv() or reset() first")
            if self.states[env_id] == EMPTY:
                raise UsageError(f"Env {env_id} has no episode: call reset() first")
            if self.states[env_id] == DONE:
                if not restarts_done:
                    raise UsageError(f"The episode of env {env_id} is over: reset it first")
                over.append(env_id)
        return over

    def send(self, list env_ids, list actions):
        """Start a step in each env, or in none if an action is not a str."""
        for action in actions:
            if not isinstance(action, str):
                raise ArgumentTypeError(f"An action must be a str, not {repr(action)[:80]}")
        self.awaits_all = False
        self.begin_steps(env_ids, actions)

    cdef int begin_steps(self, list env_ids, list actions) except -1:
        for env_id in env_ids:
            self.transition(env_id, STEPPING)
        self.forward(env_ids, actions)
        return 0

    def deliver(self, list env_ids):
        """The trainer gets these envs' results now. An episode's clock stands while one waits."""
        cdef int64_t now = now_ms()
        cdef uint32_t env_id
        for env_id in env_ids:
            self.pending_count -= self.pending[env_id]
            self.pending[env_id] = False
            self._started_ms[env_id] = min(self._started_ms[env_id], <int64_t>(self._ready_at[env_id] * 1000))
            self._started_ms[env_id] += now - <int64_t>(self._ready_at[env_id] * 1000)
        self.ready[:] = [env_id for env_id in self.ready if self.pending[env_id]]

    def resume(self, uint32_t env_id, int64_t steps, int64_t age_ms, bint is_over):
        """Put an empty env in the middle of an episode, as a fork does, or at its end."""
        self.transition(env_id, RESETTING)
        self.transition(env_id, DONE if is_over else READY)
        self.deliver([env_id])
        self._steps[env_id], self._started_ms[env_id] = steps, now_ms() - age_ms

    def age_ms(self, uint32_t env_id):
        return now_ms() - self._started_ms[env_id]

    def set_age_ms(self, uint32_t env_id, int64_t age):
        self._started_ms[env_id] = now_ms() - age

    def postpone(self, uint32_t env_id, int64_t ms):
        """That much of the episode's age does not count. Safe from any thread."""
        if self._started_ms[env_id] != NEVER:
            self._started_ms[env_id] += ms

    def post(self, env_id):
        """Have the engine look at an env. Safe from any thread."""
        self.events.append(env_id)
        self.wake()

    def post_call(self, call):
        """Safe from any thread."""
        self.calls.append(call)
        self.wake()

    def wake(self):
        """End a `wait`, from any thread."""
        if self.is_open:
            mux_wake(&self.mux)

    def wait(self, Py_ssize_t count, timeout):
        """Sleep once, until `count` envs are ready, there is an event, or a short time is up."""
        cdef int64_t timeout_ms = 0 if self.events else SIGNAL_CHECK_MS
        cdef size_t lacking = max(count - len(self.ready), 0)
        cdef int result
        self.check_available()
        if timeout is not None and timeout * 1000 < timeout_ms:
            timeout_ms = int(timeout * 1000) + (timeout > 0)
        self.is_waiting, self.awaits_all = True, timeout is None and count >= self.pending_count
        with nogil:
            result = mux_wait(&self.mux, lacking, now_ms() + timeout_ms)
        self.is_waiting = False
        if not self.is_open:
            mux_close(&self.mux)
        self.check_available()
        if result != -EINTR:
            check(result)
        self.take_replies()

    cdef int take_replies(self) except -1:
        self.mux.urgent = False
        return 0

    def fileno(self):
        """Readable when `wait` has something to do, but for a machine that has fallen silent.

        Ask again after each `send`.
        """
        self.check_available()
        mux_close_mailboxes(&self.mux)
        return self.mux.poller

    def watched(self, int64_t ms):
        """The caller has waited that long on `fileno`, which counts against a silent machine."""
        self.mux.last_seen = min(self.mux.last_seen + ms, now_ms())
