#pragma once

#include "base/capture.h"
#include "base/events.h"
#include "container/children.h"

/* The head and the tail of what processes write. */
struct log {
    struct watch watch; /* first, so that it leads back here */
    int writer;
    struct capture capture;
};

struct sidecar {
    struct child child; /* its first process; likewise first */
    struct wire_sidecar settings;
    char *request; /* that started it */
    size_t request_length;
    struct log log;
    int pidfd;
    struct watch restart; /* a timer */
    int64_t started_at, delay_ms;
    bool is_ready;
};

int log_open(struct log *log);                     /* A later call keeps it. */
struct sidecar *sidecar_find(uint64_t number);     /* NULL after a failure */
bool sidecar_is_up(const struct sidecar *sidecar); /* or about to start again */
int sidecar_start(struct call *call);
int sidecar_stop(struct call *call);
int sidecar_list_running(struct call *call);
/* Starts a program beside its first process. That program has a `call`. */
int sidecar_spawn(uint64_t number, struct child *child, struct program *program);
int sidecar_spawn_logged(uint64_t number, struct child *child, char *command, size_t length,
                         struct log *log);
