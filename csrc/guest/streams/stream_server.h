#pragma once

#include "base/call.h"

enum { CALL_PENDING = 1 }; /* `answer` returns it to be called again when the handle has news. */

int streams_open(int listener, int (*answer)(struct call *call));
int streams_await(int fd, short event, uint64_t handle); /* returns CALL_PENDING */
void streams_ignore(int fd);
void streams_notify(uint64_t handle);
void streams_hang_up(void);
bool streams_serve_once(int fd, short event, int timeout_ms); /* or says that `fd` is ready */
