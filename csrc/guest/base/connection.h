#pragma once

#include "base/call.h"

struct connection {
    int fd;
    bool reads_exactly; /* Requests may queue up, and each must get its own descriptors. */
    int descriptors[WIRE_MAX_PASSED]; /* those that came with the last request */
    size_t descriptor_count;
    size_t buffered, consumed;
    struct mailbox *mailbox;
    void (*await)(int fd, short event); /* With none, its calls simply block. */
    char displaced;                     /* the byte under the payload's NUL */
};

int connection_receive(struct connection *connection, struct call *call);
bool connection_has_buffered(const struct connection *connection);
void connection_close_descriptors(struct connection *connection);
void connection_take_mailbox(struct connection *connection);
bool connection_postpone(struct connection *connection, struct call *call, int64_t ms);
void connection_complete_reply(struct call *call, int result);
int connection_reply(struct connection *connection, struct call *call, int result);
