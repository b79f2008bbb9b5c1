#pragma once

#include "base/call.h"

int channel_open(int fd, int vsock_listener, void (*await)(int fd, short event));
bool channel_receive(struct call *call); /* false once no more can come */
void channel_reply(struct call *call, int result);
bool channel_is_busy(void);        /* between those two */
bool channel_is_interrupted(void); /* The host no longer waits for the request to run its course. */
