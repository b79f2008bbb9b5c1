/* Many links on one epoll descriptor. One thread drives it; any thread may call mux_wake. */
#pragma once

#include <stdbool.h>

#include "link.h"

struct mux_slot {
    struct link link;
    int64_t submitted, deadline; /* of the request in flight */
    bool in_flight, wants_to_send;
    unsigned steps_until_mailbox; /* 0 if it is to get none */
    struct mailbox *mailbox;
    bool is_listed; /* among the open ones */
};

struct mux {
    int poller, waker;
    size_t size;
    struct mux_slot *slots;
    uint32_t *finished; /* slots whose reply is whole or whose link broke; the caller empties it */
    size_t finished_count;
    uint32_t *open; /* slots whose mailbox may be open, so that their reply would not wake us */
    size_t open_count;
    bool urgent;               /* one of them is no ordinary step, or mux_wake was called */
    int64_t earliest_deadline; /* never later than the true one */
    int64_t last_seen;         /* when mux_wait last looked */
};

int mux_open(struct mux *mux, size_t size);
void mux_close(struct mux *mux);

/* The descriptor stays the caller's. Detaching forgets any request in flight. */
int mux_attach(struct mux *mux, uint32_t slot, int fd, bool shares_memory);
void mux_detach(struct mux *mux, uint32_t slot);

/* Sends the slot's link.request. The link breaks if no reply comes in time. */
void mux_submit(struct mux *mux, uint32_t slot, const char *payload, char *output, int timeout_ms);

/* Sleeps until `count` slots have finished, something is urgent, or the deadline passes. */
int mux_wait(struct mux *mux, size_t count, int64_t deadline);

/* From now until the next request, every reply makes `poller` readable. */
void mux_close_mailboxes(struct mux *mux);

void mux_wake(struct mux *mux);
