/* A page that the host shares with a namespace machine's guest agent, and with nothing else in the
 * guest. A short, ordinary reply can be left there, which wakes no one.
 *
 * The host sends it with a WIRE_RUN, and opens it before each one whose arg is WIRE_RUN_MAILBOX. To
 * be woken, it closes it again, and the reply then comes on the socket. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

#include "wire.h"

enum mailbox_state { MAILBOX_CLOSED, MAILBOX_OPEN, MAILBOX_FULL };

struct mailbox {
    atomic_uint state;
    struct wire_reply reply;
    char output[4064];
};

_Static_assert(sizeof(struct mailbox) == 4096, "it is one page");

/* Either end may leave the open state, and only one of them wins. */
static inline bool mailbox_settle(struct mailbox *mailbox, enum mailbox_state state)
{
    return atomic_compare_exchange_strong(&mailbox->state, &(unsigned){MAILBOX_OPEN}, state);
}
