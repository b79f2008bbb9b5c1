/* One request and its reply on a machine's channel, moved without ever blocking.
 *
 * Host functions return 0 or a descriptor on success, and a negative errno on failure. */
#pragma once

#include <stddef.h>

#include "../wire.h"

enum link_state { LINK_IDLE, LINK_SENDING, LINK_RECEIVING, LINK_BROKEN };

struct link {
    int fd;
    enum link_state state;
    int error; /* why it broke */
    struct wire_request request;
    struct wire_reply reply;
    const char *payload;    /* The caller keeps both alive until the link is idle or broken. */
    char *output;           /* request.reply_limit bytes */
    const int *descriptors; /* They go with the request's first bytes. */
    size_t descriptor_count;
    size_t sent, received;
    int64_t time_left_ms; /* for blocking calls. It outlasts a signal, and stands still during a
                             stop. */
    int64_t postponed_ms; /* how far the guest has moved the request's time-out */
};

/* Starts the request that the caller has put in link->request. */
void link_begin(struct link *link, const char *payload, char *output);

/* Moves what can move now. Returns 0 once the reply is whole, and -EAGAIN until then. */
int link_advance(struct link *link);

/* Finishes the request with a reply that came some other way, and has `room` bytes behind it. */
int link_accept(struct link *link, struct wire_reply reply, const char *output, size_t room);

int link_break(struct link *link, int error);

/* Blocks until the request is out. After -EINTR, call it again. */
int link_send(struct link *link);

/* Blocks until the reply is whole. After -EINTR, call it again. */
int link_finish(struct link *link);

/* Cuts short a request whose caller has gone, and skips its reply. */
int link_abandon(struct link *link);

int link_make_hello(struct wire_hello *hello, int renew);

/* Gives a new machine the time and entropy, and with `renew` an identity. */
int link_handshake(int fd, int renew, int timeout_ms, char *message, size_t message_size);
