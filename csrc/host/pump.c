#include "pump.h"

#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include "../common.h"

enum { CHUNK = 1 << 16, EVENTS = 64 };

struct pump {
    int sources, targets; /* two epolls, since one takes a socket only once */
    int stop, ended_signal;
    pid_t owner; /* A forked child shares the epolls, and must leave them alone. */
    pthread_t thread;
    pthread_mutex_t turnstile, mutex;
    struct flow *ended;
    char chunk[CHUNK];
};

/* The turnstile keeps a busy thread from taking the mutex again before one that waits. */
static void lock(struct pump *pump)
{
    pthread_mutex_lock(&pump->turnstile);
    pthread_mutex_lock(&pump->mutex);
    pthread_mutex_unlock(&pump->turnstile);
}

static void unlock(struct pump *pump)
{
    pthread_mutex_unlock(&pump->mutex);
}

static int watch(int poller, int operation, int fd, uint32_t events, struct flow *flow)
{
    struct epoll_event interest = {.events = events, .data.ptr = flow};
    return epoll_ctl(poller, operation, fd, &interest) ? -errno : 0;
}

/* A target is watched even while it has room, to learn when it hangs up. */
static int wait_for_data(struct pump *pump, struct flow *flow, int target_operation)
{
    return watch(pump->targets, target_operation, flow->target, 0, flow)
               ?: watch(pump->sources, EPOLL_CTL_ADD, flow->source, EPOLLIN, flow);
}

static int wait_for_room(struct pump *pump, struct flow *flow)
{
    return watch(pump->targets, EPOLL_CTL_MOD, flow->target, EPOLLOUT, flow)
               ?: watch(pump->sources, EPOLL_CTL_DEL, flow->source, 0, NULL);
}

static void drop_backlog(struct flow *flow)
{
    free(flow->backlog);
    flow->backlog = NULL;
}

static void unwatch(struct pump *pump, struct flow *flow)
{
    watch(pump->sources, EPOLL_CTL_DEL, flow->source, 0, NULL);
    watch(pump->targets, EPOLL_CTL_DEL, flow->target, 0, NULL);
}

static void end(struct pump *pump, struct flow *flow)
{
    unwatch(pump, flow);
    drop_backlog(flow);
    flow->has_ended = true;
    flow->next = pump->ended;
    pump->ended = flow;
    eventfd_write(pump->ended_signal, 1);
}

/* Returns how many bytes the target had no room for, or -1. */
static ssize_t offer(struct flow *flow, const char *data, size_t length)
{
    ssize_t sent = send(flow->target, data, length, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0)
        return errno == EAGAIN ? (ssize_t)length : -1;
    flow->left -= (size_t)sent;
    return (ssize_t)length - sent;
}

/* These two return whether the flow goes on. */

static bool on_source(struct pump *pump, struct flow *flow)
{
    ssize_t got = recv(flow->source, pump->chunk, MIN(flow->left, CHUNK), MSG_DONTWAIT);
    if (got <= 0)
        return got && errno == EAGAIN;
    ssize_t rest = offer(flow, pump->chunk, (size_t)got);
    if (rest <= 0)
        return !rest && flow->left;
    if (!(flow->backlog = malloc(flow->backlog_length = (size_t)rest)))
        return false;
    memcpy(flow->backlog, pump->chunk + got - rest, (size_t)rest);
    return !wait_for_room(pump, flow);
}

static bool on_target(struct pump *pump, struct flow *flow)
{
    ssize_t rest = flow->backlog ? offer(flow, flow->backlog, flow->backlog_length) : -1;
    if (rest < 0)
        return false;
    if (!rest) {
        drop_backlog(flow);
        return flow->left && !wait_for_data(pump, flow, EPOLL_CTL_MOD);
    }
    memmove(flow->backlog, flow->backlog + flow->backlog_length - rest, (size_t)rest);
    flow->backlog_length = (size_t)rest;
    return true;
}

/* Events are fetched under the lock, so that none is of a flow that has been cancelled. */
static void serve(struct pump *pump, int poller, bool (*handle)(struct pump *, struct flow *))
{
    struct epoll_event events[EVENTS];
    lock(pump);
    int count = epoll_wait(poller, events, EVENTS, 0);
    for (int at = 0; at < count; at++)
        if (!handle(pump, events[at].data.ptr))
            end(pump, events[at].data.ptr);
    unlock(pump);
}

static void *run(void *argument)
{
    struct pump *pump = argument;
    struct pollfd waits[] = {
        {pump->stop, POLLIN, 0}, {pump->sources, POLLIN, 0}, {pump->targets, POLLIN, 0}};
    pthread_setname_np(pthread_self(), "agentenv-pump");
    while (!waits[0].revents) {
        if (poll(waits, COUNT(waits), -1) <= 0)
            continue;
        if (waits[1].revents)
            serve(pump, pump->sources, on_source);
        if (waits[2].revents)
            serve(pump, pump->targets, on_target);
    }
    return NULL;
}

/* Signals are for Python's threads. */
static int start_thread(struct pump *pump)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&pump->thread, NULL, run, pump);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error;
}

static void destroy(struct pump *pump)
{
    close_and_clear(&pump->sources);
    close_and_clear(&pump->targets);
    close_and_clear(&pump->stop);
    close_and_clear(&pump->ended_signal);
    free(pump);
}

struct pump *pump_open(int *ended)
{
    struct pump *pump = calloc(1, sizeof *pump);
    if (!pump)
        return NULL;
    pump->targets = pump->stop = pump->ended_signal = -1;
    pump->owner = getpid();
    pthread_mutex_init(&pump->turnstile, NULL);
    pthread_mutex_init(&pump->mutex, NULL);
    if ((pump->sources = epoll_create1(EPOLL_CLOEXEC)) < 0 ||
        (pump->targets = epoll_create1(EPOLL_CLOEXEC)) < 0 ||
        (pump->stop = eventfd(0, EFD_CLOEXEC)) < 0 ||
        (*ended = pump->ended_signal = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0 ||
        (errno = start_thread(pump))) {
        int error = errno;
        destroy(pump);
        errno = error;
        return NULL;
    }
    return pump;
}

void pump_close(struct pump *pump)
{
    if (pump->owner != getpid())
        return;
    eventfd_write(pump->stop, 1);
    pthread_join(pump->thread, NULL);
    destroy(pump);
}

int pump_start(struct pump *pump, struct flow *flow)
{
    lock(pump);
    int result = wait_for_data(pump, flow, EPOLL_CTL_ADD);
    if (result)
        unwatch(pump, flow);
    unlock(pump);
    return result;
}

void pump_cancel(struct pump *pump, struct flow *flow)
{
    if (pump->owner != getpid())
        return;
    lock(pump);
    if (!flow->has_ended)
        end(pump, flow);
    unlock(pump);
}

struct flow *pump_ended(struct pump *pump)
{
    eventfd_t unused;
    lock(pump);
    eventfd_read(pump->ended_signal, &unused);
    struct flow *ended = pump->ended;
    pump->ended = NULL;
    unlock(pump);
    return ended;
}
