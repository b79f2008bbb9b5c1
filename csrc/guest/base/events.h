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
    EVENT_SHELL_EXIT = 512,
    EVENT_STREAM = 1024,
    EVENT_DISK_CHECK = 2048,
};

/* For descriptors that come and go. It must outlive the wait in which it is forgotten. */
struct watch {
    int fd;
    void (*on_ready)(struct watch *watch);
};

int events_open(void);
/* Callbacks run in the order of their subscription. */
void events_subscribe(unsigned events, void (*on_event)(void));
int events_watch(int fd, enum event event);
/* It takes the descriptor, which may be a failed call's -1. */
int events_add(struct watch *watch, int fd, void (*on_ready)(struct watch *));
void events_remove(struct watch *watch);               /* and close it, if it was added */
int events_open_output(int ends[2], enum event event); /* a watched pipe, for a child to write to */
void events_ignore(int fd);
void events_forget(int *fd); /* and close it */
unsigned events_wait(int64_t deadline);
