#pragma once

#include "base/call.h"

int relay_start(void);
/* The connection stays the caller's to close. The line is as wire_origin describes it. */
__attribute__((format(printf, 3, 4))) int relay_pass(int connection, char origin,
                                                     const char *format, ...);
bool relay_is_busy(void); /* Many connections wait for the host. */
int relay_hand_over(struct call *call);
int relay_offer_sockets(struct call *call);
