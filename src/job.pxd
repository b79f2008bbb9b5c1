from libc.stdint cimport int64_t, uint32_t
from posix.time cimport itimerspec

from mux cimport wire_reply, wire_request


cdef extern from "host/job.h" nogil:
    ctypedef bint bool

    enum:
        MAX_CGROUPS
        WIRE_MAX_LAYERS

    struct launched:
        int pid, pidfd, channel, supervisor, streams
        char message[4096]

    struct namespace_launch:
        int supervisor, framebuffer, launcher
        uint32_t flags, zygote_profile_length, disk
        int layers[WIRE_MAX_LAYERS]
        const char *zygote_profile
        bool has_cgroup2
        const char *cgroups[MAX_CGROUPS]
        const int *cpus
        size_t layer_count, cpu_count

    struct layer_launch:
        int launcher, scratch

    struct firecracker_restore:
        int pidfd
        const char *api
        const char *vsock
        const char *load_request
        const char *jail
        bool renews_identity

    int launch_namespace(const void *arguments, launched *machine)
    int launch_layer(const void *arguments, launched *layer)
    int launch_firecracker(const void *arguments, launched *machine)
    int c_end_episode "end_episode"(int supervisor, int channel)

    struct job_request:
        wire_request header
        const char *payload
        char *output
        uint32_t fatal_flags
        bool needs_zero_status
        wire_reply reply

    struct job:
        int (*launch)(const void *arguments, launched *machine) noexcept nogil
        const void *launch_arguments
        const bool *is_urgent
        job_request *requests
        size_t request_count
        int grace_ms
        void *owner
        bool ends_machine
        launched machine
        int error
        bool has_launched
        int64_t launch_ns
        size_t succeeded

    struct runner:
        int notifier, timer

    int runner_open(runner *runner, size_t max_launches)
    void runner_close(runner *runner)
    void runner_submit(runner *runner, job *job)
    void runner_promote(runner *runner, bool *is_urgent)
    void runner_cancel(runner *runner, job *job)
    job *runner_take_finished(runner *runner)


cdef extern from "<sys/timerfd.h>" nogil:
    int timerfd_settime(int fd, int flags, const itimerspec *value, itimerspec *old)

cdef extern from "<sys/eventfd.h>" nogil:
    ctypedef unsigned long eventfd_t
    int eventfd_read(int fd, eventfd_t *value)
    int eventfd_write(int fd, eventfd_t value)
