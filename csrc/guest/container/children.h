#pragma once

#include "base/call.h"
#include "base/processes.h"
#include "container/container.h"

#define SERVICE_MARK 6177230 /* a value of RLIMIT_LOCKS */

struct child {
    pid_t pid; /* 0 once it has exited */
    int wait_status;
    void (*on_exit)(struct child *child);
    uint64_t mark;
    bool is_service;
    struct child *next;
};

struct program {
    const char *path, *directory;
    char **words, **environment;
    int descriptors[8][2]; /* each ours and its number there, up to the first that is {0, 0} */
    enum place place;
    bool is_forked; /* We do not wait for its exec, which the policy could stop. */
    enum { MARK_UNIQUE, MARK_SERVICE, MARK_NONE } mark;
    int (*prepare)(char **environment); /* in the child */
    const struct call *call;            /* A WIRE_SPAWN gives the path and the words. */
    bool reports;                       /* on ENTER_REPORT_FD, how that went */
};

/* A child that cannot exec says why on its stderr, and exits with 127. */
int child_spawn(struct child *child, const struct program *program);
bool child_has_failed_to_exec(void); /* the last one, unless it was forked; with fail()'s message */
void child_kill(struct child *child, const struct process_list *spared); /* with its descendants */
void child_forget(struct child *child); /* It is reaped unnoticed. */
void child_describe_exit(const struct child *child, struct wire_reply *reply);
bool child_is_service(pid_t pid);
void child_poll(struct child *child);
void children_await_killed(void); /* and their descendants, whoever killed them */
int children_open(void); /* Call it last, so that output is read before its writer is reaped. */
