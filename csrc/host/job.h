/* Runs jobs on threads of its own, so that they need no GIL and no caller waits.
 *
 * A job is a machine's launch, if it has one, and then a series of requests to the guest; or it
 * is a machine's end. Launches take one of a few threads each. All other waiting shares one. */
#pragma once

#include <pthread.h>
#include <stdbool.h>

#include "launch.h"
#include "link.h"

enum { MAX_LAUNCH_THREADS = 64 };

struct job_request {
    struct wire_request header;
    const char *payload;
    char *output;
    uint32_t fatal_flags;   /* A reply with one of these ends the job, */
    bool needs_zero_status; /* and so does another status, if this is set. */
    struct wire_reply reply;
};

/* The caller fills in the first part, and keeps all of it alive until the job is taken back. */
struct job {
    int (*launch)(const void *arguments, struct launched *machine);
    const void *launch_arguments;
    const bool *is_urgent; /* Only runner_promote may change it. */
    struct job_request *requests;
    size_t request_count;
    int grace_ms; /* how long past a request's time-out the guest may stay silent */
    void *owner;
    bool ends_machine;       /* Kill it, wait for its exit, and close its descriptors. */
    struct launched machine; /* With no launch, the caller gives the channel. */

    int error; /* an errno, of the launch or of the channel */
    bool has_launched;
    int64_t launch_ns;
    size_t succeeded; /* With no error, the request after these has the reply that ended the job. */

    struct job *next, **back; /* in the one list that holds it */
    struct link link;
    struct wire_hello hello;
    int abort_error;
    bool is_active, is_watched;
};

struct job_list {
    struct job *first, **end;
};

struct runner {
    int notifier; /* an eventfd that is readable when jobs have finished */
    int timer;    /* a timerfd that wakes the same reader later */

    pthread_mutex_t lock;
    pthread_cond_t has_launch;
    struct job_list queued, active, finished;
    int poller, stopper;
    bool is_stopping;
    pthread_t threads[1 + MAX_LAUNCH_THREADS];
    size_t thread_count, max_launches, prefetches;
};

int runner_open(struct runner *runner, size_t max_launches);
void runner_close(struct runner *runner); /* Every job must have finished. */

void runner_submit(struct runner *runner, struct job *job);

/* Urgent jobs launch first. The others never take more than half of the threads. */
void runner_promote(struct runner *runner, bool *is_urgent);

/* The job soon finishes, and leaves its channel useless. A launch that has begun is completed. */
void runner_cancel(struct runner *runner, struct job *job);

struct job *runner_take_finished(struct runner *runner); /* or NULL */
