/* A request and its reply. */
#pragma once

#include "base/system.h"

/* A reply leaves at most this long after its request's time-out. The host waits twice as long. */
enum { REPLY_SLACK_MS = 10000 };

/* The handler points `output` at memory that outlives the call. */
struct call {
    struct wire_request request;
    char *payload; /* NUL-ended */
    struct wire_reply reply;
    const void *output;
    int descriptor; /* sent with the reply, and closed */
    bool was_postponed;
};

static inline int call_read_header(const struct call *call, void *header, size_t size)
{
    if (call->request.length < size)
        return fail_with(EBADMSG, "read request %u", call->request.op);
    memcpy(header, call->payload, size);
    return 0;
}
