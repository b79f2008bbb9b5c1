# cython: language_level=3, wraparound=False
"""Hands launches and requests to the C core's threads, and callbacks to the scheduler's.

No call here but `close` gives up the GIL, since a busy trainer would keep it for milliseconds.
"""

from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from cpython.ref cimport Py_DECREF, Py_INCREF
from posix.fcntl cimport O_CLOEXEC, O_RDONLY, open as c_open
from posix.unistd cimport close as c_close, read

from job cimport *

import array
import math
import os


cdef class Priority:
    """Whether anyone waits for a piece of work yet. `Runner.promote` raises it."""

    cdef readonly bool is_urgent

    def __init__(self, is_urgent):
        self.is_urgent = is_urgent


cdef class Launch:
    """How a job gets its machine."""

    cdef int (*function)(const void *arguments, launched *machine) noexcept nogil
    cdef const void *arguments
    cdef object kept  # what the arguments point into


cdef class NamespaceLaunch(Launch):
    """A new episode, forked by a machine's supervisor."""

    cdef namespace_launch launch

    def __init__(self, supervisor, flags, framebuffer, layers, bytes zygote_profile):
        self.kept = [zygote_profile]
        self.function, self.arguments = launch_namespace, &self.launch
        self.launch.supervisor, self.launch.flags = supervisor, flags
        self.launch.framebuffer = framebuffer
        self.launch.zygote_profile = zygote_profile
        self.launch.zygote_profile_length = len(zygote_profile)
        for index, layer in zip(range(WIRE_MAX_LAYERS), layers):
            self.launch.layers[index], self.launch.layer_count = layer, index + 1

    def fork_from(self, launcher, disk, has_cgroup2, cgroups, cpus):
        """There is no supervisor yet, so have a launcher's helper fork one."""
        cdef int[::1] cpu_numbers = array.array("i", cpus)
        cdef bytes folder
        self.kept += tuple(cgroups), cpu_numbers
        self.launch.launcher, self.launch.disk, self.launch.has_cgroup2 = launcher, disk, has_cgroup2
        for index, folder in zip(range(MAX_CGROUPS), cgroups):
            self.launch.cgroups[index] = folder
        if cpus:
            self.launch.cpus, self.launch.cpu_count = &cpu_numbers[0], len(cpus)


cdef class LayerLaunch(Launch):
    """The process that holds a layer, forked by a launcher's helper."""

    cdef layer_launch launch

    def __init__(self, launcher, scratch):
        self.function, self.arguments = launch_layer, &self.launch
        self.launch.launcher, self.launch.scratch = launcher, scratch


def end_episode(int supervisor, int channel):
    """Close a namespace machine's channel. Returns whether its supervisor was told to kill it."""
    return c_end_episode(supervisor, channel) == 0


def peek(bytes path):
    """The start of a file that the kernel makes up, or nothing."""
    cdef char text[512]
    cdef int fd = c_open(path, O_RDONLY | O_CLOEXEC)
    cdef ssize_t length = read(fd, text, sizeof(text))
    if fd >= 0:
        c_close(fd)
    return text[:max(length, 0)]


cdef class FirecrackerRestore(Launch):
    """A snapshot, loaded into a new Firecracker process."""

    cdef firecracker_restore restore

    def __init__(self, *, pidfd, bytes api, bytes vsock, bytes load_request, bytes jail, renew):
        self.kept = api, vsock, load_request, jail
        self.function, self.arguments = launch_firecracker, &self.restore
        self.restore.pidfd, self.restore.renews_identity = pidfd, renew
        self.restore.api, self.restore.vsock = api, vsock
        self.restore.load_request, self.restore.jail = load_request, jail


cdef class GuestJob:
    """Requests to one guest, in order, on its channel or after a `Launch`."""

    cdef job job
    cdef Launch launch
    cdef Priority priority
    cdef list payloads, outputs  # what the requests point into
    cdef object on_done

    def __init__(self, list requests, int channel, Launch launch, Priority priority, grace_ms):
        self.launch, self.priority, self.payloads, self.outputs = launch, priority, [], []
        self.job.owner, self.job.is_urgent = <void *>self, &priority.is_urgent
        self.job.machine.channel = channel
        self.job.machine.pidfd = self.job.machine.supervisor = self.job.machine.streams = -1
        self.job.grace_ms = grace_ms
        if launch is not None:
            self.job.launch, self.job.launch_arguments = launch.function, launch.arguments
        self.job.requests = <job_request *>PyMem_Calloc(len(requests), sizeof(job_request))
        if not self.job.requests:
            raise MemoryError
        for request in requests:
            self.add(request)

    @staticmethod
    def ending(int pidfd, int channel, timeout_ms):
        """The job that kills a machine, waits for its exit, and closes these descriptors."""
        cdef GuestJob ending = GuestJob([], channel, None, Priority(False), timeout_ms)
        ending.job.ends_machine, ending.job.machine.pidfd = True, pidfd
        return ending

    def __dealloc__(self):
        PyMem_Free(self.job.requests)

    cdef int add(self, request) except -1:
        cdef job_request *added = &self.job.requests[self.job.request_count]
        cdef const unsigned char[::1] payload = request.payload
        cdef bytes output = PyBytes_FromStringAndSize(NULL, request.limit)  # costs what is written
        self.payloads.append(payload)
        self.outputs.append(output)
        added.header.op, added.header.arg = request.op, request.arg
        added.header.length, added.header.reply_limit = payload.shape[0], len(output)
        added.header.timeout_ms = math.ceil(request.timeout * 1000)
        added.payload = <const char *>&payload[0] if payload.shape[0] else <const char *>b""
        added.output = output
        added.fatal_flags, added.needs_zero_status = request.fatal_flags, request.needs_zero_status
        self.job.request_count += 1
        return 0

    def replies(self):
        """Each as (flags, status, arg, data), up to the one that ended the job."""
        cdef wire_reply *reply
        replies = []
        for index in range(min(self.job.succeeded + (not self.job.error), self.job.request_count)):
            reply = &self.job.requests[index].reply
            replies.append((reply.flags, reply.status, reply.arg, self.outputs[index][:reply.length]))
        return replies

    @property
    def error(self):
        return self.job.error

    @property
    def message(self):
        return self.job.machine.message.decode("utf-8", "replace")

    @property
    def has_launched(self):
        return self.job.has_launched

    @property
    def launch_seconds(self):
        return self.job.launch_ns / 1e9

    @property
    def machine(self):
        """The pid, pidfd and channel that a launch made. They are the caller's to close."""
        return self.job.machine.pid, self.job.machine.pidfd, self.job.machine.channel

    @property
    def supervisor(self):
        """Likewise the channel to a new supervisor, or -1."""
        return self.job.machine.supervisor

    @property
    def streams(self):
        """Likewise the socket that passes stream connections to its guest agent, or -1."""
        return self.job.machine.streams


cdef class Runner:
    """The C threads that run `GuestJob`s, and the queue of callbacks for the scheduler's thread."""

    cdef runner runner
    cdef bint is_open, has_notified
    cdef list callbacks

    def __init__(self, max_launches):
        cdef int result = runner_open(&self.runner, max_launches)
        self.is_open, self.callbacks = True, []
        if result < 0:
            self.close()
            raise OSError(-result, os.strerror(-result))

    def close(self):
        """No job may be running."""
        if self.is_open:
            self.is_open = False
            with nogil:
                runner_close(&self.runner)

    @property
    def descriptors(self):
        """Call `take` when one is readable."""
        return self.runner.notifier, self.runner.timer

    def post(self, callback, *arguments):
        """Queue a call, from any thread. Returns False if the runner is closed."""
        return self.post_within(0, callback, *arguments)

    def post_within(self, double seconds, callback, *arguments):
        """Like `post`, and in the same order, but the scheduler may sleep on for under a second."""
        cdef itimerspec delay = [[0, 0], [0, <long>(seconds * 1e9)]]
        call = callback, arguments  # first, as it may run the collector, and so other threads
        if not self.is_open:
            return False
        self.callbacks.append(call)
        if not (delay.it_value.tv_nsec or self.has_notified):
            self.has_notified = True
            eventfd_write(self.runner.notifier, 1)
        elif len(self.callbacks) == 1:
            timerfd_settime(self.runner.timer, 0, &delay, NULL)
        return True

    def submit(self, GuestJob guest_job, on_done):
        guest_job.on_done = on_done
        Py_INCREF(guest_job)
        runner_submit(&self.runner, &guest_job.job)

    def cancel(self, GuestJob guest_job):
        runner_cancel(&self.runner, &guest_job.job)

    def promote(self, Priority priority):
        if self.is_open and not priority.is_urgent:
            runner_promote(&self.runner, &priority.is_urgent)

    def take(self):
        """The posted calls and those for finished jobs, each as (callback, arguments)."""
        cdef eventfd_t count
        cdef job *finished
        cdef GuestJob guest_job
        cdef list callbacks, empty = []
        if self.is_open:
            eventfd_read(self.runner.notifier, &count)
            eventfd_read(self.runner.timer, &count)  # It has the same counter.
        callbacks, self.callbacks, self.has_notified = self.callbacks, empty, False
        while (finished := runner_take_finished(&self.runner)) != NULL:
            guest_job = <GuestJob>finished.owner
            Py_DECREF(guest_job)
            callbacks.append((guest_job.on_done, ()))
            guest_job.on_done = None
        return callbacks
