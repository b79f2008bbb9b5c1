/* Copies bytes from socket to socket, on one thread that never needs the GIL. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* One direction. A socket may be the source of one flow, and the target of one. The caller keeps
   the sockets open until the flow has ended, and the flow itself until pump_ended has given it. */
struct flow {
    int source, target;
    uint64_t left;     /* it ends after this many bytes, at the source's end, or at an error */
    struct flow *next; /* among the ended */
    int has_ended;
    char *backlog; /* only while the target has no room, and then the source is not read */
    size_t backlog_length;
};

struct pump;

/* NULL and errno if it fails. The descriptor `ended` is readable when a flow has ended. */
struct pump *pump_open(int *ended);
void pump_close(struct pump *pump);

int pump_start(struct pump *pump, struct flow *flow);

/* The flow has ended when this returns. */
void pump_cancel(struct pump *pump, struct flow *flow);

/* The list of those that have ended since the last call. */
struct flow *pump_ended(struct pump *pump);
