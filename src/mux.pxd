from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t


cdef extern from "common.h" nogil:
    const int64_t NEVER
    int64_t now_ms()
    int64_t now_ns()


cdef extern from "host/mux.h" nogil:
    enum:
        WIRE_RUN
        WIRE_MAX_ACTION
        WIRE_DRIVE
        WIRE_TIMED_OUT
        LINK_BROKEN

    struct wire_request:
        uint32_t length, op, timeout_ms
        uint64_t reply_limit, arg

    struct wire_reply:
        uint32_t length, flags
        int32_t status
        uint64_t arg

    struct link:
        int state, error
        wire_request request
        wire_reply reply
        size_t received
        int64_t postponed_ms

    struct mux_slot:
        link link
        bint in_flight

    struct mux:
        int poller
        int64_t last_seen
        size_t size, finished_count
        mux_slot *slots
        uint32_t *finished
        bint urgent

    int mux_open(mux *mux, size_t size)
    void mux_close(mux *mux)
    int mux_attach(mux *mux, uint32_t slot, int fd, bint shares_memory)
    void mux_detach(mux *mux, uint32_t slot)
    void mux_submit(mux *mux, uint32_t slot, const char *payload, char *output, int timeout_ms)
    int mux_wait(mux *mux, size_t count, int64_t deadline)
    void mux_close_mailboxes(mux *mux)
    void mux_wake(mux *mux)
