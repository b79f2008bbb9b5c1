#pragma once

#include "base/system.h"

enum event {
    EVENT_REQUEST = 1,
    EVENT_CONNECTION = 2,
    EVENT_CHILD = 4,
    EVENT_SHELL_OUTPUT = 8,
    EVENT_SHELL_PROMPT = 16,
    EVENT_SCRIPT_OUTPUT = 32,
    EVENT_DRIVER = 64,
    EVENT_DISCARDED_OUTPUT = 128,
    EVENT_MEMORY_CHECK = 256,
    EVENT_SOCKET_REQUEST = 512,
    EVENT_SHELL_EXIT = 1024,
    EVENT_STREAM = 2048,
    EVENT_DISK_CHECK = 4096,
};

int events_open(void);
/* Callbacks run in the order of their subscription. */
void events_subscribe(unsigned events, void (*on_event)(void));
int events_watch(int fd, enum event event);
int events_open_output(int ends[2], enum event event); /* a watched pipe, for a child to write to */
void events_ignore(int fd);
void events_forget(int *fd); /* and close it */
unsigned events_wait(int64_t deadline);
